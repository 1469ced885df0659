//! `progress/`: submit an op that does nothing, run it on the progress thread, and collect it.
//!
//! A submitter keeps a fixed number in flight: it waits for the oldest before each new one.

use std::collections::VecDeque;
use std::hint::black_box;
use std::thread;
use std::time::Duration;

use crossbeam_channel::bounded;
use pinlane::progress::{
    Context, Direction, Engine, Op, Outcome, Step, Submitter, Ticket, WaitError,
};

use crate::baselines::Proxy;
use crate::harness::{Case, Contender, OURS, Suite, Worker, cpus};

const DEADLINE: Duration = Duration::from_secs(60);

/// The counts are for each submitter. The progress thread is pinned after the last of them.
#[derive(Clone, Copy)]
struct Shape {
    submitters: usize,
    in_flight: usize,
    lanes: usize,
}

impl Shape {
    fn ops(self) -> usize {
        self.submitters * self.in_flight
    }
}

pub(super) fn run(suite: &mut Suite<'_>) {
    let usual = Shape { submitters: 1, in_flight: 256, lanes: 1 };
    suite.case("progress/ops", |case| enter(case, usual));
    for threads in cpus::thread_counts().into_iter().filter(|&threads| threads > 2) {
        let shape = Shape { submitters: threads - 1, ..usual };
        suite.case(&format!("progress/{}-submitters", shape.submitters), |case| enter(case, shape));
    }
    let depths = [10, 100, 1000, 10_000, 100_000];
    for in_flight in depths {
        let name = format!("growth/ops-in-flight-{in_flight}");
        suite.case(&name, |case| enter(case, Shape { in_flight, ..usual }));
    }
    for depth in depths {
        let name = format!("growth/queued-ops-{depth}");
        suite.case(&name, |case| case.enter(OURS, |contender| queue_then_run(contender, depth)));
    }
    for lanes in [1, 10, 100, 1000] {
        suite.case(&format!("growth/lanes-{lanes}"), |case| ours(case, Shape { lanes, ..usual }));
    }
}

fn enter(case: &mut Case<'_>, shape: Shape) {
    ours(case, shape);
    case.enter("mutex", |contender| {
        let proxy = Proxy::start(shape.ops(), move || cpus::pin(shape.submitters));
        contender.threads(shape.submitters, move |worker| {
            let submit = |(): &mut _, word| proxy.submit(black_box, word).expect("a descriptor");
            let ((), left) =
                keep_in_flight(worker, shape.in_flight, (), submit, |(), ticket| ticket.wait());
            left.into_iter().for_each(|ticket| _ = ticket.wait());
        });
    });
    case.enter("crossbeam-channel", |contender| channels(contender, shape));
}

pub(super) struct Empty(pub(super) u64);

impl Op for Empty {
    fn poll(&mut self, _: &mut Context<'_>) -> Step {
        black_box(&mut self.0);
        Step::Done
    }
}

#[inline]
fn collect(mut ticket: Ticket<Empty>) -> u64 {
    word_of(ticket.wait(DEADLINE))
}

#[inline]
fn word_of(waited: Result<Outcome<Empty>, WaitError>) -> u64 {
    match waited {
        Ok(Ok(op)) => op.0,
        _ => panic!("an empty op failed or timed out"),
    }
}

fn ours(case: &mut Case<'_>, shape: Shape) {
    case.spans_cpus();
    case.enter(OURS, |contender| {
        let builder = Engine::builder().cpu(cpus::for_thread(shape.submitters));
        // Twice, because the engine may free a descriptor a little after its ticket resolves.
        let engine = builder.max_in_flight(4096.max(2 * shape.ops())).build().expect("an engine");
        contender.threads(shape.submitters, move |worker| {
            let lanes: Vec<_> = (0..shape.lanes).map(|_| engine.lane(Direction::Send)).collect();
            let mut lanes = lanes.iter().cycle();
            let submit = move |submitter: &mut Submitter, word| {
                let submitted = submitter.submit(lanes.next().expect("a lane"), Empty(word));
                submitted.unwrap_or_else(|refused| panic!("{}", refused.reason))
            };
            let wait = |submitter: &mut Submitter, mut ticket| {
                word_of(submitter.wait(&mut ticket, DEADLINE))
            };
            keep_in_flight(worker, shape.in_flight, engine.submitter(), submit, wait);
        });
    });
}

/// With no thread to drain it, the lane really is `depth` ops long before the first one runs.
fn queue_then_run(contender: &mut Contender, depth: usize) {
    contender.thread(move |worker| {
        let builder = Engine::builder().inline().max_in_flight(2 * depth);
        let engine = builder.build().expect("an engine");
        let (lane, mut tickets) = (engine.lane(Direction::Send), Vec::with_capacity(depth));
        let submit = |word| lane.submit(Empty(word)).unwrap_or_else(|it| panic!("{}", it.reason));
        worker.attempt(|count| {
            let rounds = count.div_ceil(depth as u64);
            for _ in 0..rounds {
                tickets.extend((0..depth as u64).map(submit));
                assert!(tickets.drain(..).map(collect).eq(0..depth as u64));
            }
            rounds * depth as u64
        });
    });
}

/// Each op carries a word there and back. `wait` returns it, and it is checked. The result is what
/// is still in flight at the end.
pub(super) fn keep_in_flight<S, T>(
    worker: Worker,
    in_flight: usize,
    mut state: S,
    mut submit: impl FnMut(&mut S, u64) -> T,
    mut wait: impl FnMut(&mut S, T) -> u64,
) -> (S, VecDeque<T>) {
    let first_tickets = (0..in_flight as u64).map(|word| submit(&mut state, word));
    let (mut tickets, mut oldest): (VecDeque<_>, _) = (first_tickets.collect(), 0);
    worker.repeat(|count| {
        for word in oldest..oldest + count {
            assert!(wait(&mut state, tickets.pop_front().expect("ops in flight")) == word);
            tickets.push_back(submit(&mut state, word + in_flight as u64));
        }
        oldest += count;
    });
    (state, tickets)
}

trait BoxedOp: Send {
    fn run(&mut self);
    fn word(&self) -> u64;
}

impl BoxedOp for Empty {
    fn run(&mut self) {
        black_box(&mut self.0);
    }

    fn word(&self) -> u64 {
        self.0
    }
}

/// One bounded channel carries boxed ops to the thread, and one for each submitter brings them back.
fn channels(contender: &mut Contender, shape: Shape) {
    let (submissions, submitted) = bounded::<(usize, Box<dyn BoxedOp>)>(shape.ops());
    let (completions, completed): (Vec<_>, Vec<_>) =
        (0..shape.submitters).map(|_| bounded(shape.in_flight)).unzip();
    // It ends when the submitters do.
    thread::spawn(move || {
        cpus::pin(shape.submitters);
        for (submitter, mut op) in submitted {
            op.run();
            completions[submitter].send(op).expect("a submitter waits for all its ops");
        }
    });
    contender.threads(shape.submitters, move |worker| {
        let (submitter, completed) = (worker.index(), &completed[worker.index()]);
        let submit = |(): &mut _, word| {
            submissions.send((submitter, Box::new(Empty(word)))).expect("a thread")
        };
        let wait = |(): &mut _, ()| completed.recv().expect("a thread").word();
        let ((), left) = keep_in_flight(worker, shape.in_flight, (), submit, wait);
        left.into_iter().for_each(|()| _ = wait(&mut (), ()));
    });
}
