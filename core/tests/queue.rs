//! The queue, with users' own nodes and no allocator. Its races are in the loom models.

// The deprecated ways to drain must go on working.
#![allow(deprecated)]

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;

use pinlane_core::queue::{Chain, Claimed, Closed, Node, Queue, Wake};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

#[test]
fn static_nodes_go_round_between_threads_in_each_producers_order() {
    const EACH: usize = 2000;
    static NODES: [Node<(usize, usize)>; 64] = [const { Node::new((0, 0)) }; 64];
    static QUEUE: Queue<Claimed<'static, (usize, usize)>> = Queue::new();
    thread::scope(|scope| {
        for producer in 0..4 {
            scope.spawn(move || {
                let mut sent = 0;
                while sent < EACH {
                    let Some(mut node) = NODES.iter().find_map(Node::claim) else {
                        thread::yield_now();
                        continue;
                    };
                    *node = (producer, sent);
                    QUEUE.push(node).unwrap();
                    sent += 1;
                }
            });
        }
        let (mut consumer, mut next) = (QUEUE.consumer().unwrap(), [0; 4]);
        while next != [EACH; 4] {
            for (producer, number) in consumer.gather().map(|node| *node) {
                assert_eq!(number, next[producer]);
                next[producer] += 1;
            }
            thread::yield_now();
        }
    });
}

#[test]
fn there_is_one_consumer_at_a_time() {
    let queue = Queue::<&mut Node<u8>>::new();
    let first = queue.consumer().unwrap();
    assert!(queue.consumer().is_none());
    drop(first);
    assert!(queue.consumer().is_some());
}

#[test]
fn dropping_a_chain_a_drain_or_a_queue_drops_its_handles() {
    let nodes = [(); 9].map(|()| Node::new(()));
    let free = || nodes.iter().filter(|node| node.claim().is_some()).count();
    let chain = |of: std::ops::Range<usize>| nodes[of].iter().flat_map(Node::claim).collect();
    let queue = Queue::new();
    queue.push_chain(chain(0..2)).unwrap();
    queue.push_chain(chain(2..4)).unwrap();
    let mut drain = queue.consumer().unwrap().drain();
    queue.push_chain(chain(4..6)).unwrap();
    let staged: Chain<_> = chain(6..9);
    assert_eq!(free(), 0);

    drop(drain.next());
    assert_eq!(free(), 1);
    drop(drain);
    assert_eq!(free(), 4);
    drop(queue);
    assert_eq!(free(), 6);
    drop(staged);
    assert_eq!(free(), 9);
}

#[test]
fn for_each_goes_on_from_next_and_a_panic_in_it_loses_no_node() {
    let nodes = [0, 1, 2, 3, 4, 5, 6].map(Node::new);
    let queue = Queue::new();
    for run in [0..3, 3..4, 4..6, 6..7] {
        queue.push_chain(nodes[run].iter().flat_map(Node::claim).collect()).unwrap();
    }
    let mut drain = queue.consumer().unwrap().drain();
    let mut seen = vec![*drain.next().unwrap()];
    let visit = AssertUnwindSafe(|| {
        drain.for_each(|node| {
            seen.push(*node);
            assert_ne!(*node, 4, "a panic in the middle of a chain");
        });
    });
    assert!(catch_unwind(visit).is_err());
    assert_eq!(seen, [0, 1, 2, 3, 4]);
    assert!(nodes.iter().all(|node| node.claim().is_some()));
}

#[derive(Clone, Debug)]
enum Action {
    Push,
    /// Two chains of these lengths, appended and pushed.
    PushChains(usize, usize),
    Drain,
    DrainBackwards,
    Sleep,
    Nudge,
    Close,
}

fn action() -> impl Strategy<Value = Action> {
    prop_oneof![
        20 => Just(Action::Push),
        20 => (0..4usize, 0..4usize).prop_map(|(first, second)| Action::PushChains(first, second)),
        10 => Just(Action::Drain),
        10 => Just(Action::DrainBackwards),
        20 => Just(Action::Sleep),
        5 => Just(Action::Nudge),
        1 => Just(Action::Close),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(2),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn the_queue_agrees_with_a_deque(actions in prop::collection::vec(action(), 0..64)) {
        let mut nodes: Vec<_> = (0..6 * 64).map(Node::new).collect();
        let (mut nodes, mut numbers) = (nodes.iter_mut(), 0..);
        let queue = Queue::new();
        let mut consumer = queue.consumer().unwrap();
        let mut expected = VecDeque::new();
        let (mut is_closed, mut is_asleep, mut is_nudged) = (false, false, false);
        let value = |node: &mut Node<usize>| *node.get_mut();
        for action in actions {
            let wake = match action {
                Action::Push | Action::PushChains(..) => {
                    let (len, pushed) = if let Action::PushChains(first, second) = action {
                        let mut chain: Chain<_> = nodes.by_ref().take(first).collect();
                        chain.append(nodes.by_ref().take(second).collect());
                        let refused = |Closed(chain): Closed<Chain<_>>| chain.into_iter().collect();
                        (first + second, queue.push_chain(chain).map_err(refused))
                    } else {
                        (1, queue.push(nodes.next().unwrap()).map_err(|Closed(node)| vec![node]))
                    };
                    let sent: Vec<_> = numbers.by_ref().take(len).collect();
                    prop_assert_eq!(pushed.is_err(), is_closed && len > 0);
                    match pushed {
                        Ok(wake) => (expected.extend(sent), (len > 0).then_some(wake)).1,
                        Err(refused) => {
                            prop_assert!(refused.into_iter().map(value).eq(sent));
                            None
                        }
                    }
                }
                Action::Drain => {
                    prop_assert_eq!(consumer.is_empty(), expected.is_empty());
                    let drain = consumer.drain();
                    prop_assert_eq!((drain.was_nudged(), drain.is_final()), (is_nudged, is_closed));
                    prop_assert_eq!(drain.is_empty(), expected.is_empty());
                    prop_assert!(drain.map(value).eq(expected.drain(..)));
                    (is_asleep, is_nudged) = (false, false);
                    None
                }
                Action::DrainBackwards => {
                    let mut seen = Vec::new();
                    let drain = consumer.drain_backwards(|node| seen.push(value(node)));
                    prop_assert_eq!((drain.was_nudged(), drain.is_final()), (is_nudged, is_closed));
                    prop_assert!(drain.is_empty() && seen.into_iter().rev().eq(expected.drain(..)));
                    (is_asleep, is_nudged) = (false, false);
                    None
                }
                Action::Sleep => {
                    is_asleep = expected.is_empty() && !is_nudged;
                    prop_assert_eq!(consumer.try_sleep(), is_asleep);
                    None
                }
                Action::Nudge => (is_nudged = true, Some(queue.nudge())).1,
                Action::Close => ((is_nudged, is_closed) = (true, true), Some(queue.close())).1,
            };
            if let Some(wake) = wake {
                prop_assert_eq!(wake == Wake::Needed, std::mem::take(&mut is_asleep));
            }
            prop_assert_eq!(queue.is_closed(), is_closed);
        }
    }
}
