//! Submitting ops.

use std::sync::Arc;
use std::time::Duration;
use std::{fmt, mem};

use pinlane_core::pool::{Entry, TakeError};
use pinlane_core::queue::Closed;
use pinlane_core::sync::{AtomicU64, Ordering};

use super::descriptor::Job;
use super::erased::WithCallback;
use super::shared::{Request, Shared};
use super::{Direction, Handle, LaneId, Op, Options, Outcome, Refusal, Refused, Ticket};

/// A line of ops that start in the order in which they were submitted.
///
/// An op starts when the one ahead of it has finished, or has
/// [marked itself posted](super::Context::mark_posted). The engine never makes one lane wait for
/// another, though all share its thread, its limit on ops and its sources. An empty lane costs it
/// nothing. Clones name the same lane, and any thread may use them. Dropping the last does not
/// disturb its ops.
///
/// When a started op fails, is cancelled or times out, the lane *fails*: until it is
/// [reset](Lane::reset), every op that has not started ends with
/// [`OpError::LaneFailed`](super::OpError::LaneFailed).
///
/// See the [module](super) for an example. An op must be able to change threads:
///
/// ```compile_fail,E0277
/// use pinlane::progress::{Context, Op, Step};
///
/// struct Local(std::rc::Rc<u8>);
/// impl Op for Local {
///     fn poll(&mut self, _: &mut Context<'_>) -> Step { Step::Done }
/// }
/// ```
///
/// And it must fit in [`MAX_OP_SIZE`](super::MAX_OP_SIZE):
///
/// ```compile_fail,E0080
/// use pinlane::progress::{Context, Direction, Engine, Op, Step};
///
/// struct Large([u8; 4096]);
/// impl Op for Large {
///     fn poll(&mut self, _: &mut Context<'_>) -> Step { Step::Done }
/// }
/// let _ = Engine::inline().unwrap().lane(Direction::Send).submit(Large([0; 4096]));
/// ```
#[derive(Clone)]
pub struct Lane(Arc<LaneState>);

struct LaneState {
    engine: Handle,
    route: Route,
    /// Counts resets. Each op carries the count, which orders a reset among the submissions.
    epoch: AtomicU64,
    /// One more than the latest epoch in which an op was staged in a batch that was then dropped.
    dropped_batch: AtomicU64,
}

/// Where an op is going: a lane, what kind of lane that is, and how often it had been reset.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Route {
    /// ```text
    /// | lane number | is independent | is for sends |
    /// ```
    lane: u32,
    pub(super) epoch: u32,
}

impl Route {
    const SENDS: u32 = 1;
    const INDEPENDENT: u32 = 2;
    pub(super) const MAX_LANES: u32 = 1 << 30;

    #[inline]
    pub(super) fn lane(self) -> LaneId {
        LaneId::new(self.lane >> 2)
    }

    #[inline]
    pub(super) fn direction(self) -> Direction {
        if self.lane & Self::SENDS == 0 { Direction::Receive } else { Direction::Send }
    }

    pub(super) fn is_independent(self) -> bool {
        self.lane & Self::INDEPENDENT != 0
    }
}

impl Lane {
    pub(super) fn new(engine: Handle, direction: Direction, is_independent: bool) -> Self {
        // In a forked child the lock may be held for ever, and the lane refuses every op.
        let number = match engine.shared().is_inherited() {
            true => 0,
            false => engine.shared().mailbox().take_lane_id().get(),
        };
        let lane = number << 2
            | if is_independent { Route::INDEPENDENT } else { 0 }
            | if direction == Direction::Send { Route::SENDS } else { 0 };
        let route = Route { lane, epoch: 0 };
        Self(Arc::new(LaneState {
            engine,
            route,
            epoch: AtomicU64::new(0),
            dropped_batch: AtomicU64::new(0),
        }))
    }

    /// The number by which [snapshots](super::Snapshot) know it. A later lane may reuse it.
    pub fn id(&self) -> LaneId {
        self.0.route.lane()
    }

    /// Which way its data moves.
    #[inline]
    pub fn direction(&self) -> Direction {
        self.0.route.direction()
    }

    /// Its engine.
    #[inline]
    pub fn engine(&self) -> &Handle {
        &self.0.engine
    }

    /// Gives `op` to the engine, which will resolve it exactly once.
    ///
    /// Lock-free, and does not allocate, except when more ops are in flight than ever before and
    /// the descriptors must grow. It makes a system call only to wake a sleeping engine.
    ///
    /// # Errors
    /// Hands the op back if the engine is full, shutting down or stopped.
    #[inline]
    pub fn submit<O: Op>(&self, op: O) -> Result<Ticket<O>, Refused<O>> {
        self.submit_with(op, Options::new())
    }

    /// As [`submit`](Self::submit), with options.
    ///
    /// # Errors
    /// As for `submit`, and if the op is held for a counter of another engine.
    #[inline]
    pub fn submit_with<O: Op>(&self, op: O, options: Options<'_>) -> Result<Ticket<O>, Refused<O>> {
        self.submit_into(self.reserve(options), op, options)
    }

    #[inline]
    pub(super) fn submit_into<O: Op>(
        &self,
        descriptor: Result<Entry<Shared>, Refusal>,
        op: O,
        options: Options<'_>,
    ) -> Result<Ticket<O>, Refused<O>> {
        let (job, ticket) = self.stage(descriptor, op, options)?;
        let shared = self.engine().shared();
        match shared.submit(job) {
            Ok(()) => Ok(ticket),
            Err(Closed(job)) => {
                mem::forget(ticket);
                // SAFETY: `stage` put an `O` there, and its stub went with the ticket.
                Err(Refused { value: unsafe { job.unstage() }, reason: shared.refusal() })
            }
        }
    }

    /// As [`submit_with`](Self::submit_with), but the outcome goes to `callback`.
    ///
    /// The callback runs on the thread that drives the engine, with no lock held. It may submit,
    /// and must not block. Its op no longer counts as in flight. A panic in it is logged.
    ///
    /// # Errors
    /// As for `submit_with`. The callback is handed back too, and is not called.
    #[inline]
    pub fn submit_then<O: Op, F: FnOnce(Outcome<O>) + Send + 'static>(
        &self,
        op: O,
        options: Options<'_>,
        callback: F,
    ) -> Result<(), Refused<(O, F)>> {
        let shared = self.engine().shared();
        shared.submit(self.stage_then(op, options, callback)?).map_err(|Closed(job)| {
            // SAFETY: `stage_then` put this type there, and made no stub.
            let WithCallback::<O, F> { op, callback } = unsafe { job.unstage() };
            Refused { value: (op, callback), reason: shared.refusal() }
        })
    }

    /// Makes the lane sound again, for the ops submitted from now on.
    ///
    /// No op submitted before can fail them, even one that fails later. Ops submitted before stay
    /// failed. Wait-free; does not allocate.
    pub fn reset(&self) {
        self.0.epoch.fetch_add(1, Ordering::Relaxed);
    }

    #[inline]
    pub(super) fn stage<O: Op>(
        &self,
        descriptor: Result<Entry<Shared>, Refusal>,
        op: O,
        options: Options<'_>,
    ) -> Result<(Job, Ticket<O>), Refused<O>> {
        match descriptor {
            Ok(entry) => {
                let (job, stub) = Job::with_ticket(entry, self.route(), options.extras(self), op);
                Ok((job, Ticket::new(stub)))
            }
            Err(reason) => Err(Refused { reason, value: op }),
        }
    }

    #[inline]
    pub(super) fn stage_then<O: Op, F: FnOnce(Outcome<O>) + Send + 'static>(
        &self,
        op: O,
        options: Options<'_>,
        callback: F,
    ) -> Result<Job, Refused<(O, F)>> {
        match self.reserve(options) {
            Ok(entry) => {
                let both = WithCallback { op, callback };
                Ok(Job::with_callback(entry, self.route(), options.extras(self), both))
            }
            Err(reason) => Err(Refused { reason, value: (op, callback) }),
        }
    }

    #[inline]
    fn route(&self) -> Route {
        Route { epoch: self.0.epoch.load(Ordering::Relaxed) as u32, ..self.0.route }
    }

    /// Notes that an op which was staged for `route` has been cancelled with its batch.
    pub(super) fn note_dropped_batch(&self, route: Route) {
        let epoch = self.0.epoch.load(Ordering::Relaxed);
        if epoch as u32 == route.epoch {
            self.0.dropped_batch.fetch_max(epoch + 1, Ordering::Relaxed);
        }
    }

    pub(super) fn has_dropped_batch(&self) -> bool {
        self.0.dropped_batch.load(Ordering::Relaxed) > self.0.epoch.load(Ordering::Relaxed)
    }

    #[inline]
    pub(super) fn reserve(&self, options: Options<'_>) -> Result<Entry<Shared>, Refusal> {
        self.reserve_from(options, || None)
    }

    /// Checks the options, and finds a descriptor: `spare`'s, which is this engine's, or the pool's.
    #[inline]
    pub(super) fn reserve_from(
        &self,
        options: Options<'_>,
        spare: impl FnOnce() -> Option<Entry<Shared>>,
    ) -> Result<Entry<Shared>, Refusal> {
        if self.engine().shared().is_inherited() {
            return Err(Refusal::Forked);
        }
        if options.hold.is_some_and(|(counter, _)| counter.engine != *self.engine()) {
            return Err(Refusal::ForeignCounter);
        }
        match spare().or_else(|| self.engine().descriptors.try_take()) {
            Some(entry) => Ok(entry),
            None => self.grow_or_wait(options.patience),
        }
    }

    #[cold]
    fn grow_or_wait(&self, patience: Duration) -> Result<Entry<Shared>, Refusal> {
        let shared = self.engine().shared();
        let attempt = || match self.engine().descriptors.take() {
            _ if shared.inbox.is_closed() => Err(shared.refusal()),
            Ok(entry) => Ok(entry),
            Err(TakeError::AtCap) => Err(Refusal::Full { limit: shared.settings.max_in_flight }),
            Err(_) => Err(Refusal::OutOfMemory),
        };
        let is_full = |result: &Result<_, _>| matches!(result, Err(Refusal::Full { .. }));
        let mut result = attempt();
        if is_full(&result) && !patience.is_zero() {
            // However the wait ends, the last attempt says what there is to say.
            let _ = self.engine().wait_until(patience, || {
                result = attempt();
                !is_full(&result)
            });
        }
        result
    }
}

impl Drop for LaneState {
    fn drop(&mut self) {
        self.engine.shared().request(Request::Retire(self.route.lane()));
    }
}

impl fmt::Debug for Lane {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut lane = f.debug_struct("Lane");
        lane.field("id", &self.id().get()).field("direction", &self.direction()).finish()
    }
}
