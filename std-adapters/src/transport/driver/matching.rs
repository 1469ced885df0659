//! Keeps the messages of one source and tag in order, and none lost, when receives end early.
//!
//! The provider matches the oldest posted receive, and cannot take a match back. So the receives of
//! one tag form a line, and the message nearest its front goes to the first receive that is still
//! wanted. A stopped receive that turns out to have a message *saves* it, in its own place in the
//! line. The next receive is then cancelled and takes the saved message, or, if it has matched one
//! too, saves its own in turn. The ops do the copying, and the line waits for them.

use std::iter::successors;

use super::list::{Links, List};
use super::slots::{Owner, Posting, Slot, SlotIndex, Slots, State};
use super::{Claim, Driver};
use crate::transport::TransportError;
use crate::transport::message_copy::Message;

const BUCKET_BITS: u32 = 10;

/// What a receive gets when it asks for a saved message.
pub(in crate::transport) enum Taking {
    Taken(Message),
    /// Its buffer holds a later message of this length, which it must copy out first.
    Occupied(Claim, usize),
    /// None is due to it.
    NotDue(Claim),
}

/// Every line, in a hash table of lists. A list holds the lines of all the tags that hash to it.
pub(super) struct Lines {
    buckets: Box<[List]>,
    pub(super) links: Links,
}

/// Fibonacci hashing, which spreads both the tag's number and the source rank above it.
#[inline]
fn bucket_of(tag: u64) -> usize {
    (tag.wrapping_mul(0x9E37_79B9_7F4A_7C15) >> (u64::BITS - BUCKET_BITS)) as usize
}

impl Lines {
    pub(super) fn new() -> Self {
        Self { buckets: vec![List::default(); 1 << BUCKET_BITS].into(), links: Links::default() }
    }

    #[inline]
    fn first(&self, slots: &Slots, tag: u64) -> Option<SlotIndex> {
        successors(self.buckets[bucket_of(tag)].first(), |&each| self.links.next(each))
            .find(|&each| slots[each].awaited_tag() == Some(tag))
    }

    /// The rest of the line in front of `index`, nearest first.
    #[inline]
    fn ahead(&self, slots: &Slots, index: SlotIndex) -> impl Iterator<Item = SlotIndex> {
        successors(self.links.previous(index), |&each| self.links.previous(each))
            .filter(move |&each| slots[each].awaited_tag() == slots[index].awaited_tag())
    }

    #[inline]
    fn behind(&self, slots: &Slots, index: SlotIndex) -> impl Iterator<Item = SlotIndex> {
        successors(self.links.next(index), |&each| self.links.next(each))
            .filter(move |&each| slots[each].awaited_tag() == slots[index].awaited_tag())
    }
}

impl Driver {
    /// Puts a new receive at the back of its line, and posts it if the line allows.
    #[inline]
    pub(super) fn start_receive(&mut self, index: SlotIndex, tag: u64) {
        self.lines.links.push_back(&mut self.lines.buckets[bucket_of(tag)], index);
        if self.may_be_posted(index, tag) {
            self.post_or_enqueue(index);
            if self.fifos.is_listed(index) {
                self.peeking.hurry();
            }
        } else {
            self.serve_line(tag);
        }
    }

    /// A receive is posted only behind others that stand posted, so that the provider's order is the
    /// line's. It is not posted while a message is saved or being saved, or the copying might never
    /// catch up.
    #[inline]
    pub(super) fn may_be_posted(&self, index: SlotIndex, tag: u64) -> bool {
        let Some(ahead) = self.lines.ahead(&self.slots, index).next() else { return true };
        let ahead = &self.slots[ahead];
        let first = self.lines.first(&self.slots, tag).map(|first| &self.slots[first]);
        let is_passed_on = |slot: &Slot| {
            matches!(slot.state, State::Landed(_) | State::Saved(_)) && !slot.is_wanted()
        };
        ahead.is_wanted()
            && self.slots[index].owner != Owner::Discard
            && matches!(ahead.state, State::Posted(Posting::Standing) | State::Landed(_))
            && !first.is_some_and(is_passed_on)
    }

    #[inline]
    pub(super) fn is_first_in_line(&self, index: SlotIndex) -> bool {
        self.lines.ahead(&self.slots, index).next().is_none()
    }

    pub(super) fn line_len(&self, tag: u64) -> usize {
        let first = self.lines.first(&self.slots, tag);
        first.map_or(0, |first| 1 + self.lines.behind(&self.slots, first).count())
    }

    /// Lets the receive behind one that has just been posted follow it.
    pub(super) fn enqueue_next_receive(&mut self, index: SlotIndex) {
        let next = self.lines.behind(&self.slots, index).next();
        if let Some((next, tag)) = next.zip(self.slots[index].awaited_tag())
            && matches!(self.slots[next].state, State::Waiting)
            && self.may_be_posted(next, tag)
        {
            self.enqueue(next);
        }
    }

    /// Takes a receive out of its line. Any other transfer is in none.
    #[inline]
    pub(super) fn leave_line(&mut self, index: SlotIndex) {
        if let Some(tag) = self.slots[index].awaited_tag() {
            let is_wildcard = self.slots[index].is_wildcard();
            let ahead = is_wildcard.then(|| self.lines.ahead(&self.slots, index).next()).flatten();
            self.lines.links.remove(&mut self.lines.buckets[bucket_of(tag)], index);
            self.serve_line(tag);
            // The first of a line of wildcards may wait for ever, so the rest cannot rely on its turn.
            ahead.into_iter().for_each(|ahead| self.enqueue_next_receive(ahead));
        }
    }

    pub(super) fn serve_line_of(&mut self, index: SlotIndex) {
        if let Some(tag) = self.slots[index].awaited_tag() {
            self.serve_line(tag);
        }
    }

    /// Does what the front of a line needs. Call it whenever that may have changed.
    #[inline]
    fn serve_line(&mut self, tag: u64) {
        if let Some(first) = self.lines.first(&self.slots, tag) {
            self.serve_front(first, tag);
        }
    }

    fn serve_front(&mut self, mut first: SlotIndex, tag: u64) {
        // A loop, since `complete` would come back here for each receive of a long line.
        while matches!(self.slots[first].state, State::Waiting) && self.slots[first].is_in_vain {
            self.lines.links.remove(&mut self.lines.buckets[bucket_of(tag)], first);
            self.dequeue(first);
            let loss = self.membership.loss(self.slots[first].peer);
            self.slots[first].state = State::Complete(Err(loss));
            self.slots.wake(first);
            if self.slots[first].owner == Owner::Discard {
                self.slots.release(first);
            }
            let Some(next) = self.lines.first(&self.slots, tag) else { return };
            first = next;
        }
        match self.slots[first].state {
            State::Waiting => self.enqueue(first),
            State::Landed(_) => self.wake_landed(first),
            State::Saved(_) => match self.taker_of(first) {
                Some(taker) if self.slots[taker].is_with_provider() => self.cancel(taker),
                Some(taker) if self.slots[taker].owner == Owner::Discard => {
                    self.lines.links.remove(&mut self.lines.buckets[bucket_of(tag)], first);
                    self.slots.release(first);
                    self.discard(taker);
                }
                Some(taker) => _ = self.slots.wake(taker),
                None => self.wildcards.note_offer(),
            },
            _ => {}
        }
    }

    /// The receive that is to get a saved message.
    pub(super) fn taker_of(&self, saved: SlotIndex) -> Option<SlotIndex> {
        self.lines.behind(&self.slots, saved).find(|&at| self.slots[at].awaits_a_message())
    }

    /// Puts a receive that has just got a message behind those of its line that had one before.
    pub(super) fn join_line_after_arrivals(&mut self, index: SlotIndex, tag: u64) {
        self.join_line_after(index, tag, |driver, at| {
            matches!(driver.slots[at].state, State::Landed(_) | State::Saved(_))
        });
    }

    /// Puts a receive in front of the first of its line that is not to stay ahead.
    fn join_line_after(
        &mut self,
        index: SlotIndex,
        tag: u64,
        stays_ahead: impl Fn(&Self, SlotIndex) -> bool,
    ) {
        let first = self.lines.first(&self.slots, tag);
        let rest = first.into_iter().flat_map(|first| self.lines.behind(&self.slots, first));
        let last = first.into_iter().chain(rest).take_while(|&at| stays_ahead(self, at)).last();
        let line = &mut self.lines.buckets[bucket_of(tag)];
        match last {
            Some(last) => self.lines.links.insert_after(line, last, index),
            None => self.lines.links.push_front(line, index),
        }
    }

    /// Wakes a receive that has a message, and those right behind it that were waiting for that.
    #[inline]
    fn wake_landed(&mut self, index: SlotIndex) {
        let mut next = Some(index);
        while let Some(index) = next
            && matches!(self.slots[index].state, State::Landed(_))
            && self.slots.wake(index)
        {
            next = self.lines.behind(&self.slots, index).next();
        }
    }

    /// Records that a receive has a message in its buffer.
    #[inline(always)]
    pub(super) fn land(&mut self, index: SlotIndex, tag: u64, len: Result<usize, TransportError>) {
        self.peers[self.slots[index].peer].is_heard = true;
        match self.slots[index].owner {
            Owner::Op(_) | Owner::StoppedOp(_) => {}
            Owner::Record => return self.complete(index, len),
            _ => return self.discard(index),
        }
        // One that was given up for stuck has left its line, and matched before all who are in it.
        self.lines.links.push_front(&mut self.lines.buckets[bucket_of(tag)], index);
        self.slots[index].set_state(State::Landed(len));
        self.wake_landed(index);
    }

    /// Puts a receive that the provider has cancelled, but that is still wanted, back on our side.
    pub(super) fn take_back(&mut self, index: SlotIndex, tag: u64) {
        let slot = &mut self.slots[index];
        (slot.state, slot.is_in_vain) = (State::Waiting, self.peers[slot.peer].health.is_lost());
        if !self.lines.links.is_listed(index) {
            // A wildcard left its line when it was cancelled.
            self.join_line_after(index, tag, |driver, at| driver.wildcards.is_older(at, index));
        }
        self.serve_line(tag);
        let ahead = self.lines.ahead(&self.slots, index).next();
        ahead.into_iter().for_each(|ahead| self.enqueue_next_receive(ahead));
    }

    /// Whether the message in this receive's buffer is the one that it should get: every receive
    /// ahead of it has one too, which will be in its outcome even if it is stopped.
    #[inline]
    pub(super) fn keeps_its_message(&self, index: SlotIndex) -> bool {
        self.lines.ahead(&self.slots, index).all(|ahead| {
            self.slots[ahead].is_wanted()
                && matches!(self.slots[ahead].state, State::Landed(Ok(1..)))
        })
    }

    /// The saved message at the front of the line, if this receive is the next that is wanted.
    #[cold]
    pub(super) fn saved_for(&self, index: SlotIndex) -> Option<SlotIndex> {
        let mut front = None;
        for ahead in self.lines.ahead(&self.slots, index) {
            if self.slots[ahead].is_wanted() {
                return None;
            }
            front = Some(ahead);
        }
        front.filter(|&front| matches!(self.slots[front].state, State::Saved(_)))
    }

    /// Gives a receive that the provider does not have the saved message that is due to it. `own` is
    /// its copy of the message in its buffer, if it has made one, which is saved in turn.
    #[cold]
    pub(in crate::transport) fn take_saved(
        &mut self,
        claim: Claim,
        own: Option<Message>,
    ) -> Taking {
        let (index, slot) = (claim.slot, &self.slots[claim.slot]);
        let (Some(front), Some(tag)) = (self.saved_for(index), slot.awaited_tag()) else {
            return Taking::NotDue(claim);
        };
        let own = match (&slot.state, own) {
            (State::Waiting, _) => None,
            (State::Landed(_), Some(own)) => Some(own),
            (&State::Landed(Ok(len @ 1..)), None) => return Taking::Occupied(claim, len),
            (State::Landed(empty), None) => Some(empty.clone().map(|_| Vec::new())),
            _ => return Taking::NotDue(claim),
        };
        let capacity = slot.local.bytes.len();
        self.lines.links.remove(&mut self.lines.buckets[bucket_of(tag)], front);
        let State::Saved(message) = self.slots.release(front) else {
            unreachable!("`saved_for` gives only a saved message")
        };
        match own {
            Some(own) => self.save(claim, own),
            None => self.discard(index),
        }
        Taking::Taken(match message {
            Ok(bytes) if bytes.len() > capacity => Err(TransportError::Truncated { capacity }),
            message => message,
        })
    }

    /// Keeps the message that has landed in a receive's buffer, in that receive's place.
    #[cold]
    pub(in crate::transport) fn save(&mut self, claim: Claim, message: Message) {
        let slot = &mut self.slots[claim.slot];
        (slot.state, slot.owner) = (State::Saved(message), Owner::Endpoint);
        self.note_saved(claim.slot);
        self.serve_line_of(claim.slot);
    }
}
