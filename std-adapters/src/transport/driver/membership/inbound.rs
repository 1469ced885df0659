//! Receives membership records, and acts on them.

use std::time::Instant;

use super::guest::{FlushSerial, Guest, Sink, Stage};
use super::{PAUSE, RecordBuffer};
use crate::Rank;
use crate::transport::address::OpenAddress;
use crate::transport::backend::{Action, Starter};
use crate::transport::driver::Driver;
use crate::transport::driver::health::Health;
use crate::transport::driver::slots::{Owner, Posting};
use crate::transport::record::{self, Alias, Kind, Record};
use crate::transport::{PeerEvent, TransportError};

/// The one receive for records, which so are handled in the order of their arrival.
pub(super) struct Inbox {
    /// `None` once it has been leaked.
    buffer: Option<RecordBuffer>,
    state: InboxState,
}

enum InboxState {
    Empty,
    Posted,
    Full(Result<usize, TransportError>),
}

impl Inbox {
    pub(super) fn new(buffer: RecordBuffer) -> Self {
        Self { buffer: Some(buffer), state: InboxState::Empty }
    }

    pub(super) fn leak_if_posted(&mut self) {
        std::mem::forget(self.buffer.take_if(|_| matches!(self.state, InboxState::Posted)));
    }
}

impl Driver {
    pub(super) fn on_inbox_result(&mut self, result: Result<usize, TransportError>) {
        if let Some(inbox) = &mut self.membership.inbox {
            inbox.state = InboxState::Full(result);
            self.membership.is_urgent = true;
        }
    }

    /// Handles the record that has come, if any, and receives the next.
    pub(super) fn serve_inbox(&mut self, now: Instant) {
        let Some(Inbox { buffer: Some(buffer), state }) = &mut self.membership.inbox else {
            return;
        };
        let local = buffer.first(record::MAX_LEN, &*self.roster.domain);
        match std::mem::replace(state, InboxState::Posted) {
            InboxState::Posted => return,
            InboxState::Empty => {}
            InboxState::Full(Ok(len)) => {
                let bytes = buffer.0[..len].to_vec();
                if let Err(fault) = Record::decode(&bytes).and_then(|it| self.on_record(&it)) {
                    tracing::warn!("ignored a membership record that {fault}");
                }
            }
            InboxState::Full(Err(error)) => {
                tracing::warn!(%error, "cannot receive a membership record");
                // Only a record that was too long is sure not to fail again.
                if !matches!(error, TransportError::Truncated { .. }) {
                    return self.retry_inbox(now);
                }
            }
        }
        let own = self.roster.rank;
        let action =
            Action::Receive { tag: self.roster.record_tag() ^ self.roster.salt(), ignore: 0 };
        if self.check_peer(own, action).is_err() {
            return self.retry_inbox(now);
        }
        let index = self.claim(Owner::Record, own, action, local);
        if !self.post(index, Posting::Standing) {
            self.slots.release(index);
            self.retry_inbox(now);
        }
    }

    fn retry_inbox(&mut self, now: Instant) {
        self.membership.inbox.iter_mut().for_each(|inbox| inbox.state = InboxState::Empty);
        self.membership.retry_at(now + PAUSE);
    }

    fn on_record(&mut self, record: &Record<'_>) -> Result<(), &'static str> {
        let Some(identity) = &self.roster.identity else { return Ok(()) };
        let address = record.sender(identity)?;
        if record.offer.is_some_and(|offer| !self.roster.tags.has_source(offer.0.get())) {
            return Err("offers an alias that does not fit in a tag");
        }
        let is_for_us = record.to == identity.incarnation;
        self.catch_up();
        let known = is_for_us.then(|| self.membership_of(record)).flatten();
        match (known, address) {
            (Some(rank), _) => self.on_record_from(rank, record),
            (None, Some(address)) if is_for_us && record.kind == Kind::Hello => {
                self.on_hello(address, record);
            }
            (None, Some(address)) => self.refuse(address, record),
            (None, None) => {}
        }
        Ok(())
    }

    fn membership_of(&self, record: &Record<'_>) -> Option<Rank> {
        let by_offer = |offer| self.membership.by_offer.get(&(record.from, offer)).copied();
        let Some(echo) = record.echo else { return by_offer(record.offer?) };
        let rank = self.roster.rank_of(echo);
        let guest = self.membership.guests.get(&rank)?;
        let agrees = guest.echo.zip(record.offer).is_none_or(|(known, offer)| known == offer);
        (guest.address.incarnation == record.from && guest.offer == Some(echo) && agrees)
            .then_some(rank)
    }

    /// Starts a membership, or completes one that both sides have started at once.
    fn on_hello(&mut self, address: OpenAddress, record: &Record<'_>) {
        let directory = &self.roster.directory;
        let mut listing = directory.lock();
        // With the same lock, or an `add_peer` in between would give the peer a second rank.
        let changes = directory.take_changes(&mut listing);
        let current = listing.rank_of(address.incarnation);
        let added = current.map_or_else(|| listing.add(&address), Ok);
        drop(listing);
        self.apply(changes);
        let Ok(rank) = added else { return self.refuse(address, record) };
        if current.is_none() {
            self.enter_peer(rank, address, Starter::Peer);
        } else if self.membership.guest(rank).stage != Stage::Greeting {
            // It has started afresh, so its `Bye` was lost.
            self.note_bye(rank);
            return self.on_hello(address, record);
        }
        self.on_record_from(rank, record);
    }

    fn on_record_from(&mut self, rank: Rank, record: &Record<'_>) {
        let guest = self.membership.guest(rank);
        guest.silence = 0;
        if let (None, Some(alias)) = (guest.echo, record.offer) {
            guest.echo = Some(alias);
            self.membership.by_offer.insert((record.from, alias), rank);
            if !matches!(record.kind, Kind::Bye | Kind::Closed) {
                self.note_joined(rank, alias);
            }
        }
        let (guest, serial) = (self.membership.guest(rank), FlushSerial(record.serial));
        match record.kind {
            Kind::Hello | Kind::Ping if guest.is_removed() || guest.stage == Stage::Left => {
                // It may have been taken for dead, or have missed our first.
                guest.is_dead &= self.peers[rank].address.is_none();
                self.membership.owe(rank, Kind::Bye);
            }
            Kind::Hello => self.membership.owe(rank, Kind::Welcome),
            Kind::Welcome => {}
            Kind::Ping => {
                guest.pinged = serial;
                self.membership.owe(rank, Kind::Pong);
            }
            Kind::Pong => {
                guest.answered = serial.clamp(guest.answered, guest.asked);
                self.wake_waiters(Some(rank));
            }
            Kind::Bye => self.note_bye(rank),
            Kind::Closed => self.note_closed(rank),
        }
    }

    fn note_joined(&mut self, rank: Rank, alias: Alias) {
        let guest = self.membership.guest(rank);
        if guest.stage != Stage::Greeting {
            return;
        }
        guest.stage = Stage::Joined;
        if !guest.is_removed() {
            self.peers[rank].alias = self.roster.tags.source_bits(alias.0.get());
            // This also ends the receives that failed meanwhile, and wait for a verdict on it.
            self.set_health(rank, Health::Alive);
            self.watch(rank);
            self.announce(PeerEvent::Joined(rank));
        }
        self.membership.attend_to(rank);

        // Its predecessor's port would pass for alive.
        let new = &self.membership.guests[&rank].address;
        let is_predecessor = |(_, old): &(&Rank, &Guest)| {
            old.address.contact.address == new.contact.address
                && old.address.incarnation != new.incarnation
        };
        let predecessors = self.membership.guests.iter().filter(is_predecessor);
        for old in predecessors.map(|(&old, _)| old).collect::<Vec<_>>() {
            self.note_death(old);
        }
    }

    /// Tells the sender of a record that the membership which it names does not exist.
    fn refuse(&mut self, address: OpenAddress, record: &Record<'_>) {
        let Ok(rank) = self.roster.directory.lock().add_stranger() else { return };
        let mut stranger = Guest::new(address, record.echo);
        (stranger.mistaken_for, stranger.echo) = (Some(record.to), record.offer);
        (stranger.stage, stranger.sink) = (Stage::Left, Some(Sink::Finished));
        self.enter_guest(rank, stranger, Starter::Peer);
        self.peers[rank].health = Health::Dead;
        self.membership.owe(rank, Kind::Bye);
    }
}
