//! Every way in which an op, or the engine, ends.

use std::mem;
use std::sync::Arc;
use std::time::Duration;

use pinlane_core::lanes::{OpId, Phase};

use super::{Driver, Timer};
use crate::progress::clock::Time;
use crate::progress::descriptor::Job;
use crate::progress::shared::{ANSWER, Shared, take_all};
use crate::progress::{Context, Custody, Handle, OpError, Report, attempt, contain};

/// A retained op that nothing wakes is asked again after an eighth of its age, within these.
const SOONEST_RECHECK: Duration = Duration::from_millis(1);
const LATEST_RECHECK: Duration = Duration::from_secs(1);

impl Driver {
    /// Takes an op that is not held out of everything that knows of it.
    #[inline(always)]
    fn vacate(&mut self, op: OpId, shared: &Shared) -> Job {
        let record = &mut self.ops[op.index()];
        let job = record.job.take().expect("an op in the lanes has a job");
        if mem::take(&mut record.timer) == Timer::Set {
            self.timers.remove(&mut self.timer_nodes, op);
        }
        self.lanes.remove(op);
        if self.retiring > 0 {
            self.recycle_if_retired(self.lanes.lane_of(op), shared);
        }
        job
    }

    #[inline(always)]
    pub(super) fn succeed(&mut self, op: OpId, shared: &Shared) {
        match self.vacate(op, shared).try_finish() {
            Ok(finished) => self.finished.push(finished),
            // SAFETY: an op that is polled is not retained.
            Err(job) => unsafe { job.resolve(None, shared) },
        }
    }

    /// Ends, with `error`, an op that has not finished. One that has ended early already is left.
    #[cold]
    pub(super) fn end_early(&mut self, op: OpId, error: OpError, shared: &Shared) {
        let Some(job) = &self.ops[op.index()].job else { return };
        if self.lanes.phase(op) == Some(Phase::Retained) {
            return;
        }
        let (route, name) = (job.route(), (job.vtable().name)());
        let (cause, mut dependents) = (Arc::new(error.clone()), Vec::new());
        if self.lanes.record_failure(op, |dependent| dependents.push(dependent)) {
            let earlier = self.lane_record(route.lane()).first_error.replace(Arc::clone(&cause));
            contain(|| drop(earlier));
        }
        let engine = &shared.settings.name;
        if !route.is_independent() && self.lanes.fail(op) {
            let failure = (Arc::clone(&cause), route.direction());
            let earlier = self.lane_record(route.lane()).failure.replace(failure);
            contain(|| drop(earlier));
            let lane = route.lane().get();
            contain(|| tracing::warn!(%engine, lane, op = name, %error, "a lane failed"));
        }
        if self.stop(op, Some(&error), shared) {
            self.retain(op);
            self.recycle_if_retired(route.lane(), shared);
            if !self.ops[op.index()].returns_retained {
                self.resolve_retained(op, shared);
            }
            contain(|| tracing::debug!(%engine, op = name, "retained an op"));
        }
        shared.busy.set(None);
        for dependent in dependents {
            self.end_early(dependent, OpError::DependencyFailed(Arc::clone(&cause)), shared);
        }
        contain(|| drop((cause, error)));
    }

    /// Tells an op to stop, or that it will never start, and ends it unless it is retained. Returns
    /// whether it is. Its outcome has the first `reason` that it was given.
    fn stop(&mut self, op: OpId, reason: Option<&OpError>, shared: &Shared) -> bool {
        self.clear_hold(op);
        let (has_started, record) = (self.lanes.has_started(op), &mut self.ops[op.index()]);
        let Some(job) = &mut record.job else { return false };
        if let (error @ None, false) = (&mut self.rare[op.index()].error, record.is_resolved) {
            *error = reason.cloned().map(Box::new);
        }
        shared.busy.set(Some(job.vtable()));
        let mut cx = Context::new(&mut self.lanes, &mut self.sources, op, record.is_independent);
        cx.stop_reason = reason;
        let custody = if has_started {
            attempt(|| job.op().stop(&mut cx))
        } else {
            contain(|| job.op().abandon(&mut cx));
            Ok(Custody::Released)
        };
        record.returns_retained |= cx.delays_outcome;
        match custody {
            Ok(Custody::Retained) => return true,
            Ok(Custody::Released) => self.release(op, shared),
            Err(_panic) => self.leak(op, shared),
        }
        false
    }

    /// Ends an op that has stopped, and that no device holds.
    fn release(&mut self, op: OpId, shared: &Shared) {
        let (job, error) = (self.vacate(op, shared), self.rare[op.index()].error.take());
        // SAFETY: `is_resolved` says whether the job has had `resolve_retained`.
        unsafe {
            match self.ops[op.index()].is_resolved {
                true => job.give_up(true, shared),
                false => job.resolve(error.map(|error| *error), shared),
            }
        }
    }

    /// Gives the outcome of an op that has stopped, without the op, unless that has been done.
    fn resolve_retained(&mut self, op: OpId, shared: &Shared) {
        let record = &mut self.ops[op.index()];
        if let (Some(job), Some(error)) = (&mut record.job, self.rare[op.index()].error.take()) {
            record.is_resolved = true;
            // SAFETY: a record has an error only until its op is resolved.
            unsafe { job.resolve_retained(*error, shared) };
        }
    }

    /// Ends an op that has stopped, and that a device may hold for ever.
    fn leak(&mut self, op: OpId, shared: &Shared) {
        self.resolve_retained(op, shared);
        let job = self.vacate(op, shared);
        let (engine, name) = (&shared.settings.name, (job.vtable().name)());
        // SAFETY: `stop` gave the record an error if it was not resolved, so it is now.
        unsafe { job.give_up(false, shared) };
        self.leaked += 1;
        contain(|| tracing::error!(%engine, op = name, "leaked an op's buffers"));
    }

    fn retain(&mut self, op: OpId) {
        self.lanes.retain(op);
        let now = Time::now();
        let age = now.since(self.ops[op.index()].admitted);
        self.set_timer(op, now.plus((age / 8).clamp(SOONEST_RECHECK, LATEST_RECHECK)));
    }

    /// Ends an op whose lane failed before it could start, which is progress.
    #[cold]
    pub(super) fn reject(&mut self, op: OpId, shared: &Shared) -> bool {
        let failure = self.lane_record(self.lanes.lane_of(op)).failure.clone();
        let (cause, _) = failure.expect("a failed lane has its cause");
        self.end_early(op, OpError::LaneFailed(cause), shared);
        true
    }

    /// Asks a retained op again, and returns whether it has gone.
    #[cold]
    pub(super) fn recheck(&mut self, op: OpId, shared: &Shared) -> bool {
        self.stop(op, None, shared).then(|| self.retain(op)).is_none()
    }

    /// Resolves every op, closes the sources and leaves the last report. The inbox is closed.
    #[cold]
    pub(crate) fn tear_down(mut self: Box<Self>, engine: &Handle) {
        let mut report = Report::default();
        contain(|| self.resolve_everything(&mut report, engine));
        report.leaked = self.leaked;
        contain(|| drop(self));
        let _ = engine.shared().last_report.set(report);
        engine.shared().notify(ANSWER);
    }

    fn resolve_everything(&mut self, report: &mut Report, engine: &Handle) {
        let shared = engine.shared();
        let _ = (shared.requests.close(), shared.new_sources.close());
        drop(take_all(&shared.requests));
        self.serve_late_watchers(shared);
        self.take_sources(shared);
        self.drain_inbox(engine);
        self.admit_arrivals(shared);
        report.stuck = self.describe_ops();

        let reason = shared.stop_reason.get().cloned().unwrap_or(OpError::Aborted);
        let mut retained = self.ops_in_order();
        retained.retain(|&op| self.stop(op, Some(&reason), shared));
        shared.busy.set(None);
        for attached in &mut self.sources.list {
            contain(|| attached.source.close());
        }
        // A ticket is told that its op is retained only if closing did not free it.
        for op in retained {
            if self.stop(op, Some(&reason), shared) {
                self.leak(op, shared);
            }
        }
        shared.busy.set(None);
        for attached in self.sources.list.drain(..) {
            contain(|| drop(attached));
        }
        tracing::debug!(engine = %shared.settings.name, %reason, "stopped");
    }
}
