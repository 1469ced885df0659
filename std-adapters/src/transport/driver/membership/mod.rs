//! The driver's side of peers that come and go.
//!
//! Each side gives the other an alias to put in its tags, in a `Hello` or a `Welcome`, and transmits
//! wait until they have one. A later membership has other aliases, so it gets nothing of this one's.
//! A membership ends with a `Bye` each way. Messages keep their order, so whoever has the other's
//! `Bye` has all of its messages too, and can forget it once those are discarded.
//!
//! ```text
//!   add_peer --> Greeting --Welcome--> Joined --Bye, or death--> Left
//!                            Hello ----^
//!   remove_peer, at any stage, ends its ops; it is forgotten once it has also left
//! ```

mod departure;
mod guest;
mod heartbeat;
mod inbound;
mod outbound;

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

pub(in crate::transport) use self::guest::FlushSerial;
use self::guest::{Guest, Stage};
use self::inbound::Inbox;
use super::health::Health;
use super::slots::{Owner, Slot, SlotIndex};
use super::{Driver, POLLS_PER_CLOCK_READ};
use crate::Rank;
use crate::buffer::{Buffer, Registered};
use crate::domain::{Access, Domain};
use crate::progress::Token;
use crate::transport::address::{Incarnation, OpenAddress};
use crate::transport::backend::{Action, Local, PeerAddress, Starter};
use crate::transport::directory::Change;
use crate::transport::record::{self, Alias, Kind};
use crate::transport::{PeerEvent, Tag, TransportError};

/// In a fixed job it stays empty.
#[derive(Default)]
pub(in crate::transport) struct Membership {
    inbox: Option<Inbox>,
    guests: BTreeMap<Rank, Guest>,
    /// By the alias that each has given us.
    by_offer: HashMap<(Incarnation, Alias), Rank>,
    /// The guests that have something to send, or are on their way out.
    busy: Vec<Rank>,
    /// There is work that waits for no clock.
    is_urgent: bool,
    next_retry: Option<Instant>,
    next_sweep: Option<Instant>,
    polls_until_clock_read: u8,
    spare_buffers: Vec<RecordBuffer>,
    events: VecDeque<PeerEvent>,
    /// The parked ops: flushes with their peer, and those that wait for an event.
    waiters: Vec<(Token, Option<Rank>)>,
}

/// Registered room for one record.
struct RecordBuffer(Registered);

impl RecordBuffer {
    fn new(domain: &Arc<dyn Domain>) -> Result<Self, TransportError> {
        let (bytes, access) = (vec![0; record::MAX_LEN], Access::LOCAL_READ | Access::LOCAL_WRITE);
        let buffer = Registered::with_access(bytes.into(), std::slice::from_ref(domain), access);
        buffer.map(Self).map_err(|error| {
            error.domain_error().cloned().map_or(TransportError::NotRegistered, Into::into)
        })
    }

    fn first(&self, len: usize, domain: &dyn Domain) -> Local {
        let descriptor = self.0.descriptor(domain).expect("`new` registered it with this domain");
        Local::within(self.0.region(), 0, len, descriptor)
    }
}

impl Membership {
    /// That of an open endpoint.
    pub(in crate::transport) fn open(domain: &Arc<dyn Domain>) -> Result<Self, TransportError> {
        let inbox = Some(Inbox::new(RecordBuffer::new(domain)?));
        Ok(Self { inbox, is_urgent: true, ..Self::default() })
    }

    #[inline]
    pub(super) fn is_open(&self) -> bool {
        self.inbox.is_some()
    }

    pub(super) fn has_guest(&self, rank: Rank) -> bool {
        self.guests.contains_key(&rank)
    }

    pub(super) fn is_dead(&self, rank: Rank) -> bool {
        self.guests.get(&rank).is_some_and(|guest| guest.is_dead)
    }

    /// What the ops of a peer that is lost fail with.
    #[cold]
    pub(super) fn loss(&self, rank: Rank) -> TransportError {
        let cause = self.guests.get(&rank).and_then(|guest| guest.cause.clone());
        cause.unwrap_or(TransportError::PeerLost)
    }

    /// When it next has something to do, unless a completion comes first.
    pub(super) fn due(&mut self) -> Option<Instant> {
        self.polls_until_clock_read = 0;
        let now = self.is_urgent.then(Instant::now);
        [now, self.next_retry, self.next_sweep].into_iter().flatten().min()
    }

    /// Leaks the buffers that a provider which could not be closed may still use.
    pub(super) fn leak_buffers(&mut self) {
        self.inbox.iter_mut().for_each(Inbox::leak_if_posted);
        self.guests.values_mut().for_each(|guest| std::mem::forget(guest.sending.take()));
    }

    fn guest(&mut self, rank: Rank) -> &mut Guest {
        self.guests.get_mut(&rank).expect("a guest is kept for as long as anything names it")
    }

    fn attend_to(&mut self, rank: Rank) {
        if !std::mem::replace(&mut self.guest(rank).is_busy, true) {
            self.busy.push(rank);
        }
        self.is_urgent = true;
    }

    fn owe(&mut self, rank: Rank, kind: Kind) {
        self.guest(rank).owed.insert(kind);
        self.attend_to(rank);
    }

    fn retry_at(&mut self, time: Instant) {
        self.next_retry = Some(self.next_retry.map_or(time, |other| other.min(time)));
    }
}

impl Driver {
    /// Makes the changes that other threads have asked for. Call it before checking a new transfer.
    #[inline]
    pub(in crate::transport) fn catch_up(&mut self) {
        if self.roster.directory.has_changes() {
            self.take_changes();
        }
    }

    #[cold]
    #[inline(never)]
    fn take_changes(&mut self) {
        let directory = &self.roster.directory;
        let changes = directory.take_changes(&mut directory.lock());
        self.apply(changes);
    }

    fn apply(&mut self, changes: Vec<Change>) {
        for change in changes {
            match change {
                _ if self.is_closing => {}
                Change::Add(rank, address, deadline) => {
                    self.enter_peer(rank, address, Starter::Us);
                    self.membership.guest(rank).deadline = deadline;
                    self.membership.owe(rank, Kind::Hello);
                }
                Change::Remove(rank) => self.remove_peer(rank),
                Change::Discard(rank, tag) => self.start_discard(rank, tag),
            }
        }
    }

    pub(super) fn start_discard(&mut self, rank: Rank, tag: Tag) {
        let Ok(tag) = self.roster.tags.pack(rank, tag) else { return };
        let action = Action::Receive { tag, ignore: 0 };
        if self.check_peer(rank, action).is_ok() {
            let index = self.claim(Owner::Discard, rank, action, Local::NONE);
            self.start_receive(index, tag);
        }
    }

    fn enter_peer(&mut self, rank: Rank, address: OpenAddress, starter: Starter) {
        self.roster.guests.insert(rank, address.contact.clone());
        self.enter_guest(rank, Guest::new(address, self.roster.alias_of(rank)), starter);
    }

    fn enter_guest(&mut self, rank: Rank, mut guest: Guest, starter: Starter) {
        let backend = self.backend.as_mut().ok_or(TransportError::Closed);
        let entered =
            backend.and_then(|backend| backend.add_peer(&guest.address.contact.address, starter));
        self.peers.enter(rank, entered.clone().unwrap_or(PeerAddress::NONE), &self.roster.limits);
        self.peers[rank].health = Health::Joining;
        guest.cause = entered.clone().err();
        self.membership.guests.insert(rank, guest);
        self.membership.next_sweep.get_or_insert_with(|| Instant::now() + heartbeat::SWEEP);
        if entered.is_err() {
            self.note_death(rank);
        }
    }

    /// Does what is due, and says whether there was anything.
    #[inline(never)]
    pub(super) fn attend_to_membership(&mut self) -> bool {
        let membership = &mut self.membership;
        membership.polls_until_clock_read = membership.polls_until_clock_read.saturating_sub(1);
        if !membership.is_urgent && membership.polls_until_clock_read > 0 {
            return false;
        }
        membership.polls_until_clock_read = POLLS_PER_CLOCK_READ;
        let (now, was_urgent) = (Instant::now(), membership.is_urgent);
        if membership.next_sweep.is_some_and(|due| due <= now) {
            self.sweep(now);
        }
        let membership = &mut self.membership;
        if !membership.is_urgent && membership.next_retry.is_none_or(|due| now < due) {
            return false;
        }
        (membership.is_urgent, membership.next_retry) = (false, None);
        self.serve_inbox(now);
        for rank in std::mem::take(&mut self.membership.busy) {
            self.membership.guest(rank).is_busy = false;
            let sending = self.send_what_is_owed(rank, now);
            let delay = sending.into_iter().chain(self.depart(rank)).min();
            if let Some((delay, guest)) = delay.zip(self.membership.guests.get_mut(&rank)) {
                if !std::mem::replace(&mut guest.is_busy, true) {
                    self.membership.busy.push(rank);
                }
                self.membership.retry_at(now + delay);
            }
        }
        was_urgent
    }

    /// Takes the result of a record's transfer, or of a sink's. The slot is free already.
    #[cold]
    pub(super) fn on_own_result(
        &mut self,
        index: SlotIndex,
        result: Result<usize, TransportError>,
    ) {
        let Slot { owner, peer, action, .. } = self.slots[index];
        match (owner, action) {
            (Owner::Sink, _) => self.on_sink_result(peer, &result),
            (_, Action::Receive { .. }) => self.on_inbox_result(result),
            _ => self.on_record_sent(peer, result.is_ok()),
        }
    }

    fn announce(&mut self, event: PeerEvent) {
        self.membership.events.push_back(event);
        self.wake_waiters(None);
    }

    fn wake_waiters(&mut self, peer: Option<Rank>) {
        let woken = self.membership.waiters.extract_if(.., |waiter| waiter.1 == peer);
        self.slots.woken.extend(woken.map(|(token, _)| token));
    }

    fn park(&mut self, token: Token, peer: Option<Rank>) {
        if !self.membership.waiters.contains(&(token, peer)) {
            self.membership.waiters.push((token, peer));
        }
    }

    pub(in crate::transport) fn stop_waiting(&mut self, token: Token) {
        self.membership.waiters.retain(|waiter| waiter.0 != token);
    }

    fn check_open(&mut self) -> Result<(), TransportError> {
        if self.is_closed() {
            return Err(TransportError::Closed);
        }
        self.catch_up();
        if self.membership.is_open() { Ok(()) } else { Err(TransportError::FixedJob) }
    }

    /// If there is no event, `token` is woken once there is.
    pub(in crate::transport) fn take_event(
        &mut self,
        token: Token,
    ) -> Result<Option<PeerEvent>, TransportError> {
        self.check_open()?;
        let event = self.membership.events.pop_front();
        if event.is_none() {
            self.park(token, None);
        }
        Ok(event)
    }

    /// Starts a flush, or looks at the one that was `started`. Gives it back unless it is done.
    pub(in crate::transport) fn flush(
        &mut self,
        rank: Rank,
        started: Option<FlushSerial>,
        token: Token,
    ) -> Result<Option<FlushSerial>, TransportError> {
        self.check_open()?;
        self.roster.contact(rank)?;
        let Some(guest) = self.membership.guests.get_mut(&rank) else { return Ok(None) };
        if started.is_some_and(|serial| serial <= guest.answered) {
            return Ok(None);
        }
        if guest.stage == Stage::Left {
            return Err(self.membership.loss(rank));
        }
        let serial = started.unwrap_or_else(|| {
            self.membership.owe(rank, Kind::Ping);
            let asked = &mut self.membership.guest(rank).asked;
            asked.0 += 1;
            *asked
        });
        self.park(token, Some(rank));
        Ok(Some(serial))
    }
}

/// How long to wait before trying again after a failure, or looking again at a departure.
const PAUSE: Duration = Duration::from_millis(20);
