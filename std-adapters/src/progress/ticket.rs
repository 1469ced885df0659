//! Getting an op's outcome.

use std::fmt;
use std::pin::Pin;
use std::task::{self, Poll};
use std::time::Duration;

use super::descriptor::{Claim, Vacant};
use super::wait::{Waiter, WokenBy};
use super::{Failure, Handle, OpError, Outcome, WaitError};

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
    claim: Option<Claim<O>>,
}

impl<O> Ticket<O> {
    #[inline]
    pub(super) fn new(claim: Claim<O>) -> Self {
        Self { claim: Some(claim) }
    }

    /// Whether the op has ended. It makes no progress. Wait-free; does not allocate.
    #[inline]
    pub fn is_resolved(&self) -> bool {
        self.claim.as_ref().is_none_or(|claim| claim.is_resolved() || claim.origin.is_inherited())
    }

    /// Takes the outcome if there is one, after [polling](super::Handle::poll) an inline engine.
    ///
    /// It gives the outcome once, and `None` ever after. Lock-free; does not allocate.
    #[inline]
    #[must_use = "the outcome, errors included, is given only once"]
    pub fn try_wait(&mut self) -> Option<Outcome<O>> {
        let claim = self.claim.as_ref()?;
        if claim.origin.is_inherited() {
            self.claim = None;
            return Some(Err(Failure { error: OpError::Forked, op: None }));
        }
        if claim.shared().settings.is_inline && !claim.is_resolved() {
            claim.engine().inspect(|engine| _ = engine.poll());
        }
        Claim::take_outcome(&mut self.claim, drop)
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
        self.wait_with(None, timeout, drop)
    }

    /// As `wait`, and gives the descriptor to `recycle` if it is free. `likely` saves finding the engine.
    #[inline(always)]
    pub(super) fn wait_with(
        &mut self,
        likely: Option<&Handle>,
        timeout: Duration,
        recycle: impl FnOnce(Vacant),
    ) -> Result<Outcome<O>, WaitError> {
        let claim = self.claim.as_mut().ok_or(WaitError::Taken)?;
        if claim.origin.is_inherited() {
            return Err(WaitError::Forked);
        } else if !claim.is_resolved() {
            Self::block(claim, likely, timeout)?;
        }
        Claim::take_outcome(&mut self.claim, recycle).ok_or(WaitError::Taken)
    }

    #[inline(never)]
    fn block(
        claim: &mut Claim<O>,
        likely: Option<&Handle>,
        timeout: Duration,
    ) -> Result<(), WaitError> {
        // SAFETY: we have borrowed the claim exclusively.
        let register = |waiter| unsafe { claim.register(waiter) };
        let block = |engine: &Handle| {
            engine.block(timeout, WokenBy::Ticket(&register), || claim.is_resolved())
        };
        match likely.filter(|engine| std::ptr::eq(engine.shared(), claim.shared())) {
            Some(engine) => block(engine),
            None => match claim.engine() {
                Some(engine) => block(&engine),
                // Only an op of a forgotten batch is still unresolved, and it always will be.
                None => claim.is_resolved().then_some(()).ok_or(WaitError::TimedOut),
            },
        }
    }

    /// Asks the engine to end the op with [`OpError::Cancelled`].
    ///
    /// The op may finish first. Cancelling a started op fails its lane; cancelling one that is
    /// queued or held does not. Lock-free; does not allocate.
    pub fn cancel(&self) {
        if let Some(claim) = &self.claim {
            claim.cancel();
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
        let claim = self.claim.as_ref().expect("the ticket's outcome has already been taken");
        // SAFETY: we have borrowed the ticket exclusively.
        let register = || unsafe { claim.register(Waiter::Task(cx.waker().clone())) };
        if claim.shared().settings.is_inline || !register() {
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
