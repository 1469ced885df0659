//! Taking in what other threads have sent: ops, signals, requests and sources.

use std::mem;
use std::sync::{Arc, OnceLock};

use pinlane_core::lanes::{LaneId, OpId, Placement};
use pinlane_core::queue::Drained;

use super::{Driver, LaneRecord, OpRecord, Timer};
use crate::progress::clock::Time;
use crate::progress::descriptor::Job;
use crate::progress::lane::Route;
use crate::progress::shared::{Shared, Signal, take_all};
use crate::progress::sleep::Watchlist;
use crate::progress::{Handle, OpError, contain};

impl Driver {
    /// If anything has come, returns the coarse time.
    #[inline]
    pub(super) fn receive(&mut self, engine: &Handle) -> Option<Time> {
        if self.drain_inbox(engine).was_nudged || self.is_nudged {
            return Some(self.receive_after_nudge(engine));
        }
        (!self.arrivals.is_empty()).then(|| self.admit_arrivals(engine.shared()))
    }

    /// Only the indices are read here, so that the misses on their descriptors overlap.
    #[inline(always)]
    pub(super) fn drain_inbox(&mut self, engine: &Handle) -> Drained {
        engine.shared().inbox.drain(&mut self.cursor, |index| {
            // SAFETY: a job is given up for the index that is pushed, and the ring gives that once.
            self.arrivals.push(unsafe { Job::receive(&engine.descriptors, index) });
        })
    }

    #[cold]
    fn receive_after_nudge(&mut self, engine: &Handle) -> Time {
        let shared = engine.shared();
        // A request must follow the ops submitted before it, and an op must follow the sources
        // attached before it. Hence: requests, the inbox once more, and then sources.
        let requests = take_all(&shared.requests);
        let Drained { was_nudged, is_final, .. } = self.drain_inbox(engine);
        self.is_nudged = was_nudged;
        self.must_stop = is_final && shared.stop_reason.get().is_some();
        self.take_sources(shared);
        let tick = self.admit_arrivals(shared);
        shared.signals.take(|number| match Signal::from_number(number) {
            Signal::Wake(op) => _ = self.lanes.wake(self.lanes.token(op)),
            Signal::Check(op)
                if self.ops[op.index()].job.as_ref().is_some_and(Job::is_cancelled) =>
            {
                self.end_early(op, OpError::Cancelled, shared);
            }
            Signal::Check(op) => self.release_held(self.rare[op.index()].hold.clone()),
        });
        requests.for_each(|request| request(self, engine));
        tick
    }

    pub(super) fn take_sources(&mut self, shared: &Shared) {
        let known = self.sources.list.len();
        self.sources.list.extend(take_all(&shared.new_sources));
        if self.sources.list.len() > known {
            self.sources.reindex(known);
            self.watchlist = Watchlist::with_room_for(self.sources.list.len());
        }
    }

    /// Returns the coarse time.
    pub(super) fn admit_arrivals(&mut self, shared: &Shared) -> Time {
        let (mut arrivals, tick) = (mem::take(&mut self.arrivals), Time::coarse());
        for job in arrivals.drain(..) {
            self.admit(job, tick, shared);
        }
        self.arrivals = arrivals;
        tick
    }

    #[inline(always)]
    fn admit(&mut self, job: Job, tick: Time, shared: &Shared) {
        let (op, route, limit) = (job.id(), job.route(), job.limit());
        // Its signal may have come, and found nothing, before it did.
        let is_cancelled = job.is_cancelled();
        let (timer, is_independent) =
            (if limit.is_some() { Timer::Unset } else { Timer::None }, route.is_independent());
        self.ops[op.index()] = OpRecord {
            job: Some(job),
            admitted: tick,
            timer,
            is_independent,
            ..OpRecord::default()
        };
        if limit.is_some() {
            self.unset_timers.push(op);
        }
        if limit.has_extras() {
            self.append_with_extras(op, route, shared);
        } else {
            self.follow_resets(route.lane(), route.epoch.into());
            self.lanes.append(op, route.lane(), route.direction(), Placement::default());
        }
        if is_cancelled {
            self.end_early(op, OpError::Cancelled, shared);
        }
    }

    /// Resets `lane` if an op's `epoch` shows that its submitter has.
    #[inline(always)]
    fn follow_resets(&mut self, lane: LaneId, epoch: u32) {
        let known = self.lane_records.get(lane.get() as usize).map_or(0, |lane| lane.epoch);
        // The count wraps, and a submission that raced with a reset may carry an older one.
        if epoch.wrapping_sub(known).cast_signed() > 0 {
            self.lane_record(lane).epoch = epoch;
            self.lanes.reset(lane);
        }
    }

    #[inline(never)]
    fn append_with_extras(&mut self, op: OpId, route: Route, shared: &Shared) {
        let extras = self.ops[op.index()].job.as_mut().and_then(Job::take_extras);
        let extras = extras.expect("its limit says that it has extras");
        self.follow_resets(route.lane(), extras.epoch);
        let (lane, mut placement) = (route.lane(), Placement::default());
        let counter = extras.counter.filter(|counter| counter.count.get() < extras.count);
        placement.group = extras.has_group.then_some(extras.group);
        (placement.held, placement.dependent) = (counter.is_some(), extras.is_dependent);
        self.lanes.append(op, lane, route.direction(), placement);
        self.ops[op.index()].returns_retained = extras.returns_retained;
        if let Some(counter) = counter {
            self.hold(op, counter, extras.count);
        }
        let cause = match extras.is_dependent && self.lanes.has_recorded_failure(lane) {
            true => self.lane_record(lane).first_error.clone(),
            false => extras.follows_dropped_batch.then(|| OpError::Cancelled.into()),
        };
        if let Some(cause) = cause {
            self.end_early(op, OpError::DependencyFailed(cause), shared);
        }
    }

    #[cold]
    pub(super) fn lane_record(&mut self, lane: LaneId) -> &mut LaneRecord {
        let index = lane.get() as usize;
        if index >= self.lane_records.len() {
            self.lane_records.resize(index + 1, LaneRecord::default());
        }
        &mut self.lane_records[index]
    }

    /// Has the number of a lane with no handle left reused once the lane is empty.
    pub(crate) fn retire(&mut self, lane: LaneId, shared: &Shared) {
        self.lane_record(lane).is_retiring = true;
        self.retiring += 1;
        self.recycle_if_retired(lane, shared);
    }

    pub(super) fn recycle_if_retired(&mut self, lane: LaneId, shared: &Shared) {
        if self.lane_record(lane).is_retiring && self.lanes.lane_len(lane) == 0 {
            let retired = mem::take(self.lane_record(lane));
            // It may have the last of an op's error, whose destructor is the user's code.
            contain(|| drop(retired));
            self.lanes.reset(lane);
            self.retiring -= 1;
            shared.lane_numbers.give_back(lane.get());
        }
    }

    /// Has `done` set once no op is left.
    pub(crate) fn answer_when_empty(&mut self, done: Arc<OnceLock<()>>) {
        // Forget those who have given up.
        self.drains.retain(|done| Arc::strong_count(done) > 1);
        self.drains.push(done);
    }
}
