//! Tells AddressSanitizer which bytes of a chunk have an owner, under the `poison` feature.
//!
//! Without the feature this compiles to nothing. Without the sanitizer it only widens the gaps
//! between entries. It never changes a byte.

/// The sanitizer keeps one state for this many bytes, so two entries must not share them.
pub(super) const GRANULE: usize = 8;

pub(super) const ENABLED: bool = cfg!(feature = "poison");

/// The least gap after each entry.
pub(super) const RED_ZONE: usize = if ENABLED { 32 } else { 0 };

#[derive(Clone, Copy)]
pub(super) enum Mark {
    Forbidden,
    Allowed,
}

#[cfg(not(feature = "poison"))]
#[inline(always)]
pub(super) fn mark(_: Mark, _start: *mut u8, _len: usize) {}

/// Marks host memory that the caller owns.
#[cfg(feature = "poison")]
pub(super) fn mark(mark: Mark, start: *mut u8, len: usize) {
    use std::ffi::CStr;
    use std::sync::LazyLock;

    use libloading::os::unix::Library;

    type Call = unsafe extern "C" fn(*mut u8, usize);

    // Found at run time, so that one build links with and without the sanitizer.
    static CALLS: LazyLock<Option<[Call; 2]>> = LazyLock::new(|| {
        let program = Library::this();
        // SAFETY: `asan_interface.h` declares both with this signature, and the sanitizer's
        // runtime is never unloaded.
        let find = |name: &CStr| Some(*unsafe { program.get(name.to_bytes_with_nul()) }.ok()?);
        Some([find(c"__asan_poison_memory_region")?, find(c"__asan_unpoison_memory_region")?])
    });

    if let Some([forbid, allow]) = *CALLS {
        let call = match mark {
            Mark::Forbidden => forbid,
            Mark::Allowed => allow,
        };
        // SAFETY: it writes only the sanitizer's own shadow of the range.
        unsafe { call(start, len) };
    }
}
