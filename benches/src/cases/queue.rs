//! `queue/`: producers write a word in a descriptor and queue it; one consumer reads the word.

use std::cell::RefCell;
use std::convert::identity;
use std::ptr::{self, NonNull};
use std::sync::{Arc, OnceLock};
use std::{iter, mem};

use cordyceps::mpsc_queue::{Links, MpscQueue};
use crossbeam_queue::ArrayQueue;
use pinlane_core::prefetch;
use pinlane_core::queue::{self, Cursor, Queue, Ring};

use crate::baselines::{List, Mutex, Node};
use crate::harness::{Case, Contender, OURS, Suite, cpus};
use crate::workloads::messages::{
    self, DESCRIPTORS_PER_PRODUCER as PER_PRODUCER, Descriptor, Order, Pace, Plain, Producer,
    Shape, Spares,
};

pub(super) fn run(suite: &mut Suite<'_>) {
    let usual = Shape { producers: 1, batch: 1, order: Order::Sequential };
    for producers in cpus::thread_counts().into_iter().map(|threads| threads - 1) {
        let plural = if producers == 1 { "" } else { "s" };
        let name = format!("queue/{producers}-producer{plural}");
        suite.case(&name, |case| enter(case, Shape { producers, ..usual }));
    }
    suite.case("queue/batch-32", |case| enter(case, Shape { batch: 32, ..usual }));
    let scattered = Shape { order: Order::Scattered, ..usual };
    suite.case("queue/scattered", |case| enter(case, scattered));
    suite.case("queue/scattered-batches", |case| enter(case, Shape { batch: 32, ..scattered }));
}

fn enter(case: &mut Case<'_>, shape: Shape) {
    case.enter(OURS, |contender| ring(contender, shape, Pace::Eager));
    case.enter("pinlane-paced", |contender| ring(contender, shape, Pace::Paced));
    case.enter("pinlane-intrusive", |contender| intrusive(contender, shape));
    case.enter("ArrayQueue", |contender| array_queue(contender, shape));
    case.enter("crossbeam-channel", |contender| channel(contender, shape));
    case.enter("cordyceps", |contender| cordyceps(contender, shape, Pace::Eager));
    case.enter("cordyceps-paced", |contender| cordyceps(contender, shape, Pace::Paced));
    case.enter("mutex", |contender| mutex_list::<false>(contender, shape));
    case.enter("mutex-tuned", |contender| mutex_list::<true>(contender, shape));
    #[cfg(feature = "c-peers")]
    crate::c_peers::queues(case, shape);
}

/// A descriptor, and its number.
type Numbered = (u32, Plain);

/// The engine's queue, drained as the engine drains it: first the numbers, fetching each
/// descriptor, and then the descriptors. The engine's pace is eager.
fn ring(contender: &mut Contender, shape: Shape, pace: Pace) {
    let ring = Arc::new(Ring::new(shape.descriptors() as u32).expect("memory for a ring"));
    let addresses: Arc<[OnceLock<usize>]> = (0..shape.producers).map(|_| OnceLock::new()).collect();
    let (consumer, arrays, numbers) =
        (Arc::clone(&ring), Arc::clone(&addresses), RefCell::new(0..));
    let (mut cursor, mut arrivals) = (Cursor::new(), Vec::with_capacity(shape.descriptors()));
    let number = |descriptor: Plain| {
        let (number, address) =
            (numbers.borrow_mut().next().expect("a number"), &raw mut *descriptor);
        addresses[number / PER_PRODUCER].get_or_init(|| address.expose_provenance());
        (number as u32, descriptor)
    };
    messages::start(
        contender,
        shape,
        number,
        move || Arc::clone(&ring),
        pace.apply(move |sink| {
            consumer.drain(&mut cursor, |number| {
                let array = arrays[number as usize / PER_PRODUCER].get().expect("it was numbered");
                let address = array + number as usize % PER_PRODUCER * size_of::<Descriptor>();
                prefetch::to_write(address);
                arrivals.push(address);
            });
            let count = arrivals.len();
            for address in arrivals.drain(..) {
                // SAFETY: its producer gave up the descriptor for the number that it pushed.
                let descriptor =
                    unsafe { &mut *ptr::with_exposed_provenance_mut::<Descriptor>(address) };
                sink.accept(descriptor.word, (0, descriptor));
            }
            count
        }),
    );
}

impl Producer<Numbered> for Arc<Ring> {
    #[inline]
    fn send_each(&mut self, descriptors: Spares<'_, Numbered>, word: u64) {
        for (number, descriptor) in descriptors {
            descriptor.word = word;
            assert!(self.push(number).is_ok(), "the ring is open");
        }
    }

    #[inline]
    fn send_batch(&mut self, descriptors: Spares<'_, Numbered>, word: u64) {
        let mut batch = queue::Batch::default();
        for (number, descriptor) in descriptors {
            descriptor.word = word;
            self.stage(&mut batch, number);
        }
        assert!(self.push_batch(batch).is_ok(), "the ring is open");
    }
}

/// Fills a node out to the cache line that every contender's descriptor has.
#[derive(Default)]
#[repr(align(64))]
struct OurNode(queue::Node<u64>);

type OurHandle = &'static mut queue::Node<u64>;

fn intrusive(contender: &mut Contender, shape: Shape) {
    // A consumer borrows its queue, which is small enough to leak.
    let queue: &'static _ = Box::leak(Box::new(Queue::<OurHandle>::new()));
    let mut consumer = queue.consumer().expect("the only consumer");
    messages::start(
        contender,
        shape,
        |descriptor: &mut OurNode| &mut descriptor.0,
        move || queue,
        Pace::Paced.apply(move |sink| {
            consumer
                .drain()
                .map(|descriptor| sink.accept(*descriptor.get_mut(), descriptor))
                .count()
        }),
    );
}

impl Producer<OurHandle> for &Queue<OurHandle> {
    #[inline]
    fn send_each(&mut self, descriptors: Spares<'_, OurHandle>, word: u64) {
        for descriptor in descriptors {
            *descriptor.get_mut() = word;
            assert!(self.push(descriptor).is_ok(), "the queue is open");
        }
    }

    #[inline]
    fn send_batch(&mut self, descriptors: Spares<'_, OurHandle>, word: u64) {
        let mut chain = queue::Chain::new();
        for descriptor in descriptors {
            *descriptor.get_mut() = word;
            chain.push(descriptor);
        }
        assert!(self.push_chain(chain).is_ok(), "the queue is open");
    }
}

fn array_queue(contender: &mut Contender, shape: Shape) {
    let queue = Arc::new(ArrayQueue::<Plain>::new(shape.descriptors()));
    let consumer = Arc::clone(&queue);
    messages::start(
        contender,
        shape,
        identity,
        move || Arc::clone(&queue),
        Pace::Paced.apply(move |sink| {
            let waiting = iter::from_fn(|| consumer.pop()).take(consumer.len());
            waiting.map(|descriptor| sink.accept(descriptor.word, descriptor)).count()
        }),
    );
}

impl Producer<Plain> for Arc<ArrayQueue<Plain>> {
    #[inline]
    fn send_each(&mut self, descriptors: Spares<'_, Plain>, word: u64) {
        for descriptor in descriptors {
            descriptor.word = word;
            assert!(self.push(descriptor).is_ok(), "the queue has room for every descriptor");
        }
    }
}

fn channel(contender: &mut Contender, shape: Shape) {
    let (sender, receiver) = crossbeam_channel::bounded::<Plain>(shape.descriptors());
    messages::start(
        contender,
        shape,
        identity,
        move || sender.clone(),
        Pace::Paced.apply(move |sink| {
            let waiting = receiver.try_iter().take(receiver.len());
            waiting.map(|descriptor| sink.accept(descriptor.word, descriptor)).count()
        }),
    );
}

impl Producer<Plain> for crossbeam_channel::Sender<Plain> {
    #[inline]
    fn send_each(&mut self, descriptors: Spares<'_, Plain>, word: u64) {
        for descriptor in descriptors {
            descriptor.word = word;
            assert!(self.try_send(descriptor).is_ok(), "the channel has room for every descriptor");
        }
    }
}

#[derive(Default)]
#[repr(C, align(64))]
struct Linked {
    links: Links<Self>,
    word: u64,
}

// SAFETY: a borrowed node stays where it is while the queue owns it, and `links` is its first field.
unsafe impl cordyceps::Linked<Links<Self>> for Linked {
    type Handle = &'static mut Self;

    fn into_ptr(handle: &'static mut Self) -> NonNull<Self> {
        NonNull::from(handle)
    }

    unsafe fn from_ptr(mut node: NonNull<Self>) -> &'static mut Self {
        // SAFETY: the queue passes each pointer from `into_ptr` here once.
        unsafe { node.as_mut() }
    }

    unsafe fn links(node: NonNull<Self>) -> NonNull<Links<Self>> {
        node.cast()
    }
}

fn cordyceps(contender: &mut Contender, shape: Shape, pace: Pace) {
    let queue = Arc::new(MpscQueue::<Linked>::new_with_stub(Box::leak(Box::default())));
    let consumer = Arc::clone(&queue).consume_owned();
    messages::start(
        contender,
        shape,
        identity,
        move || Arc::clone(&queue),
        pace.apply(move |sink| {
            let waiting = iter::from_fn(|| consumer.try_dequeue().ok());
            waiting.map(|descriptor| sink.accept(descriptor.word, descriptor)).count()
        }),
    );
}

impl Producer<&'static mut Linked> for Arc<MpscQueue<Linked>> {
    #[inline]
    fn send_each(&mut self, descriptors: Spares<'_, &'static mut Linked>, word: u64) {
        for descriptor in descriptors {
            descriptor.word = word;
            self.enqueue(descriptor);
        }
    }
}

/// The consumer detaches the whole list under the lock, and walks it outside. If tuned, it
/// pauses first, and writes to each node.
fn mutex_list<const IS_TUNED: bool>(contender: &mut Contender, shape: Shape) {
    let pace = if IS_TUNED { Pace::Paced } else { Pace::Eager };
    let queue = Arc::new(Mutex::new(List::<u64>::default()));
    let consumer = Arc::clone(&queue);
    messages::start(
        contender,
        shape,
        identity,
        move || Arc::clone(&queue),
        pace.apply(move |sink| {
            let mut list = mem::take(&mut *consumer.lock());
            let waiting = iter::from_fn(|| list.pop_front());
            let accept = |descriptor: &'static mut Node<u64>| {
                if IS_TUNED {
                    descriptor.clear_link();
                }
                sink.accept(descriptor.value, descriptor);
            };
            waiting.map(accept).count()
        }),
    );
}

impl Producer<&'static mut Node<u64>> for Arc<Mutex<List<u64>>> {
    #[inline]
    fn send_each(&mut self, descriptors: Spares<'_, &'static mut Node<u64>>, word: u64) {
        for descriptor in descriptors {
            descriptor.value = word;
            self.lock().push_back(descriptor);
        }
    }

    #[inline]
    fn send_batch(&mut self, descriptors: Spares<'_, &'static mut Node<u64>>, word: u64) {
        let mut batch = List::default();
        for descriptor in descriptors {
            descriptor.value = word;
            batch.push_back(descriptor);
        }
        self.lock().append(batch);
    }
}
