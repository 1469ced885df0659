//! Models of the pool: growth, the depot, and the close.
//!
//! Each item is a loom cell, written when it is made, by each owner and at teardown.

#![cfg(pinlane_loom)]

use std::sync::{Arc, Mutex};

use loom::cell::Cell;
use loom::thread;
use pinlane_core::pool::{
    Config, Entry, HandleCount, Index, OwnerWord, Pool, ReclaimError, Source, TakeError,
};
use pinlane_loom_tests::{check, check_outcomes, spawn};

/// Behind `std`'s mutex, which loom does not see, so it orders nothing.
#[derive(Debug, Default)]
struct Ledger {
    chunks: u32,
    failures_left: u32,
    retired: u32,
    uses: u32,
    missing_at_close: Option<usize>,
    teardowns: u32,
}

/// The cell is written by each grower and at teardown, and any owner may read it in between.
struct Cells(Arc<Mutex<Ledger>>, Cell<()>);

// SAFETY: loom runs one thread at a time, and fails the model on a race for the cell.
unsafe impl Sync for Cells {}

impl Source for Cells {
    type Item = Cell<u32>;
    type Chunk = ();
    type Error = ();

    fn chunk(&self, _: usize) -> Result<(), ()> {
        self.1.set(());
        let mut ledger = self.0.lock().unwrap();
        if ledger.failures_left > 0 {
            ledger.failures_left -= 1;
            return Err(());
        }
        ledger.chunks += 1;
        Ok(())
    }

    fn item(&self, _: &mut (), _: usize, _: Index) -> Result<Cell<u32>, ()> {
        Ok(Cell::new(0))
    }

    fn retire(&self, _: Index, item: Cell<u32>) {
        let uses = item.replace(0);
        let mut ledger = self.0.lock().unwrap();
        ledger.retired += 1;
        ledger.uses += uses;
    }

    fn closed(&self, missing: usize) {
        self.0.lock().unwrap().missing_at_close = Some(missing);
    }
}

impl Drop for Cells {
    fn drop(&mut self) {
        self.1.set(());
        self.0.lock().unwrap().teardowns += 1;
    }
}

fn pool(step: usize, cap: usize, magazine_size: usize) -> (Pool<Cells>, Arc<Mutex<Ledger>>) {
    let ledger = Arc::new(Mutex::new(Ledger::default()));
    let mut config = Config::new(step, Some(cap));
    config.magazine_size = magazine_size;
    (Pool::new(Cells(ledger.clone(), Cell::new(())), config).unwrap(), ledger)
}

/// Uses an entry and gives it up for good.
fn keep(entry: Entry<Cells>) -> u32 {
    use_once(&entry);
    Entry::index(&std::mem::ManuallyDrop::new(entry)).get()
}

fn use_once(entry: &Entry<Cells>) {
    entry.set(entry.get() + 1);
}

/// Leaves one full magazine of two in the depot, and every other entry out for good.
fn pool_with_one_magazine() -> Arc<Pool<Cells>> {
    let (pool, _) = pool(5, 5, 2);
    let entries: Vec<_> = (0..5).map(|_| pool.take().unwrap()).collect();
    let mut cache = pool.cache();
    entries.into_iter().for_each(|entry| cache.put(entry));
    (0..3).for_each(|_| _ = keep(cache.try_take().unwrap()));
    assert_eq!((cache.parked(), pool.available()), (0, 2));
    Arc::new(pool)
}

#[test]
fn each_thread_that_grows_the_pool_gets_an_entry() {
    check_outcomes(3, [(0, 1), (1, 0)], || {
        let pool = Arc::new(pool(1, 8, 0).0);
        let other = spawn(&pool, |pool| keep(pool.take().unwrap()));
        let taken = (keep(pool.take().unwrap()), other.join().unwrap());
        assert_eq!(pool.capacity(), 2);
        taken
    });
}

#[test]
fn the_cap_is_exact() {
    check_outcomes(3, [(true, false), (false, true)], || {
        let pool = Arc::new(pool(1, 1, 0).0);
        let take = |pool: &Pool<Cells>| match pool.take() {
            Ok(entry) => keep(entry) == 0,
            Err(error) => error != TakeError::AtCap,
        };
        let other = spawn(&pool, take);
        (take(&pool), other.join().unwrap())
    });
}

/// With a cap of 2 a miss would be a false "at the cap", and with 4 a needless chunk.
#[test]
fn a_take_never_misses_the_chunk_that_another_thread_is_adding() {
    for cap in [2, 4] {
        check_outcomes(3, [(0, 1), (1, 0)], move || {
            let (pool, ledger) = pool(2, cap, 0);
            let pool = Arc::new(pool);
            let other = spawn(&pool, |pool| keep(pool.take().unwrap()));
            let taken = (keep(pool.take().unwrap()), other.join().unwrap());
            assert_eq!(ledger.lock().unwrap().chunks, 1);
            taken
        });
    }
}

#[test]
fn a_failed_growth_fails_only_its_own_take() {
    check_outcomes(3, [(Some(0), None), (None, Some(0))], || {
        let (pool, ledger) = pool(1, 8, 0);
        ledger.lock().unwrap().failures_left = 1;
        let pool = Arc::new(pool);
        let other = spawn(&pool, |pool| pool.take().ok().map(keep));
        (pool.take().ok().map(keep), other.join().unwrap())
    });
}

#[test]
fn a_bulk_take_can_follow_a_stale_link_into_a_new_chunk() {
    check_outcomes(3, [0, 1, 2], || {
        let pool = Arc::new(pool(1, 8, 0).0);
        pool.grow(2).unwrap();
        keep(pool.take().unwrap());
        let bulk = spawn(&pool, |pool| pool.try_take_many(2, &mut Vec::new(), keep));
        // Entry 1 goes back on top of entry 2, whose segment the other thread has never seen.
        let old = pool.try_take();
        // On a third thread, or the fence of the growth would cover the link as well.
        spawn(&pool, |pool| pool.grow(1).unwrap()).join().unwrap();
        drop(old);
        let taken = bulk.join().unwrap();
        assert_eq!(taken + pool.available(), 2);
        taken
    });
}

#[test]
fn a_lookup_by_index_sees_a_whole_entry_or_none() {
    check_outcomes(3, [false, true], || {
        let pool = Arc::new(pool(1, 8, 0).0);
        let reader = spawn(&pool, |pool| {
            // SAFETY: the pool keeps the item alive, and nobody takes it.
            pool.item_ptr(Index::new(0)).map(|item| unsafe { item.as_ref() }.get())
        });
        pool.grow(1).unwrap();
        reader.join().unwrap() == Some(0)
    });
}

#[test]
fn a_magazine_carries_entries_from_cache_to_cache() {
    check_outcomes(3, [None, Some(1)], || {
        let pool = Arc::new(pool(3, 3, 1).0);
        let entries: Vec<_> = (0..3).map(|_| pool.take().unwrap()).collect();
        let (mut giver, mut taker) = (pool.cache(), pool.cache());
        let taker = thread::spawn(move || taker.try_take().map(keep));
        for entry in entries {
            use_once(&entry);
            giver.put(entry);
        }
        let taken = taker.join().unwrap();
        assert_eq!(giver.parked() + pool.available() + usize::from(taken.is_some()), 3);
        taken
    });
}

#[test]
fn one_of_two_caches_gets_the_last_magazine() {
    check_outcomes(3, [(true, false), (false, true)], || {
        let pool = pool_with_one_magazine();
        let take = |pool: &Pool<Cells>| {
            let mut cache = std::mem::ManuallyDrop::new(pool.cache());
            cache.try_take().map(keep).is_some()
        };
        let other = spawn(&pool, take);
        (take(&pool), other.join().unwrap())
    });
}

#[test]
fn a_take_never_misses_the_magazine_that_another_thread_is_unpacking() {
    check_outcomes(3, [(2, 3), (3, 2)], || {
        let pool = pool_with_one_magazine();
        let other = spawn(&pool, |pool| keep(pool.take().unwrap()));
        (keep(pool.take().unwrap()), other.join().unwrap())
    });
}

fn assert_torn_down_once(ledger: &Mutex<Ledger>, entries: u32, uses: u32) -> usize {
    let ledger = ledger.lock().unwrap();
    assert_eq!((ledger.teardowns, ledger.retired, ledger.uses), (1, entries, uses));
    ledger.missing_at_close.unwrap()
}

#[test]
fn whoever_is_last_tears_down_a_pool_dropped_with_entries_out() {
    check_outcomes(2, [0, 1, 2], || {
        let (pool, ledger) = pool(2, 2, 0);
        let entries = [pool.take().unwrap(), pool.take().unwrap()];
        let returners = entries.map(|entry| thread::spawn(move || use_once(&entry)));
        drop(pool);
        returners.into_iter().for_each(|returner| returner.join().unwrap());
        assert_torn_down_once(&ledger, 2, 2)
    });
}

#[test]
fn the_closer_takes_over_an_entry_returned_just_before() {
    check_outcomes(3, [0, 1], || {
        let (pool, ledger) = pool(2, 2, 0);
        let entry = pool.take().unwrap();
        let closer = thread::spawn(move || drop(pool));
        use_once(&entry);
        drop(entry);
        closer.join().unwrap();
        assert_torn_down_once(&ledger, 2, 1)
    });
}

#[test]
fn the_last_owner_sees_what_the_others_grew_and_deposited() {
    check(3, || {
        let (pool, ledger) = pool(3, 3, 1);
        let mut cache = pool.cache();
        let other = thread::spawn(move || {
            let entries: Vec<_> = (0..3).map(|_| cache.take().unwrap()).collect();
            for entry in entries {
                use_once(&entry);
                cache.put(entry);
            }
        });
        drop(pool);
        other.join().unwrap();
        assert_eq!(assert_torn_down_once(&ledger, 3, 3), 0);
    });
}

#[test]
fn teardown_comes_after_every_use_by_an_owner() {
    check(3, || {
        let (pool, ledger) = pool(1, 1, 0);
        let clone = pool.clone();
        let other = thread::spawn(move || clone.source().1.get());
        pool.source().1.get();
        drop(pool);
        other.join().unwrap();
        assert_eq!(assert_torn_down_once(&ledger, 0, 0), 0);
    });
}

#[test]
fn an_entry_reopens_its_pool_only_before_the_close() {
    check_outcomes(3, [false, true], || {
        let (pool, ledger) = pool(1, 1, 0);
        let entry = pool.take().unwrap();
        let closer = thread::spawn(move || drop(pool));
        use_once(&entry);
        let reopened = Entry::pool(&entry).map(|pool| pool.cache().put(entry)).is_some();
        closer.join().unwrap();
        assert_torn_down_once(&ledger, 1, 1);
        reopened
    });
}

#[test]
fn a_detached_entry_is_reclaimed_once() {
    check_outcomes(3, [false, true], || {
        let pool = Arc::new(pool(1, 1, 0).0);
        let entry = pool.take().unwrap();
        let other = spawn(&pool, |pool| pool.reclaim(Index::new(0)).map(keep).is_ok());
        use_once(&entry);
        let ours = pool.reclaim(Entry::detach(entry)).map(keep).is_ok();
        assert_ne!(ours, other.join().unwrap());
        ours
    });
}

#[test]
fn a_lent_entry_that_two_threads_return_comes_back_once() {
    check_outcomes(3, [false, true], || {
        let pool = Arc::new(pool(1, 1, 0).0);
        let _ = Entry::lend(pool.take().unwrap());
        let give_back = |pool: &Pool<_>| {
            let item = pool.item_ptr(Index::new(0)).unwrap();
            // SAFETY: this is the address that `lend` gave, before either thread began.
            unsafe { pool.contend_for_lent(item) }.map(|entry| use_once(&entry)).is_ok()
        };
        let other = spawn(&pool, give_back);
        let ours = give_back(&pool);
        assert_ne!(ours, other.join().unwrap());
        ours
    });
}

fn trim(pool: &Pool<Cells>) -> usize {
    pool.trim(|()| true).unwrap()
}

/// The pool is at its cap throughout, so a take that missed the entry would report that.
#[test]
fn a_take_beside_a_trim_gets_the_old_entry_or_a_new_one() {
    check_outcomes(3, [0, 1], || {
        let (pool, ledger) = pool(1, 1, 0);
        pool.grow(1).unwrap();
        let pool = Arc::new(pool);
        let trimmer = spawn(&pool, trim);
        assert_eq!(keep(pool.take().unwrap()), 0);
        let trimmed = trimmer.join().unwrap();
        let ledger = ledger.lock().unwrap();
        assert_eq!((ledger.retired, ledger.chunks), (trimmed as u32, 1 + trimmed as u32));
        trimmed
    });
}

/// With a cap of 2 a miss would be a false "at the cap", and with 4 a needless chunk.
#[test]
fn a_take_never_misses_an_entry_that_a_trim_puts_back() {
    for (cap, is_whole) in [(2, false), (4, false), (2, true)] {
        check(2, move || {
            let (pool, ledger) = pool(2, cap, 0);
            let first = pool.take().unwrap();
            if is_whole {
                drop(first)
            } else {
                _ = keep(first)
            }
            let pool = Arc::new(pool);
            let trimmer = spawn(&pool, |pool| pool.trim(|()| false).unwrap());
            keep(pool.take().unwrap());
            assert_eq!((trimmer.join().unwrap(), ledger.lock().unwrap().chunks), (0, 1));
            assert_eq!(pool.available(), usize::from(is_whole));
        });
    }
}

#[test]
fn a_trim_retires_an_entry_only_after_its_last_use() {
    check_outcomes(3, [0, 2], || {
        let (pool, ledger) = pool(2, 2, 0);
        let entry = pool.take().unwrap();
        let returner = thread::spawn(move || use_once(&entry));
        let trimmed = trim(&pool);
        returner.join().unwrap();
        drop(pool);
        assert_eq!(assert_torn_down_once(&ledger, 2, 1), 0);
        trimmed
    });
}

#[test]
fn a_trim_and_a_cache_race_for_the_magazines() {
    check_outcomes(2, [0, 3], || {
        let (pool, ledger) = pool(3, 3, 1);
        let entries: Vec<_> = (0..3).map(|_| pool.take().unwrap()).collect();
        pool.cache().put_many(entries);
        let mut cache = pool.cache();
        let taker = thread::spawn(move || cache.try_take().inspect(use_once).is_some());
        let trimmed = trim(&pool);
        let uses = taker.join().unwrap().into();
        drop(pool);
        assert_eq!(assert_torn_down_once(&ledger, 3, uses), 0);
        trimmed
    });
}

#[test]
fn a_stale_pop_is_not_fooled_by_an_index_that_was_trimmed_and_made_again() {
    check_outcomes(2, [None, Some(0), Some(1)], || {
        let pool = Arc::new(pool(2, 2, 0).0);
        pool.grow(2).unwrap();
        let taker = spawn(&pool, |pool| pool.try_take().map(keep));
        if trim(&pool) > 0 {
            pool.grow(1).unwrap();
        }
        let taken = taker.join().unwrap();
        let rest: Vec<_> = std::iter::from_fn(|| pool.try_take().map(keep)).take(3).collect();
        assert_eq!(rest.len() + usize::from(taken.is_some()), pool.capacity());
        assert!(taken.is_none_or(|taken| !rest.contains(&taken)));
        taken
    });
}

#[test]
fn of_two_trims_one_releases_the_chunk() {
    check_outcomes(2, [(0, 1), (1, 0)], || {
        let pool = Arc::new(pool(1, 1, 0).0);
        pool.grow(1).unwrap();
        let other = spawn(&pool, trim);
        (trim(&pool), other.join().unwrap())
    });
}

#[test]
fn caches_that_race_for_the_last_room_stay_within_the_bound() {
    check_outcomes(3, [(0, 1), (1, 0)], || {
        let mut config = Config::new(2, Some(2));
        (config.magazine_size, config.max_parked) = (1, Some(1));
        let pool = Pool::new(Cells(Arc::default(), Cell::new(())), config).unwrap();
        let [ours, theirs] = [(); 2].map(|()| (pool.cache(), pool.take().unwrap()));
        let park = |(mut cache, entry): (pinlane_core::pool::Cache<Cells>, _)| {
            cache.put(entry);
            std::mem::ManuallyDrop::new(cache).parked()
        };
        let other = thread::spawn(move || park(theirs));
        let parked = (park(ours), other.join().unwrap());
        assert_eq!((pool.parking_claimed(), pool.available()), (Some(1), 1));
        parked
    });
}

/// What a thread with an implicit cache does: it parks an entry only while it sees a handle.
/// Whichever it saw, the pool goes once, after every use of the entry.
#[test]
fn one_of_two_handles_is_the_last_and_a_stale_count_loses_no_entry() {
    check_outcomes(3, [(true, false), (false, true)], || {
        let ((pool, ledger), handles) = (pool(2, 2, 1), Arc::new(HandleCount::new(1)));
        let (entry, mut cache, seen) = (pool.take().unwrap(), pool.cache(), handles.clone());
        let dropper = thread::spawn(move || {
            use_once(&entry);
            if seen.any() { cache.put(entry) } else { drop(entry) }
        });
        handles.add();
        let (clone, counted) = (pool.clone(), handles.clone());
        let other = thread::spawn(move || (counted.remove(), drop(clone)).0);
        let ours = handles.remove();
        assert!(!(ours && handles.any()));
        drop(pool);
        let outcome = (ours, other.join().unwrap());
        dropper.join().unwrap();
        let ledger = ledger.lock().unwrap();
        assert_eq!((ledger.teardowns, ledger.retired, ledger.uses), (1, 2, 1));
        outcome
    });
}

#[test]
fn of_two_returns_that_contend_for_an_owner_word_one_wins() {
    let lost = Err(ReclaimError::NotOut);
    check_outcomes(3, [(true, false), (false, true)], move || {
        let word = Arc::new(OwnerWord::new(2));
        word.mark_out(2);
        let theirs = word.clone();
        let other = thread::spawn(move || theirs.contend_to_mark_back(2));
        assert_eq!(word.mark_back(4), Err(ReclaimError::Foreign));
        let outcomes = (word.contend_to_mark_back(2), other.join().unwrap());
        assert!(outcomes == (Ok(()), lost) || outcomes == (lost, Ok(())));
        assert!(!word.is_out(2));
        (outcomes.0.is_ok(), outcomes.1.is_ok())
    });
}
