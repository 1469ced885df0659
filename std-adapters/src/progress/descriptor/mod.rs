//! Where an op lives, and the two handles that share it: the engine's and the ticket's.
//!
//! A descriptor is an entry of the engine's pool, whose source is the engine's [`Shared`] state.
//! So an op in flight keeps the engine's memory alive without a reference count.
//!
//! The submitter has a descriptor to itself until it queues the [`Job`]. From then on the cells
//! are the job's until it resolves, and then the [`Stub`]'s, except that a retained op stays the
//! job's. Whichever of the two leaves last returns the descriptor to the pool.

mod job;
mod signalled;
mod stub;

use std::cell::UnsafeCell;
use std::mem::MaybeUninit;
use std::ptr::NonNull;

use pinlane_core::lanes::OpId;
use pinlane_core::pool::{Entry, Index, Pool};
use pinlane_core::queue::Link;
use pinlane_core::sync::{AtomicU8, Ordering};
use pinlane_core::ticket::{Completion, Signal, WakerSlot};

pub(super) use self::job::{Job, Retained};
pub(super) use self::signalled::Signalled;
pub(super) use self::stub::Stub;
use super::OpError;
use super::erased::{Kind, Storage};
use super::lane::Route;
use super::options::Extras;
use super::shared::Shared;
use super::wait::Waiter;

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
    /// While the op is in a batch, the lane that the batch borrows for it.
    batch_lane: UnsafeCell<*const super::Lane>,
}

// The builder's docs give this size, with the pool's own line.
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
            batch_lane: UnsafeCell::new(std::ptr::null()),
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
