//! Sends a message in fragments where the provider would otherwise cut it up itself.
//!
//! `ofi_rxm` crashes a receiver whose peer goes in the middle of a message that it has cut up. So we
//! cut those, into messages of their own. The first has the user's tag, and the others a tag made
//! from the message's number. Each carries that number and its position as completion data.
//!
//! The slot stays posted throughout, with one context for all its fragments: rxm keeps nothing there.

use std::collections::VecDeque;

use super::Driver;
use super::slots::{Owner, SlotIndex};
use crate::Rank;
use crate::transport::backend::{Action, FragmentMark, Local, Mark, Posted, Request};
use crate::transport::{Tag, TransportError};

/// A message of which the first fragment has been sent or received.
#[derive(Clone)]
struct Message {
    /// That of the latest fragment.
    mark: FragmentMark,
    /// The bytes that have been posted, or that have been received.
    done: usize,
    has_more: bool,
    /// How many fragments the provider has.
    pending: u32,
    /// A truncated message is still received to its end.
    is_truncated: bool,
    is_refused: bool,
    error: Option<TransportError>,
}

#[derive(Default)]
pub(super) struct Fragments {
    /// By slot.
    messages: Vec<Option<Message>>,
    /// The slots whose next fragment the provider has refused for now.
    refused: VecDeque<SlotIndex>,
    last_begun: FragmentMark,
}

impl Fragments {
    pub(super) fn grow_to(&mut self, slots: usize) {
        self.messages.resize(slots, None);
        self.refused.reserve(slots);
    }

    pub(super) fn first_mark(&mut self) -> FragmentMark {
        self.last_begun = self.last_begun.next_message();
        self.last_begun
    }

    #[inline]
    pub(super) fn has_refused(&self) -> bool {
        !self.refused.is_empty()
    }
}

impl Driver {
    fn begin_fragments(&mut self, index: SlotIndex, mark: FragmentMark, done: usize) {
        self.slots[index].is_fragmented = true;
        self.fragments.messages[index.get()] = Some(Message {
            mark,
            done,
            has_more: true,
            pending: 1,
            is_truncated: false,
            is_refused: false,
            error: None,
        });
    }

    /// Follows the first fragment of a send, which has `len` bytes, with the others.
    pub(super) fn send_fragments(&mut self, index: SlotIndex, mark: FragmentMark, len: usize) {
        self.begin_fragments(index, mark, len);
        self.post_fragments(index);
    }

    /// Takes the completion of one fragment.
    pub(super) fn on_fragment(
        &mut self,
        index: SlotIndex,
        result: Result<usize, TransportError>,
        mark: Option<FragmentMark>,
    ) {
        let first_mark = mark.filter(|_| !self.slots[index].is_fragmented);
        self.note_sign_of_life(self.slots[index].peer);
        if let Some(mark) = first_mark {
            self.begin_fragments(index, mark, 0);
            self.await_the_rest(index);
        }
        let slot = &self.slots[index];
        let Some(message) = &mut self.fragments.messages[index.get()] else { return };
        message.pending = message.pending.saturating_sub(1);
        if slot.awaited_tag().is_some() && first_mark.is_none() {
            // A connection that drops loses fragments, and the peer may live to send later ones.
            match mark.filter(|&mark| mark == message.mark.next_fragment(mark.is_last())) {
                Some(mark) => (message.mark, message.has_more) = (mark, !mark.is_last()),
                None => message.error = Some(TransportError::Interrupted),
            }
        }
        match result {
            Ok(len) if slot.awaited_tag().is_some() => message.done += len,
            Ok(_) => {}
            Err(TransportError::Truncated { .. }) => {
                (message.done, message.is_truncated) = (slot.local.bytes.len(), true);
            }
            // Only closing, or losing the peer, cancels the rest of a message.
            Err(TransportError::Cancelled) if self.is_closing => {
                message.error = Some(TransportError::Closed);
            }
            Err(TransportError::Cancelled) => message.error = Some(TransportError::PeerLost),
            Err(error) => message.error = Some(error),
        }
        self.post_fragments(index);
    }

    /// Posts the fragments that can go, and completes the transfer if none is left.
    fn post_fragments(&mut self, index: SlotIndex) {
        let Some(mut message) = self.fragments.messages[index.get()].take() else { return };
        // A receive learns from each fragment whether there is another.
        let most_pending = if self.slots[index].awaited_tag().is_some() { 1 } else { u32::MAX };
        while message.has_more && message.error.is_none() && message.pending < most_pending {
            match self.post_fragment(index, &mut message) {
                Ok(Posted::Again) => {
                    if !std::mem::replace(&mut message.is_refused, true) {
                        self.fragments.refused.push_back(index);
                    }
                    break;
                }
                Ok(_) => message.pending += 1,
                Err(error) => message.error = Some(error),
            }
        }
        if message.pending > 0 || (message.has_more && message.error.is_none()) {
            self.fragments.messages[index.get()] = Some(message);
            return;
        }
        if message.is_refused {
            self.fragments.refused.retain(|&other| other != index);
        }
        self.slots[index].is_fragmented = false;
        let truncation = message.is_truncated.then_some(TransportError::Truncated { capacity: 0 });
        let is_broken_off = message.error.is_some() && self.slots[index].awaited_tag().is_none();
        let peer = self.slots[index].peer;
        self.on_result(index, message.error.or(truncation).map_or(Ok(message.done), Err));
        if is_broken_off {
            self.abort_message(peer, message.mark);
        }
    }

    /// Tells a peer, if it turns out to be alive, not to wait for the rest of a message.
    #[cold]
    fn abort_message(&mut self, peer: Rank, mark: FragmentMark) {
        if !self.is_closing
            && !self.peers[peer].health.is_lost()
            && let Ok(tag) = self.roster.tags.pack(self.roster.rank, Tag::of_fragments(mark))
        {
            let index = self.claim(Owner::Endpoint, peer, Action::Send { tag }, Local::NONE);
            self.enqueue(index);
        }
    }

    fn post_fragment(
        &mut self,
        index: SlotIndex,
        message: &mut Message,
    ) -> Result<Posted, TransportError> {
        let (slot, roster) = (&self.slots[index], &self.roster);
        let backend = self.backend.as_mut().filter(|_| !self.is_closing);
        let (backend, peer) = (backend.ok_or(TransportError::Closed)?, &self.peers[slot.peer]);
        let (tag, left) = (Tag::of_fragments(message.mark), slot.local.bytes.len() - message.done);
        let (action, len) = match (slot.action, roster.limits.fragmenting) {
            (Action::Send { .. }, _) if peer.health.is_lost() => {
                return Err(TransportError::PeerLost);
            }
            (Action::Send { .. }, Some(cut)) => {
                let tag = roster.tags.pack(roster.rank, tag)? ^ peer.alias;
                (Action::Send { tag }, left.min(cut.len))
            }
            _ => {
                let tag = roster.tags.pack(slot.peer, tag)? ^ roster.salt();
                (Action::Receive { tag, ignore: 0 }, left)
            }
        };
        let mark = message.mark.next_fragment(len == left);
        let request = Request {
            action,
            peer: peer.address,
            local: &slot.local.part(message.done, len),
            mark: Some(Mark::Fragment(mark)),
            context: self.contexts.of(index),
        };
        // SAFETY: the slot stays posted, and so keeps the bytes and the context, until every
        // fragment has completed.
        let posted = unsafe { backend.post(&request)? };
        if let (Posted::Pending, Action::Send { .. }) = (posted, action) {
            (message.done, message.mark, message.has_more) = (message.done + len, mark, len < left);
        }
        Ok(posted)
    }

    #[cold]
    pub(super) fn retry_fragments(&mut self) {
        for _ in 0..self.fragments.refused.len() {
            let Some(index) = self.fragments.refused.pop_front() else { break };
            if let Some(message) = &mut self.fragments.messages[index.get()] {
                message.is_refused = false;
            }
            self.post_fragments(index);
        }
    }
}
