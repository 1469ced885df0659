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

// Weak references, which are null unless the sanitizer is linked in, so that one build works with
// and without it. Stable Rust has no other way to say that, and `dlsym` cannot see the symbols.
#[cfg(feature = "poison")]
std::arch::global_asm!(
    ".weak __asan_poison_memory_region, __asan_unpoison_memory_region, pinlane_asan_calls",
    ".pushsection .data.rel.ro.pinlane_asan_calls, \"aw\"",
    ".balign 8",
    "pinlane_asan_calls:",
    ".dc.a __asan_poison_memory_region, __asan_unpoison_memory_region",
    ".popsection",
);

/// Marks host memory that the caller owns.
#[cfg(feature = "poison")]
pub(super) fn mark(mark: Mark, start: *mut u8, len: usize) {
    type Call = Option<unsafe extern "C" fn(*mut u8, usize)>;

    unsafe extern "C" {
        safe static pinlane_asan_calls: [Call; 2];
    }

    let [forbid, allow] = pinlane_asan_calls;
    let call = match mark {
        Mark::Forbidden => forbid,
        Mark::Allowed => allow,
    };
    if let Some(call) = call {
        // SAFETY: `asan_interface.h` declares both with this signature, and they write only the
        // sanitizer's own shadow of the range.
        unsafe { call(start, len) };
    }
}
