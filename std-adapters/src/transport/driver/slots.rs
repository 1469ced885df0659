//! The record of each transfer that an endpoint has accepted.

use std::mem;
use std::num::NonZeroU32;
use std::ops::{Index, IndexMut};

use crate::Rank;
use crate::progress::Token;
use crate::transport::TransportError;
use crate::transport::backend::{Action, Local};
use crate::transport::message_copy::Message;

/// A place in [`Slots`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct SlotIndex(NonZeroU32);

impl SlotIndex {
    #[inline]
    pub(super) fn new(index: usize) -> Self {
        Self(NonZeroU32::MIN.saturating_add(index as u32))
    }

    #[inline]
    pub(super) fn get(self) -> usize {
        self.0.get() as usize - 1
    }
}

/// Where a transfer is. The provider has its buffer and context in `Posted` and `Stuck` alone.
#[derive(Debug)]
pub(super) enum State {
    Free,
    /// On our side, where it can still be withdrawn.
    Waiting,
    Posted(Posting),
    /// Posted, and not expected to complete, so its op is given this error now.
    Stuck(TransportError),
    /// A receive whose buffer holds a message of this length, or a truncated one.
    Landed(Result<usize, TransportError>),
    /// A message that was copied out of its buffer, for a later receive.
    Saved(Message),
    /// Failed, perhaps because the peer is dead. It completes once that is known.
    Suspended(TransportError),
    Complete(Result<usize, TransportError>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Posting {
    Standing,
    /// A receive beyond its peer's share, posted only to see whether its message has come.
    Peek,
    /// The provider has been asked to cancel it.
    Cancelling,
}

/// Who wants the result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Owner {
    Op(Token),
    /// An op that has ended early, and waits only for its buffer.
    StoppedOp(Token),
    /// An op that was dropped in flight, and has leaked its buffer; or one that has granted a credit.
    DroppedOp,
    /// Nobody's op: a saved message, or an empty one of our own to the peer.
    Endpoint,
    /// A receive with no buffer, for a message that the user does not want.
    Discard,
    /// As `Discard`, for any message of a removed peer. It is in no line.
    Sink,
    /// The send or the receive of a membership record. It is in no line or FIFO.
    Record,
}

impl Owner {
    /// Whether the transfer is, or was, an op's.
    #[inline]
    pub(super) fn is_user(self) -> bool {
        matches!(self, Self::Op(_) | Self::StoppedOp(_) | Self::DroppedOp)
    }
}

#[derive(Debug)]
pub(super) struct Slot {
    pub(super) state: State,
    pub(super) owner: Owner,
    pub(super) peer: Rank,
    pub(super) action: Action,
    pub(super) local: Local,
    /// Its owner has been woken, and has not looked since.
    pub(super) is_woken: bool,
    /// A receive that found no message after its peer was lost.
    pub(super) is_in_vain: bool,
    /// Its message is under way in fragments, or is being fetched.
    pub(super) is_fragmented: bool,
    /// The provider may report this context again, so the slot is never reused.
    pub(super) is_spent: bool,
}

impl Slot {
    #[inline]
    pub(super) fn new(owner: Owner, peer: Rank, action: Action, local: Local) -> Self {
        let (is_woken, is_in_vain, is_fragmented, is_spent) = Default::default();
        Self {
            state: State::Waiting,
            owner,
            peer,
            action,
            local,
            is_woken,
            is_in_vain,
            is_fragmented,
            is_spent,
        }
    }

    /// An assignment would call the old state's destructor, and build the new one aside meanwhile.
    #[inline(always)]
    pub(super) fn set_state(&mut self, state: State) {
        match self.state {
            State::Waiting | State::Posted(_) => mem::forget(mem::replace(&mut self.state, state)),
            _ => self.state = state,
        }
    }

    #[inline]
    pub(super) fn is_with_provider(&self) -> bool {
        matches!(self.state, State::Posted(_) | State::Stuck(_))
    }

    #[inline]
    pub(super) fn is_wanted(&self) -> bool {
        matches!(self.owner, Owner::Op(_))
    }

    /// Whether a receive that is taken back from the provider is to be posted again.
    pub(super) fn awaits_a_message(&self) -> bool {
        self.is_wanted() || self.owner == Owner::Discard
    }

    #[inline]
    pub(super) fn is_wildcard(&self) -> bool {
        matches!(self.action, Action::Receive { ignore: 1.., .. })
    }

    /// For a receive, the tag that names its line.
    #[inline]
    pub(super) fn awaited_tag(&self) -> Option<u64> {
        match self.action {
            Action::Receive { tag, .. } => Some(tag),
            _ => None,
        }
    }
}

#[derive(Default)]
pub(super) struct Slots {
    slots: Vec<Slot>,
    /// Those that have been used before. The rest, from `touched` on, are free too.
    free: Vec<SlotIndex>,
    touched: usize,
    /// The ops to wake in the engine's next poll.
    pub(super) woken: Vec<Token>,
}

impl Slots {
    pub(super) fn grow_to(&mut self, len: usize) {
        self.free.reserve(len);
        self.woken.reserve(len);
        let blank =
            || Slot::new(Owner::Endpoint, Rank::new(0), Action::Send { tag: 0 }, Local::NONE);
        self.slots.resize_with(len, || Slot { state: State::Free, ..blank() });
    }

    /// `None` if the slots must grow first.
    #[inline]
    pub(super) fn take_free(&mut self) -> Option<SlotIndex> {
        self.free.pop().or_else(|| self.take_untouched())
    }

    #[cold]
    fn take_untouched(&mut self) -> Option<SlotIndex> {
        let index = (self.touched < self.slots.len()).then(|| SlotIndex::new(self.touched))?;
        self.touched += 1;
        Some(index)
    }

    /// Frees a slot that is on no list and that the provider does not have. Gives its last state.
    #[inline]
    pub(super) fn release(&mut self, index: SlotIndex) -> State {
        if !self[index].is_spent {
            self.free.push(index);
        }
        mem::replace(&mut self[index].state, State::Free)
    }

    /// Has the slot's op polled, and says whether that is news.
    #[inline]
    pub(super) fn wake(&mut self, index: SlotIndex) -> bool {
        let slot = &mut self.slots[index.get()];
        let is_news = !mem::replace(&mut slot.is_woken, true);
        if let (Owner::Op(token) | Owner::StoppedOp(token), true) = (slot.owner, is_news) {
            self.woken.push(token);
        }
        is_news
    }

    /// Every slot in use that `wanted` picks. It looks at all of them, and allocates.
    pub(super) fn select(&self, wanted: impl Fn(&Slot) -> bool) -> Vec<SlotIndex> {
        let all = (0..self.touched).map(SlotIndex::new);
        all.filter(|&index| !matches!(self[index].state, State::Free) && wanted(&self[index]))
            .collect()
    }

    pub(super) fn any(&self, wanted: impl Fn(&Slot) -> bool) -> bool {
        self.slots[..self.touched].iter().any(wanted)
    }
}

impl Index<SlotIndex> for Slots {
    type Output = Slot;

    #[inline]
    fn index(&self, index: SlotIndex) -> &Slot {
        &self.slots[index.get()]
    }
}

impl IndexMut<SlotIndex> for Slots {
    #[inline]
    fn index_mut(&mut self, index: SlotIndex) -> &mut Slot {
        &mut self.slots[index.get()]
    }
}
