//! Where an op lives while the engine and its ticket share it.
//!
//! A descriptor is an entry of the engine's pool, whose source is the engine's [`Shared`] state.
//! So an op in flight keeps the engine's memory alive without a reference count.
//!
//! The submitter has a descriptor to itself until it queues the [`Job`]. From then on the cells
//! are the job's until it resolves, and then the [`Claim`]'s, except that a retained op stays the
//! job's. Whichever of the two leaves last returns the descriptor to the pool.

mod claim;
mod job;
mod vtable;

use std::cell::UnsafeCell;
use std::mem::{ManuallyDrop, MaybeUninit};
use std::ptr::{self, NonNull};

use pinlane_core::lanes::OpId;
use pinlane_core::pool::{Entry, Index, Pool};
use pinlane_core::sync::{AtomicPtr, Ordering};
use pinlane_core::ticket::{Completion, WakerSlot};

pub(super) use self::claim::Claim;
pub(super) use self::job::{Finished, Job};
use self::vtable::Storage;
pub(super) use self::vtable::{Busy, Overflow, Polled, Vtable, WithCallback};
use super::clock::Limit;
use super::lane::Route;
use super::options::Extras;
use super::shared::{ROOM, Shared};
use super::wait::Waiter;
use super::{DescriptorCounts, Lane, OpError};

/// With the pool's header it is two cache lines. The engine touches only the first, which ends with
/// `completion`, unless the op has rare options, fails or has a sleeping waiter.
#[repr(C, align(16))]
pub(crate) struct Descriptor {
    storage: UnsafeCell<Storage>,
    /// Null while the descriptor is in the pool.
    vtable: AtomicPtr<Vtable>,
    limit: UnsafeCell<Limit>,
    route: UnsafeCell<Route>,
    completion: Completion,

    rare: UnsafeCell<Rare>,
    waker: WakerSlot<Waiter>,
    /// While the op is in a batch, the lane that the batch borrows for it.
    batch_lane: UnsafeCell<*const Lane>,
}

#[cfg(target_pointer_width = "64")]
const _: () =
    assert!(std::mem::offset_of!(Descriptor, rare) == 48 && size_of::<Descriptor>() == 112);

// SAFETY: it points to ops and callbacks, which are `Send`, and to a lane, which is `Sync`.
unsafe impl Send for Descriptor {}

/// What few ops need. It is `Nothing` while the descriptor is in the pool.
#[derive(Default)]
enum Rare {
    #[default]
    Nothing,
    Extras(Extras),
    Failed(OpError),
    /// The op is resolved with this error, but is still the engine's, or has gone.
    Retained(OpError),
}

impl Descriptor {
    pub(super) fn new() -> Self {
        Self {
            storage: UnsafeCell::new(MaybeUninit::uninit()),
            vtable: AtomicPtr::default(),
            limit: UnsafeCell::new(Limit::NONE),
            route: UnsafeCell::default(),
            completion: Completion::new(),
            rare: UnsafeCell::default(),
            waker: WakerSlot::new(),
            batch_lane: UnsafeCell::new(ptr::null()),
        }
    }

    fn all(pool: &Pool<Shared>) -> impl Iterator<Item = &Self> {
        let items = (0..).map_while(|index| pool.item_ptr(Index::new(index)));
        // SAFETY: the pool keeps it alive, and nobody makes an exclusive reference to one.
        items.map(|descriptor| unsafe { descriptor.as_ref() })
    }

    fn is_free(&self) -> bool {
        self.vtable.load(Ordering::Relaxed).is_null()
    }

    /// Whether any is in the pool, or is about to be. Costs O(capacity).
    pub(super) fn is_any_free(pool: &Pool<Shared>) -> bool {
        Self::all(pool).any(Self::is_free)
    }

    pub(super) fn count(pool: &Pool<Shared>, is_active: impl Fn(OpId) -> bool) -> DescriptorCounts {
        let [mut available, mut staged, mut active, mut unclaimed] = [0; 4];
        for (descriptor, index) in Self::all(pool).zip(0..) {
            *match () {
                () if descriptor.is_free() => &mut available,
                () if is_active(OpId::new(index)) => &mut active,
                () if descriptor.completion.is_resolved() => &mut unclaimed,
                () => &mut staged,
            } += 1;
        }
        let (limit, capacity) = (pool.source().settings.max_in_flight, pool.capacity());
        DescriptorCounts { limit, capacity, available, staged, active, unclaimed }
    }
}

/// A descriptor that is out of the pool and holds no op. Dropping it returns it.
pub(crate) struct Vacant(Raw);

impl Vacant {
    #[inline]
    pub(super) fn new(entry: Entry<Shared>) -> Self {
        Self(Raw(Entry::into_raw(entry)))
    }

    #[inline]
    pub(super) fn is_of(&self, shared: &Shared) -> bool {
        ptr::eq(self.0.shared(), shared)
    }
}

impl Drop for Vacant {
    #[inline]
    fn drop(&mut self) {
        self.0.get().vtable.store(ptr::null_mut(), Ordering::Relaxed);
        // First, as returning it may free the engine. A waiter that sees the null waits for it awake.
        self.0.shared().notify(ROOM);
        // SAFETY: `new` got the pointer from `into_raw`, and we are its only owner.
        drop(unsafe { Entry::<Shared>::from_raw(self.0.0) });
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

    /// For the pool's header only.
    #[inline]
    fn entry(&self) -> ManuallyDrop<Entry<Shared>> {
        // SAFETY: the descriptor is out, and this entry is never dropped and lends no item.
        ManuallyDrop::new(unsafe { Entry::from_raw(self.0) })
    }

    #[inline]
    fn shared(&self) -> &Shared {
        // SAFETY: the source lives until the descriptor is back, which its holder rules out.
        unsafe { &*ptr::from_ref(Entry::source(&self.entry())) }
    }

    #[inline]
    fn id(self) -> OpId {
        OpId::new(Entry::index(&self.entry()).get())
    }

    #[inline]
    fn vtable(self) -> &'static Vtable {
        // SAFETY: staging stored a reference to a constant, and only `Vacant`'s drop clears it.
        unsafe { &*self.get().vtable.load(Ordering::Relaxed) }
    }

    #[inline]
    fn storage(self) -> *mut Storage {
        self.get().storage.get()
    }

    /// # Safety
    /// The cells are the caller's.
    #[inline]
    unsafe fn replace_rare(self, rare: Rare) -> Rare {
        // SAFETY: the caller's promise.
        unsafe { self.get().rare.get().replace(rare) }
    }

    /// # Safety
    /// The caller is the last owner. It empties the cells before it lets go of the result.
    #[inline]
    unsafe fn vacate(self) -> Vacant {
        // SAFETY: the other owner has left.
        unsafe { self.get().completion.reset() };
        Vacant(self)
    }

    /// Drops an outcome that nobody will take, and frees the descriptor even if that panics.
    ///
    /// # Safety
    /// The op is resolved, and the caller was told `Departure::Last`.
    unsafe fn discard(self) {
        // SAFETY: the caller has every cell to itself. The op is still there unless it was
        // retained, since taking it frees the descriptor.
        unsafe {
            let _vacant = self.vacate();
            let rare = self.replace_rare(Rare::Nothing);
            if !matches!(rare, Rare::Retained(_)) {
                (self.vtable().as_op)(self.storage()).drop_in_place();
            }
        }
    }
}

#[test]
#[cfg(target_pointer_width = "64")]
fn a_small_op_and_its_header_share_one_cache_line() {
    let engine = super::Engine::inline().unwrap();
    assert!(Descriptor::all(&engine.descriptors).all(|it| ptr::from_ref(it).addr() % 64 == 16));
}
