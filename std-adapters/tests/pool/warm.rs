use pinlane::buffer::{Pool, TakeError, flush_implicit_caches};
use pinlane_test_support::Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn a_warm_pool_allocates_nothing_however_it_is_used() {
    for implicit in [false, true] {
        let builder = Pool::builder(64).growth_step(50).max_entries(320).implicit_cache(implicit);
        let (pool, mut held) = (builder.build().unwrap(), Vec::with_capacity(320));
        let cold = Counting::on_this_thread();
        // Only taken, so that the first spill into the depot is among what is counted.
        pool.take_many(320, &mut held).unwrap();
        let warm = Counting::on_this_thread();
        assert!(warm > cold, "growth should have been counted");

        for _ in 0..20 {
            let mut cache = pool.cache();
            assert!(matches!(cache.take(), Err(TakeError::AtCap { .. })));
            cache.put_many(held.drain(..));
            cache.take_many(320, &mut held).unwrap();
            held.drain(..).for_each(|entry| cache.put(entry));
            drop(cache);
            held.extend((0..320).map(|_| pool.take().unwrap()));
            held.clear();
            flush_implicit_caches();
            assert_eq!(pool.stats().available, 320);
            pool.take_many(320, &mut held).unwrap();
        }
        assert_eq!(Counting::on_this_thread(), warm);
    }
}

#[test]
fn a_real_time_take_does_not_make_the_implicit_cache() {
    let pool = Pool::builder(64).initial(1).implicit_cache(true).build().unwrap();
    let before = Counting::on_this_thread();
    let entry = pool.try_take();
    assert_eq!((entry.is_some(), Counting::on_this_thread()), (true, before));
}
