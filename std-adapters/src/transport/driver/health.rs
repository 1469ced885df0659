//! Finds out that a peer is dead, and ends its transfers.
//!
//! A provider reports the same errors for a dead peer as for a live one that refused a key and
//! dropped the connection, and for some transfers it reports nothing. So an error makes the peer a
//! *suspect*, and the op waits for the verdict. A peer that is merely silent is never taken for
//! dead: it may be stopped or busy.

use std::time::{Duration, Instant};

use super::Driver;
use super::admission::Side;
use super::contexts::Contexts;
use super::slots::{Owner, Posting, Slot, SlotIndex, State};
use crate::Rank;
use crate::transport::backend::{Action, Liveness, Local};
use crate::transport::{Tag, TransportError};

/// How often a suspect is looked at. It is also the time that a lost peer's last messages have to
/// come in, and then the time that the provider has to cancel its transfers.
const TICK: Duration = Duration::from_millis(20);

/// A dying process closes its connections and its listener one after the other, so a sign of life
/// counts only this long after the error.
const SETTLING: Duration = Duration::from_millis(100);

/// A suspect that takes no message in this many looks is presumed dead. Time would not do, since an
/// engine that is not driven, or a process that is stopped, gives the peer no chance.
const MOST_LOOKS: u8 = 100;

/// A peer that completes nothing is looked at after half the time that it has been silent, within
/// these.
const SHORTEST_SILENCE: Duration = Duration::from_millis(250);
const LONGEST_SILENCE: Duration = Duration::from_secs(8);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Health {
    Alive,
    /// Its transmits wait for the alias that it will know us by.
    Joining,
    /// Its transmits wait.
    Suspect {
        since: Instant,
        looks: u8,
    },
    /// Its transmits fail. It is alive again if a probe gets through.
    PresumedDead,
    Dead,
}

impl Health {
    #[inline]
    pub(super) fn is_alive(self) -> bool {
        matches!(self, Self::Alive)
    }

    #[inline]
    pub(super) fn is_lost(self) -> bool {
        matches!(self, Self::PresumedDead | Self::Dead)
    }
}

/// A peer that has transmits or fragments under way, or is not [`Health::Alive`] and has transfers to end.
#[derive(Clone, Copy)]
pub(super) struct Watch {
    /// `None` if a transmit or a fragment has completed since the last look.
    silent_since: Option<Instant>,
    /// The backend has a check under way, which it ends only when it is asked again.
    is_checking: bool,
    due: Instant,
}

/// The peers that have a [`Watch`].
pub(super) struct Watchlist {
    peers: Vec<Rank>,
    /// When the first of them is due.
    pub(super) due: Option<Instant>,
}

impl Watchlist {
    pub(super) fn new(ranks: usize) -> Self {
        Self { peers: Vec::with_capacity(ranks.min(64)), due: None }
    }

    pub(super) fn forget(&mut self, rank: Rank) {
        self.peers.retain(|&other| other != rank);
    }
}

impl Driver {
    #[inline]
    pub(super) fn watch(&mut self, rank: Rank) {
        let peer = &self.peers[rank];
        if peer.watch.is_none() {
            self.look_after(rank, if peer.health.is_alive() { SHORTEST_SILENCE } else { TICK });
        }
    }

    #[inline]
    pub(super) fn note_sign_of_life(&mut self, rank: Rank) {
        if let Some(watch) = &mut self.peers[rank].watch {
            watch.silent_since = None;
        }
    }

    #[cold]
    fn look_after(&mut self, rank: Rank, delay: Duration) {
        let now = Instant::now();
        let (watch, due) = (&mut self.peers[rank].watch, now + delay);
        if watch.replace(Watch { silent_since: Some(now), is_checking: false, due }).is_none() {
            self.watchlist.peers.push(rank);
        }
        self.watchlist.due = Some(self.watchlist.due.map_or(due, |first| first.min(due)));
    }

    /// Ends a transfer with an error that may mean that its peer is dead.
    #[cold]
    pub(super) fn fail_and_suspect(&mut self, index: SlotIndex, error: TransportError) {
        let rank = self.slots[index].peer;
        let slot = &self.slots[index];
        if !slot.owner.is_user() || slot.is_wildcard() || self.is_closing {
            return self.complete(index, Err(error));
        }
        if self.peers[rank].health.is_lost() {
            return self.complete(index, Err(self.membership.loss(rank)));
        }
        self.slots[index].state = State::Suspended(error);
        self.leave_line(index);
        if self.peers[rank].health.is_alive() {
            self.peers[rank].health = Health::Suspect { since: Instant::now(), looks: 0 };
            self.look_after(rank, Duration::ZERO);
            self.polls_until_clock_read = 0;
        }
    }

    /// Looks at every peer that is due.
    #[cold]
    pub(super) fn look_at_peers(&mut self, now: Instant) {
        let mut place = 0;
        while let Some(&rank) = self.watchlist.peers.get(place) {
            if self.peers[rank].watch.is_some_and(|watch| watch.due <= now) {
                let delay = self.look_at(rank, now);
                let watch = &mut self.peers[rank].watch;
                *watch = watch.zip(delay).map(|(watch, delay)| Watch { due: now + delay, ..watch });
            }
            match self.peers[rank].watch {
                Some(_) => place += 1,
                None => _ = self.watchlist.peers.swap_remove(place),
            }
        }
        let watches = self.watchlist.peers.iter().filter_map(|&rank| self.peers[rank].watch);
        self.watchlist.due = watches.map(|watch| watch.due).min();
    }

    /// Says when to look again, if at all.
    fn look_at(&mut self, rank: Rank, now: Instant) -> Option<Duration> {
        match self.peers[rank].health {
            Health::Alive => self.look_at_silence(rank, now),
            Health::Joining => None,
            Health::Suspect { since, looks } => {
                self.peers[rank].health = Health::Suspect { since, looks: looks.saturating_add(1) };
                match self.liveness(rank) {
                    Liveness::Dead => self.pronounce(rank, Health::Dead),
                    Liveness::Alive if now - since >= SETTLING => {
                        self.pronounce(rank, Health::Alive)
                    }
                    Liveness::Alive => {}
                    _ if looks >= MOST_LOOKS => self.pronounce(rank, Health::PresumedDead),
                    Liveness::Checking => {}
                    Liveness::Unknown => self.probe(rank),
                }
                Some(TICK)
            }
            Health::PresumedDead | Health::Dead => self.recall_from_lost(rank).then_some(TICK),
        }
    }

    fn look_at_silence(&mut self, rank: Rank, now: Instant) -> Option<Duration> {
        let (peer, mut watch) = (&self.peers[rank], self.peers[rank].watch?);
        let share = &peer.shares[Side::Transmit as usize];
        let is_awaited = share.used > 0
            || share.waiting.first().is_some()
            || self.slots.any(|slot| slot.is_fragmented && slot.peer == rank);
        if !is_awaited && !watch.is_checking {
            return None;
        }
        let silence = now - *watch.silent_since.get_or_insert(now);
        let liveness =
            (silence >= SHORTEST_SILENCE || watch.is_checking).then(|| self.liveness(rank));
        watch.is_checking = liveness == Some(Liveness::Checking);
        self.peers[rank].watch = Some(watch);
        Some(match liveness.unwrap_or(Liveness::Alive) {
            Liveness::Dead => {
                self.pronounce(rank, Health::Dead);
                TICK
            }
            Liveness::Checking => (silence / 8).clamp(TICK, LONGEST_SILENCE),
            _ => (silence / 2).clamp(SHORTEST_SILENCE, LONGEST_SILENCE),
        })
    }

    pub(super) fn liveness(&mut self, rank: Rank) -> Liveness {
        let address = self.peers[rank].address;
        self.backend.as_mut().map_or(Liveness::Unknown, |backend| backend.liveness(address))
    }

    /// Sends an empty message that no receive matches, unless one is on its way.
    #[cold]
    pub(super) fn probe(&mut self, rank: Rank) {
        if self.ping(rank) {
            return;
        }
        let is_probe = |slot: &Slot| slot.owner == Owner::Endpoint && slot.is_with_provider();
        if self.slots.any(|slot| slot.peer == rank && is_probe(slot)) {
            return;
        }
        let (tags, own) = (self.roster.tags, self.roster.rank);
        let Ok(tag) = tags.pack(own, Tag::probe(tags)) else { return };
        let index = self.claim(Owner::Endpoint, rank, Action::Send { tag }, Local::NONE);
        if !(self.queues[Side::Transmit as usize].has_room() && self.post(index, Posting::Standing))
        {
            self.slots.release(index);
        }
    }

    /// Takes note that a probe got through.
    #[cold]
    pub(super) fn acquit(&mut self, rank: Rank) {
        if matches!(self.peers[rank].health, Health::Suspect { .. } | Health::PresumedDead) {
            self.pronounce(rank, Health::Alive);
        }
    }

    /// Gives the verdict on a peer, and ends the transfers that were waiting for it.
    fn pronounce(&mut self, rank: Rank, health: Health) {
        if health.is_lost() {
            if self.membership.has_guest(rank) {
                return self.note_death(rank);
            }
            tracing::warn!(peer = %rank, "lost a peer");
        }
        self.set_health(rank, health);
    }

    /// Fails the transmits of a peer that has left or been removed, and starts recalling the rest.
    pub(super) fn end_transfers(&mut self, rank: Rank) {
        self.set_health(rank, Health::Dead);
        self.look_after(rank, TICK);
    }

    pub(super) fn set_health(&mut self, rank: Rank, health: Health) {
        self.peers[rank].health = health;
        let loss = self.membership.loss(rank);
        for index in self.slots.select(|slot| slot.peer == rank) {
            let slot = &mut self.slots[index];
            slot.is_in_vain = false;
            let error = match &slot.state {
                State::Suspended(error) if health.is_alive() => error.clone(),
                State::Suspended(_) => loss.clone(),
                State::Waiting if health.is_lost() && slot.awaited_tag().is_none() => loss.clone(),
                _ => continue,
            };
            self.complete(index, Err(error));
        }
    }

    /// Takes each posted transfer of a lost peer one step towards its end, and says whether to
    /// take another. A receive is left posted for one step, in which it takes a message that has arrived.
    fn recall_from_lost(&mut self, rank: Rank) -> bool {
        self.read_completions_until(|_| false);
        if !self.peers[rank].health.is_lost() {
            return true;
        }
        let is_overrun = self.queues[Side::Transmit as usize].is_overrun();
        if self.is_known_dead(rank) && !is_overrun {
            self.recall_long_sends(rank);
        }
        let posted = self.posted_for(rank);
        for &index in &posted {
            match self.slots[index].state {
                State::Posted(Posting::Cancelling) => {
                    self.give_up(index, self.membership.loss(rank));
                }
                _ => self.cancel(index),
            }
        }
        is_overrun || !posted.is_empty()
    }

    /// A peer that has only left or been removed may still take what was sent to it.
    fn is_known_dead(&self, rank: Rank) -> bool {
        match self.membership.has_guest(rank) {
            true => self.membership.is_dead(rank),
            false => self.peers[rank].health == Health::Dead,
        }
    }

    /// Takes back the rendezvous sends that have had a step in which to be acknowledged.
    fn recall_long_sends(&mut self, rank: Rank) {
        let Some(backend) = &mut self.backend else { return };
        // SAFETY: a backend shows only the contexts that `post` gave it.
        let slot_of = |context| unsafe { Contexts::slot_of(context) };
        let is_lost = |context| {
            let slot = &self.slots[slot_of(context)];
            slot.peer == rank
                && matches!(slot.state, State::Posted(Posting::Cancelling) | State::Stuck(_))
        };
        let mut ended = Vec::new();
        backend.recall_rendezvous(&is_lost, &mut |send| ended.push(send));
        for send in ended {
            self.on_result(slot_of(send.context), send.result);
        }
    }

    pub(super) fn cancel_transfers(&mut self, rank: Rank) {
        self.posted_for(rank).into_iter().for_each(|index| self.cancel(index));
    }

    /// It leaves out those with which a membership ends.
    fn posted_for(&self, rank: Rank) -> Vec<SlotIndex> {
        self.slots.select(|slot| {
            slot.peer == rank
                && matches!(slot.state, State::Posted(_))
                && !matches!(slot.owner, Owner::Sink | Owner::Record)
        })
    }
}
