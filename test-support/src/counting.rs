//! An allocator that counts.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering};

static EVERYWHERE: AtomicUsize = AtomicUsize::new(0);
thread_local!(static HERE: Cell<usize> = const { Cell::new(0) });
thread_local!(static BYTES_HERE: Cell<isize> = const { Cell::new(0) });

/// The system allocator, counting. Install it with `#[global_allocator]`.
#[derive(Debug)]
pub struct Counting;

impl Counting {
    /// The allocations of this thread so far.
    pub fn on_this_thread() -> usize {
        HERE.get()
    }

    /// The bytes that this thread has allocated, less those that it has freed.
    pub fn bytes_on_this_thread() -> isize {
        BYTES_HERE.get()
    }

    /// The allocations of the whole process so far, which other tests must not share.
    pub fn on_every_thread() -> usize {
        EVERYWHERE.load(Ordering::Relaxed)
    }
}

// SAFETY: the system allocator does the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        HERE.set(HERE.get() + 1);
        BYTES_HERE.set(BYTES_HERE.get().wrapping_add_unsigned(layout.size()));
        EVERYWHERE.fetch_add(1, Ordering::Relaxed);
        // SAFETY: our caller upholds the same contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        BYTES_HERE.set(BYTES_HERE.get().wrapping_sub_unsigned(layout.size()));
        // SAFETY: our caller upholds the same contract.
        unsafe { System.dealloc(block, layout) }
    }
}
