//! `pool/`: take a 256-byte entry, write a word in it, and return it.

use std::alloc::{GlobalAlloc, Layout};
use std::ptr::NonNull;
use std::sync::Arc;

use crossbeam_queue::ArrayQueue;
use mimalloc::MiMalloc;
use pinlane::buffer::{Cache, Entry, Pool, PoolBuilder};
use pinlane::domain::Host;

use crate::baselines::{Mutex, Node, Stock};
use crate::harness::{Case, OURS, Suite, cpus};
use crate::workloads::entries::{self, ENTRIES, ENTRY_BYTES, Loops, Shape, Singles, write_word};

pub(super) fn run(suite: &mut Suite<'_>) {
    let one_thread = Shape::Cycle { threads: 1 };
    suite.case("pool/1-thread", |case| cached(case, one_thread));
    for threads in cpus::thread_counts() {
        let name = format!("pool/{threads}-threads");
        suite.case(&name, |case| cached(case, Shape::Cycle { threads }));
    }
    suite.case("pool/cross-thread", |case| cached(case, Shape::CrossThread));
    suite.case("pool/bulk-64", |case| cached(case, Shape::Bulk));
    suite.case("pool/plain-drop", |case| plain_drop(case, one_thread));
    suite.case("pool/plain-cross-thread", |case| plain_drop(case, Shape::CrossThread));
    #[cfg(feature = "c-peers")]
    suite.case("pool/from-c", |case| crate::c_peers::from_c(case, one_thread));
    for entries in [ENTRIES, 10 * ENTRIES, 100 * ENTRIES] {
        let name = format!("growth/entries-{entries}");
        suite.case(&name, |case| cached(case, Shape::Sweep { entries }));
    }
}

/// Each thread has a cache, and returns entries to it.
fn cached(case: &mut Case<'_>, shape: Shape) {
    case.enter(OURS, |contender| {
        let pool = registered(shape.entries()).build().expect("a valid pool");
        match shape {
            Shape::Bulk => entries::start(contender, shape, move || InBulk(pool.cache())),
            _ => entries::start(contender, shape, move || pool.cache()),
        }
    });
    rust_peers(case, shape);
    #[cfg(feature = "c-peers")]
    crate::c_peers::pools(case, shape);
}

/// Plain `take` and `drop`, with the implicit thread-local cache and without.
fn plain_drop(case: &mut Case<'_>, shape: Shape) {
    for (name, implicit_cache) in [(OURS, true), ("pinlane-no-cache", false)] {
        plain(case, name, shape, implicit_cache);
    }
    rust_peers(case, shape);
}

pub(super) fn plain(case: &mut Case<'_>, name: &'static str, shape: Shape, implicit_cache: bool) {
    case.enter(name, |contender| {
        let builder = registered(shape.entries()).implicit_cache(implicit_cache);
        let pool = builder.build().expect("a valid pool");
        entries::start(contender, shape, move || pool.clone());
    });
}

pub(super) fn registered(entries: usize) -> PoolBuilder {
    Pool::builder(ENTRY_BYTES).initial(entries).domain(Host::plain())
}

impl Singles for Cache {
    type Entry = Entry;

    #[inline(always)]
    fn take(&mut self, word: u64) -> Entry {
        let mut entry = Self::take(self).expect("a free entry");
        write_word(&mut entry, word);
        entry
    }

    #[inline]
    fn put(&mut self, entry: Entry) {
        Self::put(self, entry);
    }
}

impl Singles for Pool {
    type Entry = Entry;

    #[inline(always)]
    fn take(&mut self, word: u64) -> Entry {
        let mut entry = Self::take(self).expect("a free entry");
        write_word(&mut entry, word);
        entry
    }

    #[inline]
    fn put(&mut self, entry: Entry) {
        drop(entry);
    }
}

struct InBulk(Cache);

impl Loops for InBulk {
    type Entry = Entry;

    fn cycle(&mut self, count: u64) {
        self.0.cycle(count);
    }

    #[inline]
    fn fill(&mut self, held: &mut Vec<Entry>, count: usize) {
        let first = held.len();
        self.0.take_many(count, held).expect("free entries");
        held[first..].iter_mut().zip(0..).for_each(|(entry, word)| write_word(entry, word));
    }

    #[inline]
    fn drain(&mut self, held: &mut Vec<Entry>) {
        self.0.put_many(held.drain(..));
    }
}

fn rust_peers(case: &mut Case<'_>, shape: Shape) {
    case.enter("mimalloc", |contender| entries::start(contender, shape, || Mimalloc));
    case.enter("ArrayQueue", |contender| {
        let queue = Arc::new(ArrayQueue::new(shape.entries()));
        while queue.push(Box::new(Payload([0; ENTRY_BYTES]))).is_ok() {}
        entries::start(contender, shape, move || Arc::clone(&queue));
    });
    mutex_list(case, shape);
}

pub(super) fn mutex_list(case: &mut Case<'_>, shape: Shape) {
    case.enter("mutex", |contender| {
        let list = (0..shape.entries()).map(|_| [0; ENTRY_BYTES]).collect();
        let list = Arc::new(Mutex::new(list));
        entries::start(contender, shape, move || Arc::clone(&list));
    });
}

pub(super) struct Mimalloc;

/// Owns one allocation of `MI_LAYOUT`.
pub(super) struct MiEntry(NonNull<u64>);

/// Its size and alignment take mimalloc's fastest path, for small blocks.
const MI_LAYOUT: Layout = Layout::new::<[u64; ENTRY_BYTES / 8]>();

// SAFETY: mimalloc lets any thread free a block.
unsafe impl Send for MiEntry {}

impl Drop for MiEntry {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: `take` allocated this with the same layout, and this handle is its only owner.
        unsafe { MiMalloc.dealloc(self.0.as_ptr().cast(), MI_LAYOUT) };
    }
}

impl Singles for Mimalloc {
    type Entry = MiEntry;

    #[inline(always)]
    fn take(&mut self, word: u64) -> MiEntry {
        // SAFETY: the layout is not empty.
        let block = NonNull::new(unsafe { MiMalloc.alloc(MI_LAYOUT) }).expect("memory").cast();
        // SAFETY: the block is new, and its layout begins with a `u64`.
        unsafe { block.write(word) };
        MiEntry(block)
    }

    #[inline]
    fn put(&mut self, entry: MiEntry) {
        drop(entry);
    }
}

#[repr(align(64))]
pub(crate) struct Payload([u8; ENTRY_BYTES]);

impl Singles for Arc<ArrayQueue<Box<Payload>>> {
    type Entry = Box<Payload>;

    #[inline(always)]
    fn take(&mut self, word: u64) -> Self::Entry {
        let mut entry = self.pop().expect("a free entry");
        write_word(&mut entry.0, word);
        entry
    }

    #[inline]
    fn put(&mut self, entry: Self::Entry) {
        assert!(self.push(entry).is_ok(), "the queue has room for every entry");
    }
}

impl Singles for Arc<Mutex<Stock<[u8; ENTRY_BYTES]>>> {
    type Entry = Box<Node<[u8; ENTRY_BYTES]>>;

    #[inline(always)]
    fn take(&mut self, word: u64) -> Self::Entry {
        let mut entry = self.lock().pop().expect("a free entry");
        write_word(&mut entry.value, word);
        entry
    }

    #[inline]
    fn put(&mut self, entry: Self::Entry) {
        self.lock().push(entry);
    }
}
