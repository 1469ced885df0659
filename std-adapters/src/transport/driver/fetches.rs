//! The receiver's half of our own rendezvous: it reads a long message, and acknowledges it.
//!
//! The receive stays posted throughout, and lends its context to the read and the acknowledgement.

use std::collections::VecDeque;

use super::Driver;
use super::slots::SlotIndex;
use crate::transport::TransportError;
use crate::transport::backend::{Action, Mark, Posted, ReadyToSend, Remote, Request};

/// A receive that has matched a [`ReadyToSend`].
#[derive(Clone, Copy)]
struct Fetch {
    ready: ReadyToSend,
    step: Step,
    /// Whether it has its entry of the transmit queue, which serves both steps.
    is_admitted: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Step {
    Read,
    Acknowledge,
    /// Acknowledges a removed peer's message unread, so that its send ends.
    Decline,
}

#[derive(Default)]
pub(super) struct Fetches {
    /// By slot.
    all: Vec<Option<Fetch>>,
    /// The slots whose step the provider does not have yet.
    waiting: VecDeque<SlotIndex>,
}

impl Fetches {
    pub(super) fn grow_to(&mut self, slots: usize) {
        self.all.resize(slots, None);
        self.waiting.reserve(slots);
    }

    pub(super) fn contains(&self, index: SlotIndex) -> bool {
        self.all[index.get()].is_some()
    }

    #[inline]
    pub(super) fn has_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }
}

impl Driver {
    pub(super) fn begin_fetch(&mut self, index: SlotIndex, ready: ReadyToSend) {
        self.await_the_rest(index);
        let has_room = !self.slots[index].local.bytes.is_empty();
        let step = if has_room { Step::Read } else { Step::Acknowledge };
        self.advance_fetch(index, Fetch { ready, step, is_admitted: false });
    }

    /// Takes the completion of a read or an acknowledgement.
    pub(super) fn on_fetch_step(&mut self, index: SlotIndex, error: Option<TransportError>) {
        let Some(fetch) = self.fetches.all[index.get()] else { return };
        self.note_sign_of_life(self.slots[index].peer);
        match (fetch.step, error) {
            (Step::Read, None) => {
                self.advance_fetch(index, Fetch { step: Step::Acknowledge, ..fetch });
            }
            (_, error) => self.end_fetch(index, fetch, error),
        }
    }

    #[cold]
    pub(super) fn retry_fetches(&mut self) {
        for _ in 0..self.fetches.waiting.len() {
            let Some(index) = self.fetches.waiting.pop_front() else { break };
            if let Some(fetch) = self.fetches.all[index.get()] {
                self.advance_fetch(index, fetch);
            }
        }
    }

    fn advance_fetch(&mut self, index: SlotIndex, mut fetch: Fetch) {
        let rank = self.slots[index].peer;
        if fetch.step == Step::Read && self.roster.contact(rank).is_err() {
            fetch.step = Step::Decline;
        }
        // A peer that has left may be there still, and waiting, so it gets one try.
        let is_last_try = self.is_closing || self.peers[rank].health.is_lost();
        fetch.is_admitted = fetch.is_admitted || self.admit_fetch(rank);
        let is_due = fetch.is_admitted && self.transmit_share(rank).is_due();
        let posted =
            if is_due || is_last_try { self.post_step(index, fetch) } else { Ok(Posted::Again) };
        self.fetches.all[index.get()] = Some(fetch);
        match posted {
            Ok(Posted::Again) if is_last_try => {
                self.end_fetch(index, fetch, Some(TransportError::PeerLost));
            }
            Ok(Posted::Again) => {
                if is_due {
                    self.transmit_share(rank).note_refusal();
                }
                self.fetches.waiting.push_back(index);
            }
            Ok(_) => self.transmit_share(rank).refusal = None,
            Err(error) => self.end_fetch(index, fetch, Some(error)),
        }
    }

    fn post_step(&mut self, index: SlotIndex, fetch: Fetch) -> Result<Posted, TransportError> {
        let slot = &self.slots[index];
        let backend = self.backend.as_mut().ok_or(TransportError::Closed)?;
        let peer = self.peers[slot.peer].address;
        let (action, len, mark) = match fetch.step {
            // A successor on its port would refuse the key, and drop the connection that they share.
            _ if peer.is_none() || self.membership.is_dead(slot.peer) => {
                return Err(TransportError::PeerLost);
            }
            Step::Read if self.is_closing => return Err(TransportError::Closed),
            Step::Read => {
                let key = fetch.ready.key(self.roster.contact(slot.peer)?.domain);
                let len = fetch.ready.len().min(slot.local.bytes.len());
                (Action::Read(Remote { address: 0, key, segments: None }), len, None)
            }
            Step::Acknowledge | Step::Decline => {
                let tag = ReadyToSend::ACKNOWLEDGEMENT_TAG;
                (Action::Send { tag }, 0, Some(Mark::Ready(fetch.ready)))
            }
        };
        let (local, context) = (&slot.local.part(0, len), self.contexts.of(index));
        // SAFETY: the slot stays posted, and so keeps the bytes and the context, until this step has
        // completed.
        unsafe { backend.post(&Request { action, peer, local, mark, context }) }
    }

    /// `error` is that of the last step. Once the bytes are here, it is only the sender's concern.
    fn end_fetch(&mut self, index: SlotIndex, fetch: Fetch, error: Option<TransportError>) {
        self.fetches.all[index.get()] = None;
        let slot = &mut self.slots[index];
        slot.is_fragmented = false;
        let (rank, capacity) = (slot.peer, slot.local.bytes.len());
        if fetch.is_admitted {
            self.return_fetch_entry(rank);
        }
        let result = match error.filter(|_| fetch.step == Step::Read) {
            Some(_) if self.is_closing => Err(TransportError::Closed),
            // Whatever the error, a receive from anyone must go on to another message.
            Some(_) if self.peers[rank].health.is_lost() => Err(TransportError::PeerLost),
            Some(error) => Err(error),
            None if fetch.step == Step::Decline => Err(TransportError::PeerLost),
            None if fetch.ready.len() > capacity => Err(TransportError::Truncated { capacity }),
            None => Ok(fetch.ready.len()),
        };
        self.on_result(index, result);
    }
}
