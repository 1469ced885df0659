//! The ops that wait for other ops.

use std::time::Duration;

use super::WindowError;
use super::ledger::{self, Ledger, LineId, Scope};
use crate::progress::{Context, Custody, Op, OpError, SourceKey, Step};

/// Waits for a window's earlier ops. Made by [`Window::flush`](super::Window::flush) and
/// [`Window::flush_all`](super::Window::flush_all).
#[derive(Debug)]
pub struct FlushOp {
    ledger: SourceKey<Ledger>,
    scope: Scope,
    timeout: Duration,
    /// From its start on, the window admits no put or get.
    closes: bool,
    line: Option<LineId>,
    /// Every op that it waited for has ended, well or badly.
    pub(super) settled: bool,
}

impl FlushOp {
    pub(super) fn new(ledger: SourceKey<Ledger>, scope: Scope, timeout: Duration) -> Self {
        Self { ledger, scope, timeout, closes: false, line: None, settled: false }
    }

    pub(super) fn closing(self) -> Self {
        Self { closes: true, ..self }
    }
}

impl Op for FlushOp {
    fn poll(&mut self, cx: &mut Context<'_>) -> Step {
        cx.mark_posted();
        let token = cx.token();
        let step = ledger::with(self.ledger, cx, |ledger| -> Result<Step, WindowError> {
            ledger.closing |= self.closes;
            let line =
                *self.line.get_or_insert_with(|| ledger.add_flush(token, self.scope, self.timeout));
            self.settled = ledger.is_settled(line);
            if !self.settled {
                // An op's own failure says more than that we gave up waiting for it.
                ledger.in_time(line).or_else(|late| ledger.inherited(line).and(Err(late)))?;
                return Ok(Step::Parked);
            }
            ledger.inherited(line)?;
            ledger.remove(line);
            self.line = None;
            Ok(Step::Done)
        });
        step.and_then(|step| step).unwrap_or_else(|error| Step::Failed(OpError::new(error)))
    }

    fn stop(&mut self, cx: &mut Context<'_>) -> Custody {
        if let Some(line) = self.line.take() {
            // With no ledger there is no line.
            let _ = ledger::with(self.ledger, cx, |ledger| ledger.withdraw_flush(line));
        }
        Custody::Released
    }
}

/// Has the engine let go of a window that every rank has closed.
pub(super) struct RetireOp(pub(super) SourceKey<Ledger>);

impl Op for RetireOp {
    fn poll(&mut self, cx: &mut Context<'_>) -> Step {
        if let Some(ledger) = cx.source(self.0) {
            ledger.retire();
        }
        Step::Done
    }
}

/// The last op of a window whose handle has gone. Once it has run, all the others have started.
pub(super) struct LastOp;

impl Op for LastOp {
    fn poll(&mut self, _: &mut Context<'_>) -> Step {
        Step::Done
    }
}
