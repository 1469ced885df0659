//! Shows staging blocks, slot runs and views to C.
//!
//! Each rides in an entry of a private pool, whose checks on a returned pointer serve them all.

use std::ops::Range;
use std::ptr;
use std::sync::Arc;

use pinlane::buffer::{Buffer, Pool, Region, View};
use pinlane::domain::Domain;

use crate::arguments::Maker;
use crate::buffer::{Entries, Entry, Record, Rider, check_back, lend, pinlane_buffer, record};
use crate::error::Result;
use crate::stream::pinlane_stream;

/// An entry that has come back with its rider, and drops that before it is free.
struct Laden(Entry);

impl Drop for Laden {
    fn drop(&mut self) {
        self.0.state_mut().rider = None;
    }
}

// SAFETY: it owns the entry, and gives that entry's own byte.
unsafe impl Buffer for Laden {
    fn region(&self) -> &Region {
        self.0.region()
    }

    fn range(&self) -> Range<usize> {
        self.0.range()
    }
}

/// Lends riders to C, each in an entry whose own byte is never touched.
pub(crate) struct Carriers {
    entries: Entries,
    last_domain: Option<Arc<dyn Domain>>,
    maker: Maker,
}

impl Carriers {
    pub(crate) fn new(name: &str, last_domain: Option<Arc<dyn Domain>>) -> Result<Self> {
        let builder = Pool::builder(1).alignment(1).growth_step(256).name(name).exposed();
        let empty = || Record::new(pinlane_buffer::new(ptr::null_mut(), 0, None, 0));
        let entries = builder.state(move |_| Ok::<_, String>(empty())).build()?;
        Ok(Self { entries, last_domain, maker: Maker::current() })
    }

    #[inline]
    pub(crate) fn lend<B: Buffer>(
        &self,
        bytes: B,
        rider: fn(B) -> Rider,
    ) -> Result<*mut pinlane_buffer> {
        let last = self.last_domain.as_deref();
        let shown = pinlane_buffer::within(bytes.region(), bytes.offset(), bytes.len(), last);
        self.load(shown, rider(bytes))
    }

    #[inline]
    pub(crate) fn lend_view(&self, view: View, offset: usize) -> Result<*mut pinlane_buffer> {
        let descriptor = self.last_domain.as_deref().and_then(|domain| view.descriptor(domain));
        let shown = pinlane_buffer::new(view.address(), view.len(), descriptor, offset);
        self.load(shown, Rider::View(view))
    }

    #[inline]
    fn load(&self, shown: pinlane_buffer, rider: Rider) -> Result<*mut pinlane_buffer> {
        let mut entry = self.entries.take()?;
        *entry.state_mut() = Record { shown, rider: Some(rider) };
        Ok(lend(entry).as_ptr())
    }

    /// Takes a buffer back once, and only if it is one of ours.
    ///
    /// # Safety
    ///
    /// `buffer` is null, or is of an allocator that is alive.
    #[inline]
    unsafe fn reclaim(&self, buffer: *mut pinlane_buffer) -> Result<Laden> {
        // SAFETY: every buffer comes from `into_raw` on such an entry, and the caller keeps its pool.
        Ok(Laden(unsafe { self.entries.from_raw(record(buffer)?) }?))
    }

    /// # Safety
    ///
    /// As for `reclaim`.
    #[inline]
    pub(crate) unsafe fn put(&self, buffer: *mut pinlane_buffer) -> Result {
        // SAFETY: the same contract.
        unsafe { self.reclaim(buffer) }.map(drop)
    }

    /// # Safety
    ///
    /// As for `reclaim`.
    pub(crate) unsafe fn put_after(
        &self,
        buffer: *mut pinlane_buffer,
        stream: &pinlane_stream,
    ) -> Result {
        // SAFETY: the same contract.
        stream.release(unsafe { self.reclaim(buffer) }?, |laden| {
            let laden = std::mem::ManuallyDrop::new(laden);
            // SAFETY: `laden` is never dropped, so this is its entry's last use there.
            let _same_pointer = lend(unsafe { ptr::read(&laden.0) });
        })
    }

    pub(crate) fn is_inherited(&self) -> bool {
        self.maker.is_ancestor()
    }

    pub(crate) fn check_all_back(&self) -> Result {
        if self.is_inherited() { Ok(()) } else { check_back(&self.entries, 0) }
    }
}
