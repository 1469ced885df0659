//! The engine proper: the state that only the thread now driving it touches.

mod ending;
mod inspect;
mod news;
mod trial;

use std::collections::TryReserveError;
use std::sync::{Arc, OnceLock};
use std::thread;
use std::time::Duration;

use pinlane_core::lanes::{Lanes, OpId, Turn};
use pinlane_core::queue::Consumer;

use self::news::News;
use super::clock::{Time, Watch};
use super::counter::{CounterState, Released};
use super::descriptor::{Job, Retained, Signalled};
use super::erased::Brief;
use super::heap::{Heaps, Root};
use super::shared::Shared;
use super::sleep::Watchlist;
use super::source::Sources;
use super::{Activity, Context, Direction, OpError, Sleep, Wakeups, attempt, contain};

pub(super) struct Driver {
    /// Not really `'static`: see [`Driver::install`].
    shared: &'static Shared,
    inbox: Consumer<'static, Job>,
    signals: Consumer<'static, Signalled>,
    releases: Consumer<'static, Released>,
    /// A nudge was taken from the inbox, and is yet to be acted on.
    is_nudged: bool,
    must_stop: bool,
    /// Ops out of the inbox and not yet admitted, the oldest last. It has room for every op.
    arrivals: Vec<Job>,
    /// Where a poll leaves its error.
    failure: Option<OpError>,

    lanes: Lanes,
    /// By op id, as are the nodes of the heaps.
    ops: Vec<OpRecord>,
    lane_records: Vec<LaneRecord>,
    /// How many lanes have no handle left, but still have ops.
    retiring: usize,
    /// Deadlines, and when to ask retained ops again.
    timers: Heaps,
    first_timer: Root,
    holds: Heaps,
    watch: Watch,

    sources: Sources,
    watchlist: Watchlist,
    drains: Vec<Arc<OnceLock<()>>>,
    leaked: usize,
}

#[derive(Default)]
struct OpRecord {
    occupant: Occupant,
    admitted: Time,
    /// The counter in whose heap the op is.
    hold: Option<Arc<CounterState>>,
    has_timer: bool,
    returns_retained: bool,
}

#[derive(Default)]
enum Occupant {
    #[default]
    Nobody,
    Job(Job),
    Retained(Retained),
    /// Retained, and to be resolved with this error once it is released.
    Returning(Job, OpError),
}

#[derive(Clone)]
struct LaneRecord {
    /// The highest count of resets that an op has carried.
    epoch: u32,
    direction: Direction,
    /// What last failed the lane.
    failure: Option<Arc<OpError>>,
    /// The first error since the last reset, for dependent ops.
    first_error: Option<Arc<OpError>>,
    is_retiring: bool,
}

impl LaneRecord {
    const NEW: Self = Self {
        epoch: 0,
        direction: Direction::Send,
        failure: None,
        first_error: None,
        is_retiring: false,
    };
}

impl Driver {
    /// Gives a new engine its driver.
    ///
    /// # Safety
    /// `shared` never moves, and is dropped only after `tear_down` or `uninstall`: dropping it
    /// borrows it exclusively, which ends the driver's borrows.
    pub(super) unsafe fn install(shared: &Shared) -> Result<(), TryReserveError> {
        // SAFETY: the driver is stored in `shared`, which stays put, and is taken out before that
        // is dropped. It lends the reference to nothing that outlives a call.
        let shared: &'static Shared = unsafe { &*std::ptr::from_ref(shared) };
        let capacity = shared.settings.max_in_flight;
        let mut ops = Vec::new();
        ops.try_reserve_exact(capacity)?;
        ops.resize_with(capacity, OpRecord::default);
        let mut arrivals = Vec::new();
        arrivals.try_reserve_exact(capacity)?;
        let mut watchlist = Watchlist::default();
        watchlist.make_room_for(0);
        let unused = "the engine is new";
        let driver = Self {
            shared,
            inbox: shared.inbox.consumer().expect(unused),
            signals: shared.signals.consumer().expect(unused),
            releases: shared.releases.consumer().expect(unused),
            is_nudged: false,
            must_stop: false,
            arrivals,
            failure: None,
            lanes: Lanes::new(capacity as u32)?,
            ops,
            lane_records: Vec::new(),
            retiring: 0,
            timers: Heaps::new(capacity)?,
            first_timer: Root::EMPTY,
            holds: Heaps::new(capacity)?,
            watch: Watch::default(),
            sources: Sources::default(),
            watchlist,
            drains: Vec::new(),
            leaked: 0,
        };
        *shared.driver.try_take().expect(unused) = Some(Box::new(driver));
        Ok(())
    }

    /// Drops the driver of an engine that never ran.
    pub(super) fn uninstall(shared: &Shared) {
        drop(shared.driver.try_take().and_then(|mut turn| turn.take()));
    }

    #[inline]
    pub(super) fn must_stop(&self) -> bool {
        self.must_stop
    }

    /// Does what can be done without waiting, and returns whether that was anything.
    pub(super) fn pass(&mut self) -> bool {
        // New ops join the round that is current, so a stream of them would never let it end.
        self.lanes.begin_round();
        // An op that is overdue must fail its lane before another starts there.
        let (had_timer, now) = (self.first_timer != Root::EMPTY, self.glance());
        let news = self.take_news(now.is_some_and(|now| self.first_due(now).is_some()));
        let mut progressed = news != News::Nothing;
        if self.must_stop {
            return true;
        }
        // The news may have brought the first timer.
        if let Some(now) = if had_timer { now } else { self.glance() } {
            progressed |= self.expire_timers(now);
        }
        // Ops go first, so that a new one is posted without delay, and again after the sources,
        // so that a completion resolves its ticket in the pass that finds it.
        if self.lanes.has_turns() {
            if news != News::Started {
                self.lanes.begin_round();
            }
            progressed |= self.run_round();
        }
        if !self.sources.0.is_empty() {
            progressed |= self.poll_sources();
            if self.lanes.has_turns() && !self.must_stop {
                self.lanes.begin_round();
                progressed |= self.run_round();
            }
        }
        if !self.drains.is_empty() && self.lanes.is_empty() {
            self.answer_drains();
        }
        progressed
    }

    /// The time, now and then, if any timer needs it.
    #[inline]
    fn glance(&mut self) -> Option<Time> {
        (self.first_timer != Root::EMPTY).then(|| self.watch.glance())?
    }

    /// The op whose timer was due first, if any is by `now`.
    #[inline]
    fn first_due(&self, now: Time) -> Option<OpId> {
        self.timers.least(self.first_timer).filter(|&(_, due)| due <= now.0).map(|(op, _)| op)
    }

    fn run_round(&mut self) -> bool {
        let mut progressed = false;
        while let Some((op, turn)) = self.lanes.next_turn() {
            // A waiter may have taken its line: see `trial::OPS_AHEAD`.
            if let Some(later) = self.lanes.upcoming()
                && let Occupant::Job(job) = &self.ops[later.index()].occupant
            {
                job.prefetch();
            }
            progressed |= match turn {
                Turn::Poll => self.poll_op(op),
                Turn::Reject => self.reject(op),
                Turn::Recheck => self.recheck(op),
            };
        }
        self.shared.busy.set(None);
        progressed
    }

    #[inline]
    fn poll_op(&mut self, op: OpId) -> bool {
        let Occupant::Job(job) = &mut self.ops[op.index()].occupant else {
            unreachable!("an op that has a turn has a job");
        };
        let polled =
            Polled::of(job, self.shared, &mut self.lanes, &mut self.sources, &mut self.failure);
        self.end_turn(op, polled)
    }

    /// Acts on what a poll said, and returns whether that was progress.
    #[inline]
    fn end_turn(&mut self, op: OpId, Polled { step, posted, woke }: Polled) -> bool {
        let progressed = match step {
            Brief::Done => {
                if let Occupant::Job(job) = self.vacate(op) {
                    job.resolve(None);
                }
                return true;
            }
            Brief::Failed => {
                let error = self.failure.take().expect("a failed poll leaves its error");
                self.end_early(op, error);
                return true;
            }
            Brief::Idle => {
                self.lanes.requeue(op);
                woke
            }
            Brief::Progressed => {
                self.lanes.requeue(op);
                true
            }
            Brief::Parked => {
                self.lanes.park(op);
                true
            }
        };
        if posted {
            self.lanes.mark_posted(op);
        }
        progressed
    }

    fn poll_sources(&mut self) -> bool {
        let mut wakeups = Wakeups { lanes: &mut self.lanes, woke: false };
        let (mut progressed, mut finished, mut fatal) = (false, None, None);
        for (index, attached) in self.sources.0.iter_mut().enumerate() {
            let polled = attempt(|| match attached.source.poll(&mut wakeups) {
                Activity::Idle => {}
                Activity::Progressed => progressed = true,
                Activity::Finished => finished = Some(index),
                Activity::Fatal(error) => fatal = Some(error),
            });
            if let Err(panic) = polled {
                fatal = Some(panic);
            }
            if finished.is_some() || fatal.is_some() {
                break;
            }
        }
        progressed |= wakeups.woke || finished.is_some() || fatal.is_some();
        if let Some(index) = finished {
            self.detach(index);
        }
        if let Some(error) = fatal {
            self.fail(error);
        }
        progressed
    }

    #[cold]
    fn detach(&mut self, index: usize) {
        let mut attached = self.sources.0.remove(index);
        contain(|| attached.source.close());
        contain(|| drop(attached));
        // Some may be waiting for that source, and must find out that it has gone.
        for op in self.lanes.ops().collect::<Vec<_>>() {
            self.lanes.wake(self.lanes.token(op));
        }
    }

    /// Stops the engine for good.
    #[cold]
    pub(super) fn fail(&mut self, error: OpError) {
        self.must_stop = true;
        contain(|| tracing::error!(engine = %self.shared.settings.name, %error, "fatal error"));
        self.shared.stop(OpError::Fatal(Arc::new(error)));
    }

    /// Sleeps until there may be work, or for `limit`; for just `nap` if some work cannot wake us.
    ///
    /// Returns `false`, as sleeping is no progress.
    pub(super) fn sleep(&mut self, nap: Duration, limit: Duration) -> bool {
        let mut timeout = if self.lanes.has_turns() { nap.min(limit) } else { limit };
        if let Some((_, due)) = self.timers.least(self.first_timer) {
            timeout = timeout.min(Time(due).since(Time::now()));
        }
        // Buffers that ops and callbacks dropped here may be what another thread is waiting for.
        contain(crate::buffer::flush_implicit_caches);
        self.watch = Watch::DUE;
        self.watchlist.clear();
        let prepared = attempt(|| {
            self.sources.0.iter_mut().all(|attached| {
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
            Ok(true) if !self.is_nudged && self.inbox.try_sleep() => {
                if let Err(error) = self.watchlist.sleep(&self.shared.doorbell, timeout) {
                    self.fail(OpError::new(format!("cannot sleep: ppoll failed: {error}")));
                }
            }
            Ok(_) => thread::yield_now(),
            Err(panic) => self.fail(panic),
        }
        false
    }
}

/// What one poll of an op said. It fits in a register, where a `Step` is copied about in memory.
#[derive(Clone, Copy)]
struct Polled {
    step: Brief,
    posted: bool,
    woke: bool,
}

impl Polled {
    #[inline(always)]
    fn of(
        job: &mut Job,
        shared: &Shared,
        lanes: &mut Lanes,
        sources: &mut Sources,
        error: &mut Option<OpError>,
    ) -> Self {
        shared.busy.set(Some(job.kind()));
        let mut cx = context(lanes, sources, job.id(), None);
        cx.is_lane_independent = job.route().is_independent();
        let step = job.poll(&mut cx, error);
        Self { step, posted: cx.posted, woke: cx.wakeups.woke }
    }
}

#[inline]
fn context<'a>(
    lanes: &'a mut Lanes,
    sources: &'a mut Sources,
    op: OpId,
    stop_reason: Option<&'a OpError>,
) -> Context<'a> {
    let token = lanes.token(op);
    let wakeups = Wakeups { lanes, woke: false };
    Context { token, posted: false, is_lane_independent: false, stop_reason, sources, wakeups }
}
