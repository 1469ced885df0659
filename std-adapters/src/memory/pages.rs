//! Pages mapped from the kernel.
//!
//! They are mapped and unmapped through the C library, never by a raw system call. Sanitizers and
//! the registration caches of libfabric and UCX hook it to learn that an address has a new owner.

use std::ffi::c_int;
use std::os::fd::{AsRawFd, OwnedFd};
use std::{io, ptr};

use libc::{MAP_ANONYMOUS, MAP_HUGE_2MB, MAP_HUGETLB, MAP_PRIVATE, MAP_SHARED};
use rustix::io::Errno;
use rustix::mm::{self, Advice};

use super::{Backing, Memory, MemoryError, MemoryKind, MemorySource, PageKind, Span};

pub(super) const HUGE_PAGE: usize = 2 << 20;
const READ_WRITE: c_int = libc::PROT_READ | libc::PROT_WRITE;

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
            let _ =
                unsafe { mm::madvise(span.address().cast(), span.len(), Advice::LinuxHugepage) };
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
pub(super) struct Mapping {
    span: Span,
    /// Peers open a shared segment through its creator's descriptor, so that stays open.
    pub(super) file: Option<OwnedFd>,
}

impl Backing for Mapping {}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: `mmap` gave this range, and the `Memory` that was its only user is going.
        if unsafe { libc::munmap(self.span.address().cast(), self.span.len()) } != 0 {
            let errno = last_errno();
            tracing::error!(%errno, len = self.span.len(), "munmap failed; the pages are leaked");
        }
    }
}

pub(super) fn last_errno() -> Errno {
    Errno::from_io_error(&io::Error::last_os_error()).unwrap_or(Errno::IO)
}

/// Maps `len` bytes of `file`, or zeroed ones.
fn map(len: usize, flags: c_int, file: Option<&OwnedFd>) -> Result<*mut u8, Errno> {
    let (flags, file) = file.map_or((flags | MAP_ANONYMOUS, -1), |file| (flags, file.as_raw_fd()));
    // SAFETY: with no address given, the kernel picks a range that holds nothing.
    let base = unsafe { libc::mmap(ptr::null_mut(), len, READ_WRITE, flags, file, 0) };
    if base == libc::MAP_FAILED { Err(last_errno()) } else { Ok(base.cast()) }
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
        PageKind::Huge => (MAP_PRIVATE | MAP_HUGETLB | MAP_HUGE_2MB, HUGE_PAGE),
        PageKind::Normal | PageKind::HugeFallback => (MAP_PRIVATE, page_size()),
    };
    let align = align.max(page);
    let owned = whole_pages(len, page)?;
    let mapped = owned.checked_add(align - kernel_align).ok_or(MemoryError::OutOfMemory { len })?;
    let base = map(mapped, flags, None).map_err(MemoryError::os("mmap", len))?;
    let start = base.wrapping_add(base.addr().wrapping_neg() % align);
    let mapping = Mapping { span: Span::new(base, mapped, MemoryKind::Host), file: None };
    let span = Span::new(start, owned, MemoryKind::Host);
    // SAFETY: the span lies within a fresh, zeroed mapping, which only `mapping` unmaps.
    let mut memory = unsafe { Memory::with_own_backing(span, len, mapping) };
    memory.pages = pages;
    Ok(memory)
}

/// Maps a segment whose file holds `len` bytes in whole pages and cannot shrink.
pub(super) fn map_shared(
    file: OwnedFd,
    len: usize,
    name: super::SharedName,
    is_creator: bool,
) -> Result<Memory, MemoryError> {
    let mapped = whole_pages(len, page_size())?;
    let base = map(mapped, MAP_SHARED, Some(&file)).map_err(MemoryError::os("mmap", len))?;
    let span = Span::new(base, mapped, MemoryKind::Host);
    let mapping = Mapping { span, file: is_creator.then_some(file) };
    // SAFETY: only `mapping` unmaps the span. Its name marks it as shared, so it gives no slice.
    let mut memory = unsafe { Memory::with_own_backing(span, len, mapping) };
    memory.shared = Some(name);
    Ok(memory)
}
