use std::sync::Mutex;

use pinlane_core::pool::{Entry, Pool};

use crate::inject::{
    failing_every_first_try, failing_every_third_cas, pausing_after_a_rival, pausing_at_every_step,
    with_plan, without_retries,
};
use crate::numbers::{Numbers, assert_all_free, pool};

/// Refills, spills, unpacks and flushes, with every call that never grows the pool.
fn exercise(pool: &Pool<Numbers>) {
    let (mut cache, mut held) = (pool.cache(), Vec::new());
    held.extend((0..3).filter_map(|_| cache.try_take()));
    cache.try_take_many(4, &mut held, |entry| entry);
    pool.try_take_many(64, &mut held, |entry| entry);
    held.drain(..).for_each(|entry| cache.put(entry));
    held.extend(pool.try_take());
    held.extend((0..6).filter_map(|_| cache.try_take()));
    if let Some(entry) = held.pop() {
        drop(Entry::pool(&entry).unwrap().reclaim(Entry::detach(entry)).unwrap());
    }
    held.extend(held.first().and_then(Entry::pool).and_then(|pool| pool.try_take()));
    if let Some(entry) = held.pop() {
        held.push(look_and_lend(&pool.clone(), entry));
    }
    cache.put_many(held);
    cache.flush();
}

/// Makes every wait-free call.
fn look_and_lend(pool: &Pool<Numbers>, entry: Entry<Numbers>) -> Entry<Numbers> {
    assert!(pool.owns(&entry) && pool.item_ptr(Entry::index(&entry)).is_some());
    assert!(pool.available() <= pool.capacity());
    let entry = pool.reclaim(Entry::detach(entry)).unwrap();
    // SAFETY: each pointer is made here, and is given back once, on this thread.
    unsafe { Entry::from_raw(Entry::into_raw(pool.reclaim_lent(Entry::lend(entry)).unwrap())) }
}

fn stocked(entries: usize, cap: usize) -> Pool<Numbers> {
    let pool = pool(4, cap, 2);
    pool.grow(entries).unwrap();
    pool
}

#[test]
fn spurious_cas_failures_lose_no_entry() {
    let pool = pool(16, 2048, 16);
    failing_every_third_cas(|| {
        let mut cache = pool.cache();
        let entries: Vec<_> = (0..2048).map(|_| cache.take().unwrap()).collect();
        entries.into_iter().for_each(|entry| cache.put(entry));
        drop(cache);
        exercise(&pool);
        assert_all_free(&pool, 2048);
    });
    failing_every_first_try(|| exercise(&pool));
    assert_all_free(&pool, 2048);
}

#[test]
fn a_thread_stopped_anywhere_stops_no_other() {
    pausing_at_every_step(
        || stocked(12, 12),
        exercise,
        exercise,
        |pool| assert_all_free(&pool, 12),
    );
}

#[test]
fn a_thread_stopped_while_growing_stops_no_taker_or_returner() {
    let grow = |pool: &Pool<Numbers>| pool.grow(4).unwrap();
    let others = |pool: &Pool<Numbers>| {
        drop((0..8).map(|_| pool.take().unwrap()).collect::<Vec<_>>());
        exercise(pool);
    };
    pausing_at_every_step(|| stocked(8, 12), grow, others, |pool| assert_all_free(&pool, 12));
}

#[test]
fn a_close_and_a_return_never_wait_for_each_other() {
    type Part = Mutex<Option<Box<dyn Send>>>;
    for victim in [0, 1] {
        let set_up = || {
            let pool = stocked(2, 2);
            let (live, entry) = (pool.source().live(), pool.take().unwrap());
            let parts: [Box<dyn Send>; 2] = [Box::new(pool), Box::new(entry)];
            (live, parts.map(|part| Part::new(Some(part))))
        };
        pausing_at_every_step(
            set_up,
            |(_, parts)| drop(parts[victim].lock().unwrap().take()),
            |(_, parts)| drop(parts[1 - victim].lock().unwrap().take()),
            |(live, _)| assert_eq!(live.items(), 0),
        );
    }
}

#[test]
fn a_stopped_taker_stops_no_other_while_entries_are_free() {
    let take = |pool: &Pool<Numbers>| drop((pool.take().unwrap(), pool.cache().take().unwrap()));
    pausing_at_every_step(|| stocked(12, 12), take, take, |pool| assert_all_free(&pool, 12));
}

#[test]
fn wait_free_operations_never_retry_and_a_warm_cache_uses_no_atomic() {
    let pool = stocked(12, 12);
    let mut cache = pool.cache();
    let entry = cache.take().unwrap();
    let entry = without_retries(|| look_and_lend(&pool, entry));
    let no_step = |_| panic!("a warm cache took an atomic step");
    let again = with_plan(no_step, || {
        cache.put(entry);
        cache.take()
    });
    assert!(again.is_ok());
}

#[test]
fn a_thread_stopped_in_a_retry_stops_no_other() {
    let through_a_cache = |pool: &Pool<Numbers>| drop(pool.cache().try_take());
    let check = |pool: &Pool<Numbers>| assert_all_free(pool, 12);
    pausing_after_a_rival(|| stocked(12, 12), through_a_cache, exercise, exercise, check);
}

#[test]
fn a_thread_stopped_while_trimming_hides_at_most_one_entry_of_a_chunk_in_use() {
    let set_up = || {
        let pool = stocked(8, 12);
        let held = Mutex::new(pool.try_take());
        pool.grow(4).unwrap();
        (pool, held)
    };
    type Parts = (Pool<Numbers>, Mutex<Option<Entry<Numbers>>>);
    let others = |(pool, _): &Parts| {
        drop((0..6).map(|_| pool.try_take().unwrap()).collect::<Vec<_>>());
        let mut cache = pool.cache();
        drop((0..6).map(|_| cache.try_take().unwrap()).collect::<Vec<_>>());
    };
    let check = |(pool, held): Parts| {
        drop(held);
        assert_all_free(&pool, pool.capacity() as u32);
    };
    pausing_at_every_step(set_up, |(pool, _)| _ = pool.trim(|()| true).unwrap(), others, check);
}
