//! Open libfabric objects, closed in the right order and called at the right threading level.

use std::ffi::c_int;
use std::ptr::{self, NonNull};
use std::sync::{Arc, Mutex, MutexGuard};
use std::{fmt, mem};

use pinlane_libfabric_sys as sys;

use super::Setup;
use super::gpus::{Entered, Gpus};
use crate::domain::DomainError;
use crate::fork::Origin;
use crate::lock::lock;
use crate::memory::{MemoryKind, Retired};

/// What the objects of one domain share: a name for errors, and a lock if the provider needs one.
#[derive(Debug)]
pub(crate) struct Caller {
    name: String,
    origin: Origin,
    /// Below `FI_THREAD_SAFE`. One lock over the whole domain satisfies every weaker level.
    lock: Option<Mutex<()>>,
    /// It is here because every object holds this, endpoints included, until it has closed.
    retired: Mutex<Vec<Retired>>,
    pub(super) gpus: Gpus,
}

/// The right to call into a domain, with a GPU current if it has any's memory.
pub(crate) struct Turn<'a> {
    _lock: Option<MutexGuard<'a, ()>>,
    _gpu: Option<Entered<'a>>,
}

impl Caller {
    pub(super) fn new(name: String, threading: c_int) -> Arc<Self> {
        let lock = (threading != sys::FI_THREAD_SAFE).then(Mutex::default);
        Arc::new(Self {
            name,
            origin: Origin::current(),
            lock,
            retired: Mutex::default(),
            gpus: Gpus::default(),
        })
    }

    /// Keeps `memory` until the domain, and all that was opened on it, has closed.
    pub(super) fn keep(&self, memory: Retired) {
        if self.is_inherited() {
            return mem::forget(memory);
        }
        lock(&self.retired).push(memory);
    }

    /// Whether this is a forked child's copy, whose sockets and queues are still the parent's.
    #[inline]
    pub(crate) fn is_inherited(&self) -> bool {
        self.origin.is_inherited()
    }

    /// Fails in a forked child.
    #[inline]
    pub(crate) fn check_process(&self) -> Result<(), DomainError> {
        DomainError::check_origin(self.origin, &self.name)
    }

    pub(crate) fn name(&self) -> &str {
        &self.name
    }

    /// The right to call into the domain, until it is dropped. Rule out a fork first: the
    /// lock may be held by a thread that the child does not have.
    #[inline]
    pub(crate) fn turn(&self) -> Turn<'_> {
        Turn { _gpu: self.gpus.enter_any(), _lock: self.lock() }
    }

    /// Runs `call` in its [`turn`](Self::turn). For the warm path, which stalls on moving a guard.
    #[inline(always)]
    pub(crate) fn in_turn<R>(&self, call: impl FnOnce() -> R) -> R {
        let _gpu = self.gpus.enter_any();
        let _lock = self.lock();
        call()
    }

    /// As [`turn`](Self::turn), for the host's own calls, which see to their own context.
    #[inline]
    pub(super) fn lock(&self) -> Option<MutexGuard<'_, ()>> {
        self.lock.as_ref().map(lock)
    }

    /// Makes the GPU that has this memory current, for the turns that follow.
    #[inline]
    pub(crate) fn enter(&self, kind: MemoryKind) -> Result<Option<Entered<'_>>, DomainError> {
        self.gpus.enter(kind)
    }

    /// Makes a call in its turn. A negative result is an error that names it.
    pub(crate) fn call(
        &self,
        name: &'static str,
        call: impl FnOnce() -> c_int,
    ) -> Result<c_int, DomainError> {
        self.check_process()?;
        let _turn = self.turn();
        match call() {
            code if code < 0 => Err(self.error(name, code)),
            count => Ok(count),
        }
    }

    pub(crate) fn error(&self, call: &'static str, code: c_int) -> DomainError {
        super::error::failed_call(&self.name, call, code)
    }

    pub(crate) fn unsupported(&self, request: impl Into<String>) -> DomainError {
        DomainError::Unsupported { domain: self.name.clone(), request: request.into() }
    }
}

/// Something that must outlive an object.
pub(super) type Parent = Arc<dyn Send + Sync>;

/// An open object. `T` starts with a `struct fid`.
///
/// It holds what it was opened on or bound to, so the close order follows from ownership. If it
/// cannot be closed, those stay open for good too. A forked child closes nothing.
pub(crate) struct Object<T> {
    raw: NonNull<T>,
    /// False once closed, and for the host's objects.
    ours_to_close: bool,
    caller: Arc<Caller>,
    parents: Vec<Parent>,
}

// SAFETY: libfabric's objects belong to no thread, and every call on one waits for its turn.
unsafe impl<T> Send for Object<T> {}
// SAFETY: as for `Send`.
unsafe impl<T> Sync for Object<T> {}

impl<T> Object<T> {
    /// Opens an object with the call `name`.
    ///
    /// # Safety
    ///
    /// Unless it returns an error, `open` stores an open object that needs only `parents`.
    pub(super) unsafe fn open(
        caller: &Arc<Caller>,
        name: &'static str,
        parents: Vec<Parent>,
        open: impl FnOnce(*mut *mut T) -> c_int,
    ) -> Result<Self, DomainError> {
        let mut raw = ptr::null_mut();
        caller.call(name, || open(&raw mut raw))?;
        let raw = NonNull::new(raw).ok_or_else(|| caller.error(name, sys::FI_EOTHER))?;
        Ok(Self { raw, ours_to_close: true, caller: Arc::clone(caller), parents })
    }

    /// Wraps an object of the host's.
    ///
    /// # Safety
    ///
    /// It stays open for as long as the result lives.
    pub(super) unsafe fn borrowed(caller: &Arc<Caller>, raw: NonNull<T>) -> Self {
        Self { raw, ours_to_close: false, caller: Arc::clone(caller), parents: Vec::new() }
    }

    #[inline]
    pub(crate) fn as_ptr(&self) -> *mut T {
        self.raw.as_ptr()
    }

    pub(crate) fn fid(&self) -> *mut sys::fid {
        self.as_ptr().cast()
    }

    #[inline]
    pub(crate) fn caller(&self) -> &Arc<Caller> {
        &self.caller
    }

    /// Closes it, as dropping does, but returns the error.
    pub(crate) fn close(mut self) -> Result<(), DomainError> {
        self.close_once()
    }

    fn close_once(&mut self) -> Result<(), DomainError> {
        if self.caller.is_inherited() {
            // This keeps the child out of `fi_freeinfo`, and of a list that was being changed.
            mem::forget((mem::take(&mut self.parents), Arc::clone(&self.caller)));
            return Ok(());
        }
        if !mem::take(&mut self.ours_to_close) {
            return Ok(());
        }
        // SAFETY: it is open, and nobody writes its class.
        let is_region = unsafe { (*self.fid()).fclass } == sys::FI_CLASS_MR;
        // Regions come and go all the time, and their locks are the domain's.
        let _setup = (!is_region).then(Setup::begin);
        // SAFETY: it is open, and whatever was opened on it would still be holding it.
        let closed = self.caller.call("fi_close", || unsafe { sys::fi_close(self.fid()) });
        closed.map(drop).inspect_err(|_| mem::forget(mem::take(&mut self.parents)))
    }
}

impl<T> Drop for Object<T> {
    fn drop(&mut self) {
        if let Err(error) = self.close_once() {
            let object = std::any::type_name::<T>().rsplit(':').next();
            tracing::error!(%error, object, "cannot close; it stays open, with its domain");
        }
    }
}

impl<T> fmt::Debug for Object<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.raw.fmt(f)
    }
}
