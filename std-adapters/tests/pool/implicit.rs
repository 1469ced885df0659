use std::cell::RefCell;
use std::sync::{Arc, mpsc};
use std::thread;

use pinlane::buffer::{Buffer, Entry, Pool, flush_implicit_caches};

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
