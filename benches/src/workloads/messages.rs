//! Producers write a word in a descriptor and queue it; one consumer reads the word.
//!
//! Descriptors take a cache line each and are made in advance, as a pool's would be. Each producer
//! has 4,096 of its own, which go back to it in trays.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::vec::Drain;

use crossbeam_utils::{Backoff, CachePadded};

use super::trays::{TRAY, Trays, tray};
use crate::harness::{Contender, Worker};

const TRAYS_PER_PRODUCER: usize = 16;
/// A word is a multiple of this, plus the number of the producer that wrote it.
const STAMP_STEP: u64 = 1 << 16;

#[derive(Clone, Copy)]
pub(crate) struct Shape {
    pub(crate) producers: usize,
    /// How many descriptors a producer may queue in one step.
    pub(crate) batch: usize,
}

impl Shape {
    /// How many descriptors exist, so a queue of this size is never full.
    pub(crate) fn descriptors(self) -> usize {
        self.producers * TRAYS_PER_PRODUCER * TRAY
    }
}

/// For queues that keep their links elsewhere.
#[derive(Default)]
#[repr(C, align(64))]
pub(crate) struct Descriptor {
    pub(crate) word: u64,
}

pub(crate) trait Producer<M> {
    /// Writes `word` in each descriptor, and queues each on its own.
    fn send_each(&mut self, descriptors: Drain<'_, M>, word: u64);

    /// The same, in one step if the queue has a way.
    #[inline]
    fn send_batch(&mut self, descriptors: Drain<'_, M>, word: u64) {
        self.send_each(descriptors, word);
    }
}

/// Where the consumer leaves what it has read.
pub(crate) struct Sink<M> {
    /// A tray for each producer, clear of whatever else the heap puts beside them.
    held: Box<[CachePadded<Vec<M>>]>,
    sum: u64,
    shared: Arc<Shared<M>>,
}

impl<M> Sink<M> {
    #[inline]
    pub(crate) fn accept(&mut self, word: u64, descriptor: M) {
        self.sum = self.sum.wrapping_add(word);
        let producer = (word % STAMP_STEP) as usize;
        let held = &mut self.held[producer];
        held.push(descriptor);
        if held.len() == TRAY {
            let trays = &self.shared.trays[producer];
            // The spare tray is there, or the producer is just now putting it back.
            let backoff = Backoff::new();
            while !trays.empty.exchange(held, &trays.full, &backoff) {}
        }
    }
}

struct Shared<M> {
    trays: Box<[Trays<M>]>,
    /// The words sent less the words received, added as each thread ends.
    balance: AtomicU64,
}

impl<M> Drop for Shared<M> {
    fn drop(&mut self) {
        assert_eq!(*self.balance.get_mut(), 0, "the queue lost, repeated or changed a descriptor");
    }
}

/// Starts the producers and the consumer. `receive` empties the queue into the sink.
pub(crate) fn start<M: Send + 'static, P: Producer<M>>(
    contender: &mut Contender,
    shape: Shape,
    descriptor: impl Fn() -> M,
    producer: impl Fn() -> P + Send + Sync + 'static,
    mut receive: impl FnMut(&mut Sink<M>) + Send + 'static,
) {
    let stocked = |_| {
        // One spare, and room for the trays that the producer and the consumer start with.
        let trays = Trays::new(1, TRAYS_PER_PRODUCER + 2);
        for _ in 0..TRAYS_PER_PRODUCER {
            trays.full.put((0..TRAY).map(|_| descriptor()).collect());
        }
        trays
    };
    let trays = (0..shape.producers).map(stocked).collect();
    let shared = Arc::new(Shared { trays, balance: AtomicU64::new(0) });
    let for_producers = Arc::clone(&shared);

    contender.threads(shape.producers, move |worker| {
        produce(worker, producer(), shape.batch, &for_producers);
    });
    contender.thread(move |worker| {
        let mut sink =
            Sink { held: (0..shape.producers).map(|_| tray().into()).collect(), sum: 0, shared };
        worker.serve(|| {
            let before = sink.sum;
            receive(&mut sink);
            sink.sum != before
        });
        sink.shared.balance.fetch_sub(sink.sum, Ordering::Relaxed);
    });
}

fn produce<M>(worker: Worker, mut producer: impl Producer<M>, batch: usize, shared: &Shared<M>) {
    let (mut held, backoff, trays) = (tray(), Backoff::new(), &shared.trays[worker.index()]);
    let (mut word, mut sum) = (worker.index() as u64, 0_u64);
    worker.attempt(|count| {
        let count = held.len().min((count as usize).next_multiple_of(batch));
        let keep = held.len() - count;
        word += STAMP_STEP;
        if count == 0 {
            trays.full.exchange(&mut held, &trays.empty, &backoff);
        } else if batch == 1 {
            producer.send_each(held.drain(keep..), word);
        } else {
            while held.len() > keep {
                producer.send_batch(held.drain(held.len() - batch..), word);
            }
        }
        sum = sum.wrapping_add(word.wrapping_mul(count as u64));
        count as u64
    });
    shared.balance.fetch_add(sum, Ordering::Relaxed);
}
