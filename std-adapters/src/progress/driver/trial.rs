//! Starting ops as they arrive.
//!
//! Ops with no options that are all for one lane compete with no other. So each can have its first
//! turn at once, in the order that the lanes would choose, and one that finishes never joins them.

use std::cell::LazyCell;

use super::{Driver, Occupant, Polled};
use crate::progress::clock::Time;
use crate::progress::descriptor::Job;
use crate::progress::erased::Brief;
use crate::progress::lane::Route;

/// A waiter's processor reads ahead of it, which takes the lines of ops that have yet to run. This
/// many ops is time enough to get one back.
const OPS_AHEAD: usize = 8;

/// Finds out whether ops are fit to start as they arrive.
#[derive(Default)]
pub(super) struct Likeness {
    first: Option<Route>,
    differs: bool,
}

impl Likeness {
    #[inline]
    pub(super) fn add(&mut self, job: &Job) {
        self.differs |= *self.first.get_or_insert(job.route()) != job.route() || job.has_extras();
    }

    /// The route that they all have, if they are.
    #[inline]
    pub(super) fn route(&self) -> Option<Route> {
        self.first.filter(|_| !self.differs)
    }
}

impl Driver {
    /// Stops at the first op that must wait, or has been cancelled.
    pub(super) fn start_arrivals(&mut self, route: Route) {
        let (lane, direction) = (route.lane(), route.direction());
        let record = self.lane_record(lane);
        // Admitting takes note of a new or reset lane.
        if (record.epoch, record.direction) != (route.epoch, direction) {
            return;
        }
        let now = LazyCell::new(Time::coarse);
        let mut is_allowed = self.lanes.prepare_trial(lane);
        while is_allowed && let Some(mut job) = self.arrivals.pop_if(|job| !job.is_cancelled()) {
            if let Some(later) = self.arrivals.iter().nth_back(OPS_AHEAD) {
                later.prefetch();
            }
            let op = job.id();
            job.mark_admitted();
            self.lanes.begin_trial(op);
            let Self { shared, lanes, sources, failure, .. } = self;
            let polled = Polled::of(&mut job, shared, lanes, sources, failure);
            if polled.step == Brief::Done {
                self.lanes.dismiss(op);
                job.resolve(None);
            } else {
                self.lanes.keep(op, lane, direction);
                let record = &mut self.ops[op.index()];
                (record.occupant, record.admitted) = (Occupant::Job(job), *now);
                self.end_turn(op, polled);
                is_allowed = self.lanes.prepare_trial(lane);
            }
        }
        self.shared.busy.set(None);
    }
}
