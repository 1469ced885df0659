//! Sends membership records. They pass a peer's FIFO, but not what the provider already has.

use std::time::{Duration, Instant};

use super::guest::{Guest, Stage, Trouble};
use super::{PAUSE, RecordBuffer};
use crate::Rank;
use crate::memory::{MemoryKind, Span};
use crate::transport::TransportError;
use crate::transport::backend::{Action, Liveness, Posted};
use crate::transport::driver::Driver;
use crate::transport::driver::admission::Side;
use crate::transport::driver::slots::{Owner, Posting};
use crate::transport::record::{self, Kind, Record};

/// A refused record is tried again after an eighth of the time that it has waited, within these.
const SHORTEST_RETRY: Duration = Duration::from_micros(50);
const LONGEST_RETRY: Duration = PAUSE;

/// How long closing waits for records to leave, and for a peer that would crash if our handshake
/// outlived us.
const CLOSING_GRACE: Duration = Duration::from_millis(100);

impl Guest {
    fn note_trouble(&mut self, now: Instant, is_strike: bool, least: Duration) -> Duration {
        let trouble = self.trouble.get_or_insert(Trouble { since: now, strikes: 0, retry: now });
        let delay = ((now - trouble.since) / 8).clamp(least, LONGEST_RETRY);
        trouble.strikes = trouble.strikes.saturating_add(is_strike.into());
        trouble.retry = now + delay;
        delay
    }
}

impl Driver {
    fn encode(&self, rank: Rank, kind: Kind, room: &mut [u8]) -> usize {
        let (guest, roster) = (&self.membership.guests[&rank], &self.roster);
        let own = roster.identity.as_ref().expect("only an open endpoint has guests").incarnation;
        let record = Record {
            kind,
            to: guest.address.incarnation,
            from: guest.mistaken_for.unwrap_or(own),
            offer: guest.offer,
            echo: guest.echo,
            serial: if kind == Kind::Pong { guest.pinged.0 } else { guest.asked.0 },
            address: if kind.has_address() { &roster.address } else { &[] },
        };
        record.encode(room)
    }

    /// Posts the next record that a guest is owed. Says when to try again, if that is needed.
    pub(super) fn send_what_is_owed(&mut self, rank: Rank, now: Instant) -> Option<Duration> {
        let guest = self.membership.guest(rank);
        let kind = guest.next_owed().filter(|_| guest.sending.is_none())?;
        if let Some(trouble) = guest.trouble.filter(|trouble| now < trouble.retry) {
            return Some(trouble.retry - now);
        }
        if !self.queues[Side::Transmit as usize].has_room() {
            return Some(PAUSE);
        }
        if self.post_record(rank, kind) {
            return None;
        }
        let guest = self.membership.guest(rank);
        // A peer that has yet to answer may just be slow to accept the connection.
        let is_strike = guest.stage != Stage::Greeting || guest.is_removed();
        Some(guest.note_trouble(now, is_strike, SHORTEST_RETRY))
    }

    /// `false` means that it must be offered again.
    fn post_record(&mut self, rank: Rank, kind: Kind) -> bool {
        let mut room = [0; record::MAX_LEN];
        let len = self.encode(rank, kind, &mut room);
        let guest = self.membership.guest(rank);
        guest.has_tried_sending = true;
        // Only a completion shows that a peer cannot be reached.
        let is_probe = kind == Kind::Ping || kind == Kind::Hello && guest.has_sent;
        if len < self.roster.limits.inject_below && !is_probe {
            return self.inject_record(rank, kind, &mut room[..len]);
        }
        if guest.sending.is_some() || !self.queues[Side::Transmit as usize].has_room() {
            return false;
        }
        let spare = self.membership.spare_buffers.pop();
        let made = spare.map_or_else(|| RecordBuffer::new(&self.roster.domain), Ok);
        let Ok(mut buffer) = made else { return false };
        buffer.0.copy_from_slice(&room);
        let local = buffer.first(len, &*self.roster.domain);
        let guest = self.membership.guest(rank);
        guest.owed.remove(kind);
        guest.sending = Some((kind, buffer));

        // Posting puts the alias in, which a record does not have.
        let action = Action::Send { tag: self.roster.record_tag() ^ self.peers[rank].alias };
        let index = self.claim(Owner::Record, rank, action, local);
        let is_taken = self.post(index, Posting::Standing);
        if is_taken {
            self.membership.guest(rank).has_sent = true;
        } else {
            self.slots.release(index);
            self.end_record(rank, false);
        }
        is_taken
    }

    fn inject_record(&mut self, rank: Rank, kind: Kind, bytes: &mut [u8]) -> bool {
        let (peer, tag) = (self.peers[rank].address, self.roster.record_tag());
        let bytes = Span::new(bytes.as_mut_ptr(), bytes.len(), MemoryKind::Host);
        // SAFETY: the bytes are borrowed for the length of the call.
        let offer = self.backend.as_mut().map(|it| unsafe { it.inject(peer, tag, bytes) });
        let is_sent = offer == Some(Ok(Posted::Complete));
        if is_sent {
            let guest = self.membership.guest(rank);
            guest.owed.remove(kind);
            guest.has_said_bye |= kind == Kind::Bye;
            (guest.has_sent, guest.trouble) = (true, None);
            self.membership.attend_to(rank);
        }
        is_sent
    }

    fn end_record(&mut self, rank: Rank, is_sent: bool) {
        let guest = self.membership.guest(rank);
        let Some((kind, buffer)) = guest.sending.take() else { return };
        if is_sent {
            guest.has_said_bye |= kind == Kind::Bye;
        } else if kind != Kind::Hello || !guest.is_removed() {
            guest.owed.insert(kind);
        }
        self.membership.spare_buffers.push(buffer);
    }

    pub(super) fn on_record_sent(&mut self, rank: Rank, is_sent: bool) {
        self.end_record(rank, is_sent);
        self.membership.attend_to(rank);
        let guest = self.membership.guest(rank);
        if is_sent {
            guest.trouble = None;
            self.acquit(rank);
        } else {
            guest.note_trouble(Instant::now(), true, PAUSE);
            guest.is_checking = true;
        }
    }

    /// Asks whether a peer can be reached, and says if it is one that can be asked so.
    pub(in crate::transport::driver) fn ping(&mut self, rank: Rank) -> bool {
        let is_guest = self.membership.has_guest(rank);
        if is_guest {
            self.membership.owe(rank, Kind::Ping);
        }
        is_guest
    }

    /// Where a record sent just before closing could crash its receiver, ends each membership first,
    /// and gives the peers a moment to answer.
    pub(in crate::transport::driver) fn say_bye_to_all(&mut self) {
        if !self.membership.is_open() || !self.roster.limits.parting.is_hazardous {
            return;
        }
        self.catch_up();
        let is_joined = |guest: &Guest| guest.stage == Stage::Joined;
        let joined = self.membership.guests.iter().filter(|(_, guest)| is_joined(guest));
        for rank in joined.map(|(&rank, _)| rank).collect::<Vec<_>>() {
            self.membership.guest(rank).cause.get_or_insert(TransportError::Closed);
            self.say_bye(rank);
        }
        let deadline = Instant::now() + CLOSING_GRACE;
        while self.membership.guests.values().any(is_joined) && Instant::now() < deadline {
            if !(self.attend_to_membership() | self.read_completions()) {
                std::thread::sleep(SHORTEST_RETRY);
            }
        }
    }

    /// Tells every peer that the endpoint is closing, if the provider takes that at once.
    pub(in crate::transport::driver) fn say_closed(&mut self) {
        let parting = self.roster.limits.parting;
        let deadline = Instant::now() + CLOSING_GRACE;
        self.await_records(deadline);
        if parting.is_hazardous {
            return;
        }
        let is_told = |guest: &Guest| guest.has_tried_sending || guest.echo.is_some();
        let guests = self.membership.guests.iter().filter(|(_, it)| !it.is_dead && is_told(it));
        for rank in guests.map(|(&rank, _)| rank).collect::<Vec<_>>() {
            while !self.post_record(rank, Kind::Closed)
                && parting.needs_handshake
                && !self.membership.guest(rank).has_sent
                && self.liveness(rank) != Liveness::Dead
            {
                if Instant::now() > deadline {
                    self.backend.iter_mut().for_each(|backend| backend.outlive_close());
                    break;
                }
                self.read_completions();
                std::thread::sleep(SHORTEST_RETRY);
            }
        }
    }

    /// Closing over a pending transfer leaks on some providers, so ours get a moment to complete.
    fn await_records(&mut self, deadline: Instant) {
        let is_awaited = |guest: &Guest| guest.sending.is_some() && !guest.is_dead;
        while self.membership.guests.values().any(is_awaited) && Instant::now() < deadline {
            self.read_completions();
            std::thread::sleep(SHORTEST_RETRY);
        }
    }
}
