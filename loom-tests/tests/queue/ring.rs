//! The index ring: pushes against each other, and against drain, sleep, nudge and close.

use loom::cell::UnsafeCell;
use loom::sync::atomic::{AtomicBool, Ordering};
use loom::sync::{Arc, Notify};
use loom::thread;
use pinlane_core::queue::{Batch, Cursor, Drained, Ring, Wake};
use pinlane_loom_tests::{check, check_outcomes};

use crate::spawn;

/// A ring, a means to wake its consumer, and items that only the ring's orderings protect.
struct Inbox {
    ring: Ring,
    bell: Notify,
    items: [UnsafeCell<bool>; 4],
}

// SAFETY: loom checks every access to the items.
unsafe impl Sync for Inbox {}

impl Inbox {
    fn new(count: u32) -> Arc<Self> {
        Arc::new(Self {
            ring: Ring::new(count).unwrap(),
            bell: Notify::new(),
            items: Default::default(),
        })
    }

    fn write(&self, index: u32) -> u32 {
        // SAFETY: loom checks it.
        self.items[index as usize].with_mut(|item| unsafe { *item = true });
        index
    }

    fn read(&self, index: u32) -> u32 {
        // SAFETY: loom checks it.
        assert!(self.items[index as usize].with(|item| unsafe { *item }));
        index
    }

    fn wake_if(&self, wake: Wake) {
        if wake == Wake::Needed {
            self.bell.notify();
        }
    }

    fn push(&self, index: u32) -> bool {
        self.ring.push(self.write(index)).map(|wake| self.wake_if(wake)).is_ok()
    }

    fn push_batch(&self, indices: [u32; 2]) -> bool {
        let mut batch = Batch::default();
        indices.into_iter().for_each(|index| self.ring.stage(&mut batch, self.write(index)));
        self.ring.push_batch(batch).map(|wake| self.wake_if(wake)).is_ok()
    }

    fn drain(&self, cursor: &mut Cursor, seen: &mut Vec<u32>) -> Drained {
        self.ring.drain(cursor, |index| seen.push(self.read(index)))
    }

    /// Drains, sleeping with no timeout in between, until `is_last`. A lost wake-up is a deadlock.
    fn consume(&self, is_last: impl Fn(&[u32], Drained) -> bool) -> Vec<u32> {
        let (mut cursor, mut seen) = (Cursor::new(), Vec::new());
        loop {
            let drained = self.drain(&mut cursor, &mut seen);
            if is_last(&seen, drained) {
                return seen;
            }
            if self.ring.try_sleep(&cursor) { self.bell.wait() } else { thread::yield_now() }
        }
    }
}

#[test]
fn indices_arrive_once_and_in_order_and_a_batch_stays_whole() {
    check_outcomes(2, [vec![0, 1, 2, 3], vec![0, 2, 3, 1], vec![2, 3, 0, 1]], || {
        let (inbox, mut cursor, mut seen) = (Inbox::new(4), Cursor::new(), Vec::new());
        let producers = [
            spawn(&inbox, |inbox| inbox.push(0) && inbox.push(1)),
            spawn(&inbox, |inbox| inbox.push_batch([2, 3])),
        ];
        thread::yield_now();
        inbox.drain(&mut cursor, &mut seen);
        assert!(producers.into_iter().all(|producer| producer.join().unwrap()));
        inbox.drain(&mut cursor, &mut seen);
        seen
    });
}

#[test]
fn a_producer_that_is_lapped_loses_nothing_and_neither_does_its_stale_hint() {
    check(2, || {
        let (inbox, mut cursor, mut seen) = (Inbox::new(2), Cursor::new(), Vec::new());
        let slow = spawn(&inbox, |inbox| inbox.push(1));
        for _ in 0..5 {
            assert!(inbox.push(0));
            inbox.drain(&mut cursor, &mut seen);
        }
        assert!(slow.join().unwrap() && inbox.push(0));
        inbox.drain(&mut cursor, &mut seen);
        assert_eq!((seen.len(), seen.iter().sum::<u32>(), seen.last()), (7, 1, Some(&0)));
    });
}

/// The producer's hint may be from before the first lap ended, and it then skips another's pushes.
#[test]
fn a_drain_that_follows_a_push_finds_it_whatever_the_push_skipped() {
    check(2, || {
        let (inbox, mut cursor, mut seen) = (Inbox::new(3), Cursor::new(), Vec::new());
        assert!(inbox.push(0));
        inbox.drain(&mut cursor, &mut seen);
        let producer = spawn(&inbox, |inbox| inbox.push(2));
        for _ in 0..3 {
            assert!(inbox.push(0));
            inbox.drain(&mut cursor, &mut seen);
        }
        let other = spawn(&inbox, |inbox| inbox.push(0) && inbox.push(1));
        assert!(producer.join().unwrap());
        inbox.drain(&mut cursor, &mut seen);
        assert!(seen.contains(&2) && other.join().unwrap());
    });
}

#[test]
fn two_pushes_against_sleep_are_never_missed() {
    check_outcomes(2, [vec![0, 1], vec![1, 0]], || {
        let inbox = Inbox::new(2);
        let producers = [0, 1].map(|index| spawn(&inbox, move |inbox| inbox.push(index)));
        let seen = inbox.consume(|seen, _| seen.len() == 2);
        assert!(producers.into_iter().all(|producer| producer.join().unwrap()));
        seen
    });
}

#[test]
fn a_nudge_against_sleep_and_a_push_is_never_missed() {
    check(2, || {
        let inbox = Inbox::new(1);
        let nudger = spawn(&inbox, |inbox| (inbox.write(3), inbox.wake_if(inbox.ring.nudge())));
        let producer = spawn(&inbox, |inbox| inbox.push(0));
        inbox.consume(|_, drained| drained.was_nudged);
        inbox.read(3);
        nudger.join().unwrap();
        assert!(producer.join().unwrap());
    });
}

#[test]
fn a_second_nudge_is_seen_with_the_first_or_on_its_own() {
    check_outcomes(3, [false, true], || {
        let (inbox, message) = (Inbox::new(1), Arc::new(AtomicBool::new(false)));
        let sent = Arc::clone(&message);
        let look = move |inbox: &Inbox| {
            inbox.ring.drain(&mut Cursor::new(), drop).was_nudged && message.load(Ordering::Relaxed)
        };
        inbox.ring.nudge();
        let consumer = spawn(&inbox, look.clone());
        let nudger =
            spawn(&inbox, move |inbox| (sent.store(true, Ordering::Relaxed), inbox.ring.nudge()));
        let is_early = consumer.join().unwrap();
        nudger.join().unwrap();
        assert!(is_early || look(&inbox));
        is_early
    });
}

/// An abort is a reason written, and then a close.
#[test]
fn a_batch_against_abort_and_sleep_is_delivered_or_refused_whole() {
    check_outcomes(2, [(false, vec![]), (true, vec![0, 1])], || {
        let inbox = Inbox::new(2);
        let aborter = spawn(&inbox, |inbox| (inbox.write(3), inbox.wake_if(inbox.ring.close())));
        let producer = spawn(&inbox, |inbox| inbox.push_batch([0, 1]));
        let seen = inbox.consume(|_, drained| drained.is_final);
        inbox.read(3);
        aborter.join().unwrap();
        let is_accepted = producer.join().unwrap();
        assert!(inbox.ring.is_closed() && !inbox.push(0), "a drain does not reopen the ring");
        (is_accepted, seen)
    });
}
