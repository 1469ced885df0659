//! One registered region, and the descriptors of the entries cut from it.

use std::fmt;
use std::mem::ManuallyDrop;
use std::ptr;
use std::sync::{Arc, Mutex, Weak};

use pinlane_core::pool::Index as EntryIndex;

use super::addresses::{AddressIndex, Listing};
use super::geometry::Geometry;
use super::poison::{self, GRANULE, Mark};
use crate::buffer::Region;
use crate::domain::Access;
use crate::lock::lock;
use crate::memory::{Memory, MemoryError, MemoryKind, check_range};

/// Holds the caller's memory whenever no chunk does, so that a failed build can hand it back.
#[derive(Clone)]
pub(super) struct Supplied {
    memory: Arc<Mutex<Option<Memory>>>,
    /// Dangles once the build is over.
    build: Weak<()>,
}

impl Supplied {
    pub(super) fn new(memory: Memory, build: &Arc<()>) -> Self {
        Self { memory: Arc::new(Mutex::new(Some(memory))), build: Arc::downgrade(build) }
    }

    fn is_wanted_back(&self) -> bool {
        self.build.strong_count() > 0
    }

    pub(super) fn replace(&self, memory: Option<Memory>) -> Option<Memory> {
        std::mem::replace(&mut lock(&self.memory), memory)
    }
}

pub(super) struct Chunk {
    /// Never cloned. Unlike a `Box`, an `Arc` may move while descriptors point into it.
    region: ManuallyDrop<Arc<Region>>,
    geometry: Geometry,
    pub(super) entries: usize,
    poisoned: bool,
    supplied: Option<Supplied>,
    /// The entries made so far, while the chunk is waiting to be listed.
    indices: Vec<EntryIndex>,
    listing: Option<Listing>,
}

impl Chunk {
    pub(super) fn new(
        region: Region,
        geometry: Geometry,
        entries: usize,
        supplied: Option<Supplied>,
    ) -> Self {
        let first = geometry.first_offset(region.address());
        // Every slice that the pool ever gives out rests on this.
        let end = geometry.stride.checked_mul(entries).and_then(|bytes| bytes.checked_add(first));
        assert!(end.is_some_and(|end| end <= region.len()), "the entries overrun their chunk");

        let poisoned = poison::ENABLED
            && region.kind() == MemoryKind::Host
            && (region.address().addr() + first).is_multiple_of(GRANULE)
            && geometry.stride.is_multiple_of(GRANULE);
        if poisoned {
            poison::mark(Mark::Forbidden, region.address(), region.len());
        }
        let region = ManuallyDrop::new(Arc::new(region));
        Self { region, geometry, entries, poisoned, supplied, indices: Vec::new(), listing: None }
    }

    /// Notes the next entry, and after the last makes them all known to `addresses`.
    pub(super) fn list(&mut self, index: EntryIndex, addresses: &AddressIndex) {
        self.indices.push(index);
        if self.indices.len() == self.entries {
            let start = self.region.address();
            let first = start.addr() + self.geometry.first_offset(start);
            self.listing = Some(addresses.list(first, std::mem::take(&mut self.indices)));
        }
    }

    pub(super) fn region(&self) -> &Region {
        &self.region
    }

    /// The bytes of the entry at `position`.
    ///
    /// # Safety
    ///
    /// It is asked once for each position, and the result is not used after the chunk has gone.
    pub(super) unsafe fn extent(&self, position: usize, has_implicit_cache: bool) -> Extent {
        assert!(position < self.entries);
        let (start, Geometry { entry_size, stride, .. }) = (self.region.address(), self.geometry);
        // Memory that others can write is copied in whole words.
        let by_words = self.region.access().intersects(Access::REMOTE)
            || !self.region.memory().is_private_host();
        let reach = if by_words { entry_size.next_multiple_of(GRANULE) } else { entry_size };
        Extent {
            address: start.wrapping_add(self.geometry.first_offset(start) + position * stride),
            len: entry_size,
            region: ptr::from_ref(self.region())
                .map_addr(|at| at | usize::from(has_implicit_cache)),
            reach: [if self.poisoned { reach } else { 0 }; poison::ENABLED as usize],
        }
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        // First, since others may map these addresses as soon as the region has gone.
        self.listing = None;
        if self.poisoned {
            poison::mark(Mark::Allowed, self.region.address(), self.region.len());
        }
        // SAFETY: this is the field's last use.
        let region = Arc::into_inner(unsafe { ManuallyDrop::take(&mut self.region) });
        // Taking exposed memory back can cost a copy of all of it.
        let supplied = self.supplied.as_ref().filter(|supplied| supplied.is_wanted_back());
        if let (Some(region), Some(supplied)) = (region, supplied) {
            supplied.replace(region.into_memory().ok());
        }
    }
}

/// The one owner of an entry's bytes. It lives in the entry's descriptor, not in those bytes.
pub(super) struct Extent {
    pub(super) address: *mut u8,
    pub(super) len: usize,
    /// Its lowest bit says that the pool has implicit caches, so that a return need not read the pool.
    region: *const Region,
    /// The bytes to open to the sanitizer while the entry is out. It takes no room when unused.
    reach: [usize; poison::ENABLED as usize],
}

// SAFETY: it owns its bytes as a `Box<[u8]>` would, and shares a `Region`, which is `Sync`.
unsafe impl Send for Extent {}
// SAFETY: as for `Send`; it writes the bytes only through `&mut self`.
unsafe impl Sync for Extent {}

impl Extent {
    #[inline]
    pub(super) fn region(&self) -> &Region {
        // SAFETY: whoever called `Chunk::extent` keeps the chunk for longer than this.
        unsafe { &*self.region.map_addr(|at| at & !1) }
    }

    #[inline]
    pub(super) fn has_implicit_cache(&self) -> bool {
        const { assert!(align_of::<Region>() > 1) };
        self.region.addr() & 1 != 0
    }

    #[inline]
    pub(super) fn offset(&self) -> usize {
        self.address.addr() - self.region().address().addr()
    }

    #[inline(always)]
    pub(super) fn mark(&self, mark: Mark) {
        if let Some(&reach) = self.reach.first() {
            poison::mark(mark, self.address, reach);
        }
    }
}

/// An entry, as the hooks of [`PoolBuilder::state`](super::PoolBuilder::state) see it. Its chunk is
/// mapped and registered, and nobody else has it.
pub struct EntryView<'entry> {
    index: EntryIndex,
    extent: &'entry mut Extent,
}

impl<'entry> EntryView<'entry> {
    pub(super) fn new(index: EntryIndex, extent: &'entry mut Extent) -> Self {
        Self { index, extent }
    }

    /// The entry's index.
    pub fn index(&self) -> EntryIndex {
        self.index
    }

    /// The first byte, which the host can dereference only in host memory.
    pub fn address(&self) -> *mut u8 {
        self.extent.address
    }

    /// How far into its chunk the entry starts.
    pub fn offset(&self) -> usize {
        self.extent.offset()
    }

    /// The entry's chunk, with its registrations.
    pub fn region(&self) -> &Region {
        self.extent.region()
    }

    /// Copies `source` in, `offset` bytes into the entry. Does not allocate, and blocks only for
    /// device memory.
    ///
    /// # Errors
    ///
    /// The bytes do not fit in the entry, or the device refused the copy.
    pub fn copy_in(&mut self, offset: usize, source: &[u8]) -> Result<(), MemoryError> {
        check_range(offset, source.len(), self.extent.len)?;
        // SAFETY: the bytes are inside the extent, which we borrow exclusively.
        unsafe { self.region().copy_in(self.offset() + offset, source) }
    }
}

impl fmt::Debug for EntryView<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut view = f.debug_struct("EntryView");
        view.field("index", &self.index).field("address", &self.address()).finish()
    }
}
