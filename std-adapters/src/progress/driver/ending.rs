//! Every way in which an op, or the engine, ends.

use std::mem;
use std::sync::Arc;
use std::time::Duration;

use pinlane_core::lanes::OpId;

use super::{Driver, Occupant, OpRecord, context};
use crate::progress::clock::Time;
use crate::progress::shared::Shared;
use crate::progress::{Custody, Op, OpError, Report, attempt, contain};

/// A retained op that nothing wakes is asked again after an eighth of its age, within these.
const SOONEST_RECHECK: Duration = Duration::from_millis(1);
const LATEST_RECHECK: Duration = Duration::from_secs(1);

impl Occupant {
    fn op(&mut self) -> Option<&mut dyn Op> {
        match self {
            Self::Nobody => None,
            Self::Job(job) | Self::Returning(job, _) => Some(job.op()),
            Self::Retained(retained) => Some(retained.op()),
        }
    }
}

impl Driver {
    /// Takes `op` out of everything that knows of it.
    #[inline]
    pub(super) fn vacate(&mut self, op: OpId) -> Occupant {
        self.clear_timer(op);
        self.clear_hold(op);
        self.lanes.remove(op);
        if self.retiring > 0 {
            self.recycle_if_retired(self.lanes.lane_of(op));
        }
        mem::take(&mut self.ops[op.index()].occupant)
    }

    /// Ends an op that no device holds.
    pub(super) fn finish(&mut self, op: OpId, error: Option<OpError>) {
        match self.vacate(op) {
            Occupant::Job(job) => job.resolve(error),
            Occupant::Retained(retained) => retained.release(),
            Occupant::Returning(job, error) => job.resolve(Some(error)),
            Occupant::Nobody => {}
        }
    }

    /// Ends an op that a device may hold for ever.
    fn leak(&mut self, op: OpId, error: OpError) {
        let retained = match self.vacate(op) {
            Occupant::Job(job) => job.resolve_retained(error),
            Occupant::Returning(job, error) => job.resolve_retained(error),
            Occupant::Retained(retained) => retained,
            Occupant::Nobody => return,
        };
        let kind = (retained.kind().name)();
        retained.leak();
        self.leaked += 1;
        let engine = &self.shared.settings.name;
        contain(|| tracing::error!(%engine, op = kind, "leaked an op's buffers"));
    }

    /// Tells an op to stop, or that it will never start. An error is the panic of its `stop`.
    fn tell_to_stop(&mut self, op: OpId, reason: Option<&OpError>) -> Result<Custody, OpError> {
        let has_started = self.lanes.has_started(op);
        let occupant = &mut self.ops[op.index()].occupant;
        self.shared.busy.set(occupant.kind());
        let Some(target) = occupant.op() else { return Ok(Custody::Released) };
        let mut cx = context(&mut self.lanes, &mut self.sources, op, reason);
        if has_started {
            return attempt(|| target.stop(&mut cx));
        }
        contain(|| target.abandon(&mut cx));
        Ok(Custody::Released)
    }

    /// Resolves, with `error`, an op that has not finished.
    #[cold]
    pub(super) fn end_early(&mut self, op: OpId, error: OpError) {
        let Occupant::Job(job) = &self.ops[op.index()].occupant else { return };
        let (route, kind) = (job.route(), (job.kind().name)());
        let (cause, mut dependents) = (Arc::new(error.clone()), Vec::new());
        if self.lanes.record_failure(op, |dependent| dependents.push(dependent)) {
            let earlier = self.lane_record(route.lane()).first_error.replace(Arc::clone(&cause));
            contain(|| drop(earlier));
        }
        if !route.is_independent() && self.lanes.fail(op) {
            let earlier = self.lane_record(route.lane()).failure.replace(Arc::new(error.clone()));
            contain(|| drop(earlier));
            let (engine, lane) = (&self.shared.settings.name, route.lane().get());
            contain(|| tracing::warn!(%engine, lane, op = kind, %error, "a lane failed"));
        }
        match self.tell_to_stop(op, Some(&error)) {
            Ok(Custody::Released) => self.finish(op, Some(error)),
            Ok(Custody::Retained) => self.quarantine(op, error),
            Err(_panic) => self.leak(op, error),
        }
        self.shared.busy.set(None);
        for dependent in dependents {
            self.end_early(dependent, OpError::DependencyFailed(Arc::clone(&cause)));
        }
        contain(|| drop(cause));
    }

    fn quarantine(&mut self, op: OpId, error: OpError) {
        self.keep_retained(op);
        self.recycle_if_retired(self.lanes.lane_of(op));
        let OpRecord { occupant, returns_retained, .. } = &mut self.ops[op.index()];
        if let Occupant::Job(job) = mem::take(occupant) {
            let kind = (job.kind().name)();
            *occupant = match returns_retained {
                true => Occupant::Returning(job, error),
                false => Occupant::Retained(job.resolve_retained(error)),
            };
            let engine = &self.shared.settings.name;
            contain(|| tracing::debug!(%engine, op = kind, "retained an op"));
        }
    }

    fn keep_retained(&mut self, op: OpId) {
        self.lanes.retain(op);
        let now = Time::now();
        let age = now.since(self.ops[op.index()].admitted);
        self.set_timer(op, now.plus((age / 8).clamp(SOONEST_RECHECK, LATEST_RECHECK)));
    }

    /// Ends an op whose lane failed before it could start.
    #[cold]
    pub(super) fn reject(&mut self, op: OpId) -> bool {
        let cause = self.lane_record(self.lanes.lane_of(op)).failure.clone();
        self.end_early(op, OpError::LaneFailed(cause.expect("a failed lane has its cause")));
        true
    }

    /// Asks a retained op again, and returns whether it has gone.
    #[cold]
    pub(super) fn recheck(&mut self, op: OpId) -> bool {
        match self.tell_to_stop(op, None) {
            Ok(Custody::Released) => self.finish(op, None),
            Ok(Custody::Retained) => self.keep_retained(op),
            Err(panic) => self.leak(op, panic),
        }
        self.lanes.phase(op).is_none()
    }

    /// Returns whether any op timed out.
    pub(super) fn expire_timers(&mut self, now: Time) -> bool {
        let mut any_timed_out = false;
        while let Some(op) = self.first_due(now) {
            self.clear_timer(op);
            if matches!(self.ops[op.index()].occupant, Occupant::Job(_)) {
                self.end_early(op, OpError::TimedOut);
                any_timed_out = true;
            } else {
                self.lanes.wake(self.lanes.token(op));
            }
        }
        any_timed_out
    }

    /// Resolves every op, closes the sources and leaves the last report. The inbox is closed.
    #[cold]
    pub(in crate::progress) fn tear_down(driver: Option<Box<Self>>, shared: &Shared) {
        let Some(mut driver) = driver else { return };
        let mut report = Report::default();
        contain(|| driver.resolve_everything(&mut report));
        report.leaked = driver.leaked;
        contain(|| drop(driver));
        let _ = shared.last_report.set(report);
    }

    fn resolve_everything(&mut self, report: &mut Report) {
        let shared = self.shared;
        // Descriptors must not outlive their pool in these queues.
        let _ = (shared.signals.close(), shared.releases.close());
        drop((self.signals.drain(), self.releases.drain()));
        let requests = {
            let mut mailbox = shared.mailbox();
            mailbox.is_closed = true;
            mem::take(&mut mailbox.requests)
        };
        drop(requests);
        self.take_sources();
        self.admit_arrivals();
        let jobs = self.inbox.drain();
        self.admit_all(jobs);
        report.stuck = self.describe_ops();

        let reason = shared.stop_reason.get().cloned().unwrap_or(OpError::Aborted);
        let mut retained = self.ops_in_order();
        retained.retain(|&op| self.is_still_retained(op, &reason));
        shared.busy.set(None);
        for attached in &mut self.sources.0 {
            contain(|| attached.source.close());
        }
        // A ticket is told that its op is retained only if closing did not free it.
        for op in retained {
            if self.is_still_retained(op, &reason) {
                self.leak(op, reason.clone());
            }
        }
        shared.busy.set(None);
        for attached in self.sources.0.drain(..) {
            contain(|| drop(attached));
        }
        tracing::debug!(engine = %shared.settings.name, %reason, "stopped");
    }

    /// Tells an op to stop, and ends it unless it is retained.
    fn is_still_retained(&mut self, op: OpId, reason: &OpError) -> bool {
        match self.tell_to_stop(op, Some(reason)) {
            Ok(Custody::Retained) => return true,
            Ok(Custody::Released) => self.finish(op, Some(reason.clone())),
            Err(_panic) => self.leak(op, reason.clone()),
        }
        false
    }
}
