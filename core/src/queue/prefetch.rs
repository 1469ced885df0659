//! Hints to the processor.
//!
//! Walking a list whose nodes another core wrote is one cache miss after another. Nodes often come
//! from an array, so the queue guesses the addresses ahead, and a wrong guess costs little.

/// Starts to fetch the cache line at `address`, for writing. Any address will do.
#[inline(always)]
pub(super) fn prefetch(address: usize) {
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    // SAFETY: a prefetch never faults, and changes nothing that a program can observe.
    unsafe {
        core::arch::asm!("prefetchw [{}]", in(reg) address, options(nomem, nostack, preserves_flags));
    }
    #[cfg(all(target_arch = "aarch64", not(miri)))]
    // SAFETY: as above.
    unsafe {
        core::arch::asm!(
            "prfm pstl1keep, [{}]",
            in(reg) address,
            options(nomem, nostack, preserves_flags),
        );
    }
    let _ = address;
}

/// As [`prefetch`], for reading.
#[inline(always)]
pub(super) fn prefetch_to_read(address: usize) {
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    // SAFETY: as in `prefetch`.
    unsafe {
        core::arch::asm!("prefetcht0 [{}]", in(reg) address, options(nomem, nostack, preserves_flags));
    }
    #[cfg(all(target_arch = "aarch64", not(miri)))]
    // SAFETY: as in `prefetch`.
    unsafe {
        core::arch::asm!(
            "prfm pldl1keep, [{}]",
            in(reg) address,
            options(nomem, nostack, preserves_flags),
        );
    }
    let _ = address;
}
