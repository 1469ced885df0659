//! Where an op lives, and the two handles that share it: the engine's and the ticket's.
//!
//! A descriptor is an entry of the engine's pool, whose source is the engine's [`Shared`] state.
//! So an op in flight keeps the engine's memory alive without a reference count.
//!
//! The submitter has a descriptor to itself until it queues the [`Job`]. From then on the cells
//! are the job's until it resolves, and then the [`Stub`]'s, except that a retained op stays the
//! job's. Whichever of the two leaves last returns the descriptor to the pool.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::mem::{ManuallyDrop, MaybeUninit, offset_of};
use std::ptr::{self, NonNull};

use pinlane_core::lanes::OpId;
use pinlane_core::pool::{Entry, Index, Pool};
use pinlane_core::prefetch;
use pinlane_core::queue::{self, Link};
use pinlane_core::sync::{AtomicU8, Ordering};
use pinlane_core::ticket::{Completion, Departure, Signal, WakerSlot};

use super::erased::{Brief, Kind, Storage, WithCallback};
use super::lane::Route;
use super::options::Extras;
use super::shared::Shared;
use super::wait::Waiter;
use super::{Context, Failure, Op, OpError, Outcome, contain};

/// A small op and all that the engine needs to run it share the first cache line.
#[repr(C, align(64))]
pub(super) struct Descriptor {
    link: Link,
    header: UnsafeCell<MaybeUninit<Header>>,
    id: OpId,
    completion: Completion,
    /// An [`Owner`]. Only the audit reads it.
    owner: AtomicU8,
    verdict: UnsafeCell<Verdict>,
    /// Saves a visit to the line that `extras` is on.
    has_extras: UnsafeCell<bool>,
    storage: UnsafeCell<Storage>,

    extras: UnsafeCell<Option<Extras>>,
    error: UnsafeCell<Option<OpError>>,
    waker: WakerSlot<Waiter>,
    /// Cancels and wakes from other threads. These outlive an op, and then cause a needless poll.
    signal: Signal,
    signal_link: Link,
}

// The builder's docs give this size, with the pool's own line. An odd number of lines in all keeps
// the first lines of many descriptors out of the same few cache sets.
#[cfg(target_pointer_width = "64")]
static_assertions::const_assert_eq!(size_of::<Descriptor>(), 512);

// SAFETY: the only pointers in it are ops and callbacks, which `stage` requires to be `Send`.
unsafe impl Send for Descriptor {}

#[derive(Clone, Copy)]
struct Header {
    kind: &'static Kind,
    route: Route,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Verdict {
    Done,
    Failed,
    Retained,
}

/// Who must next act on a descriptor.
#[derive(Clone, Copy)]
pub(super) enum Owner {
    Pool,
    Submitter,
    Engine,
    Ticket,
}

impl Descriptor {
    pub(super) fn new(index: Index) -> Self {
        Self {
            link: Link::new(),
            header: UnsafeCell::new(MaybeUninit::uninit()),
            id: OpId::new(index.get()),
            completion: Completion::new(),
            owner: AtomicU8::new(Owner::Pool as u8),
            verdict: UnsafeCell::new(Verdict::Done),
            has_extras: UnsafeCell::new(false),
            storage: UnsafeCell::new(Storage::UNINIT),
            extras: UnsafeCell::new(None),
            error: UnsafeCell::new(None),
            waker: WakerSlot::new(),
            signal: Signal::new(),
            signal_link: Link::new(),
        }
    }

    #[inline]
    pub(super) fn pass_to(&self, owner: Owner) {
        self.owner.store(owner as u8, Ordering::Relaxed);
    }

    /// Counts the pool's descriptors by [`Owner`].
    pub(super) fn census(pool: &Pool<Shared>) -> [usize; 4] {
        let mut counts = [0; 4];
        for descriptor in (0..).map_while(|index| pool.item_ptr(Index::new(index))) {
            // SAFETY: the pool keeps it alive, and nobody makes an exclusive reference to one.
            counts[usize::from(unsafe { descriptor.as_ref() }.owner.load(Ordering::Relaxed))] += 1;
        }
        counts
    }
}

/// A descriptor that is out of its pool. Those who hold one know that it still is.
#[derive(Clone, Copy)]
struct Raw(NonNull<Descriptor>);

// SAFETY: `Descriptor` is `Send`, and the protocol in the module's docs guards its cells.
unsafe impl Send for Raw {}

impl Raw {
    #[inline]
    fn get(&self) -> &Descriptor {
        // SAFETY: the descriptor is out, which keeps the pool's memory alive.
        unsafe { self.0.as_ref() }
    }

    #[inline]
    fn header(self) -> Header {
        // SAFETY: `stage` wrote it before it made any handle, and nobody writes it while it is out.
        unsafe { self.get().header.get().read().assume_init() }
    }

    #[inline]
    fn storage(self) -> *mut Storage {
        self.get().storage.get()
    }

    /// # Safety
    /// The caller is the last owner, and uses the descriptor only until it drops the result.
    #[inline]
    unsafe fn into_entry(self) -> Entry<Shared> {
        self.get().pass_to(Owner::Pool);
        // SAFETY: `stage` got the pointer from `into_raw`, and the caller is the last to use it.
        unsafe { Entry::from_raw(self.0) }
    }

    /// Drops an outcome that nobody will take, and frees the descriptor even if that panics.
    ///
    /// # Safety
    /// The op is resolved, and the caller was told `Departure::Last`.
    unsafe fn discard(self) {
        // SAFETY: the caller has every cell to itself. The op is still there unless it was
        // retained, since taking it frees the descriptor.
        unsafe {
            let _entry = self.into_entry();
            let verdict = *self.get().verdict.get();
            let _error = (verdict != Verdict::Done).then(|| (*self.get().error.get()).take());
            if verdict != Verdict::Retained {
                (self.header().kind.as_op)(self.storage()).drop_in_place();
            }
        }
    }
}

/// The engine's share of an op that is not resolved. Dropping it leaks the op.
pub(super) struct Job(Raw);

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
    pub(super) fn with_ticket<O: Op>(
        entry: Entry<Shared>,
        route: Route,
        extras: Option<Extras>,
        op: O,
    ) -> (Self, Stub<O>) {
        let job = Self::stage(entry, Header { kind: Kind::of::<O>(), route }, extras, op);
        let stub = Stub { raw: job.0, op: PhantomData };
        (job, stub)
    }

    /// Stages an op whose outcome goes to a callback.
    #[inline]
    pub(super) fn with_callback<O: Op, F: FnOnce(Outcome<O>) + Send + 'static>(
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
    pub(super) unsafe fn unstage<T>(mut self) -> T {
        drop(self.take_extras());
        // SAFETY: the caller vouches for the type, and that the job is the only owner.
        unsafe {
            let _entry = self.0.into_entry();
            Storage::place_for::<T>(self.0.storage()).read()
        }
    }

    #[inline]
    pub(super) fn id(&self) -> OpId {
        self.0.get().id
    }

    #[inline]
    pub(super) fn route(&self) -> Route {
        self.0.header().route
    }

    #[inline]
    pub(super) fn kind(&self) -> &'static Kind {
        self.0.header().kind
    }

    #[inline]
    pub(super) fn is_cancelled(&self) -> bool {
        self.0.get().completion.is_cancelled()
    }

    #[inline]
    pub(super) fn mark_admitted(&self) {
        self.0.get().pass_to(Owner::Engine);
    }

    #[inline]
    pub(super) fn prefetch(&self) {
        prefetch::to_write(self.0.0.addr().get());
    }

    #[inline]
    pub(super) fn has_extras(&self) -> bool {
        // SAFETY: the cells are the job's until it resolves.
        unsafe { *self.0.get().has_extras.get() }
    }

    #[inline]
    pub(super) fn take_extras(&mut self) -> Option<Extras> {
        // SAFETY: the cells are the job's until it resolves.
        self.has_extras().then(|| unsafe { (*self.0.get().extras.get()).take() })?
    }

    #[inline]
    pub(super) fn poll(&mut self, cx: &mut Context<'_>, error: &mut Option<OpError>) -> Brief {
        // SAFETY: the storage holds the op that this kind was made for, and it is the job's.
        unsafe { (self.kind().poll)(self.0.storage(), cx, error) }
    }

    pub(super) fn op(&mut self) -> &mut dyn Op {
        // SAFETY: as in `poll`; the result borrows the job.
        unsafe { &mut *(self.kind().as_op)(self.0.storage()) }
    }

    /// Hands the op to its ticket or callback.
    #[inline(always)]
    pub(super) fn resolve(self, error: Option<OpError>) {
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
    pub(super) fn resolve_retained(self, error: OpError) -> Retained {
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
pub(super) struct Retained(Raw);

impl Retained {
    pub(super) fn kind(&self) -> &'static Kind {
        self.0.header().kind
    }

    pub(super) fn op(&mut self) -> &mut dyn Op {
        // SAFETY: the stub leaves a retained op alone, and the result borrows this handle.
        unsafe { &mut *(self.kind().as_op)(self.0.storage()) }
    }

    /// Drops the op, which has been released.
    pub(super) fn release(mut self) {
        let op = ptr::from_mut(self.op());
        // SAFETY: the op is ours, and nothing uses it after this.
        contain(|| unsafe { op.drop_in_place() });
        self.leak();
    }

    /// Gives up the descriptor without dropping the op, so that its buffers are never reused.
    pub(super) fn leak(self) {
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

/// The ticket's share of an op of type `O`.
pub(super) struct Stub<O> {
    raw: Raw,
    op: PhantomData<fn(O) -> O>,
}

// SAFETY: a shared reference reaches only atomics, and the engine's state, which is `Sync`.
unsafe impl<O> Sync for Stub<O> {}

impl<O> Stub<O> {
    #[inline]
    pub(super) fn shared(&self) -> &Shared {
        // SAFETY: the descriptor is out, and this entry is never dropped and lends no item. The
        // source lives until the descriptor is back, which the borrow of the stub rules out.
        unsafe { &*ptr::from_ref(Entry::source(&ManuallyDrop::new(Entry::from_raw(self.raw.0)))) }
    }

    #[inline]
    pub(super) fn id(&self) -> OpId {
        self.raw.get().id
    }

    #[inline]
    pub(super) fn completion(&self) -> &Completion {
        &self.raw.get().completion
    }

    #[inline]
    pub(super) fn is_resolved(&self) -> bool {
        self.completion().is_resolved()
    }

    pub(super) fn cancel(&self) {
        if self.raw.get().completion.cancel() {
            self.shared().signal(Signalled::raise(self.raw.0));
        }
    }

    /// Has `waiter` woken when the op resolves. `false` means that it has, or is about to.
    ///
    /// # Safety
    /// The caller has the ticket to itself.
    pub(super) unsafe fn register(&self, waiter: Waiter) -> bool {
        let descriptor = self.raw.get();
        // SAFETY: this is the ticket, it has not left, and the caller rules out other threads.
        unsafe { descriptor.completion.register(&descriptor.waker, waiter) }
    }

    /// Takes the outcome out of `stub`, and empties it, if the op is resolved.
    #[inline]
    pub(super) fn take_outcome(
        stub: &mut Option<Self>,
        recycle: impl FnOnce(Entry<Shared>),
    ) -> Option<Outcome<O>> {
        let stub = stub.take_if(|stub| stub.is_resolved())?;
        let raw = stub.raw;
        // SAFETY: it is resolved, so the verdict and the error are ours. Unless the op is retained
        // the engine has left, so the op is ours too, and it is an `O`.
        unsafe {
            let verdict = *raw.get().verdict.get();
            let error = (verdict != Verdict::Done).then(|| (*raw.get().error.get()).take());
            if verdict == Verdict::Retained {
                return error?.map(|error| Err(Failure { error, op: None }));
            }
            std::mem::forget(stub);
            let op = raw.storage().cast::<O>().read();
            recycle(raw.into_entry());
            Some(match error.flatten() {
                None => Ok(op),
                Some(error) => Err(Failure { error, op: Some(op) }),
            })
        }
    }
}

impl<O> Drop for Stub<O> {
    #[inline]
    fn drop(&mut self) {
        if self.raw.get().completion.ticket_leaves() == Departure::Last {
            // SAFETY: the engine has left, which it does only after resolving.
            unsafe { self.raw.discard() };
        }
    }
}

/// A request that the engine look at whichever op a descriptor holds.
///
/// It does not keep the descriptor out of the pool. It exists only in the hands of those who keep
/// the pool alive, and in the engine's queue, which is closed and drained while the pool lives.
pub(super) struct Signalled(Raw);

impl Signalled {
    fn raise(descriptor: NonNull<Descriptor>) -> Option<Self> {
        Raw(descriptor).get().signal.raise().then_some(Self(Raw(descriptor)))
    }

    /// `None` if there is no such descriptor, or its signal is on its way already.
    pub(super) fn raise_for(pool: &Pool<Shared>, op: OpId) -> Option<Self> {
        Self::raise(pool.item_ptr(Index::new(op.get()))?)
    }

    pub(super) fn lower(self) -> OpId {
        self.0.get().signal.lower();
        self.0.get().id
    }
}

// SAFETY: only the thread that raised the signal gets a handle, and descriptors never move.
unsafe impl queue::Handle for Signalled {
    fn into_link(self) -> NonNull<Link> {
        // SAFETY: the field is inside the descriptor.
        unsafe { self.0.0.byte_add(offset_of!(Descriptor, signal_link)).cast() }
    }

    unsafe fn from_link(link: NonNull<Link>) -> Self {
        // SAFETY: this undoes `into_link`.
        Self(Raw(unsafe { link.byte_sub(offset_of!(Descriptor, signal_link)).cast() }))
    }
}
