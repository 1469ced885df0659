use std::sync::mpsc;
use std::thread;

use pinlane::buffer::{Entry, Pool, TakeError};

use crate::take;

#[test]
fn a_cache_is_bounded_by_entry_bytes_and_by_the_cap() {
    let bounds = [
        (Pool::builder(64), 512),
        (Pool::builder(64 << 10), 8),
        (Pool::builder(1 << 20), 2),
        (Pool::builder(64).max_entries(600), 74),
        (Pool::builder(64).magazine_size(3), 6),
        (Pool::builder(64).magazine_size(0), 0),
    ];
    for (builder, bound) in bounds {
        let pool = builder.build().unwrap();
        let mut cache = pool.cache();
        let parked = take(&pool, bound + 40).into_iter().map(|entry| {
            cache.put(entry);
            cache.parked()
        });
        assert_eq!(parked.max(), Some(bound));
    }
}

#[test]
fn a_pool_of_one_is_never_stuck_in_a_cache() {
    let pool = Pool::builder(64).max_entries(1).build().unwrap();
    let (mut first, mut second) = (pool.cache(), pool.cache());
    let entry = first.take().unwrap();
    first.put(entry);
    second.take().unwrap();
}

#[test]
fn parked_entries_are_out_of_reach_until_a_flush_or_a_drop() {
    let pool = Pool::builder(64).max_entries(4).magazine_size(2).build().unwrap();
    let mut cache = pool.cache();
    cache.put_many(take(&pool, 4));
    assert!(matches!(pool.take(), Err(TakeError::AtCap { .. })));

    cache.flush();
    cache.put_many(take(&pool, 4));
    assert_eq!(pool.stats().available, 0);
    drop(cache);
    assert_eq!(pool.stats().available, 4);
}

#[test]
fn an_uncached_take_finds_the_magazines_that_caches_spilled() {
    let pool = Pool::builder(64).max_entries(64).magazine_size(4).build().unwrap();
    let mut cache = pool.cache();
    cache.put_many(take(&pool, 64));
    let found: Vec<_> = std::iter::from_fn(|| pool.try_take()).collect();
    assert_eq!((found.len(), cache.parked()), (56, 8));
}

#[test]
fn an_entry_put_in_the_wrong_cache_goes_home() {
    let [ours, theirs] = [8, 4096].map(|size| Pool::builder(size).initial(3).build().unwrap());
    let mut cache = theirs.cache();
    cache.put(ours.take().unwrap());
    cache.put_many([ours.take().unwrap(), theirs.take().unwrap(), ours.take().unwrap()]);
    theirs.put_many(take(&ours, 3));
    assert_eq!((ours.stats().available, theirs.stats().available, cache.parked()), (3, 2, 1));
}

#[test]
fn a_bulk_take_gives_all_or_nothing() {
    type TakeMany<'a> = &'a mut dyn FnMut(usize, &mut Vec<Entry>) -> Result<(), TakeError>;

    fn check(take_many: TakeMany<'_>) {
        let mut out = Vec::new();
        take_many(0, &mut out).unwrap();
        take_many(700, &mut out).unwrap();
        for too_many in [301, 1001, usize::MAX] {
            assert!(matches!(take_many(too_many, &mut out), Err(TakeError::AtCap { .. })));
            assert_eq!(out.len(), 700);
        }
        take_many(300, &mut out).unwrap();
        out.sort_unstable_by_key(Entry::index);
        assert!(out.iter().map(|entry| entry.index().get()).eq(0..1000));
    }

    let builder = || Pool::builder(8).growth_step(90).max_entries(1000);
    let mut cache = builder().build().unwrap().cache();
    check(&mut |count, out| cache.take_many(count, out));
    for implicit in [false, true] {
        let pool = builder().implicit_cache(implicit).build().unwrap();
        check(&mut |count, out| pool.take_many(count, out));
    }
}

#[test]
fn entries_cross_threads_with_one_owner_each_and_none_lost() {
    let pool = Pool::builder(8).growth_step(16).magazine_size(8).state(|_| Ok::<_, String>(false));
    let pool = pool.build().unwrap();
    thread::scope(|scope| {
        for pair in 0..3u64 {
            let (send, receive) = mpsc::sync_channel(32);
            let (mut taker, mut returner, pool) = (pool.cache(), pool.cache(), &pool);
            let stamps = move || (0..10_000).map(move |round: u64| round << 8 | pair);
            scope.spawn(move || {
                for stamp in stamps() {
                    let entry = if stamp % 5 == 0 { pool.take() } else { taker.take() };
                    let mut entry = entry.unwrap();
                    assert!(!std::mem::replace(entry.state_mut(), true), "it has two owners");
                    entry.copy_from_slice(&stamp.to_ne_bytes());
                    send.send(entry).unwrap();
                }
            });
            scope.spawn(move || {
                for (mut entry, stamp) in receive.iter().zip(stamps()) {
                    assert_eq!(*entry, stamp.to_ne_bytes());
                    *entry.state_mut() = false;
                    if stamp % 7 == 0 { drop(entry) } else { returner.put(entry) }
                }
            });
        }
    });
    let stats = pool.stats();
    assert_eq!(stats.available, stats.capacity);
    assert!(stats.capacity < 1000, "entries were not reused: {stats:?}");
}

/// Takes all that can be taken, and gives the error's count of parked entries.
fn exhaust(pool: &Pool) -> (usize, usize) {
    let taken: Vec<_> = std::iter::from_fn(|| pool.take().ok()).collect();
    let error = pool.take().unwrap_err();
    let TakeError::AtCap { parked, .. } = error else { panic!("{error}") };
    assert_eq!(error.to_string().contains(&format!("{parked} are parked")), parked > 0, "{error}");
    (taken.len(), parked)
}

#[test]
fn twelve_idle_threads_park_at_most_half_of_a_capped_pool_and_the_error_counts_them() {
    for implicit in [false, true] {
        let builder = Pool::builder(64).initial(256).max_entries(256).implicit_cache(implicit);
        let (pool, idle) = (builder.build().unwrap(), std::sync::Barrier::new(13));
        // The count is of claimed room, which a cache that races with another's refill may not fill.
        let turns = std::sync::Mutex::new(());
        let counts = thread::scope(|scope| {
            for _ in 0..12 {
                scope.spawn(|| {
                    let (mut cache, turn) = (pool.cache(), turns.lock());
                    match implicit {
                        true => drop(pool.take()),
                        false => cache.take().into_iter().for_each(|entry| cache.put(entry)),
                    }
                    drop(turn);
                    // Idle until the count is over, and then gone without a destructor.
                    (0..2).for_each(|_| _ = idle.wait());
                    std::mem::forget(cache);
                });
            }
            idle.wait();
            let counts = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| exhaust(&pool)));
            idle.wait();
            counts
        });
        let (taken, parked) = counts.unwrap();
        assert!((128..256).contains(&taken), "{taken}");
        assert_eq!(taken + parked, 256);
    }
}

#[test]
fn any_number_of_full_caches_park_at_most_half_and_a_flush_frees_their_room() {
    for cap in [15, 16, 33, 256, 5000] {
        let pool = Pool::builder(64).max_entries(cap).build().unwrap();
        let fill = |_| {
            let (mut cache, mut entries) = (pool.cache(), Vec::new());
            cache.take_many(cap.div_ceil(2), &mut entries).unwrap();
            cache.put_many(entries);
            cache
        };
        let mut caches: Vec<_> = (0..40).map(fill).collect();
        let parked: usize = caches.iter().map(|cache| cache.parked()).sum();
        let (taken, reported) = exhaust(&pool);
        assert!(taken == cap - parked && parked <= reported && reported <= cap / 2, "{cap}");

        caches.iter_mut().for_each(|cache| cache.flush());
        assert_eq!(exhaust(&pool), (cap, 0));
        let last = fill(0);
        assert_eq!(last.parked() + last.room(), 2 * (cap / 16).min(256));
    }
}

#[test]
fn a_new_or_flushed_cache_of_a_capped_pool_has_room_for_two_magazines() {
    let capped = || Pool::builder(64).max_entries(64);
    for (builder, room) in [(capped(), 8), (capped().magazine_size(16), 32)] {
        let pool = builder.build().unwrap();
        let mut cache = pool.cache();
        for _ in 0..2 {
            assert_eq!(cache.room(), room);
            cache.put(pool.take().unwrap());
            assert_eq!(cache.parked(), 1);
            cache.flush();
        }
    }
}
