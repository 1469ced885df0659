//! Taking in what other threads have sent: ops, signals and requests.

use std::cell::LazyCell;
use std::mem;

use pinlane_core::lanes::{LaneId, OpId, Placement};
use pinlane_core::queue::Drain;

use super::trial::Likeness;
use super::{Driver, LaneRecord, Occupant};
use crate::progress::clock::Time;
use crate::progress::descriptor::Job;
use crate::progress::options::Extras;
use crate::progress::shared::Request;
use crate::progress::{OpError, contain};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum News {
    Nothing,
    Admitted,
    /// Some of the new ops have had their turn of this round already.
    Started,
}

impl Driver {
    #[inline]
    pub(super) fn take_news(&mut self, is_timer_due: bool) -> News {
        let (arrivals, mut likeness) = (&mut self.arrivals, Likeness::default());
        let flags = self.inbox.drain_backwards(|job| {
            likeness.add(&job);
            arrivals.push(job);
        });
        let count = arrivals.len();
        if flags.was_nudged() || self.is_nudged {
            self.take_nudge();
            return News::Admitted;
        }
        if count == 0 {
            return News::Nothing;
        }
        if let Some(route) = likeness.route().filter(|_| !is_timer_due) {
            self.start_arrivals(route);
        }
        let news = if self.arrivals.len() < count { News::Started } else { News::Admitted };
        self.admit_arrivals();
        news
    }

    fn take_nudge(&mut self) {
        // A request must follow the ops submitted before it, and an op must follow the sources
        // attached before it. Hence: requests, the inbox once more, and then sources.
        let requests = mem::take(&mut self.shared.mailbox().requests);
        let later_jobs = self.inbox.drain();
        self.is_nudged = later_jobs.was_nudged();
        self.must_stop = later_jobs.is_final() && self.shared.stop_reason.get().is_some();
        self.take_sources();
        self.admit_arrivals();
        self.admit_all(later_jobs);

        for signalled in self.signals.drain() {
            let op = signalled.lower();
            match &self.ops[op.index()].occupant {
                Occupant::Job(job) if job.is_cancelled() => self.end_early(op, OpError::Cancelled),
                _ => _ = self.lanes.wake(self.lanes.token(op)),
            }
        }
        for released in self.releases.drain() {
            let counter = released.lower();
            let count = counter.count.get() as u64;
            while let Some((op, _)) = self.holds.least(counter.held()).filter(|h| h.1 <= count) {
                self.clear_hold(op);
                self.lanes.release(op);
            }
        }
        for request in requests {
            match request {
                Request::Retire(lane) => self.retire(lane),
                Request::Inspect(inspect) => inspect(self),
                Request::Drain(done) => {
                    // Forget those who have given up.
                    self.drains.retain(|done| std::sync::Arc::strong_count(done) > 1);
                    self.drains.push(done);
                }
            }
        }
    }

    pub(super) fn take_sources(&mut self) {
        self.sources.0.append(&mut self.shared.mailbox().sources);
        self.watchlist.clear();
        self.watchlist.make_room_for(self.sources.0.len());
    }

    pub(super) fn admit_arrivals(&mut self) {
        let now = LazyCell::new(Time::coarse);
        while let Some(job) = self.arrivals.pop() {
            self.admit(job, *now);
        }
    }

    pub(super) fn admit_all(&mut self, jobs: Drain<Job>) {
        let now = Time::coarse();
        jobs.for_each(|job| self.admit(job, now));
    }

    #[inline]
    fn admit(&mut self, mut job: Job, now: Time) {
        let (op, route) = (job.id(), job.route());
        let lane = self.lane_record(route.lane());
        lane.direction = route.direction();
        // The count wraps, and a submission that raced with a reset may carry an older one.
        if route.epoch.wrapping_sub(lane.epoch).cast_signed() > 0 {
            lane.epoch = route.epoch;
            self.lanes.reset(route.lane());
        }
        let extras = job.take_extras();
        let follows_dropped_batch = extras.as_ref().is_some_and(|it| it.follows_dropped_batch);
        self.ops[op.index()].returns_retained =
            extras.as_ref().is_some_and(|it| it.returns_retained);
        let placement = match extras {
            Some(extras) => self.apply(op, extras),
            None => Placement::default(),
        };
        self.lanes.append(op, route.lane(), route.direction(), placement);
        job.mark_admitted();
        // Its signal may have come, and found nothing, before it did.
        let is_cancelled = job.is_cancelled();
        let record = &mut self.ops[op.index()];
        (record.occupant, record.admitted) = (Occupant::Job(job), now);
        if is_cancelled {
            self.end_early(op, OpError::Cancelled);
        } else if follows_dropped_batch {
            self.end_early(op, OpError::DependencyFailed(OpError::Cancelled.into()));
        } else if placement.dependent
            && self.lanes.has_recorded_failure(route.lane())
            && let Some(cause) = self.lane_record(route.lane()).first_error.clone()
        {
            self.end_early(op, OpError::DependencyFailed(cause));
        }
    }

    fn apply(&mut self, op: OpId, extras: Extras) -> Placement {
        let mut placement = Placement::default();
        (placement.group, placement.dependent) = (extras.group, extras.is_dependent);
        if let Some(deadline) = extras.deadline {
            self.set_timer(op, deadline);
        }
        if let Some((counter, count)) = extras.hold
            && counter.count.get() < count
        {
            counter.set_held(self.holds.insert(counter.held(), op, count as u64));
            self.ops[op.index()].hold = Some(counter);
            placement.held = true;
        }
        placement
    }

    #[inline]
    pub(super) fn clear_hold(&mut self, op: OpId) {
        if let Some(counter) = self.ops[op.index()].hold.take() {
            counter.set_held(self.holds.remove(counter.held(), op));
        }
    }

    pub(super) fn set_timer(&mut self, op: OpId, due: Time) {
        self.clear_timer(op);
        self.first_timer = self.timers.insert(self.first_timer, op, due.0);
        self.ops[op.index()].has_timer = true;
    }

    #[inline]
    pub(super) fn clear_timer(&mut self, op: OpId) {
        if mem::take(&mut self.ops[op.index()].has_timer) {
            self.first_timer = self.timers.remove(self.first_timer, op);
        }
    }

    #[inline]
    pub(super) fn lane_record(&mut self, lane: LaneId) -> &mut LaneRecord {
        let index = lane.get() as usize;
        if index >= self.lane_records.len() {
            self.lane_records.resize(index + 1, LaneRecord::NEW);
        }
        &mut self.lane_records[index]
    }

    fn retire(&mut self, lane: LaneId) {
        self.lane_record(lane).is_retiring = true;
        self.retiring += 1;
        self.recycle_if_retired(lane);
    }

    /// Frees the number of a lane that has neither handles nor ops.
    pub(super) fn recycle_if_retired(&mut self, lane: LaneId) {
        if self.lane_record(lane).is_retiring && self.lanes.lane_len(lane) == 0 {
            let retired = mem::replace(self.lane_record(lane), LaneRecord::NEW);
            // It may have the last of an op's error, whose destructor is the user's code.
            contain(|| drop(retired));
            self.lanes.reset(lane);
            self.retiring -= 1;
            self.shared.mailbox().free_lanes.push(lane);
        }
    }

    /// Tells those who wait that no op is left, unless a callback has just submitted another.
    #[cold]
    pub(super) fn answer_drains(&mut self) {
        if self.inbox.is_empty() {
            self.drains.drain(..).for_each(|done| _ = done.set(()));
        }
    }
}
