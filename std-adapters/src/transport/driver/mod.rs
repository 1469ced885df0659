//! The half of an endpoint that lives in the engine: it posts transfers, and collects their
//! completions.

mod admission;
mod completions;
mod contexts;
mod credits;
mod custody;
mod fetches;
mod fragments;
mod health;
mod list;
mod matching;
mod membership;
mod orphans;
mod peeking;
mod peers;
mod slots;
mod wildcards;

use std::mem;
use std::sync::Weak;
use std::time::Instant;

use self::admission::{Queue, Side};
use self::completions::Reported;
use self::contexts::Contexts;
pub(super) use self::custody::{Claim, Progress, Withdrawal};
use self::fetches::Fetches;
use self::fragments::Fragments;
use self::health::{Health, Watchlist};
use self::list::Links;
use self::matching::Lines;
pub(super) use self::matching::Taking;
pub(super) use self::membership::{FlushSerial, Membership};
use self::orphans::DriverId;
use self::peeking::Peeking;
use self::peers::Peers;
use self::slots::{Owner, Posting, Slot, SlotIndex, Slots, State};
use self::wildcards::Wildcards;
use super::TransportError;
use super::backend::{Action, Backend, Local, Rest, Starter};
use super::message_copy::RunningCopies;
use super::paged::SpareRuns;
use super::roster::Roster;
use super::tag::WILDCARD;
use crate::Rank;
use crate::progress::{Activity, OpError, Sleep, Source, Wakeups};

/// While the engine is awake, the clock is read for the watchlist in one poll of this many.
const POLLS_PER_CLOCK_READ: u8 = 16;

/// An open endpoint divides the reserved entries of a queue as a job of this many ranks does.
const NOMINAL_RANKS: usize = 64;

pub(super) struct Driver {
    /// `None` once closed.
    backend: Option<Box<dyn Backend>>,
    pub(super) roster: Roster,
    /// Dangles once every `Endpoint` handle has gone.
    handles: Weak<()>,
    /// Kept for the engine's next poll.
    fatal: Option<TransportError>,
    is_closing: bool,
    id: DriverId,
    orphans_seen: u32,
    pub(super) spare_runs: SpareRuns,
    pub(super) copies: RunningCopies,

    slots: Slots,
    contexts: Contexts,
    /// What the provider has reported in one poll. It has room for every slot.
    completions: Vec<Reported>,
    peers: Peers,
    /// By [`Side`].
    queues: [Queue; 2],
    /// The links of the peers' FIFOs.
    fifos: Links,
    lines: Lines,
    fragments: Fragments,
    fetches: Fetches,
    wildcards: Wildcards,
    membership: Membership,
    peeking: Peeking,
    watchlist: Watchlist,
    polls_until_clock_read: u8,
}

impl Driver {
    pub(super) fn new(
        mut backend: Box<dyn Backend>,
        roster: Roster,
        membership: Membership,
        handles: Weak<()>,
    ) -> Self {
        let ranks = roster.contacts.len();
        let mut peers = Peers::new(ranks);
        for (rank, contact) in (0..).map(Rank::new).zip(&*roster.contacts) {
            // An error here comes again on first use, where there is an op to fail.
            if let Some(contact) = contact
                && backend.is_wanted_early(&contact.address)
                && let Ok(address) = backend.add_peer(&contact.address, Starter::Us)
            {
                peers.enter(rank, address, &roster.limits);
                peers[rank].alias = roster.salt();
            }
        }
        backend.greet_early_peers();
        let peeking = Peeking::new(roster.limits.receive_queue);
        let sizes = [roster.limits.transmit_queue, peeking.standing_limit()];
        let ranks = if membership.is_open() { NOMINAL_RANKS } else { ranks };
        let mut driver = Self {
            backend: Some(backend),
            roster,
            handles,
            fatal: None,
            is_closing: false,
            id: DriverId::unique(),
            orphans_seen: 0,
            spare_runs: SpareRuns::default(),
            copies: RunningCopies::default(),
            slots: Slots::default(),
            contexts: Contexts::default(),
            completions: Vec::new(),
            peers,
            queues: sizes.map(|size| Queue::new(size, ranks)),
            fifos: Links::default(),
            lines: Lines::new(),
            fragments: Fragments::default(),
            fetches: Fetches::default(),
            wildcards: Wildcards::default(),
            membership,
            peeking,
            watchlist: Watchlist::new(ranks),
            polls_until_clock_read: 0,
        };
        driver.grow();
        driver
    }

    #[inline]
    pub(super) fn is_closed(&self) -> bool {
        self.backend.is_none()
    }

    #[cold]
    fn grow(&mut self) {
        let len = self.contexts.grow();
        self.slots.grow_to(len);
        self.completions.reserve(len);
        self.fifos.grow_to(len);
        self.fragments.grow_to(len);
        self.fetches.grow_to(len);
        self.wildcards.grow_to(len);
        self.lines.links.grow_to(len);
    }

    #[inline(always)]
    fn claim(&mut self, owner: Owner, peer: Rank, action: Action, local: Local) -> SlotIndex {
        loop {
            if let Some(index) = self.slots.take_free() {
                // The old one is `Free`. Dropping it first would have the new one built aside and copied.
                mem::forget(mem::replace(
                    &mut self.slots[index],
                    Slot::new(owner, peer, action, local),
                ));
                return index;
            }
            self.grow();
        }
    }

    /// Enters a peer on first use, and refuses to transmit to one that is lost.
    #[cold]
    fn check_peer(&mut self, rank: Rank, action: Action) -> Result<(), TransportError> {
        if !self.peers.contains(rank) {
            let backend = self.backend.as_mut().ok_or(TransportError::Closed)?;
            let address = backend.add_peer(&self.roster.contact(rank)?.address, Starter::Us)?;
            self.peers.enter(rank, address, &self.roster.limits);
            self.peers[rank].alias = self.roster.salt();
        }
        let health = self.peers[rank].health;
        if health == Health::PresumedDead {
            self.probe(rank);
        }
        match Side::of(action) {
            Side::Transmit if health.is_lost() => Err(self.membership.loss(rank)),
            _ => Ok(()),
        }
    }

    /// What the provider is given for a transfer. In a slot, a tag's source is a rank.
    #[inline]
    fn on_wire(&self, peer: Rank, action: Action) -> Action {
        match action {
            Action::Send { tag } => Action::Send { tag: tag ^ self.peers[peer].alias },
            Action::Receive { tag, ignore } => {
                let tag = (tag ^ self.roster.salt()) & !ignore;
                Action::Receive { tag, ignore: ignore & !WILDCARD }
            }
            _ => action,
        }
    }

    /// Gives its result to a transfer that the provider does not have.
    #[inline]
    fn complete(&mut self, index: SlotIndex, result: Result<usize, TransportError>) {
        if !matches!(self.slots[index].owner, Owner::Op(_) | Owner::StoppedOp(_)) {
            return self.complete_without_op(index, result);
        }
        self.slots[index].set_state(State::Complete(result));
        self.slots.wake(index);
        self.dequeue(index);
        self.leave_line(index);
    }

    #[cold]
    fn complete_without_op(&mut self, index: SlotIndex, result: Result<usize, TransportError>) {
        self.discard(index);
        match self.slots[index].owner {
            Owner::Sink | Owner::Record => self.on_own_result(index, result),
            _ if result.is_ok() => self.acquit(self.slots[index].peer),
            _ => {}
        }
    }

    /// Forgets a transfer that the provider does not have.
    fn discard(&mut self, index: SlotIndex) {
        self.dequeue(index);
        self.leave_line(index);
        self.slots.release(index);
    }

    /// Tells the op of a posted transfer that no completion is expected.
    fn give_up(&mut self, index: SlotIndex, error: TransportError) {
        self.slots[index].state = State::Stuck(error);
        self.slots.wake(index);
        self.leave_line(index);
    }

    /// Asks the provider, once, to drop a posted transfer. Only its completion ends it.
    fn cancel(&mut self, index: SlotIndex) {
        if self.slots[index].is_wildcard() && self.slots[index].is_with_provider() {
            // It may have matched a stopped sender, for whom the receives behind it must not wait.
            self.leave_line(index);
        }
        let slot = &self.slots[index];
        if slot.is_fragmented && !self.is_closing && !self.peers[slot.peer].health.is_lost() {
            // Half a message would be lost.
            return;
        }
        if let (Some(backend), State::Posted(posting @ (Posting::Standing | Posting::Peek))) =
            (&mut self.backend, &mut self.slots[index].state)
        {
            *posting = Posting::Cancelling;
            backend.cancel(self.contexts.of(index));
        }
    }

    /// Does what is left to do besides reading completions, and says whether that was progress.
    #[inline]
    fn attend_to_peers(&mut self) -> bool {
        if let Some(due) = self.watchlist.due {
            self.polls_until_clock_read = self.polls_until_clock_read.saturating_sub(1);
            if self.polls_until_clock_read == 0 {
                self.polls_until_clock_read = POLLS_PER_CLOCK_READ;
                let now = Instant::now();
                if due <= now {
                    self.look_at_peers(now);
                }
            }
        }
        if self.fragments.has_refused() {
            self.retry_fragments();
        }
        if self.fetches.has_waiting() {
            self.retry_fetches();
        }
        if self.wildcards.has_offers() {
            self.offer_saved();
        }
        let has_backlog = |driver: &Self, side| !driver.queues[side as usize].backlog.is_empty();
        let mut posted = has_backlog(self, Side::Transmit) && self.admit(Side::Transmit);
        posted |= has_backlog(self, Side::Receive) && self.admit(Side::Receive);
        if has_backlog(self, Side::Receive) || self.peeking.has_posted() {
            self.peek();
        }
        posted
    }
}

impl Source for Driver {
    fn poll(&mut self, wakeups: &mut Wakeups<'_>) -> Activity {
        if self.handles.strong_count() == 0 {
            self.close_endpoint();
        }
        self.look_for_orphans();
        let mut progressed = self.read_completions();
        if !self.is_closing {
            self.catch_up();
            progressed |= self.membership.is_open() && self.attend_to_membership();
            progressed |= self.attend_to_peers();
        }
        if !self.copies.is_empty() {
            self.slots.woken.extend(self.copies.ended());
        }
        progressed |= !self.slots.woken.is_empty();
        self.slots.woken.drain(..).for_each(|token| wakeups.wake(token));
        let has_result = |slot: &Slot| matches!(slot.state, State::Complete(_) | State::Landed(_));
        match &self.fatal {
            Some(error) => Activity::Fatal(OpError::new(error.clone())),
            None if progressed => Activity::Progressed,
            None if !self.copies.is_empty() => Activity::Idle,
            // An op that cannot find its endpoint has to assume that its buffer is still in use.
            None if self.is_closed() && !self.slots.any(has_result) => Activity::Finished,
            None => Activity::Idle,
        }
    }

    fn prepare_sleep(&mut self) -> Sleep<'_> {
        let has_work = self.roster.directory.has_changes() || self.wildcards.has_offers();
        if self.fatal.is_some() || !self.slots.woken.is_empty() || has_work && !self.is_closing {
            return Sleep::Busy;
        }
        self.polls_until_clock_read = 0;
        if !self.copies.is_empty() {
            return Sleep::Backoff;
        }
        let due = [self.watchlist.due, self.next_retry(), self.next_peek(), self.membership.due()];
        let left = due.into_iter().flatten().min().map(|due| due - Instant::now());
        match (self.backend.as_mut().map(|backend| backend.prepare_sleep()), left) {
            (None, _) => Sleep::Indefinitely,
            (Some(Rest::NotYet), _) => Sleep::Busy,
            (_, Some(left)) if left.is_zero() => Sleep::Busy,
            (Some(Rest::UntilReadable(descriptor)), None) => Sleep::Until(descriptor),
            (Some(Rest::UntilReadable(descriptor)), Some(left)) => {
                Sleep::UntilWithin(descriptor, left)
            }
            (Some(Rest::Briefly), _) => Sleep::Backoff,
        }
    }

    fn close(&mut self) {
        self.close_endpoint();
        self.copies.wait_briefly();
    }
}

impl Driver {
    fn close_endpoint(&mut self) {
        if self.is_closing {
            return;
        }
        let is_ours = !self.roster.origin.is_inherited();
        if is_ours {
            self.roster.directory.lock().close();
            self.say_bye_to_all();
        }
        self.is_closing = true;
        self.retry_fragments();
        self.retry_fetches();
        if is_ours {
            self.say_closed();
        }
        // Some providers cannot close over a pending transfer, so first withdraw all that will go.
        for index in self.slots.select(Slot::is_with_provider) {
            self.cancel(index);
        }
        self.read_completions_until(|_| false);
        let Some(mut backend) = self.backend.take() else { return };
        let pending = self.slots.select(Slot::is_with_provider);
        let closed = backend.close(!pending.is_empty());
        for &index in &pending {
            match closed {
                Ok(()) => self.complete(index, Err(TransportError::Closed)),
                Err(_) => self.give_up(index, TransportError::Closed),
            }
        }
        for index in self.slots.select(|_| true) {
            match &self.slots[index].state {
                State::Waiting => self.complete(index, Err(TransportError::Closed)),
                State::Suspended(error) => self.complete(index, Err(error.clone())),
                _ => {}
            }
        }
        if let Err(error) = closed {
            self.membership.leak_buffers();
            let pending = pending.len();
            tracing::error!(%error, pending, "cannot close the endpoint; its buffers are leaked");
        }
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.close_endpoint();
        if self.is_closed() && !self.slots.any(Slot::is_with_provider) {
            // SAFETY: the endpoint has gone, and every transfer that it had has ended.
            unsafe { self.contexts.free() };
        }
    }
}
