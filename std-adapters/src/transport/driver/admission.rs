//! Decides when a transfer goes to the provider.
//!
//! A provider has one transmit queue and one receive queue for all peers, and misbehaves when they
//! fill. So each peer has a share of each, and a FIFO for what does not fit.

use std::cell::LazyCell;
use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::Driver;
use super::list::List;
use super::slots::{Owner, Posting, Slot, SlotIndex, State};
use crate::Rank;
use crate::memory::MemoryKind;
use crate::transport::TransportError;
use crate::transport::backend::{
    Action, FragmentMark, Limits, Local, Mark, Posted, ReadyToSend, Request,
};

/// An eighth of a queue is kept for peers that have little in it.
const RESERVED_PART: u32 = 8;

/// A post that the provider refuses is tried again after an eighth of the time that it has waited,
/// up to this. Each try to a peer that is not connected costs system calls.
const LONGEST_RETRY: Duration = Duration::from_millis(4);

/// How many sends to a peer may be injected before one must report its completion.
const LONGEST_INJECT_RUN: u8 = 64;

/// What the provider made of a transfer.
pub(super) type Offer = Result<Posted, TransportError>;

/// One of the provider's two queues.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Side {
    Transmit,
    Receive,
}

impl Side {
    #[inline]
    pub(super) fn of(action: Action) -> Self {
        if matches!(action, Action::Receive { .. }) { Self::Receive } else { Self::Transmit }
    }
}

/// The entries of one queue, and who waits for them.
pub(super) struct Queue {
    limit: u32,
    /// Any peer may fill the queue this far.
    open_limit: u32,
    /// Beyond that, a peer may have this many.
    floor: u32,
    pub(super) used: u32,
    /// The peers whose FIFOs may have something in them, in the order of their turns.
    pub(super) backlog: VecDeque<Rank>,
}

/// One peer's part of a queue.
#[derive(Default)]
pub(super) struct Share {
    pub(super) used: u32,
    /// How many of those entries fetch the peer's long messages.
    fetches: u32,
    pub(super) waiting: List,
    is_backlogged: bool,
    pub(super) refusal: Option<Refusal>,
}

/// The provider has been answering "try again".
#[derive(Clone, Copy)]
pub(super) struct Refusal {
    since: Instant,
    pub(super) retry: Instant,
}

/// An injected send reports no completion, so it cannot be counted against a share. Its bytes have
/// left the provider once a later send has completed, which is what ends a run.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum InjectRun {
    Open(u8),
    EndsWith(SlotIndex),
}

impl Default for InjectRun {
    fn default() -> Self {
        Self::Open(0)
    }
}

impl InjectRun {
    /// For a new peer.
    pub(super) fn first(limits: &Limits) -> Self {
        Self::Open(if limits.injects_first_send { 0 } else { LONGEST_INJECT_RUN })
    }
}

impl Queue {
    pub(super) fn new(limit: usize, ranks: usize) -> Self {
        let limit = limit.clamp(1, u32::MAX as usize / 2) as u32;
        let reserve = limit / RESERVED_PART;
        let floor = (reserve as usize / ranks.max(1)) as u32;
        let backlog = VecDeque::with_capacity(ranks.min(64));
        Self { limit, open_limit: limit - reserve, floor, used: 0, backlog }
    }

    /// Whether any entry is free, whoever's share it is.
    pub(super) fn has_room(&self) -> bool {
        self.used < self.limit
    }

    /// Only a peer's [first fetch](Driver::admit_fetch) goes beyond the limit.
    pub(super) fn is_overrun(&self) -> bool {
        self.used > self.limit
    }

    /// A peer that has more than a little must leave `margin` of the open entries too.
    #[inline]
    fn admits(&self, share: &Share, cost: u32, margin: u32) -> bool {
        let has_little = share.used == 0 || share.used + cost <= self.floor;
        self.used + cost <= if has_little { self.limit } else { self.open_limit - margin }
    }
}

/// How many entries of its queue a transfer takes.
#[inline]
fn cost(limits: &Limits, queue: &Queue, slot: &Slot) -> u32 {
    let fragments =
        |len| slot.local.bytes.len().div_ceil(len).min(queue.open_limit as usize) as u32;
    fragment_len(limits, slot).map_or(1, fragments)
}

/// `None` unless it is a send that goes in fragments.
#[inline]
fn fragment_len(limits: &Limits, slot: &Slot) -> Option<usize> {
    let cut = limits.fragmenting.filter(|_| matches!(slot.action, Action::Send { .. }))?;
    cut.applies_to(slot.local.bytes.len()).then_some(cut.len)
}

impl Driver {
    /// Whether the peer's share has room for this transfer, and the peer is fit to be sent to.
    #[inline]
    fn has_room_for(&self, index: SlotIndex) -> bool {
        let slot = &self.slots[index];
        let (side, peer) = (Side::of(slot.action), &self.peers[slot.peer]);
        let queue = &self.queues[side as usize];
        let (share, cost) = (&peer.shares[side as usize], cost(&self.roster.limits, queue, slot));
        // A long line of receives with one tag leaves room for the first of each other tag.
        queue.admits(share, cost, queue.limit - queue.open_limit)
            || (side == Side::Transmit || self.is_first_in_line(index))
                && queue.admits(share, cost, 0)
    }

    #[inline]
    fn may_go(&self, index: SlotIndex) -> bool {
        let slot = &self.slots[index];
        let is_fit = slot.awaited_tag().is_some() || self.peers[slot.peer].health.is_alive();
        is_fit && self.has_room_for(index)
    }

    #[inline]
    pub(super) fn share_of(&mut self, index: SlotIndex) -> &mut Share {
        let slot = &self.slots[index];
        &mut self.peers[slot.peer].shares[Side::of(slot.action) as usize]
    }

    pub(super) fn transmit_share(&mut self, rank: Rank) -> &mut Share {
        &mut self.peers[rank].shares[Side::Transmit as usize]
    }

    /// Takes a transmit entry with which to fetch a long message, and says whether there was one. A
    /// peer always gets its first: our long sends may fill the queue while they wait for its own.
    pub(super) fn admit_fetch(&mut self, rank: Rank) -> bool {
        let side = Side::Transmit as usize;
        let (queue, share) = (&mut self.queues[side], &mut self.peers[rank].shares[side]);
        let is_admitted = share.fetches == 0 || queue.admits(share, 1, 0);
        if is_admitted {
            (queue.used, share.used) = (queue.used + 1, share.used + 1);
            share.fetches += 1;
        }
        is_admitted
    }

    pub(super) fn return_fetch_entry(&mut self, rank: Rank) {
        self.queues[Side::Transmit as usize].used -= 1;
        let share = self.transmit_share(rank);
        (share.used, share.fetches) = (share.used - 1, share.fetches - 1);
    }

    /// Posts a new transfer if nothing is ahead of it, and otherwise puts it in its peer's FIFO.
    #[inline]
    pub(super) fn post_or_enqueue(&mut self, index: SlotIndex) {
        // The order of receives is kept by their lines.
        let is_next =
            self.slots[index].awaited_tag().is_some() || !self.share_of(index).is_backlogged;
        if !(is_next && self.may_go(index) && self.post(index, Posting::Standing)) {
            self.enqueue(index);
        }
    }

    pub(super) fn enqueue(&mut self, index: SlotIndex) {
        let (peer, side) = (self.slots[index].peer, Side::of(self.slots[index].action));
        let share = &mut self.peers[peer].shares[side as usize];
        self.fifos.push_back(&mut share.waiting, index);
        if !std::mem::replace(&mut share.is_backlogged, true) {
            self.queues[side as usize].backlog.push_back(peer);
        }
        if side == Side::Transmit {
            self.watch(peer);
        }
    }

    #[inline]
    pub(super) fn dequeue(&mut self, index: SlotIndex) {
        if self.fifos.is_listed(index) {
            let slot = &self.slots[index];
            let share = &mut self.peers[slot.peer].shares[Side::of(slot.action) as usize];
            self.fifos.remove(&mut share.waiting, index);
        }
    }

    /// Gives each peer that has a backlog a turn, and says whether anything was posted.
    pub(super) fn admit(&mut self, side: Side) -> bool {
        let (now, mut posted) = (LazyCell::new(Instant::now), false);
        for _ in 0..self.queues[side as usize].backlog.len() {
            let Some(peer) = self.queues[side as usize].backlog.pop_front() else { break };
            if self.peers[peer].shares[side as usize].refusal.is_none_or(|last| last.retry <= *now)
            {
                posted |= self.admit_for(peer, side);
            }
            let share = &mut self.peers[peer].shares[side as usize];
            match share.waiting.first() {
                Some(_) => self.queues[side as usize].backlog.push_back(peer),
                None => (share.is_backlogged, share.refusal) = (false, None),
            }
        }
        // The first in line takes all the entries that are open to anyone.
        let backlog = &mut self.queues[side as usize].backlog;
        backlog.rotate_left(usize::from(posted && !backlog.is_empty()));
        posted
    }

    fn admit_for(&mut self, peer: Rank, side: Side) -> bool {
        let mut posted = false;
        while let Some(index) = self.peers[peer].shares[side as usize].waiting.first() {
            if self.slots[index].awaited_tag().is_some_and(|tag| !self.may_be_posted(index, tag)) {
                // Its line has changed since it was queued, and will queue it again.
                self.dequeue(index);
                continue;
            }
            if !self.may_go(index) {
                // A completion will make room, so there is nothing to retry meanwhile.
                self.share_of(index).refusal = None;
                break;
            }
            if !self.post(index, Posting::Standing) {
                break;
            }
            posted = true;
            match side {
                // It may be holding its lane until it is posted.
                Side::Transmit => _ = self.slots.wake(index),
                Side::Receive => self.enqueue_next_receive(index),
            }
        }
        posted
    }

    /// Injects a new send if it is short and nothing is ahead of it. Unless that fails, it needs no
    /// slot.
    #[inline(always)]
    pub(super) fn inject_if_next(
        &mut self,
        rank: Rank,
        action: Action,
        local: &Local,
    ) -> Option<Offer> {
        let peer = &self.peers[rank];
        let share = &peer.shares[Side::Transmit as usize];
        let is_next = Side::of(action) == Side::Transmit
            && peer.health.is_alive()
            && !share.is_backlogged
            && self.queues[Side::Transmit as usize].admits(share, 1, 0);
        is_next.then(|| self.inject(rank, action, local))?
    }

    /// `None` if the transfer is not one to inject.
    #[inline(always)]
    fn inject(&mut self, rank: Rank, action: Action, Local { bytes, .. }: &Local) -> Option<Offer> {
        let peer = &mut self.peers[rank];
        let (Action::Send { tag }, InjectRun::Open(run @ ..LONGEST_INJECT_RUN)) =
            (action, &mut peer.injects)
        else {
            return None;
        };
        if bytes.len() >= self.roster.limits.inject_below || bytes.kind() != MemoryKind::Host {
            return None;
        }
        // SAFETY: the caller of `Driver::submit` keeps the bytes.
        match unsafe { self.backend.as_mut()?.inject(peer.address, tag ^ peer.alias, *bytes) } {
            Ok(Posted::Complete) => {
                *run += 1;
                Some(Ok(Posted::Complete))
            }
            Ok(posted) => Some(Ok(posted)),
            Err(error) => Some(Err(error)),
        }
    }

    /// Offers a waiting transfer to the provider. `false` means that it must be offered again.
    #[inline]
    pub(super) fn post(&mut self, index: SlotIndex, posting: Posting) -> bool {
        let Slot { peer, action, local, owner, .. } = self.slots[index];
        if owner.is_user()
            && let Some(offer) = self.inject(peer, action, &local)
        {
            return self.record(index, offer, posting);
        }
        let action = self.on_wire(peer, action);
        let is_rendezvous = local.bytes.len() > self.roster.limits.rendezvous_above
            && self.may_go_by_rendezvous(index);
        let Some(backend) = &mut self.backend else { return false };
        let first_fragment = fragment_len(&self.roster.limits, &self.slots[index])
            .map(|len| (local.part(0, len), self.fragments.first_mark()));
        let request = Request {
            action,
            peer: self.peers[peer].address,
            local: first_fragment.as_ref().map_or(&local, |(local, _)| local),
            mark: match (owner, self.roster.limits.fragmenting) {
                (Owner::Endpoint, Some(_)) => Some(Mark::Fragment(FragmentMark::ABORT)),
                _ => first_fragment.map(|(_, mark)| Mark::Fragment(mark)),
            },
            context: self.contexts.of(index),
        };
        // SAFETY: the caller of `Driver::submit` keeps the bytes, and the slot keeps the context,
        // until the slot is released, which a state that the provider has rules out.
        let offer = unsafe {
            if is_rendezvous { backend.post_rendezvous(&request) } else { backend.post(&request) }
        };
        let first_fragment = first_fragment.filter(|_| matches!(offer, Ok(Posted::Pending)));
        let is_taken = self.record(index, offer, posting);
        if let Some((first, mark)) = first_fragment {
            self.send_fragments(index, mark, first.bytes.len());
        }
        is_taken
    }

    fn may_go_by_rendezvous(&self, index: SlotIndex) -> bool {
        let Slot { peer, action, local, .. } = self.slots[index];
        matches!(action, Action::Send { .. })
            && local.bytes.kind() == MemoryKind::Host
            && local.bytes.len() as u64 <= ReadyToSend::LONGEST
            && self.roster.contact(peer).is_ok_and(|contact| contact.domain.knows_rendezvous())
    }

    /// Takes the provider's answer to an offer. `false` means that the transfer is still waiting.
    #[inline(always)]
    pub(super) fn record(&mut self, index: SlotIndex, offer: Offer, posting: Posting) -> bool {
        let slot = &mut self.slots[index];
        let (rank, side) = (slot.peer, Side::of(slot.action));
        let peer = &mut self.peers[rank];
        let share = &mut peer.shares[side as usize];
        match offer {
            Ok(Posted::Pending) => {
                let queue = &mut self.queues[side as usize];
                let cost = cost(&self.roster.limits, queue, slot);
                (queue.used, share.used) = (queue.used + cost, share.used + cost);
                share.refusal = None;
                slot.set_state(State::Posted(posting));
                if matches!(slot.action, Action::Send { .. })
                    && peer.injects == InjectRun::Open(LONGEST_INJECT_RUN)
                {
                    peer.injects = InjectRun::EndsWith(index);
                }
                if side == Side::Transmit || !peer.health.is_alive() {
                    self.watch(rank);
                }
            }
            Ok(Posted::Complete) => {
                share.refusal = None;
                self.complete(index, Ok(0));
            }
            Ok(Posted::Again) => {
                share.note_refusal();
                return false;
            }
            Err(error @ TransportError::PeerLost) => self.fail_and_suspect(index, error),
            Err(error) => self.complete(index, Err(error)),
        }
        self.dequeue(index);
        true
    }

    /// Gives back the entries of a transfer that the provider has finished with.
    #[inline]
    pub(super) fn return_entries(&mut self, index: SlotIndex) {
        let slot = &self.slots[index];
        let (peer, side) = (&mut self.peers[slot.peer], Side::of(slot.action));
        let (queue, share) = (&mut self.queues[side as usize], &mut peer.shares[side as usize]);
        let cost = cost(&self.roster.limits, queue, slot);
        (queue.used, share.used) = (queue.used - cost, share.used - cost);
        if let Some(refusal) = &mut share.refusal {
            refusal.retry = refusal.since;
        }
        if peer.injects == InjectRun::EndsWith(index) {
            peer.injects = InjectRun::default();
        }
    }

    /// When a refused post is next due to be tried.
    pub(super) fn next_retry(&self) -> Option<Instant> {
        let retries = [Side::Transmit, Side::Receive].into_iter().flat_map(|side| {
            let backlog = self.queues[side as usize].backlog.iter();
            backlog.filter_map(move |&peer| self.peers[peer].shares[side as usize].refusal)
        });
        let has_parts = self.fragments.has_refused() || self.fetches.has_waiting();
        let parts = has_parts.then(|| Instant::now() + LONGEST_RETRY / 4);
        retries.map(|refusal| refusal.retry).chain(parts).min()
    }
}

impl Share {
    /// Whether it is time to offer the provider a post.
    pub(super) fn is_due(&self) -> bool {
        self.refusal.is_none_or(|last| last.retry <= Instant::now())
    }

    #[cold]
    pub(super) fn note_refusal(&mut self) {
        let now = Instant::now();
        let since = self.refusal.map_or(now, |refusal| refusal.since);
        self.refusal = Some(Refusal { since, retry: now + ((now - since) / 8).min(LONGEST_RETRY) });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Gives `share` entries until it is refused, and counts them.
    fn fill(queue: &mut Queue, cost: u32) -> u32 {
        let mut share = Share::default();
        while queue.admits(&share, cost, 0) {
            (queue.used, share.used) = (queue.used + cost, share.used + cost);
        }
        share.used
    }

    #[test]
    fn each_peer_has_room_whatever_the_others_hold_and_the_queue_never_overruns() {
        let mut queue = Queue::new(2048, 4);
        assert_eq!([(); 4].map(|()| fill(&mut queue, 1)), [1792, 64, 64, 64]);
        let mut queue = Queue::new(2048, 10_000);
        assert_eq!(fill(&mut queue, 8), 1792);
        assert_eq!((0..10_000).map(|_| fill(&mut queue, 1)).sum::<u32>(), 256);
    }
}
