//! The pool of plain values.

#![cfg(feature = "alloc")]

use std::sync::Arc;
use std::thread;

use pinlane_core::pool::Pool;
use pinlane_core::queue::{Linked, Queue};

#[test]
fn a_growth_is_sized_by_its_values() {
    fn step<const LEN: usize>() -> usize {
        let pool = Pool::from_fn(|| [0u8; LEN]);
        assert_eq!(pool.capacity(), 0);
        drop(pool.take().unwrap());
        pool.capacity()
    }
    assert_eq!([step::<0>(), step::<8>(), step::<4096>(), step::<70_000>()], [64, 64, 16, 1]);
}

#[test]
fn entries_from_thread_caches_go_through_a_queue_and_outlive_their_pool() {
    let alive = Arc::new(());
    let theirs = Arc::clone(&alive);
    let pool = Pool::from_fn(move || Linked::new((0, Arc::clone(&theirs))));
    let queue = Queue::new();
    thread::scope(|scope| {
        for first in [0, 1000] {
            let (mut cache, queue) = (pool.cache(), &queue);
            scope.spawn(move || {
                for number in first..first + 1000 {
                    let mut entry = cache.take().unwrap();
                    entry.0 = number;
                    queue.push(entry).unwrap();
                }
            });
        }
    });
    drop(pool);
    let mut numbers: Vec<_> = queue.consumer().unwrap().drain().map(|entry| entry.0).collect();
    numbers.sort_unstable();
    assert!(numbers.into_iter().eq(0..2000));
    assert_eq!(Arc::strong_count(&alive), 1);
}
