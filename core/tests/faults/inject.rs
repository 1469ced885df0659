//! The shim has one hook for the whole process. This gives each thread a plan of its own.

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, mpsc};
use std::thread;

use pinlane_core::sync::faults::{self, Step, Verdict};

/// Far more steps than any test takes while a thread is stopped.
const STEP_LIMIT: usize = 100_000;

type Plan = Box<dyn FnMut(Step) -> Verdict>;

thread_local!(static PLAN: RefCell<Option<Plan>> = const { RefCell::new(None) });

/// Runs `work` while `plan` judges each atomic step of this thread.
pub(crate) fn with_plan<R>(
    plan: impl FnMut(Step) -> Verdict + 'static,
    work: impl FnOnce() -> R,
) -> R {
    faults::set_hook(|step| {
        PLAN.with_borrow_mut(|plan| plan.as_mut().map_or(Verdict::Proceed, |plan| plan(step)))
    });
    PLAN.set(Some(Box::new(plan)));
    let result = catch_unwind(AssertUnwindSafe(work));
    PLAN.set(None);
    result.unwrap_or_else(|panic| resume_unwind(panic))
}

/// Runs `work`, and fails if it makes `STEP_LIMIT` atomic steps: it is then waiting for somebody.
fn without_waiting(work: impl FnOnce()) {
    let mut steps = 0;
    let plan = move |_| {
        steps += 1;
        // Only once, since destructors take steps too.
        assert!(steps != STEP_LIMIT, "this thread is waiting for the one that is stopped");
        Verdict::Proceed
    };
    with_plan(plan, work);
}

/// Runs `work`, and fails if it has a weak CAS, which only a retry loop would have.
pub(crate) fn without_retries<R>(work: impl FnOnce() -> R) -> R {
    let (report, steps) = mpsc::channel();
    let result = with_plan(move |step| report.send(step).map(|()| Verdict::Proceed).unwrap(), work);
    assert!(steps.iter().all(|step| step != Step::WeakCas), "a wait-free operation can retry");
    result
}

/// Runs `work` while every third weak CAS of this thread fails, and checks that some did.
pub(crate) fn failing_every_third_cas<R>(work: impl FnOnce() -> R) -> R {
    failing(|number| number % 3 == 0, work)
}

/// Runs `work` while each weak CAS of this thread fails once, so that none escapes by its rhythm.
pub(crate) fn failing_every_first_try<R>(work: impl FnOnce() -> R) -> R {
    failing(|number| number % 2 == 1, work)
}

fn failing<R>(fails: fn(usize) -> bool, work: impl FnOnce() -> R) -> R {
    let (failed, failures) = mpsc::channel();
    let mut seen = 0;
    let plan = move |step| {
        seen += usize::from(step == Step::WeakCas);
        if step == Step::WeakCas && fails(seen) {
            failed.send(()).unwrap();
            return Verdict::FailSpuriously;
        }
        Verdict::Proceed
    };
    let result = with_plan(plan, work);
    assert!(failures.try_recv().is_ok(), "no weak CAS was failed");
    result
}

/// Stops `victim`, on a thread of its own, before the first atomic step that `here` picks, and runs
/// `meanwhile`. There is no result from `meanwhile` if the victim finished without stopping.
pub(crate) fn pausing<V: Send, M>(
    mut here: impl FnMut(Step) -> bool + Send + 'static,
    victim: impl FnOnce() -> V + Send,
    meanwhile: impl FnOnce() -> M,
) -> (V, Option<M>) {
    thread::scope(|scope| {
        let (stopped, has_stopped) = mpsc::channel();
        let (resume, resumed) = mpsc::channel::<()>();
        let mut stopped = Some(stopped);
        let plan = move |step| {
            if let Some(stopped) = stopped.take_if(|_| here(step)) {
                stopped.send(()).unwrap();
                // The sender is dropped even if `meanwhile` panics.
                let _ = resumed.recv();
            }
            Verdict::Proceed
        };
        let victim = scope.spawn(|| with_plan(plan, victim));
        let result = has_stopped.recv().ok().map(|()| meanwhile());
        drop(resume);
        (victim.join().unwrap_or_else(|panic| resume_unwind(panic)), result)
    })
}

/// Stops `victim` at each of its atomic steps in turn, on a fresh `set_up` each time. `others` must
/// finish while it is stopped, and `check` sees the state once both have.
pub(crate) fn pausing_at_every_step<T: Sync>(
    set_up: impl Fn() -> T,
    victim: impl Fn(&T) + Sync,
    others: impl Fn(&T),
    check: impl Fn(T),
) {
    for step in 0.. {
        let (state, mut steps) = (set_up(), 0..);
        let here = move |_| steps.next() == Some(step);
        let ((), paused) = pausing(here, || victim(&state), || without_waiting(|| others(&state)));
        if paused.is_none() {
            return assert!(step > 0, "the victim took no atomic step");
        }
        check(state);
    }
}

/// As [`pausing_at_every_step`], after `rival` has cut in at each earlier step in turn. That takes
/// the victim down the paths that retry and undo.
pub(crate) fn pausing_after_a_rival<T: Send + Sync + 'static>(
    set_up: impl Fn() -> T,
    victim: impl Fn(&T) + Sync,
    rival: fn(&T),
    others: impl Fn(&T),
    check: impl Fn(&T),
) {
    for cut_in in 0.. {
        for stop in cut_in + 1.. {
            let (state, mut steps) = (Arc::new(set_up()), 0..);
            let (shared, (report, has_cut_in)) = (Arc::clone(&state), mpsc::channel());
            let here = move |_| {
                let step = steps.next();
                if step == Some(cut_in) {
                    thread::scope(|scope| drop(scope.spawn(|| without_waiting(|| rival(&shared)))));
                    report.send(()).unwrap();
                }
                step == Some(stop)
            };
            match pausing(here, || victim(&state), || without_waiting(|| others(&state))) {
                ((), Some(())) => check(&state),
                _ if has_cut_in.try_recv().is_ok() => break,
                _ => return assert!(cut_in > 1, "the victim took fewer than two steps"),
            }
        }
    }
}
