//! A case: its contenders, their threads, and the order in which they are sampled.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use super::probe::Probe;
use super::stats::{self, Row, Sample};
use super::worker::{Lap, Pass, Tally, Worker};
use super::{Options, cpus};

const SAMPLE_TIME: Duration = Duration::from_millis(5);
/// With more threads than CPUs, a sample must span several time slices of each.
const CROWDED_SAMPLE_TIME: Duration = Duration::from_millis(50);
/// Latency samples of each contender: the fewest, and the most if it is too slow for `TIMINGS`.
const LATENCY_ROUNDS: (usize, usize) = (3, 15);
const TIMINGS: usize = 3000;
/// How many times the usual rounds to spend on getting enough samples of one mode.
const PATIENCE: usize = 3;

pub(crate) struct Case<'a> {
    options: &'a Options,
    contenders: Vec<Contender>,
    spans_cpus: bool,
    rounds: usize,
}

impl<'a> Case<'a> {
    pub(super) fn new(options: &'a Options) -> Self {
        Self { options, contenders: Vec::new(), spans_cpus: false, rounds: options.rounds }
    }

    /// Adds the contender that `set_up` builds, unless the command line leaves it out.
    pub(crate) fn enter(&mut self, name: &'static str, set_up: impl FnOnce(&mut Contender)) {
        if self.options.admits(name) {
            let mut contender = Contender { name, threads: Vec::new(), external: None };
            set_up(&mut contender);
            self.spans_cpus |= contender.threads.len() > 1;
            self.contenders.push(contender);
        }
    }

    /// Says that contenders use a second CPU through threads or processes of their own.
    pub(crate) fn spans_cpus(&mut self) {
        self.spans_cpus = true;
    }

    /// Takes half as many samples, for a case whose samples take very long.
    pub(crate) fn halve_rounds(&mut self) {
        self.rounds = self.rounds.div_ceil(2);
    }

    pub(super) fn measure(mut self, probe: Option<&Probe>) -> io::Result<Vec<Row>> {
        if self.contenders.is_empty() {
            return Ok(Vec::new());
        }
        let probe = probe.filter(|_| self.spans_cpus);
        let (count, rounds) = (self.contenders.len(), self.rounds);
        let mut rows: Vec<_> = self.contenders.iter().map(|it| Row::new(it.name)).collect();

        // The first sample waits for set-up and warms up, and is not kept.
        for contender in &mut self.contenders {
            contender.sample()?;
        }
        let mut before = probe.map(Probe::mode);
        // Programs that time themselves take a second a sample, which is too long to be patient.
        let slow = self.contenders.iter().any(|contender| contender.external.is_some());
        for round in 0..if slow { rounds } else { rounds * PATIENCE } {
            // Each round starts one further on, so that nobody always runs first.
            for index in (round..round + count).map(|turn| turn % count) {
                let sample = self.contenders[index].sample()?;
                let after = probe.map(Probe::mode);
                let mode = after.filter(|_| after == before);
                rows[index].samples.push(Sample { mode, ..sample });
                before = after;
            }
            let enough = match probe {
                Some(_) => stats::commonest_mode(&rows).1 >= rounds,
                None => round + 1 >= rounds,
            };
            if enough {
                break;
            }
        }
        if self.spans_cpus {
            for round in 0..LATENCY_ROUNDS.1.min(rounds) {
                for (contender, row) in self.contenders.iter().zip(&mut rows) {
                    if round >= LATENCY_ROUNDS.0 && row.latencies.len() >= TIMINGS {
                        continue;
                    }
                    let tallies = contender.lap(Pass::Latency);
                    row.latencies.extend(tallies.into_iter().flat_map(|tally| tally.latencies));
                }
            }
        }
        Ok(rows)
    }
}

/// One implementation in a case.
pub(crate) struct Contender {
    name: &'static str,
    threads: Vec<Thread>,
    external: Option<Box<dyn FnMut() -> io::Result<f64>>>,
}

struct Thread {
    laps: Sender<Arc<Lap>>,
    tallies: Receiver<Tally>,
    handle: JoinHandle<()>,
}

impl Contender {
    /// Starts a thread, pinned to the next CPU. `role` sets up, then calls a `Worker` method.
    pub(crate) fn thread(&mut self, role: impl FnOnce(Worker) + Send + 'static) {
        let index = self.threads.len();
        let ((laps, next_laps), (results, tallies)) = (channel(), channel());
        let worker = Worker { index, laps: next_laps, tallies: results };
        let handle = thread::Builder::new().name(self.name.into()).spawn(move || {
            cpus::pin(index);
            if catch_unwind(AssertUnwindSafe(|| role(worker))).is_err() {
                // Its team-mates would wait for it for ever.
                std::process::exit(101);
            }
        });
        self.threads.push(Thread { laps, tallies, handle: handle.expect("a thread can start") });
    }

    /// Starts `count` threads with the same role.
    pub(crate) fn threads(&mut self, count: usize, role: impl Fn(Worker) + Send + Sync + 'static) {
        let role = Arc::new(role);
        for _ in 0..count {
            let role = Arc::clone(&role);
            self.thread(move |worker| role(worker));
        }
    }

    /// Makes this a contender that times itself: `sample` returns nanoseconds per operation.
    pub(crate) fn external(&mut self, sample: impl FnMut() -> io::Result<f64> + 'static) {
        self.external = Some(Box::new(sample));
    }

    fn sample(&mut self) -> io::Result<Sample> {
        if let Some(sample) = &mut self.external {
            return Ok(Sample { ns: sample()?, slowest_share: None, mode: None });
        }
        let tallies = self.lap(Pass::Throughput);
        let elapsed = tallies.iter().map(|tally| tally.elapsed).max().unwrap_or_default();
        let ops: Vec<_> = tallies.iter().filter_map(|tally| tally.ops).collect();
        Ok(Sample::new(elapsed, &ops))
    }

    fn lap(&self, pass: Pass) -> Vec<Tally> {
        let threads = self.threads.len();
        let length = if threads > cpus::count() { CROWDED_SAMPLE_TIME } else { SAMPLE_TIME };
        let lap = Arc::new(Lap::new(pass, length, threads));
        for thread in &self.threads {
            let _ = thread.laps.send(Arc::clone(&lap));
        }
        let tallies = self.threads.iter().map(|thread| thread.tallies.recv());
        tallies.collect::<Result<_, _>>().expect("every thread stays until its case is over")
    }
}

impl Drop for Contender {
    fn drop(&mut self) {
        // Closing their channels ends the threads, and all must be told before any is joined.
        let handles: Vec<_> = self.threads.drain(..).map(|thread| thread.handle).collect();
        for handle in handles {
            let _ = handle.join();
        }
    }
}
