//! Producers write a word in a descriptor and queue it; one consumer reads the word.
//!
//! Descriptors take a cache line each. Each producer goes round an array of 4,096, and the consumer
//! tells it how far it has read. Carrying each descriptor back instead costs the consumer more than
//! the faster queues do, and boxing each gives every contender a different layout.

use std::marker::PhantomData;
use std::mem::{self, ManuallyDrop};
use std::slice;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crossbeam_utils::{Backoff, CachePadded};

use crate::harness::{Contender, Worker};

pub(crate) const DESCRIPTORS_PER_PRODUCER: usize = 4096;
/// How many descriptors a producer sends for each receipt that it asks for.
const BLOCK: usize = 256;

#[derive(Clone, Copy)]
pub(crate) struct Shape {
    pub(crate) producers: usize,
    /// How many descriptors a producer may queue in one step. It divides `BLOCK`.
    pub(crate) batch: usize,
    pub(crate) order: Order,
}

/// How a producer goes round its descriptors.
#[derive(Clone, Copy)]
pub(crate) enum Order {
    /// One after another, like the slots of a ring.
    Sequential,
    /// In no pattern that a processor could follow, like the entries of a well-used pool.
    Scattered,
}

/// How a peer's consumer polls.
#[derive(Clone, Copy)]
pub(crate) enum Pace {
    /// Without a break.
    Eager,
    /// After a pause, unless the last poll found plenty. The array
    /// queues always do, since a consumer on their producer's heels shares its cache line, and
    /// slows it severalfold.
    Paced,
}

impl Pace {
    /// Makes a consumer of `receive`, which says how many descriptors it found.
    pub(crate) fn apply<M>(
        self,
        mut receive: impl FnMut(&mut Sink<M>) -> usize + Send,
    ) -> impl FnMut(&mut Sink<M>) + Send {
        let mut found = 0;
        move |sink| {
            if matches!(self, Self::Paced) && found < 256 {
                (0..32).for_each(|_| std::hint::spin_loop());
            }
            found = receive(sink);
        }
    }
}

impl Shape {
    /// How many descriptors exist, so a queue of this size is never full.
    pub(crate) fn descriptors(self) -> usize {
        self.producers * DESCRIPTORS_PER_PRODUCER
    }
}

/// For queues that keep their links elsewhere.
#[derive(Default)]
#[repr(C, align(64))]
pub(crate) struct Descriptor {
    pub(crate) word: u64,
}

pub(crate) type Plain = &'static mut Descriptor;

/// ```text
/// | how many the producer had sent | the producer's number: 15 bits | wants a receipt |
/// ```
#[derive(Clone, Copy)]
struct Stamp(u64);

impl Stamp {
    fn new(producer: usize, sent: usize, wants_receipt: bool) -> Self {
        Self((sent as u64) << 16 | (producer as u64) << 1 | u64::from(wants_receipt))
    }

    #[inline]
    fn wants_receipt(self) -> bool {
        self.0 & 1 != 0
    }

    #[inline]
    fn producer(self) -> usize {
        usize::from(self.0 as u16 >> 1)
    }

    #[inline]
    fn sent(self) -> u64 {
        self.0 >> 16
    }
}

/// Descriptors that the consumer is done with, to be sent again.
pub(crate) struct Spares<'ring, M>(slice::Iter<'ring, ManuallyDrop<M>>);

impl<'ring, M> Spares<'ring, M> {
    /// # Safety
    ///
    /// Every earlier copy of these handles has been forgotten.
    #[inline]
    unsafe fn new(handles: &'ring [ManuallyDrop<M>]) -> Self {
        Self(handles.iter())
    }

    /// Gives up the handles in place, for a loop in C.
    #[cfg(feature = "c-peers")]
    pub(crate) fn into_raw(self) -> *const [M] {
        std::ptr::from_ref(self.0.as_slice()) as *const [M]
    }
}

impl<M> Iterator for Spares<'_, M> {
    type Item = M;

    #[inline]
    fn next(&mut self) -> Option<M> {
        // SAFETY: `new` was promised that no other copy is in use, and we come to each once.
        self.0.next().map(|handle| unsafe { std::ptr::read(&raw const **handle) })
    }
}

/// A way into a queue that keeps the order of each producer's descriptors.
pub(crate) trait Producer<M> {
    /// Writes `word` in each descriptor, and queues each on its own.
    fn send_each(&mut self, descriptors: Spares<'_, M>, word: u64);

    /// The same, in one step if the queue has a way.
    #[inline]
    fn send_batch(&mut self, descriptors: Spares<'_, M>, word: u64) {
        self.send_each(descriptors, word);
    }
}

/// Where the consumer leaves what it has read.
pub(crate) struct Sink<M> {
    sum: u64,
    shared: Arc<Shared>,
    descriptors: PhantomData<fn(M)>,
}

impl<M> Sink<M> {
    #[inline]
    pub(crate) fn accept(&mut self, word: u64, descriptor: M) {
        self.sum = self.sum.wrapping_add(word);
        mem::forget(descriptor);
        let stamp = Stamp(word);
        if stamp.wants_receipt() {
            // Ordering: Release gives back the descriptors sent before this one; pairs with the
            // Acquire load in `produce`.
            self.shared.receipts[stamp.producer()].store(stamp.sent(), Ordering::Release);
        }
    }
}

struct Shared {
    /// How many of each producer's descriptors the consumer is known to be done with.
    receipts: Box<[CachePadded<AtomicU64>]>,
    /// The words sent less the words received, added as each thread ends.
    balance: AtomicU64,
}

impl Drop for Shared {
    fn drop(&mut self) {
        assert_eq!(*self.balance.get_mut(), 0, "the queue lost, repeated or changed a descriptor");
    }
}

/// Starts the producers and the consumer. `receive` empties the queue into the sink. The
/// descriptors are few enough to leak.
pub(crate) fn start<D: Default + 'static, M: Send + 'static, P: Producer<M>>(
    contender: &mut Contender,
    shape: Shape,
    handle: impl Fn(&'static mut D) -> M,
    producer: impl Fn() -> P + Send + Sync + 'static,
    mut receive: impl FnMut(&mut Sink<M>) + Send + 'static,
) {
    const { assert!(size_of::<D>() == 64 && align_of::<D>() == 64) };
    let receipts = (0..shape.producers).map(|_| CachePadded::default()).collect();
    let shared = Arc::new(Shared { receipts, balance: AtomicU64::new(0) });
    let producer = Arc::new(producer);
    for _ in 0..shape.producers {
        let array: Vec<_> = (0..DESCRIPTORS_PER_PRODUCER).map(|_| D::default()).collect();
        let mut ring: Vec<_> =
            array.leak().iter_mut().map(&handle).map(ManuallyDrop::new).collect();
        if let Order::Scattered = shape.order {
            fastrand::Rng::with_seed(1).shuffle(&mut ring);
        }
        let (producer, shared) = (Arc::clone(&producer), Arc::clone(&shared));
        contender.thread(move |worker| produce(worker, producer(), shape.batch, &ring, &shared));
    }
    contender.thread(move |worker| {
        let mut sink = Sink { sum: 0, shared, descriptors: PhantomData };
        worker.serve(|| {
            let before = sink.sum;
            receive(&mut sink);
            sink.sum != before
        });
        sink.shared.balance.fetch_sub(sink.sum, Ordering::Relaxed);
    });
}

fn produce<M>(
    worker: Worker,
    mut producer: impl Producer<M>,
    batch: usize,
    ring: &[ManuallyDrop<M>],
    shared: &Shared,
) {
    let (me, backoff) = (worker.index(), Backoff::new());
    // It starts a round in, so that no word is 0.
    let (mut sent, mut received, mut sum) = (ring.len(), ring.len(), 0_u64);
    worker.attempt(|count| {
        let count = (BLOCK - sent % BLOCK).min((count as usize).next_multiple_of(batch));
        if sent + count > received + ring.len() {
            // Ordering: Acquire takes the descriptors back; pairs with the store in `accept`.
            received = received.max(shared.receipts[me].load(Ordering::Acquire) as usize);
            if sent + count > received + ring.len() {
                backoff.snooze();
                return 0;
            }
            backoff.reset();
        }
        let (first, rest) = ring[sent % ring.len()..][..count].split_at(batch);
        let Stamp(first_word) = Stamp::new(me, sent, sent.is_multiple_of(BLOCK));
        let Stamp(word) = Stamp::new(me, sent, false);
        // SAFETY: these were last sent a round ago. The queue keeps their order, so the receipt
        // shows that `accept` has forgotten them.
        unsafe {
            if batch == 1 {
                producer.send_each(Spares::new(first), first_word);
                producer.send_each(Spares::new(rest), word);
            } else {
                producer.send_batch(Spares::new(first), first_word);
                rest.chunks(batch).for_each(|next| producer.send_batch(Spares::new(next), word));
            }
        }
        sum = sum.wrapping_add(first_word.wrapping_mul(first.len() as u64));
        sum = sum.wrapping_add(word.wrapping_mul(rest.len() as u64));
        sent += count;
        count as u64
    });
    shared.balance.fetch_add(sum, Ordering::Relaxed);
}
