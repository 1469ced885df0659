//! A hint to the processor.

/// Starts to fetch the cache line at `address`, for writing. Any address will do.
///
/// Walking a list whose nodes another core wrote is one cache miss after another. Nodes usually
/// come from an array, so the walkers guess the addresses ahead, and a wrong guess costs little.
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
