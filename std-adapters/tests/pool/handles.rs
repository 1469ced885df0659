use pinlane::buffer::{Buffer, Entry, EntryIndex, Local, Pool, ReclaimError};

use crate::take;

#[test]
fn an_index_gives_its_entry_back_once() {
    let pool = Pool::builder(8).initial(3).build().unwrap();
    let (held, mut entry) = (pool.take().unwrap(), pool.take().unwrap());
    entry.fill(5);
    let header = entry.detach().get();

    let entry = pool.reclaim(EntryIndex::new(header)).unwrap();
    assert_eq!((entry.index().get(), entry[7]), (header, 5));
    let refusal = |number| pool.reclaim(EntryIndex::new(number)).unwrap_err();
    assert_eq!([header, held.index().get(), 2].map(refusal), [ReclaimError::NotOut; 3]);
    assert_eq!([3, u32::MAX].map(refusal), [ReclaimError::Foreign; 2]);
    assert_eq!(pool.stats().available, 1);
}

#[test]
fn a_pointer_that_comes_back_twice_or_to_another_pool_is_refused() {
    let [pool, other] = [(); 2].map(|()| Pool::builder(8).initial(2).build().unwrap());
    let mut cache = pool.cache();
    let entry = cache.take().unwrap();
    let (address, index) = (entry.address(), entry.index());
    let raw = entry.into_raw();
    assert_eq!(pool.reclaim(index).unwrap_err(), ReclaimError::NotOut);

    // SAFETY: the pointer came from `into_raw`, its pool is alive, and only this thread uses it.
    unsafe {
        assert_eq!(Entry::<Local>::borrow_raw(raw).address(), address);
        assert_eq!(other.from_raw(raw).unwrap_err(), ReclaimError::Foreign);
        cache.put(cache.from_raw(raw).unwrap());
        assert_eq!(cache.from_raw(raw).unwrap_err(), ReclaimError::NotOut);
        cache.flush();
        assert_eq!(pool.from_raw(raw).unwrap_err(), ReclaimError::NotOut);
    }
    assert_eq!((pool.stats().available, other.stats().available), (2, 2));
}

#[test]
fn state_is_made_once_for_each_entry_and_outlives_each_use() {
    let (made, was_made) = std::sync::mpsc::channel();
    let pool = Pool::builder(8).initial(2).growth_step(2).state(move |entry| {
        made.send(entry.index().get()).map(|()| (entry.address().addr(), entry.offset(), 0))
    });
    let pool = pool.build().unwrap();
    for uses in 0..10 {
        for mut entry in take(&pool, 4) {
            assert_eq!(*entry.state(), (entry.address().addr(), entry.offset(), uses));
            entry.state_mut().2 += 1;
        }
    }
    assert!(was_made.try_iter().eq(0..4));
}
