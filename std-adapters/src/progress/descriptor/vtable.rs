//! Ops of any type, in storage of one size.

use std::any::type_name;
use std::cell::UnsafeCell;
use std::mem::MaybeUninit;
use std::ptr;
use std::sync::OnceLock;

use pinlane_core::sync::{AtomicPtr, Ordering};

use super::Vacant;
use crate::progress::builder::GROWTH_STEP;
use crate::progress::{
    Context, Failure, MAX_OP_ALIGN, MAX_OP_SIZE, Op, OpError, Outcome, Step, attempt,
};

/// A small op, or the address of a larger one. Its descriptor aligns it to `MAX_OP_ALIGN`.
pub(super) type Storage = MaybeUninit<[u64; 3]>;

static_assertions::const_assert!(align_of::<super::Descriptor>() >= MAX_OP_ALIGN);

/// Does not compile unless a `T` fits somewhere.
#[inline]
pub(super) const fn is_small<T>() -> bool {
    const {
        assert!(size_of::<T>() <= MAX_OP_SIZE, "the op is larger than MAX_OP_SIZE: box it");
        assert!(align_of::<T>() <= MAX_OP_ALIGN, "the op exceeds MAX_OP_ALIGN: box it");
    }
    size_of::<T>() <= size_of::<Storage>()
}

/// # Safety
/// `storage` was staged for a `T`, and is the caller's.
#[inline]
pub(super) unsafe fn place<T>(storage: *mut Storage) -> *mut T {
    // SAFETY: staging wrote the address of a `T` that is not small.
    if is_small::<T>() { storage.cast() } else { unsafe { storage.cast::<*mut T>().read() } }
}

#[repr(align(64))]
struct Large(UnsafeCell<MaybeUninit<[u8; MAX_OP_SIZE]>>);

// SAFETY: only the owner of a descriptor's cells uses that descriptor's `Large`.
unsafe impl Sync for Large {}

/// Room for a large op for each descriptor, made a growth step at a time when first needed.
pub(crate) struct Overflow(Vec<OnceLock<Vec<Large>>>);

impl Overflow {
    /// The first step is made at once. `None` means that there is no memory, as in `get`.
    pub(crate) fn new(descriptors: usize) -> Option<Self> {
        let steps = pinlane_core::try_vec(descriptors.div_ceil(GROWTH_STEP), OnceLock::new);
        Some(Self(steps.ok()?)).filter(|overflow| overflow.get(0).is_some())
    }

    #[inline]
    pub(super) fn get(&self, index: usize) -> Option<*mut u8> {
        let step = &self.0[index / GROWTH_STEP];
        Some(step.get().or_else(|| Self::make(step))?[index % GROWTH_STEP].0.get().cast())
    }

    #[cold]
    fn make(step: &OnceLock<Vec<Large>>) -> Option<&Vec<Large>> {
        let room =
            pinlane_core::try_vec(GROWTH_STEP, || Large(MaybeUninit::uninit().into())).ok()?;
        Some(step.get_or_init(|| room))
    }
}

/// The op comes first, so that it is in the same place with a callback as without.
#[repr(C)]
pub(crate) struct WithCallback<O, F>(pub O, pub F);

/// A [`Step`] whose error is kept elsewhere, so that it is returned in a register.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Polled {
    Idle,
    Progressed,
    Parked,
    Done,
    Failed,
}

type CallBack = unsafe fn(*mut Storage, Option<Vacant>, Option<OpError>);

/// What the engine knows of one type of op. Each function needs storage that holds that type.
pub(crate) struct Vtable {
    pub(super) poll: unsafe fn(*mut Storage, &mut Context<'_>, &mut Option<OpError>) -> Polled,
    pub(super) call_back: Option<CallBack>,
    pub(super) as_op: unsafe fn(*mut Storage) -> *mut dyn Op,
    pub(crate) name: fn() -> &'static str,
}

impl Vtable {
    /// For a `T` that begins with an `O`.
    const fn new<O: Op, T>(call_back: Option<CallBack>) -> Self {
        // SAFETY: the storage holds a `T`, as for each function here.
        let as_op = |storage| unsafe { place::<T>(storage) }.cast::<O>() as *mut dyn Op;
        Self { poll: poll::<O, T>, call_back, as_op, name: type_name::<O> }
    }

    #[inline]
    pub(crate) fn of<O: Op>() -> &'static Self {
        &const { Self::new::<O, O>(None) }
    }

    #[inline]
    pub(crate) fn with_callback<O: Op, F: FnOnce(Outcome<O>) + Send + 'static>() -> &'static Self {
        &const { Self::new::<O, WithCallback<O, F>>(Some(call_back::<O, F>)) }
    }
}

/// Polls an op, and leaves its error, or its panic, in `error`.
///
/// # Safety
/// `storage` holds a `T` that begins with an `O`, which the caller has to itself.
unsafe fn poll<O: Op, T>(
    storage: *mut Storage,
    cx: &mut Context<'_>,
    error: &mut Option<OpError>,
) -> Polled {
    // SAFETY: the caller's promise.
    let op = unsafe { &mut *place::<T>(storage).cast::<O>() };
    match attempt(|| op.poll(cx)) {
        Ok(Step::Idle) => Polled::Idle,
        Ok(Step::Progressed) => Polled::Progressed,
        Ok(Step::Parked) => Polled::Parked,
        Ok(Step::Done) => Polled::Done,
        Ok(Step::Failed(cause)) | Err(cause) => {
            *error = Some(cause);
            Polled::Failed
        }
    }
}

/// Moves the callback out and calls it. With its `descriptor` the op moves out too, and the
/// descriptor is returned first, so that the callback can submit to a full engine.
///
/// # Safety
/// `storage` holds a `WithCallback<O, F>`, and the caller gives up the parts that move out.
unsafe fn call_back<O: Op, F: FnOnce(Outcome<O>)>(
    storage: *mut Storage,
    descriptor: Option<Vacant>,
    error: Option<OpError>,
) {
    // SAFETY: the caller's promise.
    let (callback, op) = unsafe {
        let both = place::<WithCallback<O, F>>(storage);
        let callback = (&raw const (*both).1).read();
        (callback, descriptor.map(|_returned_after_the_read| (&raw const (*both).0).read()))
    };
    callback(match error {
        None => Ok(op.expect("a retained op has an error")),
        Some(error) => Err(Failure { error, op }),
    });
}

/// Which type of op the engine is busy with, for another thread to name if it never returns.
#[derive(Default)]
pub(crate) struct Busy(AtomicPtr<Vtable>);

impl Busy {
    #[inline]
    pub(crate) fn set(&self, vtable: Option<&'static Vtable>) {
        self.0.store(vtable.map_or(ptr::null(), ptr::from_ref).cast_mut(), Ordering::Relaxed);
    }

    pub(crate) fn name(&self) -> &'static str {
        // SAFETY: `set` stores only null and references to constants.
        let vtable = unsafe { self.0.load(Ordering::Relaxed).as_ref() };
        vtable.map_or("a source", |vtable| (vtable.name)())
    }
}
