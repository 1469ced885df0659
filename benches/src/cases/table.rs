//! `table/`: look up a peer that is already set up, in random order, and read its base address.

use std::hint::black_box;
use std::sync::OnceLock;

use dashmap::DashMap;
use pinlane_core::Rank;
use pinlane_core::table::{Lookup, Table};
use rustc_hash::FxBuildHasher;

use crate::baselines::Mutex;
use crate::harness::{Case, OURS, Suite, Worker, cpus};

const RANKS: u32 = 4096;

/// What a window knows of a rank.
#[derive(Clone, Copy)]
pub(super) struct Peer {
    base: u64,
    _size: u64,
    _key: u64,
}

impl Peer {
    pub(super) fn new(rank: u32) -> Self {
        Self { base: u64::from(rank) << 12, _size: 1 << 12, _key: rank.into() }
    }
}

pub(super) fn run(suite: &mut Suite<'_>) {
    suite.case("table/hit", |case| enter(case, RANKS, 1));
    for threads in cpus::thread_counts() {
        suite.case(&format!("table/{threads}-threads"), |case| enter(case, RANKS, threads));
    }
    for ranks in [RANKS, 10 * RANKS, 100 * RANKS] {
        suite.case(&format!("growth/ranks-{ranks}"), |case| enter(case, ranks, 1));
    }
}

/// A table for `ranks` ranks, of which `known` are set up.
pub(super) fn our_table(ranks: u32, known: impl Iterator<Item = u32>) -> Table<Peer> {
    let table = Table::new(ranks).expect("a valid size");
    for rank in known {
        let Ok(Lookup::Claimed(claim)) = table.lookup(Rank::new(rank)) else {
            panic!("the first lookup of rank {rank} claims it");
        };
        claim.publish(Peer::new(rank));
    }
    table
}

fn enter(case: &mut Case<'_>, ranks: u32, threads: usize) {
    case.enter(OURS, |contender| {
        let table = our_table(ranks, 0..ranks);
        contender.threads(threads, move |worker| {
            look_up(worker, ranks, &table, |table, rank| {
                table.get(Rank::new(rank)).map(|peer| peer.base)
            });
        });
    });
    case.enter("OnceLock", |contender| {
        let table: Box<[_]> = (0..ranks).map(|rank| OnceLock::from(Peer::new(rank))).collect();
        contender.threads(threads, move |worker| {
            look_up(worker, ranks, &table, |table, rank| {
                table.get(rank as usize)?.get().map(|peer| peer.base)
            });
        });
    });
    case.enter("dashmap", |contender| {
        let table: DashMap<_, _, FxBuildHasher> =
            (0..ranks).map(|rank| (rank, Peer::new(rank))).collect();
        contender.threads(threads, move |worker| {
            look_up(worker, ranks, &table, |table, rank| table.get(&rank).map(|peer| peer.base));
        });
    });
    case.enter("mutex", |contender| {
        let table = Mutex::new((0..ranks).map(|rank| Some(Peer::new(rank))).collect::<Vec<_>>());
        contender.threads(threads, move |worker| {
            look_up(worker, ranks, &table, |table, rank| {
                table.lock().get(rank as usize)?.map(|peer| peer.base)
            });
        });
    });
}

/// Every contender is one reference away. A closure would capture a boxed slice's pointer and length
/// but only the address of any other table, and so charge the others a load that is not theirs.
fn look_up<T>(worker: Worker, ranks: u32, table: &T, base_of: impl Fn(&T, u32) -> Option<u64>) {
    let mut order: Vec<_> = (0..ranks).collect();
    fastrand::Rng::with_seed(worker.index() as u64).shuffle(&mut order);
    let mut next = 0;
    worker.attempt(move |count| {
        let table = table;
        let turn = &order[next..order.len().min(next + count as usize)];
        next = (next + turn.len()) % order.len();
        for &rank in turn {
            black_box(base_of(table, rank).expect("every rank is set up"));
        }
        turn.len() as u64
    });
}
