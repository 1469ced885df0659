//! `progress/device`: what a proxy thread does. A request is posted to a device, which completes
//! requests out of order, and is then finished. The submitter waits for them in order.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant};
use std::{hint, iter, mem};

use crossbeam_queue::ArrayQueue;
use crossbeam_utils::CachePadded;
use pinlane::progress::{
    Activity, Context, Direction, Engine, Op, Options, Sleep, Source, SourceKey, Step, Submitter,
    Ticket, Token, Wakeups,
};

use super::progress::keep_in_flight;
use crate::baselines::Mutex;
use crate::harness::{Case, Contender, OURS, Suite, cpus};
use crate::workloads::device::{Device, TIMEOUT};

const PASSES_PER_DEADLINE_CHECK: usize = 1024;

pub(super) fn run(suite: &mut Suite<'_>) {
    for (name, in_flight) in [("device", 256), ("device-4", 4), ("device-1", 1)] {
        suite.case(&format!("progress/{name}"), |case| enter::<0>(case, in_flight, 16));
    }
    for in_flight in [16, 64, 1024, 16_384] {
        let name = format!("growth/device-in-flight-{in_flight}");
        suite.case(&name, |case| enter::<0>(case, in_flight, 16));
    }
    for lanes in [1, 4, 256] {
        suite.case(&format!("growth/device-lanes-{lanes}"), |case| enter::<0>(case, 256, lanes));
    }
    // An op of over 24 bytes lies outside its descriptor, as every transfer does.
    suite.case("growth/device-op-bytes-24", |case| enter::<0>(case, 256, 16));
    suite.case("growth/device-op-bytes-88", |case| enter::<8>(case, 256, 16));
}

fn enter<const WORDS: usize>(case: &mut Case<'_>, in_flight: usize, lanes: usize) {
    case.spans_cpus();
    case.enter(OURS, |contender| ours::<WORDS>(contender, in_flight, lanes));
    case.enter("ArrayQueue", |contender| proxy(contender, in_flight, ArrayQueue::new(in_flight)));
    case.enter("mutex", |contender| proxy(contender, in_flight, Mutex::new(Vec::new())));
}

impl Source for Device<Token> {
    fn poll(&mut self, wakeups: &mut Wakeups<'_>) -> Activity {
        if self.poll(|token| wakeups.wake(token)) { Activity::Progressed } else { Activity::Idle }
    }

    fn prepare_sleep(&mut self) -> Sleep<'_> {
        if self.posted().is_empty() { Sleep::Indefinitely } else { Sleep::Busy }
    }
}

struct Request<const WORDS: usize> {
    device: SourceKey<Device<Token>>,
    word: u64,
    is_posted: bool,
    more: [u64; WORDS],
}

impl<const WORDS: usize> Op for Request<WORDS> {
    fn poll(&mut self, cx: &mut Context<'_>) -> Step {
        if mem::replace(&mut self.is_posted, true) {
            hint::black_box(&mut self.word);
            return Step::Done;
        }
        self.more.iter().for_each(|word| _ = hint::black_box(*word));
        let token = cx.token();
        cx.source(self.device).expect("the device never finishes").post(token);
        cx.mark_posted();
        Step::Parked
    }
}

fn ours<const WORDS: usize>(contender: &mut Contender, in_flight: usize, lanes: usize) {
    let builder = Engine::builder().cpu(cpus::for_thread(1));
    let engine = builder.max_in_flight(4096.max(2 * in_flight)).build().expect("an engine");
    contender.thread(move |worker| {
        let device = engine.attach(Device::new(in_flight)).expect("the engine is running");
        let lanes: Vec<_> = (0..lanes).map(|_| engine.lane(Direction::Send)).collect();
        let mut lanes = lanes.iter().cycle();
        let submit = |submitter: &mut Submitter, word| {
            let (lane, options) = (lanes.next().expect("a lane"), Options::new().timeout(TIMEOUT));
            let request = Request { device, word, is_posted: false, more: [word; WORDS] };
            let submitted = submitter.submit_with(lane, request, options);
            submitted.unwrap_or_else(|refused| panic!("{}", refused.reason))
        };
        let wait = |submitter: &mut Submitter, mut ticket: Ticket<Request<WORDS>>| match submitter
            .wait(&mut ticket, 2 * TIMEOUT)
        {
            Ok(Ok(request)) => request.word,
            _ => panic!("a request failed or timed out"),
        };
        keep_in_flight(worker, in_flight, engine.submitter(), submit, wait);
    });
}

/// How the numbers of requests reach a hand-written proxy.
trait Inbox: Send + Sync + 'static {
    fn send(&self, number: usize);

    /// `spare` is empty, and is left so.
    fn receive(&self, spare: &mut Vec<usize>, visit: impl FnMut(usize));
}

impl Inbox for ArrayQueue<usize> {
    #[inline]
    fn send(&self, number: usize) {
        assert!(self.push(number).is_ok(), "the queue has room for every request");
    }

    #[inline]
    fn receive(&self, _: &mut Vec<usize>, visit: impl FnMut(usize)) {
        iter::from_fn(|| self.pop()).for_each(visit);
    }
}

impl Inbox for Mutex<Vec<usize>> {
    #[inline]
    fn send(&self, number: usize) {
        self.lock().push(number);
    }

    #[inline]
    fn receive(&self, spare: &mut Vec<usize>, visit: impl FnMut(usize)) {
        mem::swap(&mut *self.lock(), spare);
        spare.drain(..).for_each(visit);
    }
}

/// The inbox and `done` order every other access.
#[derive(Default)]
struct Slot {
    word: AtomicU64,
    /// The timeout, to which the proxy adds its last reading of the clock.
    deadline_ns: AtomicU64,
    done: AtomicBool,
}

/// The proxy that a user would write by hand. It has no lanes and cannot cancel. Like ours it reads
/// no clock for each request, which would make it several times slower.
fn proxy(contender: &mut Contender, in_flight: usize, inbox: impl Inbox) {
    let start = Instant::now();
    let slots: Box<[CachePadded<Slot>]> = (0..in_flight).map(|_| Default::default()).collect();
    let shared = Arc::new((slots, inbox));
    let served = Arc::clone(&shared);
    contender.thread(move |worker| {
        let ((slots, inbox), mut numbers) = (&*shared, (0..in_flight).cycle());
        let submit = |(): &mut _, word| {
            let number = numbers.next().expect("a slot");
            let slot = &slots[number];
            slot.word.store(word, Ordering::Relaxed);
            slot.deadline_ns.store(TIMEOUT.as_nanos() as u64, Ordering::Relaxed);
            slot.done.store(false, Ordering::Relaxed);
            inbox.send(number);
            slot
        };
        let wait = |(): &mut _, slot: &CachePadded<Slot>| {
            // Ordering: Acquire pairs with the Release store in `Proxy::pass`.
            while !slot.done.load(Ordering::Acquire) {
                hint::spin_loop();
            }
            slot.word.load(Ordering::Relaxed)
        };
        keep_in_flight(worker, in_flight, (), submit, wait);
    });
    contender.thread(move |worker| {
        let (slots, inbox) = &*served;
        let mut proxy = Proxy { slots, device: Device::new(in_flight), spare: vec![], now_ns: 0 };
        worker.serve(|| {
            proxy.check_deadlines(start.elapsed());
            (0..PASSES_PER_DEADLINE_CHECK).fold(false, |busy, _| busy | proxy.pass(inbox))
        });
    });
}

struct Proxy<'a> {
    slots: &'a [CachePadded<Slot>],
    device: Device<usize>,
    spare: Vec<usize>,
    now_ns: u64,
}

impl Proxy<'_> {
    #[inline]
    fn pass(&mut self, inbox: &impl Inbox) -> bool {
        inbox.receive(&mut self.spare, |number| {
            let deadline_ns = &self.slots[number].deadline_ns;
            deadline_ns.store(self.now_ns + deadline_ns.load(Ordering::Relaxed), Ordering::Relaxed);
            self.device.post(number);
        });
        self.device.poll(|number| {
            hint::black_box(self.slots[number].word.load(Ordering::Relaxed));
            // Ordering: Release gives the slot back; pairs with the load in `proxy`.
            self.slots[number].done.store(true, Ordering::Release);
        })
    }

    fn check_deadlines(&mut self, now: Duration) {
        self.now_ns = now.as_nanos() as u64;
        for &number in self.device.posted() {
            let deadline_ns = self.slots[number].deadline_ns.load(Ordering::Relaxed);
            assert!(self.now_ns < deadline_ns, "a request timed out");
        }
    }
}
