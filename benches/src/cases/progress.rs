//! `progress/`: submit an op that does nothing, run it on the progress thread, and collect it.
//!
//! The submitter keeps a fixed number in flight: it waits for the oldest before each new one.

use std::collections::VecDeque;
use std::hint::black_box;
use std::thread;

use crate::baselines::Proxy;
use crate::harness::{Case, Contender, Suite, Worker, cpus};

const IN_FLIGHT: usize = 256;
/// The submitter is thread 0.
const PROGRESS_THREAD: usize = 1;

pub(super) fn run(suite: &mut Suite<'_>) {
    suite.case("progress/ops", |case| enter(case, IN_FLIGHT));
    for in_flight in [10, 100, 1000, 10_000, 100_000] {
        suite.case(&format!("growth/ops-in-flight-{in_flight}"), |case| enter(case, in_flight));
    }
}

fn enter(case: &mut Case<'_>, in_flight: usize) {
    case.spans_cpus();
    case.enter("mutex", |contender| {
        let proxy = Proxy::start(in_flight, || cpus::pin(PROGRESS_THREAD));
        contender.thread(move |worker| {
            let submit = |word| proxy.submit(black_box, word).expect("a free descriptor");
            keep_in_flight(worker, in_flight, submit, |ticket| ticket.wait());
        });
    });
    case.enter("crossbeam-channel", |contender| channels(contender, in_flight));
}

/// Each op carries a word there and back. `wait` returns it, and it is checked.
fn keep_in_flight<T>(
    worker: Worker,
    in_flight: usize,
    mut submit: impl FnMut(u64) -> T,
    mut wait: impl FnMut(T) -> u64,
) {
    let mut tickets: VecDeque<_> = (0..in_flight as u64).map(&mut submit).collect();
    let mut oldest = 0;
    worker.repeat(|count| {
        for _ in 0..count {
            assert_eq!(wait(tickets.pop_front().expect("ops in flight")), oldest);
            tickets.push_back(submit(oldest + in_flight as u64));
            oldest += 1;
        }
    });
    tickets.into_iter().for_each(|ticket| _ = wait(ticket));
}

trait BoxedOp: Send {
    fn run(&mut self);
    fn word(&self) -> u64;
}

impl BoxedOp for u64 {
    fn run(&mut self) {
        black_box(self);
    }

    fn word(&self) -> u64 {
        *self
    }
}

/// One bounded channel carries boxed ops to the thread, and another brings them back.
fn channels(contender: &mut Contender, in_flight: usize) {
    contender.thread(move |worker| {
        let (submissions, submitted) = crossbeam_channel::bounded::<Box<dyn BoxedOp>>(in_flight);
        let (completions, completed) = crossbeam_channel::bounded(in_flight);
        thread::scope(|scope| {
            scope.spawn(move || {
                cpus::pin(PROGRESS_THREAD);
                for mut op in submitted {
                    op.run();
                    completions.send(op).expect("the submitter waits for every op");
                }
            });
            let submit = move |word| submissions.send(Box::new(word)).expect("a running thread");
            let wait = |()| completed.recv().expect("a running thread").word();
            keep_in_flight(worker, in_flight, submit, wait);
        });
    });
}
