//! The engine's handle to a descriptor.

use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ptr;

use pinlane_core::lanes::OpId;
use pinlane_core::pool::{Index, Pool};
use pinlane_core::prefetch;
use pinlane_core::sync::Ordering;
use pinlane_core::ticket::Departure;

use super::vtable::{is_small, place};
use super::{Busy, Claim, Polled, Rare, Raw, Vacant, Vtable};
use crate::progress::clock::Limit;
use crate::progress::lane::Route;
use crate::progress::options::Extras;
use crate::progress::shared::Shared;
use crate::progress::wait::Waiter;
use crate::progress::{Context, Lane, Op, OpError, contain};

/// The engine's share of an op. Dropping it leaks the op.
pub(crate) struct Job(Raw);

/// An op that has had [`Job::try_finish`], whose descriptor may since have been reused.
pub(crate) struct Finished(Raw);

impl Job {
    /// Moves `value` into the descriptor, or hands it back if there is no memory for one so large.
    ///
    /// # Safety
    /// `vtable` is for a `T`.
    #[inline(always)]
    pub(crate) unsafe fn stage<T>(
        vacant: Vacant,
        (vtable, value): (&'static Vtable, T),
        (route, limit, extras): (Route, Limit, Option<Extras>),
    ) -> Result<Self, T> {
        let (raw, descriptor) = (vacant.0, vacant.0.get());
        // SAFETY: a vacant descriptor's cells, and its room in the overflow, are ours and empty.
        unsafe {
            if !is_small::<T>() {
                let Some(room) = raw.shared().overflow.get(raw.id().index()) else {
                    return Err(value);
                };
                raw.storage().cast::<*mut u8>().write(room);
            }
            place::<T>(raw.storage()).write(value);
            descriptor.vtable.store(ptr::from_ref(vtable).cast_mut(), Ordering::Relaxed);
            descriptor.route.get().write(route);
            descriptor.limit.get().write(limit.with_extras(extras.is_some()));
            if let Some(extras) = extras {
                descriptor.rare.get().write(Rare::Extras(extras));
            }
        }
        Ok(Self(ManuallyDrop::new(vacant).0))
    }

    /// Undoes the staging of a job that was refused.
    ///
    /// # Safety
    /// `T` is what was staged, and the job has no claim.
    #[cold]
    pub(crate) unsafe fn unstage<T>(self) -> T {
        // SAFETY: the caller vouches for the type, and that the job is the only owner.
        unsafe {
            let (_vacant, _extras) = (self.0.vacate(), self.0.replace_rare(Rare::Nothing));
            place::<T>(self.0.storage()).read()
        }
    }

    /// Takes over the job with this number, and starts to fetch its cache line.
    ///
    /// # Safety
    /// A job of this pool was given up for its [`id`](Self::id), and is taken over once.
    #[inline]
    pub(crate) unsafe fn receive(pool: &Pool<Shared>, index: u32) -> Self {
        let descriptor = pool.item_ptr(Index::new(index)).expect("the op has a descriptor");
        prefetch::to_write(descriptor.addr().get());
        Self(Raw(descriptor))
    }

    /// # Safety
    /// An `O` was staged, with no callback, and this is its only claim. The job need not be ours
    /// any longer, since the descriptor stays out until the claim has left.
    #[inline]
    pub(crate) unsafe fn claim<O>(&self, shared: &Shared) -> Claim<O> {
        Claim { raw: self.0, origin: shared.origin, op: PhantomData }
    }

    #[inline]
    pub(crate) fn id(&self) -> OpId {
        self.0.id()
    }

    #[inline]
    pub(crate) fn vtable(&self) -> &'static Vtable {
        self.0.vtable()
    }

    #[inline]
    pub(crate) fn route(&self) -> Route {
        // SAFETY: nobody writes it while the descriptor has a job.
        unsafe { *self.0.get().route.get() }
    }

    #[inline]
    pub(crate) fn limit(&self) -> Limit {
        // SAFETY: nobody writes it while the descriptor has a job.
        unsafe { *self.0.get().limit.get() }
    }

    #[inline]
    pub(crate) fn batch_lane(&mut self) -> &mut *const Lane {
        // SAFETY: only the job uses this cell, and the result borrows the job.
        unsafe { &mut *self.0.get().batch_lane.get() }
    }

    #[inline]
    pub(crate) fn is_cancelled(&self) -> bool {
        self.0.get().completion.is_cancelled()
    }

    pub(crate) fn take_extras(&mut self) -> Option<Extras> {
        // SAFETY: the cell is the job's, and holds no error, until the op is admitted.
        match unsafe { self.0.replace_rare(Rare::Nothing) } {
            Rare::Extras(extras) => Some(extras),
            _ => None,
        }
    }

    #[inline]
    pub(crate) fn poll(
        &mut self,
        cx: &mut Context<'_>,
        error: &mut Option<OpError>,
        busy: &Busy,
    ) -> Polled {
        let (vtable, storage) = (self.vtable(), self.0.storage());
        busy.set(Some(vtable));
        // SAFETY: the storage holds the op that the vtable is for, and it is the job's.
        unsafe { (vtable.poll)(storage, cx, error) }
    }

    pub(crate) fn op(&mut self) -> &mut dyn Op {
        // SAFETY: as in `poll`; the claim leaves a retained op alone. The result borrows the job.
        unsafe { &mut *(self.vtable().as_op)(self.0.storage()) }
    }

    /// Hands an op that succeeded to a ticket that only polls, or else gives the job back.
    #[inline]
    pub(crate) fn try_finish(self) -> Result<Finished, Self> {
        let is_done = self.vtable().call_back.is_none() && self.0.get().completion.try_finish();
        if is_done { Ok(Finished(self.0)) } else { Err(self) }
    }

    /// Hands the op to its ticket or callback.
    ///
    /// # Safety
    /// The job has not had [`resolve_retained`](Self::resolve_retained).
    pub(crate) unsafe fn resolve(self, error: Option<OpError>, shared: &Shared) {
        let (raw, descriptor) = (self.0, self.0.get());
        if let Some(call_back) = self.vtable().call_back {
            // SAFETY: a job with a callback has no claim, so it is the last owner.
            return contain(|| unsafe { call_back(raw.storage(), Some(raw.vacate()), error) });
        }
        // SAFETY: the cells are ours until `resolve`, which runs once because it takes the job.
        unsafe {
            error.map(|error| raw.replace_rare(Rare::Failed(error)));
            leave(raw, descriptor.completion.resolve(&descriptor.waker), shared);
        }
    }

    /// Tells the ticket or callback that the op will not come back.
    ///
    /// # Safety
    /// As for [`resolve`](Self::resolve).
    pub(crate) unsafe fn resolve_retained(&mut self, error: OpError, shared: &Shared) {
        let (raw, descriptor) = (self.0, self.0.get());
        if let Some(call_back) = self.vtable().call_back {
            // SAFETY: the callback is still there, as a job resolves once, and the op is left alone.
            return contain(|| unsafe { call_back(raw.storage(), None, Some(error)) });
        }
        // SAFETY: as in `resolve`, and we stay.
        unsafe {
            raw.replace_rare(Rare::Retained(error));
            let waiter = descriptor.completion.resolve_and_stay(&descriptor.waker);
            leave(raw, (waiter, Departure::First), shared);
        }
    }

    /// Gives up the descriptor of a retained op. An op that is not dropped first is leaked, so that
    /// its buffers are never reused.
    ///
    /// # Safety
    /// The job has had [`resolve_retained`](Self::resolve_retained).
    pub(crate) unsafe fn give_up(mut self, drops_op: bool, shared: &Shared) {
        let op = ptr::from_mut(self.op());
        // SAFETY: the op is ours, and nothing uses it after this. A job with a callback has no claim,
        // so it is the last owner.
        unsafe {
            if drops_op {
                contain(|| op.drop_in_place());
            }
            match self.vtable().call_back {
                Some(_) => drop(self.0.vacate()),
                None => leave(self.0, (None, self.0.get().completion.engine_leaves()), shared),
            }
        }
    }
}

impl Finished {
    /// Serves a ticket that went to sleep, or was dropped, just as the op finished.
    ///
    /// # Safety
    /// The caller drives the engine, which is `shared`'s.
    pub(crate) unsafe fn resolve_late(self, shared: &Shared) {
        let descriptor = self.0.get();
        // SAFETY: `shared` keeps the memory alive, and only the driver calls this or `try_finish`.
        unsafe {
            descriptor
                .completion
                .resolve_late(&descriptor.waker)
                .map(|it| leave(self.0, it, shared))
        };
    }
}

/// # Safety
/// The op is resolved, and its completion has just given the engine this answer.
unsafe fn leave(raw: Raw, (waiter, departure): (Option<Waiter>, Departure), shared: &Shared) {
    if departure == Departure::Last {
        // SAFETY: the caller's promise.
        contain(|| unsafe { raw.discard() });
    }
    if let Some(waiter) = waiter {
        contain(|| waiter.wake(shared));
    }
}
