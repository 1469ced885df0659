//! Submitting ops.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use pinlane_core::pool::TakeError;
use pinlane_core::sync::{AtomicU64, Ordering};

use super::descriptor::{Descriptor, Job, Vacant, Vtable, WithCallback};
use super::shared::ROOM;
use super::wait::WokenBy;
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
#[derive(Clone, Copy, Default)]
#[repr(C, packed(2))]
pub(crate) struct Route {
    /// ```text
    /// | lane number | is independent | is for sends |
    /// ```
    lane: u32,
    /// A count too large for this travels in the op's `Extras`.
    pub(super) epoch: u16,
}

impl Route {
    const SENDS: u32 = 1;
    const INDEPENDENT: u32 = 2;

    #[inline]
    pub(super) fn lane(self) -> LaneId {
        LaneId::new(self.lane >> 2)
    }

    #[inline]
    pub(super) fn direction(self) -> Direction {
        if self.lane & Self::SENDS == 0 { Direction::Receive } else { Direction::Send }
    }

    #[inline]
    pub(super) fn is_independent(self) -> bool {
        self.lane & Self::INDEPENDENT != 0
    }
}

impl Lane {
    pub(super) fn new(engine: Handle, direction: Direction, is_independent: bool) -> Self {
        // In a forked child the lock may be held for ever, and the lane refuses every op.
        let number =
            if engine.shared().is_inherited() { 0 } else { engine.shared().lane_numbers.take() };
        assert!(number >> 30 == 0, "an engine has at most 2^30 lanes at once");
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
    /// Lock-free, and does not allocate, except when more ops are in flight than ever before or
    /// more that are larger than 24 bytes. It makes a system call only to wake a sleeping engine.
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
        self.submit_into(|| None, op, options)
    }

    /// `spare` may give a descriptor, which is this engine's.
    #[inline(always)]
    pub(super) fn submit_into<O: Op>(
        &self,
        spare: impl FnOnce() -> Option<Vacant>,
        op: O,
        options: Options<'_>,
    ) -> Result<Ticket<O>, Refused<O>> {
        // SAFETY: the vtable is for an `O`, and this is the job's only claim.
        unsafe {
            let job = self.send(self.stage(spare, Vtable::of::<O>(), op, options)?)?;
            Ok(Ticket::new(job.claim(self.engine().shared())))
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
        let job = self.stage_then(op, options, callback)?;
        // SAFETY: that is the type that was staged.
        unsafe { self.send::<WithCallback<O, F>>(job) }.map(drop).map_err(split)
    }

    /// Makes the lane sound again, for the ops submitted from now on.
    ///
    /// No op submitted before can fail them, even one that fails later. Ops submitted before stay
    /// failed. Wait-free; does not allocate.
    pub fn reset(&self) {
        self.0.epoch.fetch_add(1, Ordering::Relaxed);
    }

    /// Puts `value` in a descriptor: `spare`'s, or the pool's.
    ///
    /// # Safety
    /// `vtable` is for a `T`.
    #[inline(always)]
    pub(super) unsafe fn stage<T>(
        &self,
        spare: impl FnOnce() -> Option<Vacant>,
        vtable: &'static Vtable,
        value: T,
        options: Options<'_>,
    ) -> Result<Job, Refused<T>> {
        let engine = self.engine();
        if engine.shared().is_inherited() {
            return Err(Refused { reason: Refusal::Forked, value });
        } else if options.hold.is_some_and(|(counter, _)| counter.engine != *engine) {
            return Err(Refused { reason: Refusal::ForeignCounter, value });
        }
        let vacant = match spare().or_else(|| engine.descriptors.try_take().map(Vacant::new)) {
            Some(vacant) => vacant,
            None => match self.grow_or_wait(options.patience) {
                Ok(vacant) => vacant,
                Err(reason) => return Err(Refused { reason, value }),
            },
        };
        let epoch = self.0.epoch.load(Ordering::Relaxed);
        let follows_dropped_batch =
            options.is_dependent && self.0.dropped_batch.load(Ordering::Relaxed) > epoch;
        let extras = options.extras(epoch as u32, follows_dropped_batch);
        let route = Route { epoch: epoch as u16, ..self.0.route };
        let header = (route, options.limit(engine.is_inline()), extras);
        // SAFETY: the caller's promise.
        let staged = unsafe { Job::stage(vacant, (vtable, value), header) };
        staged.map_err(|value| Refused { reason: Refusal::OutOfMemory, value })
    }

    #[inline]
    pub(super) fn stage_then<O: Op, F: FnOnce(Outcome<O>) + Send + 'static>(
        &self,
        op: O,
        options: Options<'_>,
        callback: F,
    ) -> Result<Job, Refused<(O, F)>> {
        let (vtable, both) = (Vtable::with_callback::<O, F>(), WithCallback(op, callback));
        // SAFETY: the vtable is for that type.
        unsafe { self.stage(|| None, vtable, both, options) }.map_err(split)
    }

    /// Gives a staged job to the engine. What is returned serves only to make a claim.
    ///
    /// # Safety
    /// A `T` was staged, and has no claim yet.
    #[inline(always)]
    unsafe fn send<T>(&self, job: Job) -> Result<Job, Refused<T>> {
        let shared = self.engine().shared();
        let Ok(wake) = shared.inbox.push(job.id().get()) else {
            // SAFETY: the caller's promise.
            return Err(Refused { value: unsafe { job.unstage() }, reason: shared.refusal() });
        };
        shared.wake_if(wake);
        Ok(job)
    }

    /// Notes that an op which was staged in `epoch` has been cancelled with its batch.
    pub(super) fn note_dropped_batch(&self, epoch: u32) {
        let current = self.0.epoch.load(Ordering::Relaxed);
        if current as u32 == epoch {
            self.0.dropped_batch.fetch_max(current + 1, Ordering::Relaxed);
        }
    }

    #[cold]
    fn grow_or_wait(&self, patience: Duration) -> Result<Vacant, Refusal> {
        let (pool, shared) = (&self.engine().descriptors, self.engine().shared());
        let attempt = || match pool.take().map(Vacant::new) {
            _ if shared.inbox.is_closed() => Err(shared.refusal()),
            Ok(vacant) => Ok(vacant),
            Err(TakeError::AtCap) => Err(Refusal::Full { limit: shared.settings.max_in_flight }),
            Err(_) => Err(Refusal::OutOfMemory),
        };
        let is_full = |result: &Result<_, _>| matches!(result, Err(Refusal::Full { .. }));
        let mut result = attempt();
        if is_full(&result) && !patience.is_zero() {
            let is_nearly_over = || shared.inbox.is_closed() || Descriptor::is_any_free(pool);
            // However the wait ends, the last attempt says what there is to say.
            let _ = self.engine().block(patience, WokenBy::Events(ROOM, &is_nearly_over), || {
                result = attempt();
                !is_full(&result)
            });
        }
        result
    }
}

fn split<O, F>(Refused { reason, value }: Refused<WithCallback<O, F>>) -> Refused<(O, F)> {
    Refused { reason, value: (value.0, value.1) }
}

impl Drop for LaneState {
    fn drop(&mut self) {
        let lane = self.route.lane();
        self.engine.shared().request(move |driver, engine| driver.retire(lane, engine.shared()));
    }
}

impl fmt::Debug for Lane {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut lane = f.debug_struct("Lane");
        lane.field("id", &self.id().get()).field("direction", &self.direction()).finish()
    }
}
