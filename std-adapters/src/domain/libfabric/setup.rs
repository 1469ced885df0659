//! Notices a fork that came while another thread was opening or closing something.
//!
//! libfabric takes process-wide locks for that, and so do we. A child that inherits one of them
//! held can never open anything, and is told so instead of hanging.

use std::process;

use pinlane_core::sync::{AtomicU64, Ordering};

use super::error::unavailable;
use crate::domain::DomainError;

/// A process id in the high half, and in the low half how many `Setup`s that process has.
static UNDER_WAY: AtomicU64 = AtomicU64::new(0);

/// Lives for as long as its thread may hold a process-wide lock.
#[derive(Debug)]
pub(crate) struct Setup(());

impl Setup {
    /// Fails for good in the child of a fork that came while there was one.
    pub(crate) fn begin() -> Result<Self, DomainError> {
        let us = u64::from(process::id());
        let one_more = |word: u64| {
            let (owner, count) = (word >> u32::BITS, word & u64::from(u32::MAX));
            (owner == us || count == 0).then_some(us << u32::BITS | (count + 1))
        };
        // Ordering: no other thread relies on this. A fork copies each thread's writes in the order
        // of its instructions, and the compiler moves none across a call into libfabric.
        match UNDER_WAY.fetch_update(Ordering::Relaxed, Ordering::Relaxed, one_more) {
            Ok(_) => Ok(Self(())),
            Err(_) => Err(unavailable(
                "this process came from a fork while another thread was opening or closing \
                 libfabric, whose locks it has inherited; fork earlier, or exec",
            )),
        }
    }
}

impl Drop for Setup {
    fn drop(&mut self) {
        UNDER_WAY.fetch_sub(1, Ordering::Relaxed);
    }
}
