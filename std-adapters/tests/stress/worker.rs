//! One thread's random walk.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use pinlane::buffer::{Cache, Local, Pool, TakeError};
use pinlane::progress::{Direction, Lane, OpError, Options, Outcome, Submitter, Ticket, Token};
use pinlane_core::queue::{Chain, Node};

use crate::dice::Dice;
use crate::holdings::{Held, IDS, Item, LIST, Parcel, SLOT_SIZE};
use crate::ledger::{Event, Receipt, note_outcome};
use crate::round::Round;
use crate::work::{LAST_PARKED, Work};

const MOST_HELD: usize = 256;
const MOST_TICKETS: usize = 48;

struct Pending<'a> {
    ticket: Ticket<Work>,
    lane: &'a Lane,
    must_cancel: bool,
}

pub(crate) struct Worker<'a> {
    name: usize,
    dice: Dice,
    round: &'a Round<'a>,
    orphans: Pool<Local, Receipt>,
    cache: Cache,
    /// One for each crew.
    submitters: [Submitter; 3],
    held: Vec<Held>,
    pending: VecDeque<Pending<'a>>,
    /// For each crew and lane, the last of our ops to start.
    order: [[Arc<AtomicU64>; 3]; 3],
    ops: u64,
}

fn check(outcome: &Outcome<Work>) {
    outcome.iter().for_each(Work::assert_done);
}

impl<'a> Worker<'a> {
    pub(crate) fn new(
        name: usize,
        dice: Dice,
        round: &'a Round<'a>,
        orphans: Pool<Local, Receipt>,
    ) -> Self {
        let (cache, (held, pending, order)) = (round.stores.pools[0].cache(), Default::default());
        let submitters = round.crews.map(|crew| crew.engine.submitter());
        Self { name, dice, round, orphans, cache, submitters, held, pending, order, ops: 0 }
    }

    /// Makes at least `length` operations, and returns how many.
    pub(crate) fn run(mut self, length: u64) -> u64 {
        let is_wrecker = self.round.is_stormy && self.name == 0;
        let mut wreck_at = is_wrecker.then(|| self.dice.below(length as usize) as u64);
        while self.ops < length {
            match self.dice.below(256) {
                0 if self.dice.one_in(2) => self.transfer(),
                1 if self.round.is_stormy && self.dice.one_in(8) => {
                    self.round.hinder(&mut self.dice);
                }
                2 => self.submit_batch(),
                3..=8 => self.submit(),
                9..=12 => self.mail(),
                13 => self.collect_mail(),
                14 if self.dice.one_in(32) => _ = self.round.stores.staging.trim(),
                15 => self.cache.flush(),
                16..=23 => self.take_many(),
                _ if self.dice.below(MOST_HELD) < self.held.len() => self.give_back(),
                _ => self.take(),
            }
            if wreck_at.take_if(|at| self.ops >= *at).is_some() {
                self.submit_batch();
                self.round.wreck(&mut self.dice);
            }
        }
        self.mail();
        self.retire_down_to(0);
        self.ops
    }

    /// Counts an operation, and gives a stamp that names this worker and exceeds its earlier ones.
    fn stamp(&mut self) -> u64 {
        self.ops += 1;
        self.ops << 16 | self.name as u64
    }

    fn hold(&mut self, item: Item) {
        let held = Held::new(item, self.stamp());
        self.held.push(held);
    }

    fn take(&mut self) {
        let (stores, dice) = (self.round.stores, &mut self.dice);
        let item = match dice.below(16) {
            0..=3 => self.cache.take().ok().map(Item::Entry),
            4..=7 => stores.pools[dice.below(2)].take().ok().map(Item::Entry),
            8 | 9 => IDS.take().map(Item::Id),
            10 | 11 => LIST.pop().map(Item::Slot),
            12 => {
                let len = SLOT_SIZE << dice.below(3);
                stores.shared.take(0, Direction::Send, len).ok().map(Item::Run)
            }
            13 => match self.orphans.take() {
                Err(TakeError::Registration { .. }) => return Event::FailedGrowth.note(),
                taken => taken.ok().map(Item::Orphan),
            },
            _ => {
                let most = 64 << dice.below(8);
                stores.staging.take_aligned(8 + dice.below(most), 64).ok().map(Item::Block)
            }
        };
        item.map_or_else(|| Event::Exhausted.note(), |item| self.hold(item));
    }

    fn take_many(&mut self) {
        let (count, mut entries) = (self.dice.below(9), Vec::new());
        match self.dice.below(3) {
            0 => _ = self.cache.try_take_many(count, &mut entries),
            1 => _ = self.round.stores.pools[0].take_many(count, &mut entries),
            _ => LIST.pop_chain(count).for_each(|slot| self.hold(Item::Slot(slot))),
        }
        entries.into_iter().for_each(|entry| self.hold(Item::Entry(entry)));
    }

    fn pick(&mut self) -> Option<Held> {
        let count = self.held.len();
        (count > 0).then(|| self.held.swap_remove(self.dice.below(count)))
    }

    fn give_back(&mut self) {
        self.ops += 1;
        match self.pick().map(Held::release) {
            // It may be of the other pool, and must then find its way home.
            Some(Item::Entry(entry)) if self.dice.one_in(2) => self.cache.put(entry),
            item => drop(item),
        }
    }

    fn mail(&mut self) {
        let (stores, sender, mut chain) = (self.round.stores, self.name, Chain::new());
        for _ in 0..=self.dice.below(4) {
            let Some(held) = self.pick() else { break };
            let number = stores.parcels[sender][0].fetch_add(1, Relaxed);
            chain.push(Box::new(Node::new(Parcel { sender, number, held })));
            self.ops += 1;
        }
        stores.post.push_chain(chain).unwrap();
    }

    fn collect_mail(&mut self) {
        self.round.stores.drain(|mut held| {
            held.pass_to(self.stamp());
            self.held.push(held);
        });
    }

    fn transfer(&mut self) {
        let stamp = self.stamp();
        self.round.transfer(&mut self.dice, stamp);
    }

    fn work(&mut self, crew: usize) -> (&'a Lane, Work) {
        let (lane, held, stamp) = (self.dice.below(3), self.pick(), self.stamp());
        let work = Work::new(&mut self.dice, held, stamp, &self.order[crew][lane]);
        (&self.round.crews[crew].lanes[lane], work)
    }

    fn submit(&mut self) {
        let crew = self.dice.below(3);
        let (lane, work) = self.work(crew);
        let (stalls, hasty) = (work.stalls(), Options::new().timeout(Duration::from_micros(50)));
        let is_accepted = match self.dice.below(8) {
            0 => {
                let receipt = Receipt::new();
                let callback = move |outcome| {
                    note_outcome(&outcome);
                    check(&outcome);
                    drop(receipt);
                };
                lane.submit_then(work, hasty, callback).is_ok()
            }
            1 => lane.submit_with(work, hasty).map(|_| Event::WalkedAway.note()).is_ok(),
            2..=4 => {
                let submitted = self.submitters[crew].submit(lane, work);
                submitted.map(|ticket| self.keep(ticket, lane, stalls)).is_ok()
            }
            _ => lane.submit(work).map(|ticket| self.keep(ticket, lane, stalls)).is_ok(),
        };
        if is_accepted { Event::Accepted } else { Event::Refused }.note();
        lane.engine().wake(Token::from_bits(LAST_PARKED.load(Relaxed)));
        if self.pending.len() > MOST_TICKETS || !is_accepted {
            self.retire_down_to(self.pending.len() / 2);
        }
    }

    fn submit_batch(&mut self) {
        let crew = self.dice.below(3);
        let mut batch = self.round.crews[crew].engine.batch();
        for _ in 0..=self.dice.below(6) {
            let (lane, work) = self.work(crew);
            let stalls = work.stalls();
            let staged = batch.push(lane, work).map(|ticket| self.keep(ticket, lane, stalls));
            if staged.is_ok() { Event::Accepted } else { Event::Refused }.note();
        }
        // Committed, refused or dropped, each of its tickets must resolve.
        if !self.dice.one_in(8) {
            _ = batch.commit();
        }
    }

    fn keep(&mut self, ticket: Ticket<Work>, lane: &'a Lane, must_cancel: bool) {
        if self.dice.one_in(32) {
            ticket.cancel();
        }
        self.pending.push_back(Pending { ticket, lane, must_cancel });
    }

    fn retire_down_to(&mut self, count: usize) {
        let oldest = self.pending.len() - count;
        let stalled = self.pending.iter().take(oldest).filter(|pending| pending.must_cancel);
        stalled.for_each(|pending| pending.ticket.cancel());
        for Pending { mut ticket, lane, .. } in self.pending.drain(..oldest) {
            // A submitter takes any engine's ticket, and must keep only its own descriptors.
            let outcome = match self.submitters.get_mut(self.dice.below(4)) {
                Some(submitter) => self.round.finish_by(|spell| submitter.wait(&mut ticket, spell)),
                None => self.round.finish(ticket),
            };
            check(&outcome);
            if outcome.is_err_and(|failure| matches!(failure.error, OpError::LaneFailed(_))) {
                lane.reset();
            }
        }
    }
}
