//! Ops that wait for a time or a count, each in a timer wheel.

use std::mem;
use std::sync::Arc;
use std::time::Duration;

use pinlane_core::lanes::{OpId, Phase};

use super::Driver;
use crate::progress::OpError;
use crate::progress::clock::{LazyClock, Time};
use crate::progress::counter::CounterState;
use crate::progress::shared::Shared;

const ONLY_THE_DRIVER: &str = "only the driver takes a counter's wheel";

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Timer {
    #[default]
    None,
    /// The op has a limit, and joins the wheel when the clock is next read, if it lasts so long.
    Unset,
    Set,
}

impl Driver {
    /// Returns whether any op timed out. `tick` is the coarse time, if this pass has read it.
    #[inline]
    pub(super) fn check_timers(&mut self, tick: Option<Time>, shared: &Shared) -> bool {
        if self.unset_timers.is_empty() && self.timers.is_empty() {
            return false;
        } else if self.unset_timers.len() > self.ops.len() {
            // The list must have room for the next pass.
            self.clock = LazyClock::DUE;
        }
        let now = self.clock.now(tick.unwrap_or_else(Time::coarse));
        now.is_some_and(|now| self.expire_timers(now, shared))
    }

    fn expire_timers(&mut self, now: Time, shared: &Shared) -> bool {
        self.set_unset_timers(now);
        let mut any_timed_out = false;
        while let Some(op) = self.timers.pop_due(&mut self.timer_nodes, now.0) {
            self.ops[op.index()].timer = Timer::None;
            if self.lanes.phase(op) == Some(Phase::Retained) {
                self.lanes.wake(self.lanes.token(op));
            } else {
                self.end_early(op, OpError::TimedOut, shared);
                any_timed_out = true;
            }
        }
        any_timed_out
    }

    fn set_unset_timers(&mut self, now: Time) {
        for op in self.unset_timers.drain(..) {
            let record = &mut self.ops[op.index()];
            if let (Timer::Unset, Some(job)) = (record.timer, &record.job) {
                record.timer = Timer::Set;
                self.timers.insert(&mut self.timer_nodes, op, job.limit().deadline(now).0);
            }
        }
    }

    /// For how long no timer can be due.
    pub(super) fn time_to_next_timer(&mut self) -> Duration {
        let now = Time::now();
        self.set_unset_timers(now);
        self.timers.soonest().map_or(Duration::MAX, |(_, time)| Time(time).since(now))
    }

    pub(super) fn set_timer(&mut self, op: OpId, due: Time) {
        if mem::replace(&mut self.ops[op.index()].timer, Timer::Set) == Timer::Set {
            self.timers.remove(&mut self.timer_nodes, op);
        }
        self.timers.insert(&mut self.timer_nodes, op, due.0);
    }

    pub(super) fn hold(&mut self, op: OpId, counter: Arc<CounterState>, count: usize) {
        counter.held.try_take().expect(ONLY_THE_DRIVER).insert(
            &mut self.hold_nodes,
            op,
            count as u64,
        );
        self.rare[op.index()].hold = Some(Arc::clone(&counter));
        self.release_held(Some(counter));
    }

    pub(super) fn clear_hold(&mut self, op: OpId) {
        let Some(counter) = self.rare[op.index()].hold.take() else { return };
        counter.held.try_take().expect(ONLY_THE_DRIVER).remove(&mut self.hold_nodes, op);
        self.release_held(Some(counter));
    }

    /// Releases the ops whose count `counter` has reached, and has one of the rest signalled when
    /// it rises.
    pub(super) fn release_held(&mut self, counter: Option<Arc<CounterState>>) {
        let Some(counter) = counter else { return };
        let (mut held, mut count) =
            (counter.held.try_take().expect(ONLY_THE_DRIVER), counter.count.get());
        loop {
            while let Some(op) = held.pop_due(&mut self.hold_nodes, count as u64) {
                self.rare[op.index()].hold = None;
                self.lanes.release(op);
            }
            let latest = counter.count.watch(held.soonest().map(|(op, _)| op.get()));
            if mem::replace(&mut count, latest) == latest || held.is_empty() {
                return;
            }
        }
    }
}
