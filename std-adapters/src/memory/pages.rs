//! Pages mapped from the kernel.

use std::os::fd::OwnedFd;
use std::ptr;

use rustix::mm::{self, Advice, MapFlags, ProtFlags};

use super::{Backing, Memory, MemoryError, MemoryKind, MemorySource, PageKind, Span};

const HUGE_PAGE: usize = 2 << 20;
const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// The size of the system's ordinary pages, in bytes.
pub fn page_size() -> usize {
    rustix::param::page_size()
}

/// Zeroed, page-aligned host memory whose pages hold nothing else.
#[derive(Clone, Copy, Debug, Default)]
pub struct HostMemory;

/// As [`HostMemory`], in 2 MiB pages. Where too few are reserved it falls back to ordinary pages,
/// and says so in a `tracing` warning and in [`Memory::page_kind`].
#[derive(Clone, Copy, Debug, Default)]
pub struct HugePages;

impl MemorySource for HostMemory {
    fn allocate(&self, len: usize, align: usize) -> Result<Memory, MemoryError> {
        map_private(len, align, page_size(), PageKind::Normal)
    }
}

impl MemorySource for HugePages {
    fn allocate(&self, len: usize, align: usize) -> Result<Memory, MemoryError> {
        map_private(len, align, HUGE_PAGE, PageKind::Huge).or_else(|refusal| {
            let memory = map_private(len, align, HUGE_PAGE, PageKind::HugeFallback)?;
            tracing::warn!(len, %refusal, "too few reserved huge pages; using ordinary pages");
            let span = memory.span();
            // SAFETY: the span is our own fresh mapping, and this advice keeps its contents.
            // A kernel without transparent huge pages refuses, which leaves ordinary ones.
            let _ = unsafe { mm::madvise(span.as_ptr().cast(), span.len(), Advice::LinuxHugepage) };
            Ok(memory)
        })
    }
}

impl Memory {
    /// Maps `len` zeroed bytes from [`HostMemory`]. Blocking.
    pub fn host(len: usize) -> Result<Self, MemoryError> {
        HostMemory.allocate(len, 1)
    }
}

/// A mapping, which is unmapped on drop.
struct Mapping {
    span: Span,
    /// Peers open a shared segment through its creator's descriptor, so that stays open.
    _file: Option<OwnedFd>,
}

impl Backing for Mapping {}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: `mmap` gave this range, and the `Memory` that was its only user is going.
        if let Err(errno) = unsafe { mm::munmap(self.span.as_ptr().cast(), self.span.len()) } {
            tracing::error!(%errno, len = self.span.len(), "munmap failed; the pages are leaked");
        }
    }
}

/// Rounds up to whole pages. An empty memory gets one too, so that it has a real address.
pub(super) fn whole_pages(len: usize, page: usize) -> Result<usize, MemoryError> {
    let rounded = len.max(1).checked_next_multiple_of(page);
    rounded.filter(|&bytes| isize::try_from(bytes).is_ok()).ok_or(MemoryError::OutOfMemory { len })
}

fn map_private(
    len: usize,
    align: usize,
    page: usize,
    pages: PageKind,
) -> Result<Memory, MemoryError> {
    if !align.is_power_of_two() {
        return Err(MemoryError::BadAlignment(align));
    }
    let (flags, kernel_align) = match pages {
        PageKind::Huge => (MapFlags::PRIVATE | MapFlags::HUGETLB | MapFlags::HUGE_2MB, HUGE_PAGE),
        PageKind::Normal | PageKind::HugeFallback => (MapFlags::PRIVATE, page_size()),
    };
    let align = align.max(page);
    let owned = whole_pages(len, page)?;
    let mapped = owned.checked_add(align - kernel_align).ok_or(MemoryError::OutOfMemory { len })?;
    // SAFETY: with no address given, the kernel picks a range that holds nothing.
    let base = unsafe { mm::mmap_anonymous(ptr::null_mut(), mapped, READ_WRITE, flags) };
    let base = base.map_err(MemoryError::os("mmap", len))?.cast::<u8>();
    let start = base.wrapping_add(base.addr().wrapping_neg() % align);
    let mapping = Mapping { span: Span::new(base, mapped, MemoryKind::Host), _file: None };
    let span = Span::new(start, owned, MemoryKind::Host);
    Ok(Memory { span, len, pages, shared: None, backing: Box::new(mapping) })
}

/// Maps a segment whose file holds `len` bytes in whole pages and cannot shrink.
pub(super) fn map_shared(
    file: OwnedFd,
    len: usize,
    name: super::SharedName,
) -> Result<Memory, MemoryError> {
    let mapped = whole_pages(len, page_size())?;
    // SAFETY: with no address given, the kernel picks a range that holds nothing.
    let base = unsafe { mm::mmap(ptr::null_mut(), mapped, READ_WRITE, MapFlags::SHARED, &file, 0) };
    let base = base.map_err(MemoryError::os("mmap", len))?.cast::<u8>();
    let span = Span::new(base, mapped, MemoryKind::Host);
    let backing = Box::new(Mapping { span, _file: Some(file) });
    Ok(Memory { span, len, pages: PageKind::Normal, shared: Some(name), backing })
}
