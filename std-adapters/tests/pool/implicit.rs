use std::cell::RefCell;
use std::sync::{Arc, mpsc};
use std::thread;

use pinlane::buffer::{Buffer, Entry, Pool, flush_implicit_caches};
use pinlane_test_support::instructions_in;

use crate::nic::Nic;
use crate::take;

fn pool(entry_size: usize) -> (Pool, Arc<Nic>) {
    let nic = Nic::new();
    let builder = Pool::builder(entry_size).initial(8).magazine_size(4).domain(nic.clone());
    (builder.implicit_cache(true).build().unwrap(), nic)
}

#[test]
fn plain_take_and_drop_go_through_the_threads_cache() {
    let (pool, _) = pool(64);
    drop(take(&pool, 8));
    assert_eq!(pool.stats().available, 0);
    let mut found = vec![pool.try_take().unwrap()];
    assert_eq!(pool.try_take_many(9, &mut found), 7);

    drop(found);
    flush_implicit_caches();
    assert_eq!((pool.stats().available, pool.capacity()), (8, 8));
}

#[test]
fn a_thread_that_only_drops_gets_a_cache_and_flushes_it_on_exit() {
    let (pool, _) = pool(64);
    let (entries, clone) = (take(&pool, 8), pool.clone());
    let dropper = thread::spawn(move || {
        drop(entries);
        clone.stats().available
    });
    assert_eq!((dropper.join().unwrap(), pool.stats().available), (0, 8));
}

#[test]
fn one_thread_keeps_many_pools_apart() {
    let pools: Vec<_> = (1..=20).map(|size| pool(size).0).collect();
    for _ in 0..20 {
        let entries: Vec<_> = pools.iter().map(|pool| pool.take().unwrap()).collect();
        assert!(entries.iter().map(Buffer::len).eq(1..=20));
    }
    assert!(pools.iter().all(|pool| pool.stats().available == 4));
}

#[test]
fn the_last_handle_releases_its_own_threads_cache() {
    let (pool, nic) = pool(64);
    let late = pool.take().unwrap();
    drop(pool.clone());
    assert_eq!(pool.stats().available, 4);
    drop(pool);
    assert_eq!(nic.counts(), (1, 0));
    drop(late);
    assert_eq!(nic.counts(), (1, 1));
}

#[test]
fn another_threads_cache_keeps_the_pool_until_it_flushes() {
    let (pool, nic) = pool(64);
    let entry = pool.take().unwrap();
    let ((to_main, from_worker), (to_worker, from_main)) = (mpsc::channel(), mpsc::channel());
    let seen = nic.clone();
    let worker = thread::spawn(move || {
        drop(entry);
        to_main.send(()).unwrap();
        from_main.recv().unwrap();
        flush_implicit_caches();
        seen.counts()
    });
    from_worker.recv().unwrap();
    drop(pool);
    assert_eq!(nic.counts(), (1, 0));
    to_worker.send(()).unwrap();
    assert_eq!(worker.join().unwrap(), (1, 1));
}

#[test]
fn an_entry_dropped_while_its_thread_exits_is_not_lost() {
    thread_local! {
        static EARLY: RefCell<Vec<Entry>> = const { RefCell::new(Vec::new()) };
        static LATE: RefCell<Vec<Entry>> = const { RefCell::new(Vec::new()) };
    }
    let (pool, _) = pool(64);
    let clone = pool.clone();
    // One destructor runs before the caches' own and one after, whichever way the system goes.
    let worker = thread::spawn(move || {
        EARLY.with_borrow_mut(|early| early.extend(take(&clone, 2)));
        LATE.set(take(&clone, 2));
    });
    worker.join().unwrap();
    assert_eq!(pool.stats().available, 8);
}

#[test]
fn a_teardown_may_drop_entries_of_another_implicit_pool() {
    let (inner, nic) = pool(64);
    let outer = Pool::builder(8).initial(3).implicit_cache(true).state(move |_| inner.take());
    let outer = outer.build().unwrap();
    drop(outer.take());
    drop(outer);
    assert_eq!(nic.counts(), (1, 1));
}

#[test]
fn a_take_and_drop_is_the_same_work_among_1000_pools_as_with_one() {
    let work = |count: usize| {
        let pools: Vec<_> = (0..count).map(|_| pool(64).0).collect();
        // The first round makes the caches.
        pools.iter().chain(&pools).for_each(|pool| drop(pool.take()));
        let in_turn = [0, count / 3, count / 2, count - 1].map(|position| &pools[position]);
        instructions_in(|| in_turn.iter().for_each(|pool| drop(pool.take())))
    };
    let (one, many) = (work(1), work(1000));
    assert!(one > instructions_in(|| ()) + 4 * 20, "{one}");
    assert!(many <= one + one / 10, "{many} instructions, against {one}");
}

#[test]
fn a_thread_finds_each_of_1000_caches_as_pools_come_and_go() {
    let mut pools: Vec<_> = (1..=1000).map(|size| pool(size).0).collect();
    for round in 0..3 {
        for _ in 0..2 {
            let entries: Vec<_> = pools.iter().map(|pool| pool.take().unwrap()).collect();
            assert!(entries.iter().map(Buffer::len).eq(1..=1000));
        }
        // One magazine is parked: not none, as with no cache, nor two, as with a second cache.
        assert!(pools.iter().all(|pool| pool.stats().available == 4));
        for size in (1 + round..=1000).step_by(7) {
            pools[size - 1] = pool(size).0;
        }
    }
}

#[test]
fn a_new_pool_never_gets_the_cache_that_a_thread_kept_of_a_dropped_one() {
    let (old, _) = pool(1);
    drop(old.take());
    thread::spawn(move || drop(old)).join().unwrap();
    for size in 2..10 {
        assert_eq!(pool(size).0.take().unwrap().len(), size);
    }
}

#[test]
fn an_implicit_cache_parks_two_magazines_at_most_and_gives_the_last_entry_first() {
    for magazine_size in [0, 1, 4] {
        let builder = Pool::builder(64).initial(40).magazine_size(magazine_size);
        let pool = builder.implicit_cache(true).build().unwrap();
        let parked = take(&pool, 40).into_iter().zip(1..).map(|(entry, returned)| {
            let index = entry.index();
            drop(entry);
            assert_eq!(pool.take().unwrap().index(), index);
            returned - pool.stats().available
        });
        assert_eq!(parked.max(), Some(2 * magazine_size));
    }
}

#[test]
fn a_threads_pools_start_at_different_offsets() {
    let pools: Vec<_> = (0..4).map(|_| pool(64).0).collect();
    assert!(pools.iter().map(|pool| pool.take().unwrap().index().get()).eq(0..4));
}
