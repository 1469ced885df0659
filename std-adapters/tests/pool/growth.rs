use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Barrier, Mutex, OnceLock, mpsc};
use std::thread;

use pinlane::buffer::{Entry, Pool, TakeError};
use pinlane::memory::{Memory, MemoryError, MemorySource};

use crate::nic::{Nic, refusal};
use crate::take;

fn eight_threads_take(pool: &Pool, each: usize) -> Vec<Result<Entry, TakeError>> {
    let start = Barrier::new(8);
    let take = || {
        start.wait();
        (0..each).map(|_| pool.take()).collect::<Vec<_>>()
    };
    thread::scope(|scope| {
        let threads: Vec<_> = (0..8).map(|_| scope.spawn(take)).collect();
        threads.into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    })
}

#[test]
fn every_thread_that_grows_an_empty_pool_gets_an_entry() {
    for _ in 0..20 {
        let pool = Pool::builder(64).growth_step(1).build().unwrap();
        let taken = eight_threads_take(&pool, 1);
        let mut indices: Vec<_> = taken.iter().map(|e| e.as_ref().unwrap().index().get()).collect();
        indices.sort_unstable();
        assert_eq!((indices, pool.capacity()), ((0..8).collect(), 8));
    }
}

#[test]
fn with_a_cap_of_four_exactly_four_threads_get_one() {
    for _ in 0..20 {
        let pool = Pool::builder(64).growth_step(1).max_entries(4).build().unwrap();
        let taken = eight_threads_take(&pool, 1);
        let at_cap = taken.iter().filter(|e| matches!(e, Err(TakeError::AtCap { cap: 4, .. })));
        assert_eq!((taken.iter().flatten().count(), at_cap.count()), (4, 4));
        assert_eq!(pool.stats().refused_at_cap, 4);
    }
}

#[test]
fn threads_that_unpack_magazines_at_once_are_never_refused() {
    let pool = Pool::builder(64).max_entries(256).build().unwrap();
    for _ in 0..20 {
        let taken = eight_threads_take(&pool, 32);
        pool.put_many(taken.into_iter().map(Result::unwrap));
    }
    assert_eq!(pool.stats().available, 256);
}

#[test]
fn the_last_chunk_is_cut_to_the_cap() {
    let pool = Pool::builder(64).initial(3).growth_step(4).max_entries(9).build().unwrap();
    let _all = take(&pool, 9);
    assert!(matches!(pool.take(), Err(TakeError::AtCap { .. })));
    assert!(matches!(pool.grow(1), Err(TakeError::AtCap { .. })));
    let stats = pool.stats();
    assert_eq!((stats.capacity, stats.chunks, stats.available, stats.failed_growths), (9, 3, 0, 0));
}

#[test]
fn a_failed_registration_leaves_the_pool_as_it_was() {
    let nic = Nic::new();
    let builder = Pool::builder(64).name("rx").initial(4).growth_step(4).domain(nic.clone());
    let pool = builder.build().unwrap();
    let (four, before) = (take(&pool, 4), pool.stats());

    nic.on_next_registration(|| Err(refusal()));
    let error = pool.take().unwrap_err();
    assert!(matches!(&error, TakeError::Registration { cause, .. } if **cause == refusal()));
    assert!(error.to_string().contains("pool \"rx\": nic does not support"), "{error}");
    let after = pool.stats();
    assert_eq!((after.capacity, after.chunks, after.reserved_bytes), (4, 1, before.reserved_bytes));
    assert_eq!(after.failed_growths, 1);

    assert_eq!(pool.take().unwrap().index().get(), 4);
    drop((four, pool));
    assert_eq!(nic.counts(), (2, 2));
}

#[test]
fn a_refusal_by_the_second_domain_undoes_the_first() {
    let (first, second) = (Nic::new(), Nic::new());
    let pool = Pool::builder(64).domain(first.clone()).domain(second.clone()).build().unwrap();
    second.on_next_registration(|| Err(refusal()));
    assert!(matches!(pool.take(), Err(TakeError::Registration { .. })));
    assert_eq!((first.counts(), second.counts()), ((1, 1), (0, 0)));
}

#[test]
fn a_domain_that_panics_leaves_the_pool_able_to_grow() {
    let nic = Nic::new();
    let pool = Pool::builder(64).domain(nic.clone()).build().unwrap();
    nic.on_next_registration(|| panic!("the driver is broken"));
    assert!(catch_unwind(AssertUnwindSafe(|| pool.take())).is_err());
    assert_eq!(pool.take().unwrap().index().get(), 0);
}

#[test]
fn an_initialiser_that_fails_or_panics_leaves_the_pool_as_it_was() {
    for panics in [false, true] {
        let (nic, broken) = (Nic::new(), AtomicBool::new(true));
        let (finished, was_finished) = mpsc::channel();
        let pool = Pool::builder(64).initial(4).growth_step(4).domain(nic.clone()).state_with_fini(
            move |entry| match entry.index().get() {
                6 if broken.swap(false, Ordering::Relaxed) => {
                    assert!(!panics, "no stream");
                    Err("no stream")
                }
                index => Ok(index),
            },
            move |_, index| finished.send(index).unwrap(),
        );
        let pool = pool.build().unwrap();
        let four = take(&pool, 4);

        let error = pool.take().unwrap_err();
        assert!(matches!(error, TakeError::Init { index, .. } if index.get() == 6));
        assert!(error.to_string().ends_with("no stream"), "{error}");
        assert!(was_finished.try_iter().eq([4, 5]));
        assert_eq!((pool.capacity(), pool.stats().chunks, nic.counts()), (4, 1, (2, 1)));

        assert_eq!(*pool.take().unwrap().state(), 4);
        drop((four, pool));
        assert!(was_finished.try_iter().eq(0..8));
        assert_eq!(nic.counts(), (3, 3));
    }
}

struct Giving(Mutex<Vec<Result<Memory, MemoryError>>>);

impl MemorySource for Giving {
    fn allocate(&self, _: usize, _: usize) -> Result<Memory, MemoryError> {
        self.0.lock().unwrap().remove(0)
    }
}

#[test]
fn out_of_memory_and_a_lying_source_are_errors_of_their_own() {
    let answers = vec![Err(MemoryError::OutOfMemory { len: 1 }), Memory::host(63)];
    let pool = Pool::builder(64).memory_source(Giving(answers.into())).build().unwrap();
    assert!(matches!(pool.take(), Err(TakeError::OutOfMemory { .. })));
    assert!(matches!(pool.take(), Err(TakeError::Memory { .. })));
    assert_eq!(pool.capacity(), 0);
}

#[test]
fn a_chunk_larger_than_the_address_space_is_out_of_memory() {
    let pool = Pool::builder(1 << 60).build().unwrap();
    assert!(matches!(pool.take(), Err(TakeError::OutOfMemory { .. })));
    assert!(matches!(pool.grow(usize::MAX), Err(TakeError::OutOfMemory { .. })));
}

#[test]
fn a_stalled_growth_stops_no_taker_or_returner() {
    let nic = Nic::new();
    let pool = Pool::builder(64).initial(1).domain(nic.clone()).build().unwrap();
    let only = pool.take().unwrap();
    thread::scope(|scope| {
        let ((stalled, has_stalled), (resume, resumed)) = (mpsc::channel(), mpsc::channel::<()>());
        nic.on_next_registration(move || {
            stalled.send(()).unwrap();
            let _ = resumed.recv();
            Ok(())
        });
        let grower = scope.spawn(|| pool.take().unwrap().index().get());
        has_stalled.recv().unwrap();

        assert!(pool.try_take().is_none());
        let waiter = scope.spawn(|| pool.take().unwrap());
        drop(only);
        let mut cache = pool.cache();
        cache.put(waiter.join().unwrap());
        assert_eq!(cache.take().unwrap().index().get(), 0);
        assert_eq!(pool.stats().capacity, 1);

        drop(resume);
        assert_eq!(grower.join().unwrap(), 1);
    });
}

#[test]
fn a_hook_that_takes_from_its_own_pool_is_refused_instead_of_hanging() {
    let own = Arc::new(OnceLock::<Mutex<Option<Pool<_, bool>>>>::new());
    let seen = own.clone();
    let builder = Pool::builder(64).growth_step(2).state(move |_| {
        let pool = seen.get().unwrap().lock().unwrap().clone().unwrap();
        Ok::<_, String>(matches!(pool.take(), Err(TakeError::Reentered { .. })))
    });
    let pool = builder.build().unwrap();
    own.set(Some(pool.clone()).into()).unwrap();
    assert!(take(&pool, 2).iter().all(|entry| *entry.state()));
    assert_eq!(take(&pool, 3).len(), 3);
    own.get().unwrap().lock().unwrap().take();
}

#[test]
fn a_real_time_take_never_grows_the_pool() {
    let pool = Pool::builder(64).build().unwrap();
    let (mut cache, mut out) = (pool.cache(), Vec::new());
    assert!(pool.try_take().is_none() && cache.try_take().is_none());
    pool.grow(3).unwrap();
    assert_eq!((pool.try_take_many(2, &mut out), cache.try_take_many(9, &mut out)), (2, 1));
    assert_eq!(pool.capacity(), 3);
}
