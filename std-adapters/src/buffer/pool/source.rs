//! How a pool of buffers grows: map, register, initialise.

use std::mem::offset_of;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::NonNull;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use panic_message::panic_message;
use pinlane_core::pool::{self as core_pool, Index as EntryIndex, Source};
use pinlane_core::sync::{AtomicUsize, Ordering};

use super::addresses::AddressIndex;
use super::chunk::{Chunk, EntryView, Extent, Supplied};
use super::error::HookError;
use super::geometry::Geometry;
use super::implicit::Implicit;
use super::poison::Mark;
use super::stats::Counters;
use super::thread_table::PoolNumber;
use super::{LeakReport, TakeError};
use crate::buffer::reentry::this_thread;
use crate::buffer::{Refusal, Region, RegisterError};
use crate::domain::{Access, Domain};
use crate::fork::Origin;
use crate::memory::{Memory, MemoryError, MemorySource, allocate_checked};

pub(super) type CorePool<S> = core_pool::Pool<ChunkSource<S>>;
pub(super) type CoreCache<S> = core_pool::Cache<ChunkSource<S>>;
pub(super) type CoreEntry<S> = core_pool::Entry<ChunkSource<S>>;

pub(super) type InitHook<S> = Box<dyn Fn(EntryView<'_>) -> Result<S, HookError> + Send + Sync>;
pub(super) type FiniHook<S> = Box<dyn Fn(EntryView<'_>, S) + Send + Sync>;
pub(super) type LeakHook = Box<dyn Fn(&LeakReport) + Send + Sync>;
/// `Region::with_access`, for the pool's exposure.
type Register = fn(Memory, &[Arc<dyn Domain>], Access) -> Result<Region, RegisterError>;

#[repr(C)]
pub(super) struct Descriptor<S> {
    pub(super) extent: Extent,
    pub(super) state: S,
}

impl<S> Descriptor<S> {
    /// # Safety
    ///
    /// The descriptor is alive.
    #[inline]
    pub(super) unsafe fn state_of(this: NonNull<Self>) -> NonNull<S> {
        // SAFETY: the field lies within the descriptor.
        unsafe { this.byte_add(offset_of!(Self, state)).cast() }
    }

    /// # Safety
    ///
    /// `state` came from [`state_of`](Self::state_of), and its descriptor is alive.
    #[inline]
    pub(super) unsafe fn around(state: NonNull<S>) -> NonNull<Self> {
        // SAFETY: this undoes `state_of`, whose result keeps the provenance of the whole.
        unsafe { state.byte_sub(offset_of!(Self, state)).cast() }
    }
}

pub(super) enum Supply {
    Source(Box<dyn MemorySource>),
    Caller(Supplied),
}

pub(super) struct ChunkSource<S> {
    pub(super) implicit: Implicit,
    pub(super) name: Arc<str>,
    pub(super) geometry: Geometry,
    pub(super) addresses: Option<AddressIndex>,
    pub(super) supply: Supply,
    pub(super) register: Register,
    pub(super) access: Access,
    pub(super) init: InitHook<S>,
    pub(super) fini: FiniHook<S>,
    pub(super) on_leak: Option<LeakHook>,
    /// After `supply`, so that the caller's memory is released before a domain closes.
    pub(super) domains: Vec<Arc<dyn Domain>>,
    pub(super) counters: Counters,
    /// The thread that is growing or trimming the pool, or 0. A thread only ever compares it with itself.
    pub(super) grower: AtomicUsize,
    /// A forked child neither grows the pool nor runs its hooks.
    pub(super) origin: Origin,
}

impl<S: Send + 'static> ChunkSource<S> {
    /// Runs a call of the core pool that may grow it, and names and counts its failure.
    pub(super) fn growing<T>(
        pool: &CorePool<S>,
        call: impl FnOnce() -> Result<T, core_pool::TakeError<TakeError>>,
    ) -> Result<T, TakeError> {
        struct Leave<'source>(&'source AtomicUsize);

        impl Drop for Leave<'_> {
            fn drop(&mut self) {
                // Unless we never grew the pool, or the next grower has already signed in.
                let _ =
                    self.0.compare_exchange(this_thread(), 0, Ordering::Relaxed, Ordering::Relaxed);
            }
        }

        let source = pool.source();
        if source.origin.is_inherited() {
            return Err(TakeError::Forked { pool: source.name.clone() });
        }
        if source.grower.load(Ordering::Relaxed) == this_thread() {
            return Err(TakeError::Reentered { pool: source.name.clone() });
        }
        let _leave = Leave(&source.grower);
        call().map_err(|error| {
            let error = match error {
                core_pool::TakeError::AtCap => return Self::at_cap(pool),
                core_pool::TakeError::Source(error) => error,
                _ => source.out_of_memory(),
            };
            source.counters.failed_growths.fetch_add(1, Ordering::Relaxed);
            error
        })
    }

    /// Releases the wholly free chunks whose regions `may_release` agrees to, and says their bytes.
    pub(super) fn trim(pool: &CorePool<S>, mut may_release: impl FnMut(&Region) -> bool) -> usize {
        let (source, mut released) = (pool.source(), 0);
        let release = |chunk: &Chunk| {
            // The caller's own memory could not be had again.
            if !may_release(chunk.region()) || matches!(source.supply, Supply::Caller(_)) {
                return false;
            }
            // Hooks and domains are about to run under the growth lock.
            source.grower.store(this_thread(), Ordering::Relaxed);
            source.counters.count(chunk.region(), AtomicUsize::fetch_sub);
            released += chunk.region().memory().span().len();
            true
        };
        match Self::growing(pool, || pool.trim(release)) {
            Ok(entries) => tracing::debug!(pool = &*source.name, entries, "pool was trimmed"),
            Err(error) => tracing::debug!(%error, "a pool is left untrimmed"),
        }
        released
    }

    #[cold]
    pub(super) fn at_cap(pool: &CorePool<S>) -> TakeError {
        pool.source().counters.refused_at_cap.fetch_add(1, Ordering::Relaxed);
        let parked = pool.parking_claimed().unwrap_or(0).min(pool.capacity());
        TakeError::AtCap {
            pool: pool.source().name.clone(),
            cap: pool.config().max_entries,
            parked,
        }
    }

    #[cold]
    pub(super) fn out_of_memory(&self) -> TakeError {
        TakeError::OutOfMemory { pool: self.name.clone() }
    }

    fn memory_error(&self, cause: MemoryError) -> TakeError {
        match cause {
            MemoryError::OutOfMemory { .. } => self.out_of_memory(),
            cause => TakeError::Memory { pool: self.name.clone(), cause: Box::new(cause) },
        }
    }

    /// A hook that runs while the pool is going away has nobody to report to but the log.
    fn contain_panic(&self, hook: &str, call: impl FnOnce()) {
        if let Err(payload) = catch_unwind(AssertUnwindSafe(call)) {
            let message = panic_message(&payload);
            tracing::error!(pool = &*self.name, hook, message, "a pool's hook panicked");
        }
    }
}

impl<S: Send + 'static> Source for ChunkSource<S> {
    type Item = Descriptor<S>;
    type Chunk = Chunk;
    type Error = TakeError;

    fn chunk(&self, entries: usize) -> Result<Chunk, TakeError> {
        self.grower.store(this_thread(), Ordering::Relaxed);
        let Geometry { stride, alignment, .. } = self.geometry;
        let (memory, supplied) = match &self.supply {
            Supply::Source(source) => {
                let bytes = stride.checked_mul(entries).ok_or_else(|| self.out_of_memory())?;
                let memory = allocate_checked(&**source, bytes, alignment);
                (memory.map_err(|cause| self.memory_error(cause))?, None)
            }
            Supply::Caller(supplied) => {
                (supplied.replace(None).ok_or_else(|| self.out_of_memory())?, Some(supplied))
            }
        };
        let bytes = memory.len();
        let refusal = match (self.register)(memory, &self.domains, self.access) {
            Ok(region) => return Ok(Chunk::new(region, self.geometry, entries, supplied.cloned())),
            Err(refusal) => refusal,
        };
        let error = match &refusal.cause {
            Refusal::Memory(cause) => self.memory_error(cause.clone()),
            Refusal::Domain(cause) => TakeError::Registration {
                pool: self.name.clone(),
                len: bytes,
                cause: cause.clone(),
            },
        };
        if let Some(supplied) = supplied {
            supplied.replace(refusal.into_memory());
        }
        Err(error)
    }

    fn item(
        &self,
        chunk: &mut Chunk,
        position: usize,
        index: EntryIndex,
    ) -> Result<Descriptor<S>, TakeError> {
        // SAFETY: the core pool asks once for each position, and retires items before their chunk.
        let mut extent =
            unsafe { chunk.extent(position, self.implicit.number != PoolNumber::NONE) };
        extent.mark(Mark::Allowed);
        let view = EntryView::new(index, &mut extent);
        let state = catch_unwind(AssertUnwindSafe(|| (self.init)(view)))
            .unwrap_or_else(|payload| Err(format!("panicked: {}", panic_message(&payload)).into()))
            .map_err(|cause| TakeError::Init { pool: self.name.clone(), index, cause })?;
        extent.mark(Mark::Forbidden);

        if let Some(addresses) = &self.addresses {
            chunk.list(index, addresses);
        }
        // With its last item made, nothing can stop the chunk from being published.
        if position + 1 == chunk.entries {
            self.counters.count(chunk.region(), AtomicUsize::fetch_add);
            tracing::debug!(pool = &*self.name, entries = chunk.entries, "pool grew");
        }
        Ok(Descriptor { extent, state })
    }

    fn retire(&self, index: EntryIndex, Descriptor { mut extent, state }: Descriptor<S>) {
        if self.origin.is_inherited() {
            return std::mem::forget(state);
        }
        extent.mark(Mark::Allowed);
        self.contain_panic("fini", || (self.fini)(EntryView::new(index, &mut extent), state));
    }

    fn wait(&self, attempt: u32) -> Result<(), TakeError> {
        // Unpacking a magazine takes a microsecond; registering with a NIC can take milliseconds.
        match attempt {
            0..16 => thread::yield_now(),
            _ => thread::sleep(Duration::from_micros(attempt.min(500).into())),
        }
        Ok(())
    }

    fn closed(&self, missing: usize) {
        if missing == 0 || self.origin.is_inherited() {
            return;
        }
        let bytes = self.counters.bytes.load(Ordering::Relaxed);
        let report = LeakReport { pool: self.name.clone(), missing, bytes };
        tracing::warn!(pool = &*self.name, missing, bytes, "pool dropped with entries out");
        if let Some(on_leak) = &self.on_leak {
            self.contain_panic("on_leak", || on_leak(&report));
        }
    }
}
