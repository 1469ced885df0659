//! An op's resolution against its ticket's wait, cancel and drop; counters; and the baton.

#![cfg(pinlane_loom)]

use loom::cell::UnsafeCell;
use loom::sync::{Arc, Notify};
use loom::thread;
use pinlane_core::queue::{Node, Queue};
use pinlane_core::ticket::{Baton, Completion, Counter, Departure, Signal, WakerSlot};
use pinlane_loom_tests::{check, check_outcomes};

/// Memory that only the protocol under test protects.
#[derive(Default)]
struct Word(UnsafeCell<u32>);

// SAFETY: loom checks every access.
unsafe impl Sync for Word {}

impl Word {
    fn set(&self, value: u32) {
        // SAFETY: loom checks it.
        self.0.with_mut(|word| unsafe { *word = value });
    }

    fn get(&self) -> u32 {
        // SAFETY: loom checks it.
        self.0.with(|word| unsafe { *word })
    }
}

fn spawn<S: 'static, T: 'static>(
    shared: &Arc<S>,
    run: impl FnOnce(&S) -> T + 'static,
) -> thread::JoinHandle<T> {
    let shared = Arc::clone(shared);
    thread::spawn(move || run(&shared))
}

/// A descriptor. Its wakers are indices into `bells`.
#[derive(Default)]
struct Descriptor {
    completion: Completion,
    waker: WakerSlot<usize>,
    bells: [Notify; 2],
    outcome: Word,
    op: Word,
}

impl Descriptor {
    fn resolve(&self) -> Departure {
        self.op.set(1);
        self.outcome.set(1);
        // SAFETY: each model resolves once, with this slot.
        let (waker, departure) = unsafe { self.completion.resolve(&self.waker) };
        waker.inspect(|&bell| self.bells[bell].notify());
        self.reuse_if(departure)
    }

    fn register(&self, bell: usize) -> bool {
        // SAFETY: each model has one ticket, with this slot.
        unsafe { self.completion.register(&self.waker, bell) }
    }

    /// Sleeps with no timeout, so a lost wake-up is a deadlock. Returns whether it slept.
    fn wait(&self, bell: usize) -> bool {
        let mut slept = false;
        while !self.completion.is_resolved() {
            if self.register(bell) {
                self.bells[bell].wait();
                slept = true;
            } else {
                thread::yield_now();
            }
        }
        assert_eq!(self.outcome.get(), 1);
        slept
    }

    /// Touches everything, as the next op would.
    fn reuse_if(&self, departure: Departure) -> Departure {
        if departure == Departure::Last {
            self.outcome.set(0);
            self.op.set(0);
            // SAFETY: both owners have left.
            unsafe { self.completion.reset() };
            assert!(self.register(0));
        }
        departure
    }
}

const EITHER_IS_LAST: [(Departure, Departure); 2] =
    [(Departure::First, Departure::Last), (Departure::Last, Departure::First)];

#[test]
fn a_wait_against_resolution_gets_the_outcome() {
    check_outcomes(3, [false, true], || {
        let descriptor = Arc::new(Descriptor::default());
        let ticket = spawn(&descriptor, |descriptor| {
            let slept = descriptor.wait(0);
            assert_eq!(descriptor.reuse_if(descriptor.completion.ticket_leaves()), Departure::Last);
            slept
        });
        thread::yield_now();
        assert_eq!(descriptor.resolve(), Departure::First);
        ticket.join().unwrap()
    });
}

#[test]
fn a_task_that_changes_its_waker_is_woken_through_the_new_one() {
    check(3, || {
        let descriptor = Arc::new(Descriptor::default());
        let engine = spawn(&descriptor, Descriptor::resolve);
        let _ = descriptor.register(0);
        descriptor.wait(1);
        let _ = descriptor.reuse_if(descriptor.completion.ticket_leaves());
        assert_eq!(engine.join().unwrap(), Departure::First);
    });
}

#[test]
fn a_ticket_drop_against_resolution_frees_the_op_once() {
    for has_waited in [false, true] {
        check_outcomes(3, EITHER_IS_LAST, move || {
            let descriptor = Arc::new(Descriptor::default());
            let engine = spawn(&descriptor, Descriptor::resolve);
            let _ = has_waited && descriptor.register(0);
            let ticket = descriptor.reuse_if(descriptor.completion.ticket_leaves());
            (engine.join().unwrap(), ticket)
        });
    }
}

#[test]
fn a_retained_op_is_freed_once_when_both_have_left() {
    check_outcomes(3, EITHER_IS_LAST, || {
        let descriptor = Arc::new(Descriptor::default());
        let ticket = spawn(&descriptor, |descriptor| {
            descriptor.wait(0);
            descriptor.reuse_if(descriptor.completion.ticket_leaves())
        });
        descriptor.outcome.set(1);
        // SAFETY: it resolves once, with this slot.
        let waker = unsafe { descriptor.completion.resolve_and_stay(&descriptor.waker) };
        waker.inspect(|&bell| descriptor.bells[bell].notify());
        descriptor.op.set(2);
        let engine = descriptor.reuse_if(descriptor.completion.engine_leaves());
        (engine, ticket.join().unwrap())
    });
}

#[test]
fn a_cancel_against_resolution_is_told_which_came_first() {
    check_outcomes(3, [false, true], || {
        let descriptor = Arc::new(Descriptor::default());
        let engine = spawn(&descriptor, Descriptor::resolve);
        let was_in_time = descriptor.completion.cancel();
        assert!(!descriptor.completion.cancel(), "only the first needs a signal");
        descriptor.wait(0);
        assert_eq!(engine.join().unwrap(), Departure::First);
        was_in_time
    });
}

/// A signal, its link, and the queue that it travels in.
#[derive(Default)]
struct Signalled {
    signal: Signal,
    link: Word,
    queue: Queue<Box<Node<()>>>,
    completion: Completion,
}

impl Signalled {
    fn raise(&self) {
        if self.signal.raise() {
            self.link.set(1);
            self.queue.push(Box::default()).unwrap();
        }
    }

    /// Returns whether a signal came, and the op was seen to be cancelled.
    fn look(&self) -> bool {
        self.queue.consumer().unwrap().drain().any(|_| {
            assert_eq!(self.link.get(), 1);
            self.signal.lower();
            self.completion.is_cancelled()
        })
    }
}

#[test]
fn a_cancel_that_finds_the_signal_raised_is_still_seen() {
    check_outcomes(3, [(false, true), (true, false), (true, true)], || {
        let op = Arc::new(Signalled::default());
        op.raise();
        let engine = spawn(&op, Signalled::look);
        assert!(op.completion.cancel());
        op.raise();
        (engine.join().unwrap(), op.look())
    });
}

#[test]
fn a_released_op_sees_what_it_was_held_for() {
    check_outcomes(3, [false, true], || {
        let shared = Arc::new((Counter::new(), Word::default()));
        let engine = spawn(&shared, |(counter, data)| counter.get() >= 2 && data.get() == 1);
        let laggard = spawn(&shared, |(counter, _)| counter.raise_to(1));
        shared.1.set(1);
        assert!(shared.0.raise_to(2));
        laggard.join().unwrap();
        assert_eq!(shared.0.get(), 2);
        engine.join().unwrap()
    });
}

#[test]
fn one_thread_at_a_time_has_the_baton() {
    check_outcomes(3, [1, 2], || {
        let baton = Arc::new(Baton::new(0));
        let bump = |baton: &Baton<u32>| baton.try_take().map_or(0, |mut held| (*held += 1, 1).1);
        let other = spawn(&baton, bump);
        let bumps = bump(&baton) + other.join().unwrap();
        assert_eq!(*baton.try_take().unwrap(), bumps);
        bumps
    });
}

/// An abort of an inline engine: either the aborter stops it, or the thread that was driving does.
#[test]
fn a_request_for_the_baton_is_served_by_the_asker_or_the_holder() {
    check_outcomes(3, [(false, true), (true, false)], || {
        let shared = Arc::new((Baton::new(0), Word::default()));
        let mut held = shared.0.try_take().unwrap();
        let asker = spawn(&shared, |(baton, request)| {
            request.set(1);
            baton.take_or_ask().is_some_and(|held| *held == 1)
        });
        *held += 1;
        let holder = held.release() && shared.1.get() == 1;
        (asker.join().unwrap(), holder)
    });
}
