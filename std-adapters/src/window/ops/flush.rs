//! The ops that wait for other ops.

use std::time::Duration;

use super::tracker::{self, OpTracker, Scope, TrackingId};
use crate::progress::{Context, Custody, Op, OpError, SourceKey, Step};
use crate::window::WindowError;

/// Waits for a window's earlier ops. Made by [`Window::flush`](crate::window::Window::flush) and
/// [`Window::flush_all`](crate::window::Window::flush_all).
#[derive(Debug)]
pub struct FlushOp {
    tracker: SourceKey<OpTracker>,
    scope: Scope,
    timeout: Duration,
    /// From its start on, the window admits no put or get.
    closes: bool,
    id: Option<TrackingId>,
    /// Every op that it waited for has ended, well or badly.
    pub(crate) settled: bool,
}

impl FlushOp {
    pub(crate) fn new(tracker: SourceKey<OpTracker>, scope: Scope, timeout: Duration) -> Self {
        Self { tracker, scope, timeout, closes: false, id: None, settled: false }
    }

    pub(crate) fn closing(self) -> Self {
        Self { closes: true, ..self }
    }
}

impl Op for FlushOp {
    fn poll(&mut self, cx: &mut Context<'_>) -> Step {
        cx.mark_posted();
        let token = cx.token();
        let step = tracker::with(self.tracker, cx, |tracker| -> Result<Step, WindowError> {
            tracker.closing |= self.closes;
            let id =
                *self.id.get_or_insert_with(|| tracker.add_flush(token, self.scope, self.timeout));
            self.settled = tracker.is_settled(id);
            if !self.settled {
                // At the deadline, report an earlier op's failure if there is one, and not the timeout.
                tracker
                    .check_deadline(id)
                    .or_else(|late| tracker.take_failure_to_report(id).and(Err(late)))?;
                return Ok(Step::Parked);
            }
            tracker.take_failure_to_report(id)?;
            tracker.remove(id);
            self.id = None;
            Ok(Step::Done)
        });
        step.and_then(|step| step).unwrap_or_else(|error| Step::Failed(OpError::new(error)))
    }

    fn stop(&mut self, cx: &mut Context<'_>) -> Custody {
        if let Some(id) = self.id.take() {
            // If the tracker has gone, there is nothing to withdraw from.
            let _ = tracker::with(self.tracker, cx, |tracker| tracker.withdraw_flush(id));
        }
        Custody::Released
    }
}

/// Makes the engine let go of a window that every rank has closed.
pub(crate) struct RetireOp(pub(crate) SourceKey<OpTracker>);

impl Op for RetireOp {
    fn poll(&mut self, cx: &mut Context<'_>) -> Step {
        if let Some(tracker) = cx.source(self.0) {
            tracker.retire();
        }
        Step::Done
    }
}
