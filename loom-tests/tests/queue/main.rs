//! The queue: pushes against each other, and against drain, sleep, nudge and close.

#![cfg(pinlane_loom)]

mod ring;

use loom::cell::UnsafeCell;
use loom::sync::{Arc, Notify};
use loom::thread;
use pinlane_core::queue::{Chain, Closed, Consumer, Drain, Node, Queue, Wake};
use pinlane_loom_tests::{check, check_outcomes, spawn};

type Item = Box<Node<u32>>;

fn item(value: u32) -> Item {
    let mut node = Box::new(Node::new(0));
    *node.get_mut() = value;
    node
}

fn values(drain: Drain<Item>) -> impl Iterator<Item = u32> {
    drain.map(|mut node| *node.get_mut())
}

/// A queue, a means to wake its consumer, and a word that only the queue's orderings protect.
#[derive(Default)]
struct Mailbox {
    queue: Queue<Item>,
    bell: Notify,
    news: UnsafeCell<u32>,
}

// SAFETY: loom checks every access to `news`.
unsafe impl Sync for Mailbox {}

impl Mailbox {
    fn wake_if(&self, wake: Wake) {
        if wake == Wake::Needed {
            self.bell.notify();
        }
    }

    fn write_news(&self) {
        // SAFETY: loom checks it.
        self.news.with_mut(|news| unsafe { *news = 7 });
    }

    fn read_news(&self) -> u32 {
        // SAFETY: loom checks it.
        self.news.with(|news| unsafe { *news })
    }

    /// Drains, sleeping with no timeout in between, until `is_last`. A lost wake-up is a deadlock.
    fn consume(&self, mut is_last: impl FnMut(Drain<Item>) -> bool) -> bool {
        let (mut consumer, mut slept) = (self.queue.consumer().unwrap(), false);
        while !is_last(consumer.drain()) {
            if consumer.try_sleep() {
                self.bell.wait();
                slept = true;
            } else {
                thread::yield_now();
            }
        }
        slept
    }
}

#[test]
fn nodes_arrive_once_and_a_chain_stays_whole() {
    race_pushes_against(|consumer| values(consumer.drain()).collect());
}

#[test]
#[allow(deprecated)]
fn nodes_arrive_once_when_drained_backwards() {
    race_pushes_against(|consumer| {
        let mut seen = Vec::new();
        consumer.drain_backwards(|mut node| seen.insert(0, *node.get_mut()));
        seen
    });
}

fn race_pushes_against(drain: fn(&mut Consumer<'_, Item>) -> Vec<u32>) {
    check_outcomes(3, [vec![1, 2, 3, 4], vec![1, 3, 4, 2], vec![3, 4, 1, 2]], move || {
        let mailbox = Arc::new(Mailbox::default());
        let singles = spawn(&mailbox, |mailbox| {
            for value in [1, 2] {
                mailbox.queue.push(item(value)).unwrap();
            }
        });
        let chain = spawn(&mailbox, |mailbox| {
            mailbox.queue.push_chain([3, 4].map(item).into_iter().collect::<Chain<_>>()).unwrap();
        });
        let mut consumer = mailbox.queue.consumer().unwrap();
        thread::yield_now();
        let mut seen = drain(&mut consumer);
        singles.join().unwrap();
        chain.join().unwrap();
        seen.extend(drain(&mut consumer));
        seen
    });
}

#[test]
fn a_submit_against_sleep_is_never_missed() {
    check_outcomes(3, [false, true], || {
        let mailbox = Arc::new(Mailbox::default());
        let consumer = spawn(&mailbox, |mailbox| mailbox.consume(|drain| values(drain).eq([1])));
        mailbox.wake_if(mailbox.queue.push(item(1)).unwrap());
        consumer.join().unwrap()
    });
}

#[test]
fn two_submits_against_sleep_are_never_missed() {
    check(2, || {
        let mailbox = Arc::new(Mailbox::default());
        let producers = [1, 2].map(|value| {
            spawn(&mailbox, move |mailbox| {
                mailbox.wake_if(mailbox.queue.push(item(value)).unwrap())
            })
        });
        let mut sum = 0;
        mailbox.consume(|drain| {
            sum += values(drain).sum::<u32>();
            sum == 3
        });
        producers.into_iter().for_each(|producer| producer.join().unwrap());
    });
}

#[test]
fn a_nudge_against_sleep_and_a_submit_is_never_missed() {
    check(2, || {
        let mailbox = Arc::new(Mailbox::default());
        let nudger = spawn(&mailbox, |mailbox| {
            mailbox.write_news();
            mailbox.wake_if(mailbox.queue.nudge());
        });
        let producer =
            spawn(&mailbox, |mailbox| mailbox.wake_if(mailbox.queue.push(item(1)).unwrap()));
        mailbox.consume(|drain| drain.was_nudged());
        assert_eq!(mailbox.read_news(), 7);
        nudger.join().unwrap();
        producer.join().unwrap();
    });
}

/// An abort is a reason written, and then a close.
#[test]
fn a_submit_against_abort_and_sleep_is_delivered_or_refused() {
    check_outcomes(2, [false, true], || {
        let mailbox = Arc::new(Mailbox::default());
        let aborter = spawn(&mailbox, |mailbox| {
            mailbox.write_news();
            mailbox.wake_if(mailbox.queue.close());
        });
        let producer = spawn(&mailbox, |mailbox| match mailbox.queue.push(item(1)) {
            Ok(wake) => {
                mailbox.wake_if(wake);
                true
            }
            Err(Closed(mut node)) => {
                assert_eq!(*node.get_mut(), 1);
                false
            }
        });
        let mut delivered = 0;
        mailbox.consume(|drain| {
            let is_final = drain.is_final();
            delivered += values(drain).sum::<u32>();
            is_final
        });
        assert_eq!(mailbox.read_news(), 7);
        aborter.join().unwrap();
        let accepted = producer.join().unwrap();
        assert_eq!(delivered, u32::from(accepted));
        assert!(mailbox.queue.push(item(2)).is_err(), "a drain does not reopen the queue");
        accepted
    });
}

#[test]
fn a_chain_against_close_is_delivered_or_refused_whole() {
    check_outcomes(3, [(vec![], vec![1, 2]), (vec![1, 2], vec![])], || {
        let mailbox = Arc::new(Mailbox::default());
        let producer = spawn(&mailbox, |mailbox| {
            let refused = mailbox.queue.push_chain([1, 2].map(item).into_iter().collect()).err();
            refused.map_or(vec![], |Closed(chain)| values(chain.into_iter()).collect())
        });
        thread::yield_now();
        mailbox.queue.close();
        let delivered = values(mailbox.queue.consumer().unwrap().drain()).collect::<Vec<_>>();
        (delivered, producer.join().unwrap())
    });
}

#[test]
fn consumers_take_the_role_one_after_another() {
    check_outcomes(3, [1, 2], || {
        let mailbox = Arc::new(Mailbox::default());
        let consume = |mailbox: &Mailbox| {
            let consumer = mailbox.queue.consumer();
            consumer.map(|_role| mailbox.write_news()).into_iter().count()
        };
        let other = spawn(&mailbox, consume);
        consume(&mailbox) + other.join().unwrap()
    });
}

#[test]
fn a_shared_node_has_one_owner_at_a_time() {
    check_outcomes(3, [1, 2], || {
        let node = Arc::new(Node::new(0));
        let bump = |node: &Node<u32>| node.claim().map_or(0, |mut value| (*value += 1, 1).1);
        let other = Arc::clone(&node);
        let other = thread::spawn(move || bump(&other));
        let bumps = bump(&node) + other.join().unwrap();
        assert_eq!(*node.claim().unwrap(), bumps);
        bumps
    });
}
