//! What an op is, and what it sees while it runs.

use std::fmt;

use pinlane_core::lanes::{Lanes, OpId};

use super::source::{Source, SourceKey, Sources, Wakeups};
use super::{OpError, Token};

/// The most bytes that an op, together with its callback, may take. Box a larger one.
pub const MAX_OP_SIZE: usize = 320;

/// The strictest alignment that an op or its callback may need.
pub const MAX_OP_ALIGN: usize = 16;

/// A state machine that the engine runs to its end.
///
/// An op owns its buffers. It moves into the engine on submission and comes back in the outcome,
/// carrying its results. Its methods must not block, because every lane shares their thread.
/// Ops compose: one may hold others, and call their `poll` and `stop` with its own context.
/// The [module](super) has an example.
pub trait Op: Send + 'static {
    /// Does what can be done without waiting. The first call *starts* the op.
    ///
    /// It may be called when nothing has changed, even after [`Step::Parked`], but never after
    /// [`Step::Done`], [`Step::Failed`] or [`stop`](Op::stop).
    fn poll(&mut self, cx: &mut Context<'_>) -> Step;

    /// Gives up, and says whether a device may still touch the op's buffers.
    ///
    /// The engine calls it when a started op ends in any way but [`Step::Done`]: it failed,
    /// panicked, was cancelled, timed out or was aborted. After [`Custody::Retained`] the engine
    /// keeps the op and asks again, when its token is woken and now and then besides, until the
    /// answer is [`Custody::Released`]; then it drops the op. A panic here leaks the op.
    fn stop(&mut self, cx: &mut Context<'_>) -> Custody {
        let _ = cx;
        Custody::Released
    }

    /// Learns that it will never start: the engine took it, but it was cancelled, timed out or
    /// was aborted first, or its lane failed. It is for ops that others are counting on.
    fn abandon(&mut self, cx: &mut Context<'_>) {
        let _ = cx;
    }
}

impl<O: Op + ?Sized> Op for Box<O> {
    #[inline]
    fn poll(&mut self, cx: &mut Context<'_>) -> Step {
        (**self).poll(cx)
    }

    #[inline]
    fn stop(&mut self, cx: &mut Context<'_>) -> Custody {
        (**self).stop(cx)
    }

    #[inline]
    fn abandon(&mut self, cx: &mut Context<'_>) {
        (**self).abandon(cx);
    }
}

/// What one call of [`Op::poll`] achieved.
#[derive(Debug)]
#[must_use]
pub enum Step {
    /// Nothing. The op is polled again, less often the longer the engine has nothing to do.
    Idle,
    /// Something. The op is polled again at once.
    Progressed,
    /// The op waits for its [token](Context::token) to be woken, and costs nothing until then.
    Parked,
    /// The op has finished, and no device holds its buffers.
    Done,
    /// The op has failed, which fails its lane.
    Failed(OpError),
}

/// Who may touch the buffers of an op that was told to [stop](Op::stop).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub enum Custody {
    /// Only the op: it can be handed back or dropped.
    Released,
    /// A device too, so the op must be kept.
    Retained,
}

/// An op's view of the engine, for the length of one call.
///
/// Its methods never block or allocate.
pub struct Context<'a> {
    pub(super) token: Token,
    pub(super) posted: bool,
    pub(super) is_lane_independent: bool,
    pub(super) delays_outcome: bool,
    pub(super) stop_reason: Option<&'a OpError>,
    pub(super) sources: &'a mut Sources,
    pub(super) wakeups: Wakeups<'a>,
}

impl<'a> Context<'a> {
    #[inline(always)]
    pub(super) fn new(
        lanes: &'a mut Lanes,
        sources: &'a mut Sources,
        op: OpId,
        is_lane_independent: bool,
    ) -> Self {
        let (token, wakeups) = (lanes.token(op), Wakeups { lanes, woke: false });
        let (posted, delays_outcome, stop_reason) = (false, false, None);
        Self { token, posted, delays_outcome, is_lane_independent, stop_reason, sources, wakeups }
    }

    /// The token that wakes this op once it has parked. It is the same in every call.
    #[inline]
    pub fn token(&self) -> Token {
        self.token
    }

    /// Lets the next group of the lane start, although this op has not finished.
    ///
    /// A transport op calls it once its place in the order of the wire is fixed.
    #[inline]
    pub fn mark_posted(&mut self) {
        self.posted = true;
    }

    /// Whether the op is on an [independent lane](super::Handle::independent_lane). Ask it in `poll`.
    #[inline]
    pub(crate) fn is_lane_independent(&self) -> bool {
        self.is_lane_independent
    }

    /// Runs `inner` with this context, but ignores its calls of [`mark_posted`](Self::mark_posted).
    ///
    /// An op that holds other ops polls them this way to keep its lane until it is ready.
    #[inline]
    pub fn keeping_lane<R>(&mut self, inner: impl FnOnce(&mut Self) -> R) -> R {
        let posted = self.posted;
        let result = inner(self);
        self.posted = posted;
        result
    }

    /// In the first call of [`Op::stop`]: acts as if the op had been submitted with
    /// [`return_retained`](super::Options::return_retained), because it has a result that must not be lost.
    pub(crate) fn delay_outcome(&mut self) {
        self.delays_outcome = true;
    }

    /// Why the op is ending, in [`Op::abandon`] and in the first call of [`Op::stop`].
    #[inline]
    pub fn stop_reason(&self) -> Option<&OpError> {
        self.stop_reason
    }

    /// The source behind `key`, or `None` if it has finished or belongs to another engine.
    #[inline]
    pub fn source<S: Source>(&mut self, key: SourceKey<S>) -> Option<&mut S> {
        self.sources.get(key)
    }

    /// Has the op behind `token` polled again.
    #[inline]
    pub fn wake(&mut self, token: Token) {
        self.wakeups.wake(token);
    }
}

impl fmt::Debug for Context<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Context").field("token", &self.token).finish_non_exhaustive()
    }
}
