//! `queue/`: producers write a word in a descriptor and queue it; one consumer reads the word.

use std::mem;
use std::ptr::NonNull;
use std::sync::Arc;
use std::vec::Drain;

use cordyceps::mpsc_queue::{Links, MpscQueue};
use crossbeam_queue::ArrayQueue;
use pinlane_core::queue::{self, Queue};

use crate::baselines::{List, Mutex, Node};
use crate::harness::{Case, Contender, OURS, Suite, cpus};
use crate::workloads::messages::{self, Descriptor, Producer, Shape};

pub(super) fn run(suite: &mut Suite<'_>) {
    for producers in cpus::thread_counts().into_iter().map(|threads| threads - 1) {
        let plural = if producers == 1 { "" } else { "s" };
        let name = format!("queue/{producers}-producer{plural}");
        suite.case(&name, |case| enter(case, Shape { producers, batch: 1 }));
    }
    suite.case("queue/batch-32", |case| enter(case, Shape { producers: 1, batch: 32 }));
}

fn enter(case: &mut Case<'_>, shape: Shape) {
    case.enter(OURS, |contender| ours(contender, shape));
    case.enter("ArrayQueue", |contender| array_queue(contender, shape));
    case.enter("crossbeam-channel", |contender| channel(contender, shape));
    case.enter("cordyceps", |contender| cordyceps(contender, shape));
    case.enter("mutex", |contender| mutex_list(contender, shape));
    #[cfg(feature = "c-peers")]
    crate::c_peers::queues(case, shape);
}

/// Fills a node out to the cache line that every contender's descriptor has.
#[derive(Default)]
#[repr(align(64))]
struct OurNode(queue::Node<u64>);

type OurHandle = &'static mut queue::Node<u64>;

fn ours(contender: &mut Contender, shape: Shape) {
    // A consumer borrows its queue, and a handle its node; both are small enough to leak.
    let queue: &'static _ = Box::leak(Box::new(Queue::<OurHandle>::new()));
    let mut consumer = queue.consumer().expect("the only consumer");
    let descriptor = || &mut Box::leak(Box::<OurNode>::default()).0;
    messages::start(
        contender,
        shape,
        descriptor,
        move || queue,
        move |sink| {
            consumer.gather().for_each(|descriptor| sink.accept(*descriptor.get_mut(), descriptor));
        },
    );
}

impl Producer<OurHandle> for &Queue<OurHandle> {
    #[inline]
    fn send_each(&mut self, descriptors: Drain<'_, OurHandle>, word: u64) {
        for descriptor in descriptors {
            *descriptor.get_mut() = word;
            assert!(self.push(descriptor).is_ok(), "the queue is open");
        }
    }

    #[inline]
    fn send_batch(&mut self, descriptors: Drain<'_, OurHandle>, word: u64) {
        let mut chain = queue::Chain::new();
        for descriptor in descriptors {
            *descriptor.get_mut() = word;
            chain.push(descriptor);
        }
        assert!(self.push_chain(chain).is_ok(), "the queue is open");
    }
}

fn array_queue(contender: &mut Contender, shape: Shape) {
    let queue = Arc::new(ArrayQueue::<Box<Descriptor>>::new(shape.descriptors()));
    let consumer = Arc::clone(&queue);
    messages::start(
        contender,
        shape,
        Box::default,
        move || Arc::clone(&queue),
        move |sink| {
            while let Some(descriptor) = consumer.pop() {
                sink.accept(descriptor.word, descriptor);
            }
        },
    );
}

impl Producer<Box<Descriptor>> for Arc<ArrayQueue<Box<Descriptor>>> {
    #[inline]
    fn send_each(&mut self, descriptors: Drain<'_, Box<Descriptor>>, word: u64) {
        for mut descriptor in descriptors {
            descriptor.word = word;
            assert!(self.push(descriptor).is_ok(), "the queue has room for every descriptor");
        }
    }
}

fn channel(contender: &mut Contender, shape: Shape) {
    let (sender, receiver) = crossbeam_channel::bounded::<Box<Descriptor>>(shape.descriptors());
    messages::start(
        contender,
        shape,
        Box::default,
        move || sender.clone(),
        move |sink| {
            receiver.try_iter().for_each(|descriptor| sink.accept(descriptor.word, descriptor));
        },
    );
}

impl Producer<Box<Descriptor>> for crossbeam_channel::Sender<Box<Descriptor>> {
    #[inline]
    fn send_each(&mut self, descriptors: Drain<'_, Box<Descriptor>>, word: u64) {
        for mut descriptor in descriptors {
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

// SAFETY: a boxed node stays where it is while the queue owns it, and `links` is its first field.
unsafe impl cordyceps::Linked<Links<Self>> for Linked {
    type Handle = Box<Self>;

    fn into_ptr(handle: Box<Self>) -> NonNull<Self> {
        NonNull::from(Box::leak(handle))
    }

    unsafe fn from_ptr(node: NonNull<Self>) -> Box<Self> {
        // SAFETY: the queue passes each pointer from `into_ptr` here once.
        unsafe { Box::from_raw(node.as_ptr()) }
    }

    unsafe fn links(node: NonNull<Self>) -> NonNull<Links<Self>> {
        node.cast()
    }
}

fn cordyceps(contender: &mut Contender, shape: Shape) {
    let queue = Arc::new(MpscQueue::<Linked>::new());
    let consumer = Arc::clone(&queue).consume_owned();
    messages::start(
        contender,
        shape,
        Box::default,
        move || Arc::clone(&queue),
        move |sink| {
            while let Ok(descriptor) = consumer.try_dequeue() {
                sink.accept(descriptor.word, descriptor);
            }
        },
    );
}

impl Producer<Box<Linked>> for Arc<MpscQueue<Linked>> {
    #[inline]
    fn send_each(&mut self, descriptors: Drain<'_, Box<Linked>>, word: u64) {
        for mut descriptor in descriptors {
            descriptor.word = word;
            self.enqueue(descriptor);
        }
    }
}

/// The consumer detaches the whole list under the lock, and walks it outside.
fn mutex_list(contender: &mut Contender, shape: Shape) {
    let queue = Arc::new(Mutex::new(List::<u64>::default()));
    let consumer = Arc::clone(&queue);
    messages::start(
        contender,
        shape,
        || Node::new(0),
        move || Arc::clone(&queue),
        move |sink| {
            let mut list = mem::take(&mut *consumer.lock());
            while let Some(descriptor) = list.pop_front() {
                sink.accept(descriptor.value, descriptor);
            }
        },
    );
}

impl Producer<Box<Node<u64>>> for Arc<Mutex<List<u64>>> {
    #[inline]
    fn send_each(&mut self, descriptors: Drain<'_, Box<Node<u64>>>, word: u64) {
        for mut descriptor in descriptors {
            descriptor.value = word;
            self.lock().push_back(descriptor);
        }
    }

    #[inline]
    fn send_batch(&mut self, descriptors: Drain<'_, Box<Node<u64>>>, word: u64) {
        let mut batch = List::default();
        for mut descriptor in descriptors {
            descriptor.value = word;
            batch.push_back(descriptor);
        }
        self.lock().append(batch);
    }
}
