//! Take a 256-byte entry, write a word in it, and return it.

use std::hint::black_box;
use std::sync::Arc;

use crossbeam_utils::Backoff;

use super::trays::{TRAY, Trays, tray};
use crate::harness::Contender;

pub(crate) const ENTRY_BYTES: usize = 256;
/// What a pool usually holds.
pub(crate) const ENTRIES: usize = 4096;
pub(crate) const BULK: usize = 64;
/// With the taker's own, 1,024 entries are on their way to the returning thread at most.
const TRAYS_IN_FLIGHT: usize = 3;

#[derive(Clone, Copy)]
pub(crate) enum Shape {
    /// Each thread takes an entry and returns it.
    Cycle { threads: usize },
    /// One thread takes and another returns.
    CrossThread,
    /// Takes `BULK` entries, then returns them.
    Bulk,
    /// Takes every entry of the pool, then returns them.
    Sweep { entries: usize },
}

impl Shape {
    /// How many entries a contender starts with, so that none runs dry because of its caches.
    pub(crate) fn entries(self) -> usize {
        match self {
            Self::Cycle { threads } => ENTRIES.max(threads * 1024),
            Self::CrossThread | Self::Bulk => ENTRIES,
            Self::Sweep { entries } => entries,
        }
    }
}

/// One thread's way into a pool that deals in single entries.
pub(crate) trait Singles {
    type Entry: Send + 'static;

    /// Takes an entry and writes `word` at its start. It is always inlined, since a user's loop
    /// would call the pool itself.
    fn take(&mut self, word: u64) -> Self::Entry;

    fn put(&mut self, entry: Self::Entry);
}

/// One thread's way into a pool that has loops of its own: bulk calls, or loops in C.
pub(crate) trait Loops {
    type Entry: Send + 'static;

    /// Takes, writes and returns an entry, `count` times.
    fn cycle(&mut self, count: u64);

    /// Takes and writes `count` entries, and adds them to `held`, which has room.
    fn fill(&mut self, held: &mut Vec<Self::Entry>, count: usize);

    /// Returns everything in `held`.
    fn drain(&mut self, held: &mut Vec<Self::Entry>);
}

impl<S: Singles> Loops for S {
    type Entry = S::Entry;

    #[inline]
    fn cycle(&mut self, count: u64) {
        for word in 0..count {
            let mut entry = self.take(word);
            black_box(&mut entry);
            self.put(entry);
        }
    }

    #[inline]
    fn fill(&mut self, held: &mut Vec<S::Entry>, count: usize) {
        held.extend((0..count).map(|word| self.take(word as u64)));
    }

    #[inline]
    fn drain(&mut self, held: &mut Vec<S::Entry>) {
        held.drain(..).for_each(|entry| self.put(entry));
    }
}

#[inline]
pub(crate) fn write_word(bytes: &mut [u8], word: u64) {
    bytes[..8].copy_from_slice(&word.to_ne_bytes());
}

/// Starts the threads of `shape`. Each calls `join` once, for its own way into the pool.
pub(crate) fn start<L: Loops>(
    contender: &mut Contender,
    shape: Shape,
    join: impl Fn() -> L + Send + Sync + 'static,
) {
    match shape {
        Shape::Cycle { threads } => contender.threads(threads, move |worker| {
            let mut pool = join();
            worker.repeat(move |count| pool.cycle(count));
        }),
        Shape::CrossThread => cross_thread(contender, join),
        Shape::Bulk => take_then_return(contender, BULK, join),
        Shape::Sweep { entries } => take_then_return(contender, entries, join),
    }
}

fn take_then_return<L: Loops>(
    contender: &mut Contender,
    entries: usize,
    join: impl Fn() -> L + Send + 'static,
) {
    contender.thread(move |worker| {
        let (mut pool, mut held) = (join(), Vec::with_capacity(entries));
        worker.attempt(move |count| {
            let rounds = count.div_ceil(entries as u64);
            for _ in 0..rounds {
                pool.fill(&mut held, entries);
                pool.drain(black_box(&mut held));
            }
            rounds * entries as u64
        });
    });
}

fn cross_thread<L: Loops>(contender: &mut Contender, join: impl Fn() -> L + Send + Sync + 'static) {
    let trays = Arc::new(Trays::new(TRAYS_IN_FLIGHT, 1));
    contender.threads(2, move |worker| {
        let (mut pool, trays) = (join(), &*trays);
        if worker.index() == 0 {
            let (mut held, backoff) = (tray(), Backoff::new());
            worker.attempt(move |count| {
                let count = (TRAY - held.len()).min(count as usize);
                match count {
                    0 => _ = trays.empty.exchange(&mut held, &trays.full, &backoff),
                    _ => pool.fill(&mut held, count),
                }
                count as u64
            });
        } else {
            worker.serve(move || {
                let Some(mut held) = trays.full.take() else { return false };
                pool.drain(&mut held);
                trays.empty.put(held);
                true
            });
        }
    });
}
