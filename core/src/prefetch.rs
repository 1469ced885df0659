//! Hints to the processor.
//!
//! Walking a list whose nodes another core wrote is one cache miss after another. Nodes often come
//! from an array, so the walkers guess the addresses ahead, and a wrong guess costs little.

/// Starts to fetch the cache line at `address`, for writing. Any address will do.
#[inline(always)]
pub fn to_write(address: usize) {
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

/// Fetches ahead of a walk, for writing, for as long as its steps are all of one length.
#[derive(Default)]
pub(crate) struct Scout {
    last: usize,
    stride: usize,
    /// How many steps beyond `last` have been fetched.
    lead: usize,
}

impl Scout {
    /// Enough misses in flight to hide the latency of one.
    const LEAD: usize = 16;

    /// Notes that the walk has come to `address`.
    #[inline(always)]
    pub(crate) fn visit(&mut self, address: usize) {
        let stride = address.wrapping_sub(self.last);
        if stride != self.stride {
            self.lead = 0;
        } else if self.lead >= Self::LEAD {
            to_write(address.wrapping_add(stride.wrapping_mul(Self::LEAD)));
        } else {
            // A few at a time, since the walk may be short.
            let lead = Self::LEAD.min(self.lead + 4);
            for step in self.lead.max(1)..=lead {
                to_write(address.wrapping_add(stride.wrapping_mul(step)));
            }
            self.lead = lead;
        }
        (self.last, self.stride) = (address, stride);
    }
}
