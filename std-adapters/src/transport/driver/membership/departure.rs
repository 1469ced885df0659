//! Ends a membership, from either side, and frees what was kept for it.

use std::time::Duration;

use super::PAUSE;
use super::guest::{Sink, Stage};
use crate::Rank;
use crate::transport::backend::{Action, Local};
use crate::transport::driver::Driver;
use crate::transport::driver::admission::Side;
use crate::transport::driver::slots::{Owner, Posting, Slot, State};
use crate::transport::record::Kind;
use crate::transport::{PeerEvent, Tags, TransportError};

/// A departure that takes more sweeps than this is looked at only in sweeps.
const PROMPT_SWEEPS: u32 = 2;

impl Driver {
    pub(super) fn note_bye(&mut self, rank: Rank) {
        self.note_left(rank);
        self.say_bye(rank);
    }

    pub(super) fn note_closed(&mut self, rank: Rank) {
        self.membership.guest(rank).is_dead = true;
        self.note_left(rank);
        // If it had left or been removed already, its long sends could not be recalled until now.
        self.watch(rank);
    }

    pub(in crate::transport::driver) fn note_death(&mut self, rank: Rank) {
        let guest = self.membership.guest(rank);
        if guest.stage != Stage::Left && !guest.is_removed() {
            tracing::warn!(peer = %rank, "lost a peer");
        }
        self.note_closed(rank);
    }

    fn note_left(&mut self, rank: Rank) {
        self.membership.attend_to(rank);
        let guest = self.membership.guest(rank);
        if std::mem::replace(&mut guest.stage, Stage::Left) == Stage::Left {
            return;
        }
        guest.silence = 0;
        guest.owed.remove(Kind::Hello);
        guest.owed.remove(Kind::Ping);
        if !guest.is_removed() {
            self.roster.directory.lock().note_left(rank, guest.address.incarnation);
            self.end_transfers(rank);
            self.wake_waiters(Some(rank));
            self.announce(PeerEvent::Left(rank));
        }
    }

    pub(super) fn say_bye(&mut self, rank: Rank) {
        let guest = self.membership.guest(rank);
        if !guest.has_said_bye && !matches!(guest.sending, Some((Kind::Bye, _))) {
            self.membership.owe(rank, Kind::Bye);
        }
    }

    pub(super) fn remove_peer(&mut self, rank: Rank) {
        let error = TransportError::NoSuchPeer(rank);
        self.roster.guests.remove(rank);
        let is_about_it = |event: &PeerEvent| matches!(*event, PeerEvent::Joined(peer) | PeerEvent::Left(peer) if peer == rank);
        self.membership.events.retain(|event| !is_about_it(event));
        self.wake_waiters(Some(rank));

        let guest = self.membership.guest(rank);
        (guest.sink, guest.cause, guest.silence) = (Some(Sink::Wanted), Some(error.clone()), 0);
        guest.owed.remove(Kind::Ping);
        // Sent late, it would end a membership that has begun since.
        guest.owed.remove(Kind::Hello);
        let has_heard_of_us = guest.has_sent || guest.echo.is_some();
        if !has_heard_of_us {
            (guest.stage, guest.sink) = (Stage::Left, Some(Sink::Finished));
        }
        // A refused record may have begun the provider's own handshake, which this sees through.
        if has_heard_of_us || guest.has_tried_sending {
            self.say_bye(rank);
        }
        self.membership.attend_to(rank);

        self.end_transfers(rank);
        for index in self.slots.select(|slot| slot.peer == rank) {
            if matches!(self.slots[index].state, State::Waiting) {
                self.complete(index, Err(error.clone()));
            }
        }
        self.drop_saved_messages(rank);
        self.cancel_transfers(rank);
        let address = self.peers[rank].address;
        if let Some(backend) = self.backend.as_mut().filter(|_| !address.is_none()) {
            backend.abandon_transfers(address);
        }
    }

    fn drop_saved_messages(&mut self, rank: Rank) {
        for index in self.slots.select(|slot| slot.peer == rank) {
            if matches!(self.slots[index].state, State::Saved(_)) {
                self.discard(index);
            }
        }
    }

    /// Takes a removed peer one step towards being forgotten, and says when to take the next.
    pub(super) fn depart(&mut self, rank: Rank) -> Option<Duration> {
        let guest = self.membership.guest(rank);
        let (has_left, is_prompt) = (guest.stage == Stage::Left, guest.silence < PROMPT_SWEEPS);
        match guest.sink? {
            Sink::Wanted if has_left && self.roster.limits.parting.is_hazardous => {
                guest.sink = Some(Sink::Finished);
            }
            Sink::Wanted => return self.post_sink(rank),
            Sink::Posted(index) => {
                if has_left {
                    self.cancel(index);
                }
                return None;
            }
            Sink::Finished => {}
        }
        if guest.next_owed().is_some() {
            return None;
        }
        self.drop_saved_messages(rank);
        let is_over = |slot: &Slot| matches!(slot.state, State::Free | State::Complete(_));
        if self.slots.any(|slot| slot.peer == rank && !is_over(slot)) {
            return is_prompt.then_some(PAUSE);
        }
        self.forget(rank);
        None
    }

    fn post_sink(&mut self, rank: Rank) -> Option<Duration> {
        if !self.queues[Side::Receive as usize].has_room() {
            return Some(PAUSE);
        }
        let (tag, ignore) = self.roster.tags.pattern(Some(rank), Tags::ANY).ok()?;
        // A receive that the removal ended may have left fragments, whose tags are internal.
        let fragments =
            self.roster.limits.fragmenting.map_or(0, |_| self.roster.tags.internal_bit());
        let action = Action::Receive { tag: tag | fragments, ignore: ignore | fragments };
        let index = self.claim(Owner::Sink, rank, action, Local::NONE);
        self.membership.guest(rank).sink = Some(Sink::Posted(index));
        if !self.post(index, Posting::Standing) {
            self.slots.release(index);
            self.membership.guest(rank).sink = Some(Sink::Wanted);
            return Some(PAUSE);
        }
        // The provider has one poll in which to match it, before it may be cancelled.
        self.membership.attend_to(rank);
        None
    }

    pub(super) fn on_sink_result(&mut self, rank: Rank, result: &Result<usize, TransportError>) {
        use TransportError::{Cancelled, PeerLost, Truncated};
        let guest = self.membership.guest(rank);
        let is_finished = *result == Err(Cancelled) && guest.stage == Stage::Left;
        guest.sink = Some(if is_finished { Sink::Finished } else { Sink::Wanted });
        // Any other error might come again at once, so that waits for the next sweep.
        if matches!(result, Ok(_) | Err(Cancelled | PeerLost | Truncated { .. })) {
            self.membership.attend_to(rank);
        }
    }

    fn forget(&mut self, rank: Rank) {
        let Some(guest) = self.membership.guests.remove(&rank) else { return };
        if let Some(key) = guest.echo.map(|alias| (guest.address.incarnation, alias))
            && self.membership.by_offer.get(&key) == Some(&rank)
        {
            self.membership.by_offer.remove(&key);
        }
        if guest.is_busy {
            self.membership.busy.retain(|&other| other != rank);
        }
        self.queues.iter_mut().for_each(|queue| queue.backlog.retain(|&other| other != rank));
        self.watchlist.forget(rank);
        let address = self.peers.remove(rank).filter(|address| !address.is_none());
        if let Some((backend, address)) = self.backend.as_mut().zip(address) {
            backend.remove_peer(address, guest.is_dead);
        }
        self.roster.directory.lock().release(rank);
    }
}
