//! `freelist/`: the work of `pool/`, with no per-thread cache. `pinlane` is the registered pool,
//! and `pinlane-core` the bare stack under it.

use std::sync::Once;

use heapless::pool::object::{Object, ObjectBlock};
use pinlane_core::freelist::{Freelist, Node, Slot};

use self::statics::HeaplessPool;
use super::pool;
use crate::harness::{Case, OURS, Suite, cpus};
use crate::workloads::entries::{self, ENTRIES, ENTRY_BYTES, Shape, Singles, write_word};

pub(super) fn run(suite: &mut Suite<'_>) {
    suite.case("freelist/1-thread", |case| enter(case, 1));
    for threads in cpus::thread_counts() {
        suite.case(&format!("freelist/{threads}-threads"), |case| enter(case, threads));
    }
}

fn enter(case: &mut Case<'_>, threads: usize) {
    let shape = Shape::Cycle { threads };
    pool::plain(case, OURS, shape, false);
    case.enter("pinlane-core", |contender| entries::start(contender, shape, || &CORE_LIST));
    case.enter("heapless", |contender| {
        static STOCKED: Once = Once::new();
        STOCKED.call_once(|| {
            let block = || Box::leak(Box::new(ObjectBlock::new([0; ENTRY_BYTES])));
            (0..ENTRIES).for_each(|_| HeaplessPool.manage(block()));
        });
        entries::start(contender, shape, || HeaplessPool);
    });
    pool::mutex_list(case, shape);
    #[cfg(feature = "c-peers")]
    crate::c_peers::freelists(case, shape);
}

/// The bare stack, in static storage as heapless's is.
static CORE_LIST: CoreList = Freelist::new([const { Node::new([0; ENTRY_BYTES]) }; CORE_NODES]);
const CORE_NODES: usize = 1024;
type CoreList = Freelist<[u8; ENTRY_BYTES], CORE_NODES>;

impl Singles for &'static CoreList {
    type Entry = Slot<'static, [u8; ENTRY_BYTES], CORE_NODES>;

    #[inline]
    fn take(&mut self, word: u64) -> Self::Entry {
        let mut entry = self.pop().expect("a free entry");
        write_word(&mut *entry, word);
        entry
    }

    #[inline]
    fn put(&mut self, entry: Self::Entry) {
        drop(entry);
    }
}

#[allow(unreachable_pub, reason = "the macro writes `pub`")]
mod statics {
    heapless::object_pool!(HeaplessPool: [u8; super::ENTRY_BYTES]);
}

impl Singles for HeaplessPool {
    type Entry = Object<Self>;

    #[inline]
    fn take(&mut self, word: u64) -> Self::Entry {
        let mut entry = self.request().expect("a free entry");
        write_word(&mut *entry, word);
        entry
    }

    #[inline]
    fn put(&mut self, entry: Self::Entry) {
        drop(entry);
    }
}
