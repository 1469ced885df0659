//! The allocators that last the whole run, and the stamps on what they give out.

use std::cell::UnsafeCell;
use std::iter;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use pinlane::buffer::{Block, Entry, Local, Pool, SharedBuffers, SlotRun, Staging};
use pinlane::progress::Direction;
use pinlane_core::bitmap::{IdPool, Inline, OwnedId, words_for};
use pinlane_core::freelist::{self, Freelist, Slot};
use pinlane_core::queue::{Node, Queue};

use crate::ledger::{Event, Receipt};

/// Few enough that each allocator often runs out.
const CAPACITY: usize = 130;
pub(crate) const SLOTS: usize = 64;
pub(crate) const SLOT_SIZE: usize = 64;
/// The stamp of something that nobody owns.
const FREE: u64 = 0;

type IdWords = Inline<{ words_for(CAPACITY) }>;

/// Bytes that belong to whoever holds the id of the same number.
struct Guarded(UnsafeCell<[u8; 8]>);

// SAFETY: an id has one holder at a time, which is what this run puts to the test.
unsafe impl Sync for Guarded {}

static GUARDED: [Guarded; CAPACITY] = [const { Guarded(UnsafeCell::new([0; 8])) }; CAPACITY];
pub(crate) static IDS: IdPool<IdWords> = IdPool::inline::<CAPACITY>();
pub(crate) static LIST: Freelist<[u8; 8], CAPACITY> =
    Freelist::new([const { freelist::Node::new([0; 8]) }; CAPACITY]);

pub(crate) enum Item {
    Entry(Entry),
    /// Of a pool that lasts one round, and so often closes while this is out.
    Orphan(Entry<Local, Receipt>),
    Block(Block),
    Run(SlotRun),
    Id(OwnedId<'static, IdWords>),
    Slot(Slot<'static, [u8; 8], CAPACITY>),
}

impl Item {
    fn bytes(&mut self) -> &mut [u8] {
        match self {
            Self::Entry(entry) => entry,
            Self::Orphan(entry) => entry,
            Self::Block(block) => block,
            Self::Run(run) => run,
            // SAFETY: we hold the id, and are borrowed exclusively.
            Self::Id(id) => unsafe { &mut *GUARDED[id.id().get() as usize].0.get() },
            Self::Slot(slot) => &mut **slot,
        }
    }

    /// Replaces the stamp at the start of each cache line, so that no overlap escapes.
    fn restamp(&mut self, old: u64, new: u64) {
        for line in self.bytes().chunks_mut(64).filter_map(<[u8]>::first_chunk_mut) {
            assert_eq!(u64::from_le_bytes(*line), old, "it has another owner");
            *line = new.to_le_bytes();
        }
    }
}

/// An item that bears its owner's stamp.
pub(crate) struct Held {
    item: Option<Item>,
    stamp: u64,
}

impl Held {
    pub(crate) fn new(mut item: Item, stamp: u64) -> Self {
        item.restamp(FREE, stamp);
        Self { item: Some(item), stamp }
    }

    pub(crate) fn pass_to(&mut self, stamp: u64) {
        self.item.iter_mut().for_each(|item| item.restamp(self.stamp, stamp));
        self.stamp = stamp;
    }

    pub(crate) fn release(mut self) -> Item {
        self.pass_to(FREE);
        self.item.take().unwrap()
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.pass_to(FREE);
    }
}

/// Carries an item to whichever thread drains the queue next.
pub(crate) struct Parcel {
    pub(crate) sender: usize,
    pub(crate) number: u64,
    pub(crate) held: Held,
}

pub(crate) struct Stores {
    /// The second has implicit caches.
    pub(crate) pools: [Pool; 2],
    pub(crate) staging: Staging,
    pub(crate) shared: SharedBuffers,
    pub(crate) post: Queue<Box<Node<Parcel>>>,
    /// For each worker, how many parcels it has sent, and how many of them have been drained.
    pub(crate) parcels: Vec<[AtomicU64; 2]>,
}

impl Stores {
    pub(crate) fn new() -> Self {
        let pool = |implicit| {
            let builder = Pool::builder(128).initial(0).growth_step(7).max_entries(CAPACITY);
            builder.magazine_size(4).implicit_cache(implicit).build().unwrap()
        };
        let cores = std::thread::available_parallelism().unwrap().get();
        let shared = SharedBuffers::builder().channels(1).slots(SLOTS).slot_size(SLOT_SIZE);
        Self {
            pools: [false, true].map(pool),
            staging: Staging::builder().segment_size(64 << 10).max_bytes(1 << 20).build().unwrap(),
            shared: shared.build().unwrap(),
            post: Queue::new(),
            parcels: iter::repeat_with(Default::default).take(2 * cores.max(4)).collect(),
        }
    }

    /// Empties the queue, unless another thread is doing so, and checks each sender's order.
    pub(crate) fn drain(&self, mut receive: impl FnMut(Held)) {
        let Some(mut consumer) = self.post.consumer() else { return };
        for Parcel { sender, number, held } in consumer.drain().map(|node| node.into_inner()) {
            assert_eq!(self.parcels[sender][1].fetch_add(1, Relaxed), number);
            Event::Parcel.note();
            receive(held);
        }
    }

    pub(crate) fn assert_all_returned(self) {
        self.drain(drop);
        pinlane::buffer::flush_implicit_caches();
        assert!(self.parcels.iter().all(|[sent, got]| sent.load(Relaxed) == got.load(Relaxed)));
        for pool in &self.pools {
            let all: Vec<_> = iter::from_fn(|| pool.try_take()).take(CAPACITY + 1).collect();
            assert_eq!(all.len(), pool.capacity());
        }
        assert_eq!((IDS.available(), LIST.pop_all().len()), (CAPACITY, CAPACITY));
        assert!(self.shared.take(0, Direction::Send, SLOTS * SLOT_SIZE).is_ok());
        self.staging.trim();
        let left = self.staging.stats();
        assert_eq!((left.live_bytes, left.reserved_bytes), (0, 0));
    }
}
