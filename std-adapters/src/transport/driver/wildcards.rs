//! Receives that match more than one source or tag.
//!
//! One counts against the endpoint's own share, and waits in the line of its pattern. As soon as it
//! has a message it becomes an ordinary receive of that source and tag, and moves to their line. So
//! lines keep its message if it ends early, and a slow sender holds up no other.

use super::slots::{Owner, Posting, SlotIndex, State};
use super::{Claim, Driver};
use crate::Rank;
use crate::transport::backend::{Action, Mark};
use crate::transport::{Tag, TransportError};

#[derive(Default)]
pub(super) struct Wildcards {
    /// By slot, the tag of the message that it has matched.
    matched: Vec<u64>,
    /// By slot, how many wildcards had started before it.
    serials: Vec<u64>,
    started: u64,
    /// Every slot that holds a saved message, oldest first, and some that no longer do.
    saved: Vec<SlotIndex>,
    /// Whether a saved message may have no other taker.
    has_offers: bool,
}

impl Wildcards {
    pub(super) fn grow_to(&mut self, slots: usize) {
        self.matched.resize(slots, 0);
        self.serials.resize(slots, 0);
    }

    #[inline]
    pub(super) fn has_offers(&self) -> bool {
        self.has_offers
    }

    pub(super) fn is_older(&self, one: SlotIndex, other: SlotIndex) -> bool {
        self.serials[one.get()] < self.serials[other.get()]
    }

    /// Has saved messages offered to wildcards in the next poll.
    pub(super) fn note_offer(&mut self) {
        self.has_offers = self.started > 0 && !self.saved.is_empty();
    }
}

impl Driver {
    /// The source and tag of a receive, unless it is a wildcard that has no message yet.
    pub(in crate::transport) fn envelope(&self, claim: &Claim) -> Option<(Rank, Tag)> {
        match self.slots[claim.slot].action {
            Action::Receive { tag, ignore: 0 } => Some(self.roster.tags.unpack(tag)),
            _ => None,
        }
    }

    pub(super) fn start_wildcard(&mut self, index: SlotIndex, pattern: u64) {
        self.wildcards.serials[index.get()] = self.wildcards.started;
        self.wildcards.started += 1;
        let is_for_it = |&saved: &SlotIndex| self.is_offered_to(saved, index);
        match self.wildcards.saved.iter().copied().find(is_for_it) {
            Some(saved) => self.accept_offer(saved, index),
            None => self.start_receive(index, pattern),
        }
    }

    pub(super) fn note_saved(&mut self, index: SlotIndex) {
        let is_saved = |at: SlotIndex| matches!(self.slots[at].state, State::Saved(_));
        self.wildcards.saved.retain(|&at| at != index && is_saved(at));
        self.wildcards.saved.push(index);
    }

    fn is_offered_to(&self, saved: SlotIndex, wildcard: SlotIndex) -> bool {
        let (message, receive) = (&self.slots[saved], &self.slots[wildcard]);
        let (State::Saved(_), Some(sent), Action::Receive { tag, ignore: ignore @ 1.. }) =
            (&message.state, message.awaited_tag(), receive.action)
        else {
            return false;
        };
        sent | ignore == tag | ignore
            && receive.is_wanted()
            // A stopped receive can save a message after its sender has been removed.
            && self.roster.contact(self.roster.tags.unpack(sent).0).is_ok()
            && self.is_first_in_line(saved)
            && self.taker_of(saved).is_none()
    }

    /// Makes a wildcard that the provider does not have the taker of a saved message.
    fn accept_offer(&mut self, saved: SlotIndex, index: SlotIndex) {
        let Some(tag) = self.slots[saved].awaited_tag() else { return };
        self.dequeue(index);
        self.narrow(index, self.slots[saved].peer, tag);
        self.start_receive(index, tag);
    }

    fn narrow(&mut self, index: SlotIndex, peer: Rank, tag: u64) {
        self.leave_line(index);
        let slot = &mut self.slots[index];
        (slot.peer, slot.action) = (peer, Action::Receive { tag, ignore: 0 });
    }

    /// Finds a wildcard for each saved message that has no taker. Posted ones are taken back first.
    #[cold]
    pub(super) fn offer_saved(&mut self) {
        self.wildcards.has_offers = false;
        let is_saved = |&at: &SlotIndex| matches!(self.slots[at].state, State::Saved(_));
        self.wildcards.saved.retain(is_saved);
        for saved in self.wildcards.saved.clone() {
            let mut takers = self.slots.select(|slot| slot.is_wildcard() && !slot.is_fragmented);
            takers.retain(|&index| self.is_offered_to(saved, index));
            takers.sort_by_key(|index| self.wildcards.serials[index.get()]);
            let is_waiting =
                |&&index: &&SlotIndex| matches!(self.slots[index].state, State::Waiting);
            match takers.iter().find(is_waiting) {
                Some(&index) => self.accept_offer(saved, index),
                // Any one of them may have matched a message that is slow to arrive.
                None => takers.into_iter().for_each(|index| self.cancel(index)),
            }
        }
    }

    /// Takes a wildcard's first completion, whose `tag` is as it was on the wire.
    pub(super) fn on_wildcard_match(
        &mut self,
        index: SlotIndex,
        result: Result<usize, TransportError>,
        (tag, mark): (u64, Option<Mark>),
    ) {
        let tag = tag ^ self.roster.salt();
        self.wildcards.matched[index.get()] = tag;
        let (source, _) = self.roster.tags.unpack(tag);
        let action = self.slots[index].action;
        // The sink of a removed peer takes each of its fragments as a message.
        let is_unwanted =
            || matches!(mark, Some(Mark::Fragment(_))) && self.roster.contact(source).is_err();
        if mark.is_none() || is_unwanted() {
            self.on_result(index, result);
        } else if self.peers.contains(source) || self.check_peer(source, action).is_ok() {
            // The rest of the message comes from that peer alone.
            self.share_of(index).used -= 1;
            self.slots[index].peer = source;
            self.share_of(index).used += 1;
            self.on_part(index, result, mark);
        } else {
            self.on_result(index, Err(TransportError::Interrupted));
        }
    }

    /// Takes the result of a wildcard that the provider has finished with. Its op starts again after
    /// `Interrupted`.
    pub(super) fn on_wildcard_result(
        &mut self,
        index: SlotIndex,
        result: Result<usize, TransportError>,
    ) {
        use TransportError::{Cancelled, Interrupted, PeerLost, Provider, Truncated};
        let slot = &mut self.slots[index];
        let was_cancelled = matches!(slot.state, State::Posted(Posting::Cancelling));
        let result = match result {
            _ if slot.owner == Owner::Sink => return self.complete(index, result),
            Ok(len) => Ok(len),
            Err(Truncated { .. }) => Err(Truncated { capacity: slot.local.bytes.len() }),
            Err(Cancelled) if was_cancelled || self.is_closing => {
                self.on_failure(index, Cancelled);
                return self.wildcards.note_offer();
            }
            Err(error @ (Cancelled | Interrupted | PeerLost | Provider(_))) => {
                tracing::warn!(%error, "a message broke off; its receive waits for another");
                slot.is_spent = self.roster.limits.repeats_errors;
                return self.complete(index, Err(Interrupted));
            }
            Err(error) => return self.complete(index, Err(error)),
        };
        let tag = self.wildcards.matched[index.get()];
        let (source, _) = self.roster.tags.unpack(tag);
        if self.roster.contact(source).is_err() {
            tracing::debug!(%source, "dropped a message whose sender is not a peer");
            return self.complete(index, Err(Interrupted));
        }
        // A rank of a fixed job is entered only once there is a transfer for it.
        let peer = if self.peers.contains(source) { source } else { self.roster.rank };
        self.narrow(index, peer, tag);
        self.join_line_after_arrivals(index, tag);
        self.land(index, tag, result);
    }
}
