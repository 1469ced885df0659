//! The engine's handles to a descriptor, before and after its op resolves.

use std::marker::PhantomData;
use std::mem::MaybeUninit;
use std::ptr::{self, NonNull};

use pinlane_core::lanes::OpId;
use pinlane_core::pool::Entry;
use pinlane_core::prefetch;
use pinlane_core::queue::{self, Link};
use pinlane_core::ticket::Departure;

use super::{Header, Owner, Raw, Stub, Verdict};
use crate::progress::erased::{Brief, Kind, Storage, WithCallback};
use crate::progress::lane::Route;
use crate::progress::options::Extras;
use crate::progress::shared::Shared;
use crate::progress::{Context, Lane, Op, OpError, Outcome, contain};

/// The engine's share of an op that is not resolved. Dropping it leaks the op.
pub(in crate::progress) struct Job(Raw);

impl Job {
    #[inline]
    fn stage<T>(entry: Entry<Shared>, header: Header, extras: Option<Extras>, value: T) -> Self {
        let raw = Raw(Entry::into_raw(entry));
        let descriptor = raw.get();
        descriptor.pass_to(Owner::Submitter);
        // SAFETY: the entry was ours alone; a stale signal touches none of this.
        unsafe {
            descriptor.completion.reset();
            descriptor.header.get().write(MaybeUninit::new(header));
            Storage::place_for::<T>(raw.storage()).write(value);
            descriptor.has_extras.get().write(extras.is_some());
            if extras.is_some() {
                descriptor.extras.get().write(extras);
            }
        }
        Self(raw)
    }

    /// Stages an op whose outcome goes to a ticket.
    #[inline]
    pub(in crate::progress) fn with_ticket<O: Op>(
        entry: Entry<Shared>,
        route: Route,
        extras: Option<Extras>,
        op: O,
    ) -> (Self, Stub<O>) {
        let origin = Entry::source(&entry).origin;
        let job = Self::stage(entry, Header { kind: Kind::of::<O>(), route }, extras, op);
        let stub = Stub { raw: job.0, origin, op: PhantomData };
        (job, stub)
    }

    /// Stages an op whose outcome goes to a callback.
    #[inline]
    pub(in crate::progress) fn with_callback<O: Op, F: FnOnce(Outcome<O>) + Send + 'static>(
        entry: Entry<Shared>,
        route: Route,
        extras: Option<Extras>,
        value: WithCallback<O, F>,
    ) -> Self {
        Self::stage(entry, Header { kind: Kind::with_callback::<O, F>(), route }, extras, value)
    }

    /// Undoes the staging of a job that was refused.
    ///
    /// # Safety
    /// `T` is what was staged, and the job's stub, if it had one, has been forgotten.
    #[cold]
    pub(in crate::progress) unsafe fn unstage<T>(mut self) -> T {
        drop(self.take_extras());
        // SAFETY: the caller vouches for the type, and that the job is the only owner.
        unsafe {
            let _entry = self.0.into_entry();
            Storage::place_for::<T>(self.0.storage()).read()
        }
    }

    #[inline]
    pub(in crate::progress) fn set_batch_lane(&mut self, lane: &Lane) {
        // SAFETY: the cells are the job's until it resolves.
        unsafe { self.0.get().batch_lane.get().write(lane) };
    }

    /// What `set_batch_lane` was given.
    pub(in crate::progress) fn batch_lane(&self) -> *const Lane {
        // SAFETY: the cells are the job's until it resolves.
        unsafe { *self.0.get().batch_lane.get() }
    }

    #[inline]
    pub(in crate::progress) fn id(&self) -> OpId {
        self.0.get().id
    }

    #[inline]
    pub(in crate::progress) fn route(&self) -> Route {
        self.0.header().route
    }

    #[inline]
    pub(in crate::progress) fn kind(&self) -> &'static Kind {
        self.0.header().kind
    }

    #[inline]
    pub(in crate::progress) fn is_cancelled(&self) -> bool {
        self.0.get().completion.is_cancelled()
    }

    #[inline]
    pub(in crate::progress) fn mark_admitted(&self) {
        self.0.get().pass_to(Owner::Engine);
    }

    #[inline]
    pub(in crate::progress) fn prefetch(&self) {
        prefetch::to_write(self.0.0.addr().get());
    }

    #[inline]
    pub(in crate::progress) fn has_extras(&self) -> bool {
        // SAFETY: the cells are the job's until it resolves.
        unsafe { *self.0.get().has_extras.get() }
    }

    #[inline]
    pub(in crate::progress) fn take_extras(&mut self) -> Option<Extras> {
        // SAFETY: the cells are the job's until it resolves.
        self.has_extras().then(|| unsafe { (*self.0.get().extras.get()).take() })?
    }

    #[inline]
    pub(in crate::progress) fn poll(
        &mut self,
        cx: &mut Context<'_>,
        error: &mut Option<OpError>,
    ) -> Brief {
        // SAFETY: the storage holds the op that this kind was made for, and it is the job's.
        unsafe { (self.kind().poll)(self.0.storage(), cx, error) }
    }

    pub(in crate::progress) fn op(&mut self) -> &mut dyn Op {
        // SAFETY: as in `poll`; the result borrows the job.
        unsafe { &mut *(self.kind().as_op)(self.0.storage()) }
    }

    /// Hands the op to its ticket or callback.
    #[inline(always)]
    pub(in crate::progress) fn resolve(self, error: Option<OpError>) {
        match error {
            None if self.kind().call_back.is_none() => self.resolve_ticket(Verdict::Done),
            error => self.resolve_with(error),
        }
    }

    #[inline(never)]
    fn resolve_with(self, error: Option<OpError>) {
        let raw = self.0;
        if let Some(call_back) = self.kind().call_back {
            // SAFETY: a job with a callback has no stub, so it is the last owner.
            return contain(|| unsafe { call_back(raw.storage(), Some(raw.into_entry()), error) });
        }
        let verdict = error.as_ref().map_or(Verdict::Done, |_| Verdict::Failed);
        // SAFETY: the cells are the job's until it resolves.
        unsafe { raw.get().error.get().write(error) };
        self.resolve_ticket(verdict);
    }

    #[inline(always)]
    fn resolve_ticket(self, verdict: Verdict) {
        let (raw, descriptor) = (self.0, self.0.get());
        descriptor.pass_to(Owner::Ticket);
        // SAFETY: the cells are ours until `resolve`, which runs once because it takes the job.
        let (waiter, departure) = unsafe {
            *descriptor.verdict.get() = verdict;
            descriptor.completion.resolve(&descriptor.waker)
        };
        if departure == Departure::Last {
            // SAFETY: we resolved it, and the ticket has gone.
            contain(|| unsafe { raw.discard() });
        }
        if let Some(waiter) = waiter {
            contain(|| waiter.wake());
        }
    }

    /// Tells the ticket or callback that the op will not come back.
    pub(in crate::progress) fn resolve_retained(self, error: OpError) -> Retained {
        let (raw, descriptor) = (self.0, self.0.get());
        if let Some(call_back) = self.kind().call_back {
            // SAFETY: the callback is still there, as a job resolves once, and the op is left alone.
            contain(|| unsafe { call_back(raw.storage(), None, Some(error)) });
            return Retained(raw);
        }
        // SAFETY: as in `resolve`.
        let waiter = unsafe {
            *descriptor.verdict.get() = Verdict::Retained;
            descriptor.error.get().write(Some(error));
            descriptor.completion.resolve_and_stay(&descriptor.waker)
        };
        if let Some(waiter) = waiter {
            contain(|| waiter.wake());
        }
        Retained(raw)
    }
}

// SAFETY: a descriptor has one job, which keeps it out of the pool, and `link` is its first field.
unsafe impl queue::Handle for Job {
    #[inline]
    fn into_link(self) -> NonNull<Link> {
        self.0.0.cast()
    }

    #[inline]
    unsafe fn from_link(link: NonNull<Link>) -> Self {
        Self(Raw(link.cast()))
    }
}

/// The engine's share of an op that is resolved, but whose buffers a device may still hold.
pub(in crate::progress) struct Retained(Raw);

impl Retained {
    pub(in crate::progress) fn kind(&self) -> &'static Kind {
        self.0.header().kind
    }

    pub(in crate::progress) fn op(&mut self) -> &mut dyn Op {
        // SAFETY: the stub leaves a retained op alone, and the result borrows this handle.
        unsafe { &mut *(self.kind().as_op)(self.0.storage()) }
    }

    /// Drops the op, which has been released.
    pub(in crate::progress) fn release(mut self) {
        let op = ptr::from_mut(self.op());
        // SAFETY: the op is ours, and nothing uses it after this.
        contain(|| unsafe { op.drop_in_place() });
        self.leak();
    }

    /// Gives up the descriptor without dropping the op, so that its buffers are never reused.
    pub(in crate::progress) fn leak(self) {
        if self.kind().call_back.is_some() {
            // SAFETY: a job with a callback has no stub, so this is the last owner.
            return drop(unsafe { self.0.into_entry() });
        }
        self.0.get().pass_to(Owner::Ticket);
        if self.0.get().completion.engine_leaves() == Departure::Last {
            // SAFETY: it is resolved, and the ticket has gone.
            contain(|| unsafe { self.0.discard() });
        }
    }
}
