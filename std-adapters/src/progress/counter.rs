//! Holding ops until a count is reached.

use std::fmt;
use std::sync::Arc;

use pinlane_core::lanes::{OpId, Wheel};
use pinlane_core::ticket::{self, TryLock};

use super::Handle;
use super::shared::Signal;

/// A count that only rises, for which ops can be [held](super::Options::hold). Clones share it.
///
/// ```
/// # use std::time::Duration;
/// # use pinlane::progress::{Context, Direction, Engine, Op, Options, Step};
/// # struct Nothing;
/// # impl Op for Nothing { fn poll(&mut self, _: &mut Context<'_>) -> Step { Step::Done } }
/// let engine = Engine::inline()?;
/// let (lane, launched) = (engine.lane(Direction::Send), engine.counter());
/// let mut ticket = lane.submit_with(Nothing, Options::new().hold(&launched, 1))?;
/// assert!(ticket.try_wait().is_none());
///
/// launched.release(1);
/// ticket.wait(Duration::from_secs(10))??;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Counter {
    pub(super) engine: Handle,
    pub(super) state: Arc<CounterState>,
}

pub(crate) struct CounterState {
    /// Its watcher is one of the held ops.
    pub(super) count: ticket::Counter,
    /// The ops held for this counter. Only the thread that drives the engine takes it.
    pub(super) held: TryLock<Wheel>,
}

impl Counter {
    pub(super) fn new(engine: Handle) -> Self {
        let state =
            CounterState { count: ticket::Counter::new(), held: TryLock::new(Wheel::EMPTY) };
        Self { engine, state: Arc::new(state) }
    }

    /// Raises the count to `count`, unless it is higher, and releases every op held for that much
    /// or less. They see all that the caller wrote before. Lock-free; does not allocate.
    pub fn release(&self, count: usize) {
        if self.state.count.raise_to(count)
            && let Some(op) = self.state.count.watcher()
        {
            self.engine.shared().signal(Signal::Check(OpId::new(op)));
        }
    }

    /// The count, which starts at 0. Wait-free; does not allocate.
    pub fn get(&self) -> usize {
        self.state.count.get()
    }
}

impl fmt::Debug for Counter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Counter").field(&self.get()).finish()
    }
}
