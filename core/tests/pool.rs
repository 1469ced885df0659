//! What only the core pool's own users can reach. The rest is tested through `pinlane`'s pool.

#![cfg(feature = "alloc")]

#[path = "support/numbers.rs"]
mod numbers;

use std::panic::{AssertUnwindSafe, catch_unwind};

use numbers::{Numbers, assert_all_free, pool};
use pinlane_core::pool::{Config, Entry, Index, MAX_ENTRIES, Pool, TakeError};

#[test]
fn items_keep_their_address_and_index_as_the_pool_grows() {
    let pool = pool(7, 1000, 8);
    let raw: Vec<_> = (0..1000).map(|_| Entry::into_raw(pool.take().unwrap())).collect();
    assert_eq!(pool.take().unwrap_err(), TakeError::AtCap);
    assert_eq!(pool.item_ptr(Index::new(1000)), None);
    for raw in raw {
        // SAFETY: each pointer came from `into_raw`, and is used once.
        let entry = unsafe { Entry::<Numbers>::from_raw(raw) };
        assert_eq!(Entry::index(&entry).get(), entry.value);
        assert_eq!(pool.item_ptr(Entry::index(&entry)), Some(raw));
    }
    assert_all_free(&pool, 1000);
}

#[test]
fn items_are_found_whatever_the_size_of_the_first_growth() {
    for (first, cap) in [(1, 1), (1, 70), (2, 3), (3, 3), (5, 6), (16, 17), (17, 70)] {
        let pool = pool(1, cap, 2);
        pool.grow(first).unwrap();
        let entries: Vec<_> = (0..cap).map(|_| pool.take().unwrap()).collect();
        for entry in entries {
            assert_eq!(Entry::index(&entry).get(), entry.value);
            assert_eq!(pool.item_ptr(Entry::index(&entry)), Some((&*entry).into()));
        }
        assert_all_free(&pool, cap as u32);
    }
}

#[test]
fn a_panic_in_the_middle_of_a_bulk_return_loses_no_entry() {
    let pool = pool(8, 8, 4);
    let (mut cache, entries) = (pool.cache(), [(); 8].map(|()| pool.take().unwrap()));
    let mut count = 0;
    let entries = entries.into_iter().inspect(|_| {
        count += 1;
        assert!(count < 6, "the sixth is one too many");
    });
    assert!(catch_unwind(AssertUnwindSafe(|| cache.put_many(entries))).is_err());
    assert_eq!(cache.parked(), 5);
    drop(cache);
    assert_all_free(&pool, 8);
}

#[test]
fn a_raw_entry_cannot_be_reclaimed_by_its_index() {
    let pool = pool(1, 1, 0);
    let entry = pool.reclaim(Entry::detach(pool.take().unwrap())).unwrap();
    let raw = Entry::into_raw(entry);
    assert!(pool.reclaim(Index::new(0)).is_err());
    // SAFETY: the pointer came from `into_raw`, and is used once.
    drop(unsafe { Entry::<Numbers>::from_raw(raw) });
}

#[test]
fn a_panic_in_the_source_undoes_the_growth_and_frees_the_lock() {
    let pool = pool(4, 8, 2);
    let live = pool.source().live();
    pool.grow(4).unwrap();
    *pool.source().cursed.lock().unwrap() = Some(6);
    assert!(catch_unwind(AssertUnwindSafe(|| pool.grow(4))).is_err());
    assert_eq!((pool.capacity(), live.items()), (4, 4));

    *pool.source().cursed.lock().unwrap() = None;
    pool.grow(4).unwrap();
    assert_all_free(&pool, 8);
    drop(pool);
    assert_eq!(live.items(), 0);
}

#[test]
fn a_panic_in_a_bulk_take_loses_no_entry_and_gives_none_out_twice() {
    for (is_cached, fatal_call) in (1..=8).flat_map(|call| [(false, call), (true, call)]) {
        let pool = pool(8, 8, 4);
        pool.grow(8).unwrap();
        let (mut cache, mut out, mut calls) = (pool.cache(), Vec::new(), 0);
        let wrap = |entry| {
            calls += 1;
            assert_ne!(calls, fatal_call, "scripted panic");
            entry
        };
        let take = || match is_cached {
            true => cache.try_take_many(8, &mut out, wrap),
            false => pool.try_take_many(8, &mut out, wrap),
        };
        assert!(catch_unwind(AssertUnwindSafe(take)).is_err());
        drop((cache, out));
        assert_all_free(&pool, 8);
    }
}

#[test]
fn a_config_out_of_range_names_its_field() {
    let field = |config| Pool::new(Numbers::default(), config).unwrap_err().field;
    assert_eq!(field(Config::new(0, None)), "growth_step");
    assert_eq!(field(Config::new(1, Some(0))), "max_entries");
    assert_eq!(field(Config::new(1, Some(MAX_ENTRIES + 1))), "max_entries");
    let mut config = Config::new(1, None);
    config.magazine_size += 1;
    assert_eq!(field(config), "magazine_size");
}

#[test]
fn a_trim_that_is_refused_or_panics_loses_no_entry() {
    let pool = pool(4, 12, 2);
    let (live, mut asked) = (pool.source().live(), 0);
    (0..3).for_each(|_| pool.grow(4).unwrap());
    let agree_once = |_: &()| {
        asked += 1;
        assert!(asked < 2, "scripted panic");
        true
    };
    assert!(catch_unwind(AssertUnwindSafe(|| pool.trim(agree_once))).is_err());
    assert_eq!((pool.trim(|()| false), live.items()), (Ok(0), 12));
    assert_all_free(&pool, 12);
    assert_eq!((pool.trim(|()| true), live.items()), (Ok(12), 0));
    pool.grow(12).unwrap();
    assert_all_free(&pool, 12);
}
