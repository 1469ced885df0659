//! Ops and helpers that the tests share.

use std::fmt;
use std::sync::{Arc, Mutex, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use pinlane::progress::{
    Context, Custody, Engine, EngineBuilder, Failure, Handle, Idle, Op, OpError, Step, Ticket,
};

/// For what must happen, however loaded the machine is.
pub(crate) const LONG: Duration = Duration::from_secs(60);
/// For what must not happen.
pub(crate) const SHORT: Duration = Duration::from_millis(5);

/// Engines that sleep at the first chance, which is when wake-ups get lost.
pub(crate) fn sleepy() -> EngineBuilder {
    Engine::builder().idle(Idle::Sleep { spin: Duration::ZERO }).grace(LONG)
}

pub(crate) fn in_both_modes(test: impl Fn(EngineBuilder)) {
    test(sleepy());
    test(sleepy().inline());
}

/// Polls an inline engine until nothing happens.
pub(crate) fn settle(engine: &Handle) {
    while engine.poll() {}
}

/// Waits without driving any engine.
pub(crate) fn until(condition: impl Fn() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < LONG, "the condition never held");
        thread::sleep(Duration::from_micros(100));
    }
}

#[track_caller]
pub(crate) fn done<O>(mut ticket: Ticket<O>) -> O {
    ticket.wait(LONG).unwrap().unwrap()
}

#[track_caller]
pub(crate) fn failure<O>(mut ticket: Ticket<O>) -> Failure<O> {
    ticket.wait(LONG).unwrap().err().expect("the op should have failed")
}

/// Asserts that the ticket gives the op back with an error that matches the pattern.
macro_rules! assert_returned {
    ($ticket:expr, $error:pat) => {{
        let failure = $crate::support::failure($ticket);
        assert!(matches!(failure.error, $error) && failure.op.is_some(), "{failure:?}");
    }};
}
pub(crate) use assert_returned;

/// Goes up once.
#[derive(Clone, Debug, Default)]
pub(crate) struct Flag(Arc<OnceLock<()>>);

impl Flag {
    pub(crate) fn raise(&self) {
        let _ = self.0.set(());
    }

    pub(crate) fn is_up(&self) -> bool {
        self.0.get().is_some()
    }
}

/// Records the order in which ops start.
#[derive(Clone, Default)]
pub(crate) struct Log(Arc<Mutex<Vec<u32>>>);

impl Log {
    pub(crate) fn add(&self, number: u32) {
        self.0.lock().unwrap().push(number);
    }

    pub(crate) fn get(&self) -> Vec<u32> {
        self.0.lock().unwrap().clone()
    }

    /// An op that logs its start, and finishes when `end` is up.
    pub(crate) fn until(&self, number: u32, end: &Flag) -> impl Op + fmt::Debug + use<> {
        let (mut log, end) = (Some(self.clone()), end.clone());
        op(move |_| {
            log.take().inspect(|log| log.add(number));
            if end.is_up() { Step::Done } else { Step::Idle }
        })
    }

    /// An op that logs its start, and finishes.
    pub(crate) fn op(&self, number: u32) -> impl Op + fmt::Debug + use<> {
        let end = Flag::default();
        end.raise();
        self.until(number, &end)
    }
}

pub(crate) struct FnOp<F>(F);

pub(crate) fn op<F: FnMut(&mut Context<'_>) -> Step + Send + 'static>(poll: F) -> FnOp<F> {
    FnOp(poll)
}

impl<F: FnMut(&mut Context<'_>) -> Step + Send + 'static> Op for FnOp<F> {
    fn poll(&mut self, cx: &mut Context<'_>) -> Step {
        (self.0)(cx)
    }
}

impl<F> fmt::Debug for FnOp<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("FnOp")
    }
}

/// Finishes at once, and gives back what it carries.
#[derive(Debug)]
pub(crate) struct Carry<T>(pub(crate) T);

impl<T: Send + 'static> Op for Carry<T> {
    fn poll(&mut self, _: &mut Context<'_>) -> Step {
        Step::Done
    }
}

/// Parks for ever, so that only a real wake-up gets it ended.
#[derive(Debug)]
pub(crate) struct Never;

impl Op for Never {
    fn poll(&mut self, _: &mut Context<'_>) -> Step {
        Step::Parked
    }
}

/// Like a send over tcp, it cannot be stopped: its buffer is the device's until `released`.
#[derive(Clone, Debug, Default)]
pub(crate) struct Unstoppable {
    pub(crate) started: Flag,
    pub(crate) released: Flag,
    pub(crate) buffer: Arc<()>,
}

impl Unstoppable {
    /// Whether a clone of this op, and so its buffer, still exists.
    pub(crate) fn is_alive(&self) -> bool {
        Arc::strong_count(&self.buffer) > 1
    }
}

impl Op for Unstoppable {
    fn poll(&mut self, _: &mut Context<'_>) -> Step {
        self.started.raise();
        Step::Parked
    }

    fn stop(&mut self, _: &mut Context<'_>) -> Custody {
        if self.released.is_up() { Custody::Released } else { Custody::Retained }
    }
}

#[derive(Debug)]
pub(crate) struct FailsWhileSending(pub(crate) Unstoppable);

impl Op for FailsWhileSending {
    fn poll(&mut self, _: &mut Context<'_>) -> Step {
        link_down(1)
    }

    fn stop(&mut self, cx: &mut Context<'_>) -> Custody {
        self.0.stop(cx)
    }
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("link {0} is down")]
pub(crate) struct LinkDown(pub(crate) u32);

pub(crate) fn link_down(link: u32) -> Step {
    Step::Failed(OpError::new(LinkDown(link)))
}

/// How often the calling thread has slept.
pub(crate) fn sleeps() -> u64 {
    let status = std::fs::read_to_string("/proc/thread-self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("voluntary_ctxt_switches:"));
    line.unwrap().trim().parse().unwrap()
}
