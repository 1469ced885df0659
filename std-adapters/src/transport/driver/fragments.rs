//! Sends a message in fragments where the provider would otherwise cut it up itself.
//!
//! `ofi_rxm` crashes a receiver whose peer goes in the middle of a message that it has cut up. So we
//! cut those, into messages of their own. The first has the user's tag, and the others a tag made
//! from the message's number. Each but the last carries that number as its completion data.
//!
//! The slot stays posted throughout, with one context for all its fragments: rxm keeps nothing there.

use std::collections::VecDeque;

use super::Driver;
use super::slots::{Posting, SlotIndex, State};
use crate::transport::backend::{Action, MessageNumber, Posted, Request};
use crate::transport::{Tag, TransportError};

/// A message of which the first fragment has been sent or received.
#[derive(Clone)]
struct Message {
    number: MessageNumber,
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
    next_number: MessageNumber,
}

impl Fragments {
    pub(super) fn grow_to(&mut self, slots: usize) {
        self.messages.resize(slots, None);
        self.refused.reserve(slots);
    }

    pub(super) fn take_number(&mut self) -> MessageNumber {
        self.next_number = self.next_number.next();
        self.next_number
    }

    #[inline]
    pub(super) fn has_refused(&self) -> bool {
        !self.refused.is_empty()
    }
}

impl Driver {
    fn begin_fragments(&mut self, index: SlotIndex, number: MessageNumber, done: usize) {
        self.slots[index].is_fragmented = true;
        self.fragments.messages[index.get()] = Some(Message {
            number,
            done,
            has_more: true,
            pending: 1,
            is_truncated: false,
            is_refused: false,
            error: None,
        });
    }

    /// Follows the first fragment of a send, which has `len` bytes, with the others.
    pub(super) fn send_fragments(&mut self, index: SlotIndex, number: MessageNumber, len: usize) {
        self.begin_fragments(index, number, len);
        self.post_fragments(index);
    }

    /// Takes the completion of one fragment.
    pub(super) fn on_fragment(
        &mut self,
        index: SlotIndex,
        result: Result<usize, TransportError>,
        continues: Option<MessageNumber>,
    ) {
        if let (Some(number), false) = (continues, self.slots[index].is_fragmented) {
            self.begin_fragments(index, number, 0);
            // It has matched, so it is too late to cancel it.
            if let State::Posted(posting) = &mut self.slots[index].state {
                *posting = Posting::Standing;
            }
        }
        let slot = &self.slots[index];
        let Some(message) = &mut self.fragments.messages[index.get()] else { return };
        message.pending = message.pending.saturating_sub(1);
        if slot.awaited_tag().is_some() {
            message.has_more = continues.is_some();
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
        self.on_result(index, message.error.or(truncation).map_or(Ok(message.done), Err));
    }

    fn post_fragment(
        &mut self,
        index: SlotIndex,
        message: &mut Message,
    ) -> Result<Posted, TransportError> {
        let (slot, roster) = (&self.slots[index], &self.roster);
        let backend = self.backend.as_mut().filter(|_| !self.is_closing);
        let (backend, peer) = (backend.ok_or(TransportError::Closed)?, &self.peers[slot.peer]);
        let (tag, left) =
            (Tag::of_fragments(message.number), slot.local.bytes.len() - message.done);
        let (action, len) = match (slot.action, roster.limits.fragmenting) {
            (Action::Send { .. }, _) if peer.health.is_lost() => {
                return Err(TransportError::PeerLost);
            }
            (Action::Send { .. }, Some(cut)) => {
                (Action::Send { tag: roster.tags.pack(roster.rank, tag)? }, left.min(cut.len))
            }
            _ => (Action::Receive { tag: roster.tags.pack(slot.peer, tag)? }, left),
        };
        let request = Request {
            action,
            peer: peer.address,
            local: &slot.local.part(message.done, len),
            may_inject: false,
            continues: (len < left).then_some(message.number),
            context: self.contexts.of(index),
        };
        // SAFETY: the slot stays posted, and so keeps the bytes and the context, until every
        // fragment has completed.
        let posted = unsafe { backend.post(&request)? };
        if let (Posted::Pending, Action::Send { .. }) = (posted, action) {
            (message.done, message.has_more) = (message.done + len, len < left);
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
