//! Holding ops until a count is reached.

use std::fmt;
use std::ptr::NonNull;
use std::sync::Arc;

use pinlane_core::queue::{self, Link};
use pinlane_core::sync::{AtomicU32, Ordering};
use pinlane_core::ticket::{self, Signal};

use super::Handle;
use super::heap::Root;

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

#[repr(C)]
pub(super) struct CounterState {
    link: Link,
    signal: Signal,
    pub(super) count: ticket::Counter,
    /// The heap of ops held for this counter. Only the thread that drives the engine uses it.
    held: AtomicU32,
}

impl CounterState {
    pub(super) fn held(&self) -> Root {
        Root(self.held.load(Ordering::Relaxed))
    }

    pub(super) fn set_held(&self, root: Root) {
        self.held.store(root.0, Ordering::Relaxed);
    }
}

impl Counter {
    pub(super) fn new(engine: Handle) -> Self {
        let state = CounterState {
            link: Link::new(),
            signal: Signal::new(),
            count: ticket::Counter::new(),
            held: AtomicU32::new(Root::EMPTY.0),
        };
        Self { engine, state: Arc::new(state) }
    }

    /// Raises the count to `count`, unless it is higher, and releases every op held for that much
    /// or less. They see all that the caller wrote before. Lock-free; does not allocate.
    pub fn release(&self, count: usize) {
        if self.state.count.raise_to(count) {
            if self.state.signal.raise() {
                // A stopped engine refuses it, and holds no ops.
                let _ = self.engine.shared().releases.push(Released(Arc::clone(&self.state)));
            }
            self.engine.shared().nudge();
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

/// A counter that has risen, on its way to the engine.
pub(super) struct Released(Arc<CounterState>);

impl Released {
    pub(super) fn lower(self) -> Arc<CounterState> {
        self.0.signal.lower();
        self.0
    }
}

// SAFETY: only the thread that raised the signal gets a handle, the `Arc` keeps the state in place,
// and the link is its first field.
unsafe impl queue::Handle for Released {
    fn into_link(self) -> NonNull<Link> {
        // SAFETY: an `Arc` is never null.
        unsafe { NonNull::new_unchecked(Arc::into_raw(self.0).cast_mut()).cast() }
    }

    unsafe fn from_link(link: NonNull<Link>) -> Self {
        // SAFETY: the caller passes, once, the pointer that `into_link` got from `into_raw`.
        Self(unsafe { Arc::from_raw(link.cast().as_ptr()) })
    }
}
