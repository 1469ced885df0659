// The deprecated ways to drain must go on working.
#![allow(deprecated)]

use std::sync::Mutex;

use pinlane_core::queue::{Chain, Node, Queue, Wake};

use crate::inject::{
    failing_every_first_try, pausing_after_a_rival, pausing_at_every_step, without_retries,
};

type Numbers = Queue<Box<Node<u32>>>;

fn node(number: u32) -> Box<Node<u32>> {
    Box::new(Node::new(number))
}

/// Pushes `first` alone, and the next two numbers as a chain.
fn push_three(queue: &Numbers, first: u32) {
    queue.push(node(first)).unwrap();
    queue.push_chain([first + 1, first + 2].map(node).into_iter().collect()).unwrap();
    queue.nudge();
}

fn drained(queue: &Numbers) -> Vec<u32> {
    queue.consumer().unwrap().drain().map(|node| node.into_inner()).collect()
}

#[test]
fn spurious_cas_failures_lose_no_node_wake_or_close() {
    let queue = Numbers::new();
    failing_every_first_try(|| {
        push_three(&queue, 0);
        assert_eq!(drained(&queue), [0, 1, 2]);

        let mut consumer = queue.consumer().unwrap();
        let news: [&dyn Fn() -> Wake; 3] =
            [&|| queue.push(node(3)).unwrap(), &|| queue.nudge(), &|| queue.close()];
        for (bring, expected) in news.into_iter().zip([(false, 1), (true, 0), (true, 0)]) {
            assert!(consumer.try_sleep());
            assert_eq!(bring(), Wake::Needed);
            let drain = consumer.drain();
            assert_eq!((drain.was_nudged(), drain.count()), expected);
        }
        assert!(consumer.drain().is_final());
    });
}

#[test]
fn a_producer_stopped_in_a_retry_stops_no_other() {
    pausing_after_a_rival(
        Numbers::new,
        |queue| push_three(queue, 0),
        |queue| push_three(queue, 10),
        |queue| push_three(queue, 20),
        |queue| {
            let mut all = drained(queue);
            // A stable sort, which keeps each producer's order.
            all.sort_by_key(|number| number / 10);
            assert_eq!(all, [0, 1, 2, 10, 11, 12, 20, 21, 22]);
        },
    );
}

#[test]
fn a_stopped_producer_hides_nothing_from_the_consumer() {
    pausing_at_every_step(
        || (Numbers::new(), Mutex::new(Vec::new())),
        |(queue, _)| push_three(queue, 0),
        |(queue, seen)| {
            push_three(queue, 10);
            *seen.lock().unwrap() = drained(queue);
            assert!(seen.lock().unwrap().ends_with(&[10, 11, 12]));
            assert!(queue.consumer().unwrap().try_sleep());
        },
        |(queue, seen)| {
            let all = seen.into_inner().unwrap().into_iter().chain(drained(&queue));
            assert!(all.filter(|&number| number < 10).eq(0..3));
        },
    );
}

#[test]
fn a_stopped_consumer_stops_no_producer() {
    pausing_at_every_step(
        || {
            let queue = Numbers::new();
            push_three(&queue, 0);
            (queue, Mutex::new(Vec::new()))
        },
        |(queue, seen)| {
            let mut consumer = queue.consumer().unwrap();
            seen.lock().unwrap().extend(consumer.drain().map(|node| node.into_inner()));
            seen.lock().unwrap().extend(consumer.gather().map(|node| node.into_inner()));
            _ = consumer.is_empty() && consumer.try_sleep();
        },
        |(queue, _)| {
            push_three(queue, 3);
            queue.close();
            drop(queue.consumer());
        },
        |(queue, seen)| {
            assert!(seen.into_inner().unwrap().into_iter().chain(drained(&queue)).eq(0..6));
        },
    );
}

#[test]
fn a_stopped_close_either_refuses_a_push_or_lets_it_be_drained() {
    pausing_at_every_step(
        Numbers::new,
        |queue| {
            queue.close();
            assert!(queue.is_closed());
        },
        |queue| {
            let is_accepted = queue.push(node(1)).is_ok();
            assert_eq!(drained(queue).len(), usize::from(is_accepted));
        },
        |queue| assert!(queue.push(node(2)).is_err()),
    );
}

#[test]
fn a_stopped_claim_makes_no_other_wait() {
    let claim = |node: &Node<u32>| node.claim().into_iter().for_each(|mut count| *count += 1);
    let check = |node: Node<u32>| assert!(matches!(*node.claim().unwrap(), 1 | 2));
    pausing_at_every_step(Node::default, claim, claim, check);
}

#[test]
fn wait_free_operations_never_retry() {
    let (queue, shared) = (Numbers::new(), Node::new(0));
    without_retries(|| {
        let mut consumer = queue.consumer().unwrap();
        assert!(consumer.is_empty() && consumer.try_sleep() && !queue.is_closed());
        assert!(shared.claim().is_some());
        assert_eq!((0..3).map(node).collect::<Chain<_>>().into_iter().count(), 3);
    });
}
