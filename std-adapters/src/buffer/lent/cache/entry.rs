//! One registration in the cache, and the clock by which the least recently used is known.

use std::cell::Cell;
use std::sync::Arc;

use pinlane_core::ranges::{Hold, Rights, Stamp};
use pinlane_core::sync::{AtomicU64, Ordering};

use super::watched::Watch;
use crate::buffer::Region;
use crate::buffer::lent::leaks::Tracked;
use crate::domain::{Accelerator, Access, BufferId};
use crate::memory::{MemoryKind, Span};

/// Boxed in the index, so that the nodes, which are all that a hit reads, lie on few pages.
pub(super) struct Entry {
    pub(super) region: Tracked,
    /// For device memory: who knows its allocation, and which that was, if it was just one.
    pub(super) allocation: Option<(Arc<Accelerator>, Option<BufferId>)>,
    pub(super) _watch: Option<Watch>,
}

impl Entry {
    /// Whether the device memory at `span` is still what was registered. It asks the driver.
    pub(super) fn is_current(&self, span: Span) -> bool {
        self.region.kind() == span.kind()
            && match &self.allocation {
                Some((device, id @ Some(_))) => device.buffer_id(span.address()) == Ok(*id),
                // Such an entry is never idle, and the memory stays while it has a view.
                _ => true,
            }
    }
}

/// The rights that an entry needs. Host and device memory have a bit each, so that neither ever
/// serves the other.
#[inline]
pub(super) fn rights(span: Span, access: Access) -> Rights {
    let place = if span.kind() == MemoryKind::Host { 1 << 16 } else { 1 << 17 };
    Rights(place | u32::from(access.bits()))
}

/// A view's hold on its entry, which counts as used when the view goes.
#[derive(Clone)]
pub(in crate::buffer::lent) struct HeldEntry(pub(super) Hold<Box<Entry>>);

impl HeldEntry {
    #[inline]
    pub(in crate::buffer::lent) fn region(&self) -> &Region {
        &self.0.region
    }
}

impl Drop for HeldEntry {
    #[inline]
    fn drop(&mut self) {
        self.0.touch(now());
    }
}

/// A stamp's high bits count the process's misses and evictions, and its low bits the uses on one
/// thread. So hits write nothing shared, and only the uses of different threads between the same
/// two misses are out of order.
static EPOCH: AtomicU64 = AtomicU64::new(0);
const TICKS_PER_EPOCH: u64 = 1 << 24;

#[inline]
fn now() -> Stamp {
    thread_local!(static TICKS: Cell<u64> = const { Cell::new(0) });
    let ticks = (TICKS.get() + 1) % TICKS_PER_EPOCH;
    TICKS.set(ticks);
    Stamp(EPOCH.load(Ordering::Relaxed) | ticks)
}

/// A stamp that is later than every use so far.
pub(super) fn next_epoch() -> Stamp {
    Stamp(EPOCH.fetch_add(TICKS_PER_EPOCH, Ordering::Relaxed).wrapping_add(TICKS_PER_EPOCH))
}
