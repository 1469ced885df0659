//! Getting an op's outcome.

use std::pin::Pin;
use std::task::{self, Poll};
use std::time::Duration;
use std::{fmt, thread};

use pinlane_core::lanes::OpId;
use pinlane_core::pool::Entry;

use super::descriptor::Stub;
use super::shared::Shared;
use super::wait::{HeadStart, Waiter};
use super::{Failure, OpError, Outcome, WaitError};

/// The claim to one op's outcome: poll it, wait for it, or `.await` it on any executor.
///
/// Dropping or forgetting a ticket neither cancels the op nor frees its buffers. The op runs to
/// its end, and the engine then drops it. Until the outcome is taken or the ticket is dropped,
/// the op counts as in flight. A ticket may outlive its engine.
///
/// ```
/// # use std::time::Duration;
/// # use pinlane::progress::{Context, Direction, Engine, Op, OpError, Step, WaitError};
/// # #[derive(Debug)]
/// # struct Stalled;
/// # impl Op for Stalled { fn poll(&mut self, _: &mut Context<'_>) -> Step { Step::Idle } }
/// let engine = Engine::spawn()?;
/// let mut ticket = engine.lane(Direction::Receive).submit(Stalled)?;
/// assert_eq!(ticket.wait(Duration::from_millis(1)).unwrap_err(), WaitError::TimedOut);
///
/// ticket.cancel();
/// let failure = ticket.wait(Duration::from_secs(10))?.unwrap_err();
/// assert!(matches!(failure.error, OpError::Cancelled));
/// assert!(failure.op.is_some());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use = "the op runs anyway, but its outcome, errors included, is dropped with the ticket"]
pub struct Ticket<O> {
    /// `None` once the outcome has been taken.
    stub: Option<Stub<O>>,
}

impl<O> Ticket<O> {
    #[inline]
    pub(super) fn new(stub: Stub<O>) -> Self {
        Self { stub: Some(stub) }
    }

    /// Its op's slot, until the outcome has been taken.
    #[inline]
    pub(super) fn id(&self) -> Option<OpId> {
        self.stub.as_ref().map(Stub::id)
    }

    /// Whether the op has ended. It makes no progress. Wait-free; does not allocate.
    #[inline]
    pub fn is_resolved(&self) -> bool {
        self.stub.as_ref().is_none_or(|stub| stub.is_resolved() || stub.origin.is_inherited())
    }

    /// Takes the outcome if there is one, after [polling](super::Handle::poll) an inline engine.
    ///
    /// It gives the outcome once, and `None` ever after. Lock-free; does not allocate.
    #[inline]
    #[must_use = "the outcome, errors included, is given only once"]
    pub fn try_wait(&mut self) -> Option<Outcome<O>> {
        let stub = self.stub.as_ref()?;
        if stub.origin.is_inherited() {
            self.stub = None;
            return Some(Err(Failure { error: OpError::Forked, op: None }));
        }
        if !stub.is_resolved() {
            stub.shared().poll();
        }
        Stub::take_outcome(&mut self.stub, drop)
    }

    /// Blocks until the op ends, and takes the outcome. Does not allocate.
    ///
    /// It drives an inline engine meanwhile, and follows the engine's [`Idle`](super::Idle) policy.
    ///
    /// # Errors
    /// If `timeout` passes, which does not cancel the op; if it would block the engine's own
    /// thread; or if the outcome has been taken.
    #[inline]
    pub fn wait(&mut self, timeout: Duration) -> Result<Outcome<O>, WaitError> {
        self.wait_and_recycle(timeout, HeadStart::Brief, drop)
    }

    /// As `wait`, and gives the descriptor to `recycle` if it is free.
    #[inline]
    pub(super) fn wait_and_recycle(
        &mut self,
        timeout: Duration,
        head_start: HeadStart,
        recycle: impl FnOnce(Entry<Shared>),
    ) -> Result<Outcome<O>, WaitError> {
        let stub = self.stub.as_ref().ok_or(WaitError::Taken)?;
        if stub.origin.is_inherited() {
            return Err(WaitError::Forked);
        }
        if !stub.is_resolved() {
            // SAFETY: we have borrowed the ticket exclusively.
            let register = || unsafe { stub.register(Waiter::Thread(thread::current())) };
            stub.shared().wait_for(stub.completion(), timeout, head_start, &register)?;
        }
        Stub::take_outcome(&mut self.stub, recycle).ok_or(WaitError::Taken)
    }

    /// Asks the engine to end the op with [`OpError::Cancelled`].
    ///
    /// The op may finish first. Cancelling a started op fails its lane; cancelling one that is
    /// queued or held does not. Lock-free; does not allocate.
    pub fn cancel(&self) {
        if let Some(stub) = &self.stub {
            stub.cancel();
        }
    }
}

/// On an inline engine, which nothing else may be driving, each poll makes one pass and asks to be
/// polled again. That keeps the executor busy, so prefer an engine with a thread.
///
/// Polling after the outcome has been taken panics.
impl<O> Future for Ticket<O> {
    type Output = Outcome<O>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut task::Context<'_>) -> Poll<Outcome<O>> {
        if let Some(outcome) = self.try_wait() {
            return Poll::Ready(outcome);
        }
        let stub = self.stub.as_ref().expect("the ticket's outcome has already been taken");
        // SAFETY: we have borrowed the ticket exclusively.
        let register = || unsafe { stub.register(Waiter::Task(cx.waker().clone())) };
        if stub.shared().settings.is_inline || !register() {
            cx.waker().wake_by_ref();
        }
        Poll::Pending
    }
}

impl<O> fmt::Debug for Ticket<O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Ticket").field("is_resolved", &self.is_resolved()).finish()
    }
}
