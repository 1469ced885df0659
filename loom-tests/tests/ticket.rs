//! An op's resolution against its ticket's wait, cancel and drop; signals, counters,
//! the event count, and the hand-over between drivers.

#![cfg(pinlane_loom)]
// `Signal` is deprecated, and must go on working.
#![allow(deprecated)]

use loom::cell::UnsafeCell;
use loom::sync::atomic::{AtomicBool, Ordering};
use loom::sync::{Arc, Condvar, Mutex, Notify};
use loom::thread;
use pinlane_core::queue::{Node, Queue, Ring};
use pinlane_core::ticket::{
    Completion, Counter, Departure, EventCount, Signal, Signals, TryLock, WakerSlot, Watchers,
};
use pinlane_loom_tests::{check, check_outcomes, spawn};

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

/// A descriptor. Its wakers are indices into `bells`.
#[derive(Default)]
struct Descriptor {
    completion: Completion,
    waker: WakerSlot<usize>,
    bells: [Notify; 2],
    outcome: Word,
    op: Word,
    watchers: Watchers,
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
fn one_thread_at_a_time_has_the_lock() {
    check_outcomes(3, [1, 2], || {
        let lock = Arc::new(TryLock::new(0));
        let bump = |lock: &TryLock<u32>| lock.try_take().map_or(0, |mut held| (*held += 1, 1).1);
        let other = spawn(&lock, bump);
        let bumps = bump(&lock) + other.join().unwrap();
        assert_eq!(*lock.try_take().unwrap(), bumps);
        bumps
    });
}

/// An abort of an inline engine: either the aborter stops it, or the thread that was driving does.
#[test]
fn a_request_for_the_lock_is_served_by_the_asker_or_the_holder() {
    check_outcomes(3, [(false, true), (true, false)], || {
        let shared = Arc::new((TryLock::new(0), Word::default()));
        let mut held = shared.0.try_take().unwrap();
        let asker = spawn(&shared, |(lock, request)| {
            request.set(1);
            lock.take_or_ask().is_some_and(|held| *held == 1)
        });
        *held += 1;
        let holder = held.release() && shared.1.get() == 1;
        (asker.join().unwrap(), holder)
    });
}

impl Descriptor {
    /// A pass in which the op succeeds. Returns whether that was by a plain store.
    fn finish(&self, seen: &mut usize) -> (bool, Departure) {
        self.op.set(1);
        self.outcome.set(1);
        if !self.completion.try_finish() {
            return (false, self.resolve());
        }
        // SAFETY: each model has one engine, with this slot.
        let late = || unsafe { self.completion.resolve_late(&self.waker) };
        let Some((waker, departure)) = self.watchers.have_come(seen).then(late).flatten() else {
            return (true, Departure::First);
        };
        waker.inspect(|&bell| self.bells[bell].notify());
        (true, self.reuse_if(departure))
    }
}

#[test]
fn a_ticket_that_only_polls_gets_the_op_from_a_plain_store() {
    check_outcomes(3, [false, true], || {
        let descriptor = Arc::new(Descriptor::default());
        let ticket = spawn(&descriptor, |it| it.completion.is_resolved() && it.op.get() == 1);
        assert_eq!(descriptor.finish(&mut 0), (true, Departure::First));
        ticket.join().unwrap()
    });
}

/// The engine's earlier pass may or may not count the watcher.
#[test]
fn a_sleeper_is_found_whenever_it_comes() {
    let outcomes = [(false, false), (false, true), (true, false), (true, true)];
    check_outcomes(3, outcomes, || {
        let descriptor = Arc::new(Descriptor::default());
        let engine = spawn(&descriptor, |descriptor| {
            let mut seen = 0;
            descriptor.watchers.have_come(&mut seen);
            descriptor.finish(&mut seen).0
        });
        descriptor.completion.watch(&descriptor.watchers);
        let slept = descriptor.wait(0);
        (engine.join().unwrap(), slept)
    });
}

#[test]
fn a_ticket_drop_against_a_plain_store_frees_the_op_once() {
    let outcomes = [false, true].map(|is_plain| EITHER_IS_LAST.map(|order| (is_plain, order)));
    check_outcomes(3, outcomes.concat(), || {
        let descriptor = Arc::new(Descriptor::default());
        let engine = spawn(&descriptor, |descriptor| descriptor.finish(&mut 0));
        descriptor.completion.watch(&descriptor.watchers);
        let ticket = descriptor.reuse_if(descriptor.completion.ticket_leaves());
        let (is_plain, engine) = engine.join().unwrap();
        (is_plain, (engine, ticket))
    });
}

#[test]
fn a_late_look_never_resolves_the_next_op_in_the_descriptor() {
    for was_watched in [false, true] {
        check(3, move || {
            let descriptor = Arc::new(Descriptor::default());
            let completion = &descriptor.completion;
            assert!(completion.try_finish());
            // SAFETY: this is the only engine, with this slot.
            let engine = spawn(&descriptor, |it| unsafe { it.completion.resolve_late(&it.waker) });
            if was_watched {
                completion.watch(&descriptor.watchers);
            }
            assert!(completion.is_resolved());
            // SAFETY: only `resolve_late` may be running.
            unsafe { completion.reset() };
            completion.watch(&descriptor.watchers);
            assert!(descriptor.register(0));
            assert!(engine.join().unwrap().is_none() && !completion.is_resolved());
        });
    }
}

/// The first signal may bring the engine to the word just as the second lands in it.
#[test]
fn a_signal_is_taken_with_what_its_sender_wrote() {
    [false, true].into_iter().for_each(race_a_signal);
}

fn race_a_signal(follows_another: bool) {
    check_outcomes(3, [false, true], move || {
        let shared = Arc::new((Signals::new(2).unwrap(), Ring::new(1).unwrap(), Word::default()));
        let look = |(signals, _, word): &(Signals, Ring, Word)| {
            let mut is_seen = false;
            signals.take(|number| is_seen |= number == 1 && word.get() == 1);
            is_seen
        };
        if follows_another {
            shared.0.send(0, &shared.1);
        }
        let engine = spawn(&shared, look);
        shared.2.set(1);
        shared.0.send(1, &shared.1);
        let is_early = engine.join().unwrap();
        assert_ne!(is_early, look(&shared));
        is_early
    });
}

#[test]
fn a_rise_is_seen_by_the_engine_or_signalled_to_it() {
    check_outcomes(3, [(false, true), (true, false), (true, true)], || {
        let counter = Arc::new(Counter::new());
        let engine = spawn(&counter, |counter| counter.watch(Some(7)) == 1);
        assert!(counter.raise_to(1));
        let is_signalled = counter.watcher() == Some(7);
        (engine.join().unwrap(), is_signalled)
    });
}

/// An event count on a model of a futex. A lost wake-up is a deadlock.
#[derive(Default)]
struct Futex {
    events: EventCount,
    kernel: (Mutex<()>, Condvar),
}

impl Futex {
    fn wait(&self, key: u32) {
        let lock = self.kernel.0.lock().unwrap();
        if self.events.word().load(Ordering::Relaxed) == key {
            drop(self.kernel.1.wait(lock));
        }
    }

    fn notify(&self, events: u8) {
        if self.events.notify(events) {
            drop(self.kernel.0.lock());
            self.kernel.1.notify_all();
        }
    }
}

#[test]
fn a_listener_sees_the_condition_or_is_woken() {
    check_outcomes(3, [false, true], || {
        let shared = Arc::new((Futex::default(), AtomicBool::new(false)));
        let listener = spawn(&shared, |(futex, condition)| {
            let key = futex.events.listen(1);
            (!condition.load(Ordering::Relaxed)).then(|| futex.wait(key)).is_some()
        });
        shared.1.store(true, Ordering::Relaxed);
        shared.0.notify(1);
        listener.join().unwrap()
    });
}

#[test]
fn every_thread_that_waits_to_drive_gets_its_turn() {
    let drive = |(lock, futex): &(TryLock<u32>, Futex)| {
        let mut held = loop {
            match lock.take_or_listen(&futex.events, 1) {
                Ok(held) => break held,
                Err(key) => futex.wait(key),
            }
        };
        *held += 1;
        if held.release() {
            futex.notify(1);
        }
    };
    check(2, move || {
        let shared = Arc::new((TryLock::new(0), Futex::default()));
        let others = [spawn(&shared, drive), spawn(&shared, drive)];
        drive(&shared);
        others.into_iter().for_each(|other| other.join().unwrap());
        assert_eq!(*shared.0.try_take().unwrap(), 3);
    });
}
