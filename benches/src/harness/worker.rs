//! What runs on a contender's threads: the timed loops.
//!
//! A thread lives as long as its case and sleeps between samples, so thread-local heaps and caches
//! stay warm, as they would in a real program.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{Receiver, Sender};
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use crossbeam_utils::Backoff;

/// Work between two readings of the clock grows until it takes this long.
const BLOCK_TIME: Duration = Duration::from_micros(25);
/// A latency sample times one operation after this many untimed ones, which keep up the
/// contention. Adding the timed one gives a prime, so it does not fall in step with any refill.
const UNTIMED_OPS: u64 = 16;

#[derive(Clone, Copy, Eq, PartialEq)]
pub(super) enum Pass {
    Throughput,
    Latency,
}

/// One sample, shared by the threads that take it.
pub(super) struct Lap {
    pass: Pass,
    length: Duration,
    absent: AtomicUsize,
    /// Threads that have not yet either finished or turned out to be serving.
    working: AtomicUsize,
    start: OnceLock<Instant>,
}

impl Lap {
    pub(super) fn new(pass: Pass, length: Duration, threads: usize) -> Self {
        let (absent, working) = (threads.into(), threads.into());
        Self { pass, length, absent, working, start: OnceLock::new() }
    }

    /// Waits for the other threads, and returns the start that they all share.
    fn line_up(&self) -> Instant {
        if self.absent.fetch_sub(1, Ordering::Relaxed) == 1 {
            return *self.start.get_or_init(Instant::now);
        }
        loop {
            match self.start.get() {
                Some(&start) => return start,
                None => thread::yield_now(),
            }
        }
    }
}

/// What one thread did in a sample.
pub(super) struct Tally {
    /// `None` for a thread that serves the others.
    pub(super) ops: Option<u64>,
    pub(super) elapsed: Duration,
    pub(super) latencies: Vec<Duration>,
}

/// A contender's thread, once it has set itself up, calls one of these methods to be timed. They
/// return when the case is over.
pub(crate) struct Worker {
    pub(super) index: usize,
    pub(super) laps: Receiver<Arc<Lap>>,
    pub(super) tallies: Sender<Tally>,
}

impl Worker {
    /// This thread's number within its contender.
    pub(crate) fn index(&self) -> usize {
        self.index
    }

    /// Times `run(n)`, which does `n` operations.
    pub(crate) fn repeat(self, mut run: impl FnMut(u64)) {
        self.attempt(|ops| {
            run(ops);
            ops
        });
    }

    /// Times `run(n)`, which does about `n` operations and says how many. It answers 0 when it
    /// did the benchmark's own housekeeping instead, which counts in throughput but not latency.
    pub(crate) fn attempt(self, mut run: impl FnMut(u64) -> u64) {
        // One out-of-line copy of each loop keeps its code the same in both passes, and easy to
        // find in a disassembly.
        self.take_laps(std::hint::black_box(&mut run));
    }

    fn take_laps(self, run: &mut dyn FnMut(u64) -> u64) {
        let mut block = 1;
        for lap in &self.laps {
            let mut latencies = Vec::new();
            if lap.pass == Pass::Latency {
                latencies.reserve(1 << 18);
            }
            let start = lap.line_up();
            let deadline = start + lap.length;
            let (mut ops, mut now) = (0, Instant::now());
            // A sample must hold some work even if this thread was kept off its CPU throughout.
            while now < deadline || ops == 0 {
                if lap.pass == Pass::Throughput {
                    let done = run_block(run, block);
                    let before = std::mem::replace(&mut now, Instant::now());
                    if done >= block && now - before < BLOCK_TIME {
                        block *= 2;
                    }
                    ops += done;
                } else {
                    ops += run_block(run, UNTIMED_OPS);
                    let before = Instant::now();
                    let done = run(1);
                    now = Instant::now();
                    if done > 0 {
                        latencies.push(now - before);
                    }
                    ops += done;
                }
            }
            // Ordering: Release lets a server see all that we sent; pairs with the load in `serve`.
            lap.working.fetch_sub(1, Ordering::Release);
            let _ = self.tallies.send(Tally { ops: Some(ops), elapsed: now - start, latencies });
        }
    }

    /// Consumes what the other threads produce. `poll` says whether it found anything, and a
    /// sample lasts until they have stopped and it finds nothing.
    pub(crate) fn serve(self, mut poll: impl FnMut() -> bool) {
        for lap in &self.laps {
            lap.working.fetch_sub(1, Ordering::Relaxed);
            let start = lap.line_up();
            let backoff = Backoff::new();
            loop {
                // Ordering: Acquire pairs with the Release `fetch_sub` in `take_laps`.
                let last_look = lap.working.load(Ordering::Acquire) == 0;
                if poll() {
                    backoff.reset();
                } else if last_look {
                    break;
                } else {
                    backoff.snooze();
                }
            }
            let tally = Tally { ops: None, elapsed: start.elapsed(), latencies: Vec::new() };
            let _ = self.tallies.send(tally);
        }
    }
}

/// Does about `ops` operations, or fewer if `run` is starved twice in a row.
fn run_block(run: &mut dyn FnMut(u64) -> u64, ops: u64) -> u64 {
    let (mut done, mut starved) = (0, false);
    while done < ops {
        let step = run(ops - done);
        if step == 0 && starved {
            break;
        }
        starved = step == 0;
        done += step;
    }
    done
}
