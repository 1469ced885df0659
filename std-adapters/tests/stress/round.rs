//! One round: new threads, two new engines and a network between them, all torn down again.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use pinlane::Rank;
use pinlane::buffer::{Entry, Exposed, Local, Pool};
use pinlane::progress::{Direction, Engine, EngineBuilder, Lane, Outcome, Ticket, WaitError};
use pinlane::transport::embedded::{Faults, Network};
use pinlane::transport::{Endpoint, Tag, Transport};

use crate::dice::Dice;
use crate::holdings::Stores;
use crate::ledger::{Receipt, note_outcome};
use crate::worker::Worker;

/// Only a hang takes this long.
pub(crate) const PATIENCE: Duration = Duration::from_secs(300);
pub(crate) const MESSAGE_LEN: usize = 256;

/// An engine and the lanes that all workers share.
pub(crate) struct Crew {
    pub(crate) engine: Engine,
    /// An op's failure fails the first, and not the other two.
    pub(crate) lanes: [Lane; 3],
}

impl Crew {
    fn new(builder: EngineBuilder) -> Self {
        let engine = builder.grace(PATIENCE).build().unwrap();
        let lanes = [
            engine.lane(Direction::Send),
            engine.independent_lane(Direction::Send),
            engine.independent_lane(Direction::Receive),
        ];
        Self { engine, lanes }
    }

    /// The one that lasts the whole run, where a leak would add up. It is often full.
    pub(crate) fn steady() -> Self {
        Self::new(Engine::builder().max_in_flight(48))
    }
}

pub(crate) struct Round<'a> {
    pub(crate) stores: &'a Stores,
    /// Those of ranks 0 and 1, and then the steady one.
    pub(crate) crews: [&'a Crew; 3],
    pub(crate) endpoints: [Endpoint; 2],
    pub(crate) faults: [Faults; 2],
    /// Whether the network and the ranks' engines are sabotaged.
    pub(crate) is_stormy: bool,
    pub(crate) messages: Pool,
    pub(crate) targets: Pool<Exposed>,
    /// Targets of failed transfers, which a late write could still reach.
    pub(crate) tainted: Mutex<Vec<Entry<Exposed>>>,
    tags: AtomicU32,
}

/// Runs about `ops` operations, and returns how many there were.
pub(crate) fn run(number: u64, ops: u64, dice: &mut Dice, stores: &Stores, steady: &Crew) -> u64 {
    let second =
        if number.is_multiple_of(2) { Engine::builder() } else { Engine::builder().inline() };
    let crews = [Engine::builder(), second].map(Crew::new);
    let round = Round::new(stores, [&crews[0], &crews[1], steady], !number.is_multiple_of(3));
    let orphans = Pool::builder(64).initial(0).growth_step(2).max_entries(64);
    let orphans: Pool<Local, Receipt> = orphans
        .domain(round.endpoints[0].domain().clone())
        .state(|_| Ok::<_, String>(Receipt::new()))
        .build()
        .unwrap();

    let done = thread::scope(|scope| {
        let (round, count) = (&round, stores.parcels.len());
        let spawn = |name| {
            let (dice, orphans) = (dice.fork(), orphans.clone());
            scope.spawn(move || Worker::new(name, dice, round, orphans).run(ops / count as u64))
        };
        let workers: Vec<_> = (0..count).map(spawn).collect();
        drop(orphans);
        workers.into_iter().map(|worker| worker.join().unwrap()).sum()
    });

    let Round { endpoints, messages, targets, tainted, is_stormy, .. } = round;
    for Crew { engine, .. } in crews {
        match engine.shutdown(if is_stormy { Duration::ZERO } else { PATIENCE }) {
            Ok(()) => {}
            Err(report) => assert!(is_stormy && report.leaked == 0, "{report}"),
        }
    }
    drop((endpoints, tainted));
    for stats in [messages.stats(), targets.stats()] {
        assert_eq!(stats.available, stats.capacity);
    }
    steady.engine.drain(PATIENCE).unwrap();
    let counts = steady.engine.audit(PATIENCE).unwrap();
    assert_eq!(counts.available, counts.capacity);
    done
}

impl<'a> Round<'a> {
    fn new(stores: &'a Stores, crews: [&'a Crew; 3], is_stormy: bool) -> Self {
        let network = Network::new();
        let ports = [(); 2].map(|()| network.open().unwrap());
        let faults = ports.each_ref().map(|port| port.faults());
        let [first, second] = ports.map(Transport::from);
        let addresses = [first.address(), second.address()];
        let endpoints = [(0, first), (1, second)].map(|(rank, transport)| {
            let engine = &crews[rank as usize].engine;
            Endpoint::with_addresses(engine, transport, Rank::new(rank), &addresses).unwrap()
        });
        let registered = || {
            let [first, second] = endpoints.each_ref().map(|endpoint| endpoint.domain().clone());
            Pool::builder(MESSAGE_LEN).initial(0).growth_step(4).domain(first).domain(second)
        };
        let (messages, targets) = (registered().build(), registered().exposed().build());
        let (messages, targets) = (messages.unwrap(), targets.unwrap());
        let (tainted, tags) = Default::default();
        Self { stores, crews, endpoints, faults, is_stormy, messages, targets, tainted, tags }
    }

    pub(crate) fn unique_tag(&self) -> Tag {
        Tag::new(self.tags.fetch_add(1, Relaxed))
    }

    pub(crate) fn finish<O>(&self, mut ticket: Ticket<O>) -> Outcome<O> {
        self.finish_by(|timeout| ticket.wait(timeout))
    }

    /// Waits in short spells, because an op of any engine may depend on the inline one.
    pub(crate) fn finish_by<O>(
        &self,
        mut wait: impl FnMut(Duration) -> Result<Outcome<O>, WaitError>,
    ) -> Outcome<O> {
        let began = Instant::now();
        loop {
            self.crews[1].engine.poll();
            if let Ok(outcome) = wait(Duration::from_micros(200)) {
                note_outcome(&outcome);
                return outcome;
            }
            assert!(began.elapsed() < PATIENCE, "an op never resolved");
        }
    }

    /// Injects a failure that the round survives.
    pub(crate) fn hinder(&self, dice: &mut Dice) {
        let (port, count) = (&self.faults[dice.below(2)], 1 + dice.below(3) as u32);
        match dice.below(4) {
            0 => port.fail_transfers(count),
            1 => port.refuse_posts(count),
            2 => port.fail_registrations(count),
            _ => {
                port.pause();
                thread::yield_now();
                port.resume();
            }
        }
    }

    /// Ends one rank for good.
    pub(crate) fn wreck(&self, dice: &mut Dice) {
        let rank = dice.below(2);
        match dice.below(4) {
            0 => self.faults[rank].kill(),
            1 => self.faults[rank].fail_fatally(),
            _ => self.crews[rank].engine.abort(),
        }
    }
}
