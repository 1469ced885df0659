//! Registered ranges, and random requests for parts of them.

use std::ptr;

use rustix::mm::{self, MapFlags, ProtFlags};

/// One range, as `c/ucx_cache.c` reads it too.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Extent {
    pub(crate) start: *mut u8,
    pub(crate) len: usize,
}

/// How long the ranges are.
#[derive(Clone, Copy)]
pub(crate) enum Sizes {
    /// 64 KiB, from the start of a page.
    Equal,
    /// From 256 bytes to 4 MiB, evenly on a log scale, from any multiple of 16.
    Mixed,
}

/// Ranges a page or more apart, in address space that is never touched.
pub(crate) struct Ranges {
    pub(crate) extents: Vec<Extent>,
    mapping: Extent,
}

// SAFETY: nothing follows the pointers.
unsafe impl Send for Ranges {}
// SAFETY: as for `Send`.
unsafe impl Sync for Ranges {}

impl Ranges {
    pub(crate) fn new(count: usize, sizes: Sizes) -> Self {
        let (mut random, mut end) = (fastrand::Rng::with_seed(1), 0);
        let mut place = |_| {
            let (skipped, len) = match sizes {
                Sizes::Equal => (0, 64 << 10),
                Sizes::Mixed => {
                    (16 * random.usize(..256), (8.0 + 14.0 * random.f64()).exp2() as usize)
                }
            };
            let offset = end + skipped;
            end = usize::next_multiple_of(offset + len, 4096) + 4096;
            (offset, len)
        };
        let places: Vec<_> = (0..count).map(&mut place).collect();
        let flags = MapFlags::PRIVATE | MapFlags::NORESERVE;
        // SAFETY: the kernel chooses the address.
        let start = unsafe { mm::mmap_anonymous(ptr::null_mut(), end, ProtFlags::READ, flags) };
        let start = start.expect("there is address space").cast::<u8>();
        let extent = |(offset, len)| Extent { start: start.wrapping_add(offset), len };
        Self {
            extents: places.into_iter().map(extent).collect(),
            mapping: Extent { start, len: end },
        }
    }

    /// A random part of a random range. `c/ucx_cache.c` draws the same sequence.
    #[inline(always)]
    pub(crate) fn request(&self, state: &mut u64) -> Extent {
        *state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        let below = |bits: u64, limit: usize| (((bits & 0xF_FFFF) * limit as u64) >> 20) as usize;
        let whole = self.extents[below(*state >> 44, self.extents.len())];
        let offset = below(*state >> 24, whole.len);
        Extent {
            start: whole.start.wrapping_add(offset),
            len: 1 + below(*state >> 4, whole.len - offset),
        }
    }
}

impl Drop for Ranges {
    fn drop(&mut self) {
        // SAFETY: the mapping is ours, and holds nothing.
        let _ = unsafe { mm::munmap(self.mapping.start.cast(), self.mapping.len) };
    }
}
