//! Ops of any type in storage of one size.

use std::any::type_name;
use std::mem::MaybeUninit;
use std::ptr;

use pinlane_core::pool::Entry;
use pinlane_core::sync::{AtomicPtr, Ordering};

use super::shared::Shared;
use super::{Context, Failure, MAX_OP_ALIGN, MAX_OP_SIZE, Op, OpError, Outcome, Step, attempt};

#[repr(C, align(16))]
pub(super) struct Storage(MaybeUninit<[u8; MAX_OP_SIZE]>);

static_assertions::const_assert_eq!(align_of::<Storage>(), MAX_OP_ALIGN);

impl Storage {
    pub(super) const UNINIT: Self = Self(MaybeUninit::uninit());

    /// Does not compile unless a `T` fits.
    #[inline]
    pub(super) fn place_for<T>(storage: *mut Self) -> *mut T {
        const {
            assert!(size_of::<T>() <= MAX_OP_SIZE, "the op is larger than MAX_OP_SIZE: box it");
            assert!(align_of::<T>() <= MAX_OP_ALIGN, "the op exceeds MAX_OP_ALIGN: box it");
        }
        storage.cast()
    }
}

/// The op comes first, so that it is in the same place with a callback as without.
#[repr(C)]
pub(super) struct WithCallback<O, F> {
    pub(super) op: O,
    pub(super) callback: F,
}

/// A [`Step`] whose error is kept elsewhere.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Brief {
    Idle,
    Progressed,
    Parked,
    Done,
    Failed,
}

type CallBack = unsafe fn(*mut Storage, Option<Entry<Shared>>, Option<OpError>);

/// What the engine knows of one type of op. Each function needs storage that holds that type.
pub(super) struct Kind {
    pub(super) poll: unsafe fn(*mut Storage, &mut Context<'_>, &mut Option<OpError>) -> Brief,
    pub(super) call_back: Option<CallBack>,
    pub(super) as_op: fn(*mut Storage) -> *mut dyn Op,
    pub(super) name: fn() -> &'static str,
}

impl Kind {
    const fn new<O: Op>(call_back: Option<CallBack>) -> Self {
        Self { poll: poll::<O>, call_back, as_op: |op| op.cast::<O>(), name: type_name::<O> }
    }

    #[inline]
    pub(super) fn of<O: Op>() -> &'static Self {
        &const { Self::new::<O>(None) }
    }

    #[inline]
    pub(super) fn with_callback<O: Op, F: FnOnce(Outcome<O>)>() -> &'static Self {
        &const { Self::new::<O>(Some(call_back::<O, F>)) }
    }
}

/// Polls an op, and leaves its error, or its panic, in `error`.
///
/// # Safety
/// `storage` holds an `O`, which the caller has to itself.
unsafe fn poll<O: Op>(
    storage: *mut Storage,
    cx: &mut Context<'_>,
    error: &mut Option<OpError>,
) -> Brief {
    // SAFETY: the caller's promise.
    let op = unsafe { &mut *storage.cast::<O>() };
    match attempt(|| op.poll(cx)) {
        Ok(Step::Idle) => Brief::Idle,
        Ok(Step::Progressed) => Brief::Progressed,
        Ok(Step::Parked) => Brief::Parked,
        Ok(Step::Done) => Brief::Done,
        Ok(Step::Failed(cause)) | Err(cause) => {
            *error = Some(cause);
            Brief::Failed
        }
    }
}

/// Moves the callback out and calls it. With the descriptor's `entry` the op moves out too, and
/// the entry is returned first, so that the callback can submit to a full engine.
///
/// # Safety
/// `storage` holds a `WithCallback<O, F>`, and the caller gives up the parts that move out.
unsafe fn call_back<O: Op, F: FnOnce(Outcome<O>)>(
    storage: *mut Storage,
    entry: Option<Entry<Shared>>,
    error: Option<OpError>,
) {
    let both = storage.cast::<WithCallback<O, F>>();
    // SAFETY: the caller's promise.
    let (callback, op) = unsafe {
        let callback = (&raw const (*both).callback).read();
        (callback, entry.map(|_returned_after_the_read| (&raw const (*both).op).read()))
    };
    match (op, error) {
        (Some(op), None) => callback(Ok(op)),
        (op, Some(error)) => callback(Err(Failure { error, op })),
        (None, None) => unreachable!("a retained op has an error"),
    }
}

/// Which kind of op the engine is busy with, for another thread to name if it never returns.
#[derive(Default)]
pub(super) struct Busy(AtomicPtr<Kind>);

impl Busy {
    #[inline]
    pub(super) fn set(&self, kind: Option<&'static Kind>) {
        self.0.store(kind.map_or(ptr::null(), ptr::from_ref).cast_mut(), Ordering::Relaxed);
    }

    pub(super) fn name(&self) -> &'static str {
        // SAFETY: `set` stores only null and references to constants.
        let kind = unsafe { self.0.load(Ordering::Relaxed).as_ref() };
        kind.map_or("a source", |kind| (kind.name)())
    }
}
