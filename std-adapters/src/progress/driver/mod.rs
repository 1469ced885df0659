//! The engine proper: the state that only the thread now driving it touches.

mod admit;
mod ending;
mod inspect;
mod timers;

use std::collections::TryReserveError;
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Duration;

use pinlane_core::lanes::{Lanes, OpId, Turn, Wheel, WheelNodes};
use pinlane_core::queue::Cursor;
use pinlane_core::try_vec;

use self::timers::Timer;
use super::clock::{LazyClock, Time};
use super::counter::CounterState;
use super::descriptor::{Finished, Job, Polled};
use super::shared::{ANSWER, Shared};
use super::sleep::Watchlist;
use super::source::{Sources, number_of};
use super::{Activity, Context, Direction, Handle, OpError, Sleep, Wakeups, attempt, contain};

/// Each list that ops join on the warm path has room for every op.
pub(crate) struct Driver {
    pub(super) must_stop: bool,
    cursor: Cursor,
    /// A nudge was taken from the inbox, and is yet to be acted on.
    is_nudged: bool,
    /// Ops out of the inbox and not yet admitted.
    arrivals: Vec<Job>,
    /// Ops that this pass has resolved with a plain store.
    finished: Vec<Finished>,
    watchers_seen: usize,

    lanes: Lanes,
    /// By op id, as are the nodes of the wheels.
    ops: Vec<OpRecord>,
    rare: Vec<RareRecord>,
    lane_records: Vec<LaneRecord>,
    /// How many lanes have no handle left, but still have ops.
    retiring: usize,

    /// Ops whose timers are [`Timer::Unset`], and others that have since ended.
    unset_timers: Vec<OpId>,
    /// Deadlines, and when to ask retained ops again.
    timers: Wheel,
    timer_nodes: WheelNodes,
    hold_nodes: WheelNodes,
    clock: LazyClock,

    sources: Sources,
    watchlist: Watchlist,
    drains: Vec<Arc<OnceLock<()>>>,
    leaked: usize,
}

#[derive(Default)]
struct OpRecord {
    job: Option<Job>,
    admitted: Time,
    timer: Timer,
    is_independent: bool,
    returns_retained: bool,
    /// It is retained, and its outcome has been given without it.
    is_resolved: bool,
}

/// What few ops need. It is back at its default when the op has gone.
#[derive(Default)]
struct RareRecord {
    /// The counter in whose wheel the op is.
    hold: Option<Arc<CounterState>>,
    /// Why it ended early, while it is retained and its outcome is not yet given.
    error: Option<Box<OpError>>,
}

#[derive(Clone, Default)]
struct LaneRecord {
    /// The highest count of resets that an op has carried.
    epoch: u32,
    /// What last failed the lane, and which way the lane goes.
    failure: Option<(Arc<OpError>, Direction)>,
    /// The first error since the last reset, for dependent ops.
    first_error: Option<Arc<OpError>>,
    is_retiring: bool,
}

fn with_room<T>(capacity: usize) -> Result<Vec<T>, TryReserveError> {
    let mut list = Vec::new();
    list.try_reserve_exact(capacity).map(|()| list)
}

impl Driver {
    pub(super) fn new(capacity: usize) -> Result<Self, TryReserveError> {
        Ok(Self {
            must_stop: false,
            cursor: Cursor::new(),
            is_nudged: false,
            arrivals: with_room(capacity)?,
            finished: with_room(capacity)?,
            watchers_seen: 0,
            lanes: Lanes::new(capacity as u32)?,
            ops: try_vec(capacity, OpRecord::default)?,
            rare: try_vec(capacity, RareRecord::default)?,
            lane_records: Vec::new(),
            retiring: 0,
            unset_timers: with_room(2 * capacity)?,
            timers: Wheel::EMPTY,
            timer_nodes: WheelNodes::new(capacity)?,
            hold_nodes: WheelNodes::new(capacity)?,
            clock: LazyClock::default(),
            sources: Sources::default(),
            watchlist: Watchlist::with_room_for(0),
            drains: Vec::new(),
            leaked: 0,
        })
    }

    /// Does what can be done without waiting, and returns whether that was anything.
    pub(super) fn pass(&mut self, engine: &Handle) -> bool {
        let shared = engine.shared();
        // New ops join the round that is current, so a stream of them would never let it end.
        self.lanes.begin_round();
        let tick = self.receive(engine);
        if self.must_stop {
            return true;
        }
        // An op that is overdue must fail its lane before another starts there.
        let mut progressed = tick.is_some() | self.check_timers(tick, shared);
        // Ops go first, so that a new one is posted without delay, and again after the sources,
        // so that a completion resolves its ticket in the pass that finds it.
        progressed |= self.lanes.has_turns() && self.run_round(shared);
        if !self.sources.list.is_empty() {
            progressed |= self.poll_sources(shared);
            progressed |= self.lanes.has_turns() && !self.must_stop && self.run_round(shared);
        }
        self.serve_late_watchers(shared);
        // A callback may have just submitted another op.
        if !self.drains.is_empty() && self.lanes.is_empty() && shared.inbox.is_empty(&self.cursor) {
            self.drains.drain(..).for_each(|done| _ = done.set(()));
            shared.notify(ANSWER);
        }
        progressed
    }

    /// Gives each ready op a turn, and returns whether any made progress.
    fn run_round(&mut self, shared: &Shared) -> bool {
        let (mut progressed, mut error) = (false, None);
        self.lanes.begin_round();
        while let Some((op, turn)) = self.lanes.next_turn() {
            progressed |= match turn {
                Turn::Poll => self.poll_op(op, &mut error, shared),
                Turn::Reject => self.reject(op, shared),
                Turn::Recheck => self.recheck(op, shared),
            };
        }
        shared.busy.set(None);
        progressed
    }

    /// Gives an op its turn, and returns whether that was progress. `error` is scratch space.
    #[inline(always)]
    fn poll_op(&mut self, op: OpId, error: &mut Option<OpError>, shared: &Shared) -> bool {
        let OpRecord { job, is_independent, .. } = &mut self.ops[op.index()];
        let job = job.as_mut().expect("an op that has a turn has a job");
        let mut cx = Context::new(&mut self.lanes, &mut self.sources, op, *is_independent);
        let polled = job.poll(&mut cx, error, &shared.busy);
        if polled == Polled::Done {
            self.succeed(op, shared);
            return true;
        }
        let (posted, woke) = (cx.posted, cx.wakeups.woke);
        if polled == Polled::Parked {
            self.lanes.park(op);
        } else if let Some(error) = error.take() {
            self.end_early(op, error, shared);
        } else {
            self.lanes.requeue(op);
        }
        if posted {
            self.lanes.mark_posted(op);
        }
        polled != Polled::Idle || woke
    }

    /// The one fence of a pass, which finds the tickets that raced with its plain stores.
    #[inline]
    fn serve_late_watchers(&mut self, shared: &Shared) {
        if !self.finished.is_empty() && shared.watchers.have_come(&mut self.watchers_seen) {
            // SAFETY: we are the driver.
            self.finished.drain(..).for_each(|op| unsafe { op.resolve_late(shared) });
        }
        self.finished.clear();
    }

    fn poll_sources(&mut self, shared: &Shared) -> bool {
        let (mut wakeups, mut progressed) =
            (Wakeups { lanes: &mut self.lanes, woke: false }, false);
        for (position, attached) in self.sources.list.iter_mut().enumerate() {
            let (mut is_finished, mut fatal) = (false, None);
            // Matched in place: copying the answer out of the closure stalls an idle pass.
            let polled = attempt(|| match attached.source.poll(&mut wakeups) {
                Activity::Idle => {}
                Activity::Progressed => progressed = true,
                Activity::Finished => is_finished = true,
                Activity::Fatal(error) => fatal = Some(error),
            });
            if let Err(panic) = polled {
                return self.fail(panic, shared);
            } else if let Some(error) = fatal {
                return self.fail(error, shared);
            } else if is_finished {
                return self.detach(position, shared);
            }
        }
        progressed || wakeups.woke
    }

    /// Closes and drops a source, which is progress.
    #[cold]
    fn detach(&mut self, position: usize, shared: &Shared) -> bool {
        let mut attached = self.sources.list.remove(position);
        self.sources.reindex(position);
        shared.source_numbers.give_back(number_of(attached.id) as u32);
        contain(|| attached.source.close());
        contain(|| drop(attached));
        // Some may be waiting for that source, and must find out that it has gone.
        for op in self.lanes.ops().collect::<Vec<_>>() {
            self.lanes.wake(self.lanes.token(op));
        }
        true
    }

    /// Stops the engine for good, which is progress.
    #[cold]
    pub(super) fn fail(&mut self, error: OpError, shared: &Shared) -> bool {
        self.must_stop = true;
        contain(|| tracing::error!(engine = %shared.settings.name, %error, "fatal error"));
        shared.close(Some(OpError::Fatal(Arc::new(error))));
        true
    }

    /// Sleeps until there may be work, or for `limit`; for just `nap` if some work cannot wake us.
    /// Returns whether that stopped the engine.
    pub(super) fn sleep(&mut self, nap: Duration, limit: Duration, shared: &Shared) -> bool {
        let mut timeout = self.time_to_next_timer().min(limit);
        if self.lanes.has_turns() {
            timeout = timeout.min(nap);
        }
        // Buffers that ops and callbacks dropped here may be what another thread is waiting for.
        contain(crate::this_thread::going_idle);
        self.clock = LazyClock::DUE;
        self.watchlist.clear();
        let prepared = attempt(|| {
            self.sources.list.iter_mut().all(|attached| {
                match attached.source.prepare_sleep() {
                    Sleep::Busy => return false,
                    Sleep::Until(fd) => self.watchlist.add(&fd),
                    Sleep::UntilWithin(fd, longest) => {
                        self.watchlist.add(&fd);
                        timeout = timeout.min(longest);
                    }
                    Sleep::Backoff => timeout = timeout.min(nap),
                    Sleep::Indefinitely => {}
                }
                true
            })
        });
        match prepared {
            Ok(true) if !self.is_nudged && shared.inbox.try_sleep(&self.cursor) => {
                if let Err(error) = self.watchlist.sleep(&shared.doorbell, timeout) {
                    self.fail(OpError::new(format!("cannot sleep: ppoll failed: {error}")), shared);
                }
            }
            Ok(_) => thread::yield_now(),
            Err(panic) => _ = self.fail(panic, shared),
        }
        self.must_stop
    }
}
