//! The bitmap and the id pool, in static storage, so that these run with no allocator in the crate.

use std::sync::atomic::{AtomicBool, Ordering};
use std::{iter, thread};

use pinlane_core::bitmap::{
    Bitmap, FreeError, Id, IdPool, Inline, SlotIndex, Storage, TakeError, words_for,
};

macro_rules! inline {
    ($kind:ident, $capacity:expr) => {
        $kind::<Inline<{ words_for($capacity) }>>::inline::<{ $capacity }>()
    };
}

/// The slots that are free, in order.
fn free_slots(map: &Bitmap<impl Storage>) -> Vec<usize> {
    let runs: Vec<_> = iter::from_fn(|| map.take()).collect();
    let mut slots: Vec<_> = runs.iter().map(|run| run.index().get()).collect();
    slots.sort_unstable();
    slots
}

#[test]
fn a_map_has_exactly_its_capacity() {
    fn check(map: Bitmap<impl Storage>, capacity: usize) {
        assert_eq!(map.capacity(), capacity);
        assert_eq!(free_slots(&map), Vec::from_iter(0..capacity));
    }
    check(inline!(Bitmap, 0), 0);
    check(inline!(Bitmap, 1), 1);
    check(inline!(Bitmap, 31), 31);
    check(inline!(Bitmap, 64), 64);
    check(inline!(Bitmap, 2049), 2049);
    check(Bitmap::<Inline<100>>::inline::<33>(), 33);
}

#[test]
fn a_second_run_of_four_does_not_overrun_six_slots() {
    let map = inline!(Bitmap, 6);
    let first = map.take_run(4).unwrap();
    assert_eq!(map.take_run(4).unwrap_err(), TakeError::Full);
    assert_eq!((first.slots(), map.take_run(2).unwrap().slots()), (0..4, 4..6));
}

#[test]
fn runs_of_every_length_are_aligned_and_stay_inside_the_map() {
    let map = inline!(Bitmap, 1000);
    let _first = map.take().unwrap();
    for len in (0..9).map(|order| 1 << order) {
        let runs: Vec<_> = iter::from_fn(|| map.take_run(len).ok()).collect();
        let mut starts: Vec<_> = runs.iter().map(|run| run.index().get()).collect();
        starts.sort_unstable();
        assert_eq!(starts, Vec::from_iter((1..1000 / len).map(|run| run * len)));
    }
}

#[test]
fn an_impossible_length_is_not_reported_as_full() {
    let map = inline!(Bitmap, 6);
    for len in [0, 3, usize::MAX] {
        assert_eq!(map.take_run(len).unwrap_err(), TakeError::NotPowerOfTwo { len });
    }
    for len in [8, 1 << (usize::BITS - 1)] {
        assert_eq!(map.take_index(len), Err(TakeError::TooLong { len, capacity: 6 }));
    }
}

#[test]
fn a_wrong_free_is_refused_and_changes_nothing() {
    let map = inline!(Bitmap, 512);
    for len in [2, 16, 32, 64, 256] {
        let [a, b] = [(); 2].map(|()| map.take_index(len).unwrap());
        let (index, inside) = (a.get(), a.get() + len / 2);
        let before = free_slots(&map);
        for given in [0, len / 2, len + 1, len * 2, usize::MAX] {
            assert_eq!(
                map.free(a, given),
                Err(FreeError::WrongLength { index, given, actual: len })
            );
        }
        assert_eq!(
            map.free(SlotIndex::new(inside), len / 2),
            Err(FreeError::InsideRun { index: inside })
        );
        assert_eq!(free_slots(&map), before);

        map.free(a, len).unwrap();
        assert_eq!(map.free(a, len), Err(FreeError::AlreadyFree { index }));
        map.free(b, len).unwrap();
        assert_eq!(free_slots(&map).len(), 512);
    }
}

#[test]
fn the_unused_end_of_the_last_word_cannot_be_freed() {
    let map = inline!(Bitmap, 6);
    for index in [6, 31, 32, usize::MAX] {
        let refusal = FreeError::OutOfRange { index, capacity: 6 };
        assert_eq!(map.free(SlotIndex::new(index), 1), Err(refusal));
    }
    assert_eq!(free_slots(&map).len(), 6);
}

#[test]
fn a_run_cannot_be_freed_from_under_its_handle() {
    let map = inline!(Bitmap, 128);
    for len in [1, 4, 32, 128] {
        let run = map.take_run(len).unwrap();
        let refusal = FreeError::HeldByHandle { index: run.index().get() };
        assert_eq!(map.free(run.index(), len), Err(refusal));
        let index = run.into_index();
        assert_eq!(free_slots(&map).len(), 128 - len);
        map.free(index, len).unwrap();
    }
}

#[test]
fn the_only_free_slot_among_a_million_is_found() {
    static MAP: Bitmap<Inline<{ words_for(1_000_000) }>> = Bitmap::inline::<1_000_000>();
    assert_eq!(iter::from_fn(|| MAP.take_index(1).ok()).count(), 1_000_000);
    for step in 0..2000 {
        let index = SlotIndex::new(step * 618_033 % 1_000_000);
        MAP.free(index, 1).unwrap();
        assert_eq!(MAP.take_index(1), Ok(index));
    }
    assert!(MAP.take().is_none());
}

#[test]
fn threads_never_share_a_slot() {
    let map = inline!(Bitmap, 300);
    let owned = [const { AtomicBool::new(false) }; 300];
    thread::scope(|scope| {
        for seed in 0..4 {
            let (map, owned) = (&map, &owned);
            scope.spawn(move || {
                for round in 0..5000 {
                    let Ok(run) = map.take_run(1 << ((seed + round) % 8)) else { continue };
                    let flags = &owned[run.slots()];
                    assert!(flags.iter().all(|flag| !flag.swap(true, Ordering::Relaxed)));
                    flags.iter().for_each(|flag| flag.store(false, Ordering::Relaxed));
                }
            });
        }
    });
    assert_eq!(free_slots(&map).len(), 300);
}

#[test]
fn ids_are_reused() {
    let ids = inline!(IdPool, 4096);
    for _ in 0..10_000 {
        ids.free(ids.take_id().unwrap()).unwrap();
        drop(ids.take().unwrap());
    }
    assert_eq!(ids.available(), 4096);
}

#[test]
fn a_pool_of_67_gives_exactly_0_to_66() {
    let ids = inline!(IdPool, 67);
    let taken: Vec<_> = iter::from_fn(|| ids.take_id()).map(Id::get).collect();
    assert_eq!(taken, Vec::from_iter(0..=66));
    assert_eq!(ids.available(), 0);
}

#[test]
fn lowest_first_gives_the_lowest_free_id_whatever_was_freed_last() {
    const CAPACITY: u32 = if cfg!(miri) { 200 } else { 5000 };
    let ids = inline!(IdPool, CAPACITY as usize).lowest_first();
    assert!(iter::from_fn(|| ids.take_id()).map(Id::get).eq(0..CAPACITY));
    for step in [CAPACITY - 1, 33, 7] {
        let freed = || (0..CAPACITY).step_by(step as usize);
        freed().for_each(|id| ids.free(Id::new(id)).unwrap());
        let owned: Vec<_> = iter::from_fn(|| ids.take()).collect();
        assert!(owned.iter().map(|owned| owned.id().get()).eq(freed()));
        drop(owned);
        assert!(iter::from_fn(|| ids.take_id()).map(Id::get).eq(freed()));
    }
}

#[test]
fn a_refused_free_makes_no_id_available() {
    let ids = inline!(IdPool, 2);
    let (owned, id) = (ids.take().unwrap(), ids.take().unwrap().into_id());
    ids.free(id).unwrap();
    assert_eq!(ids.free(id), Err(FreeError::AlreadyFree { index: 1 }));
    assert_eq!(ids.free(owned.id()), Err(FreeError::HeldByHandle { index: 0 }));
    assert_eq!(ids.free(Id::new(2)), Err(FreeError::OutOfRange { index: 2, capacity: 2 }));
    assert_eq!((ids.take_id(), ids.take_id()), (Some(id), None));
}

#[test]
fn two_threads_sharing_the_last_two_ids_never_see_exhaustion() {
    let ids = inline!(IdPool, 130);
    assert_eq!(iter::from_fn(|| ids.take_id()).count(), 130);
    // In different words, so that one can be freed behind the search for the other.
    ids.free(Id::new(3)).unwrap();
    ids.free(Id::new(129)).unwrap();
    thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| (0..200_000).for_each(|_| assert!(ids.take().is_some())));
        }
    });
    assert_eq!(ids.available(), 2);
}

#[cfg(feature = "alloc")]
#[test]
fn a_capacity_above_the_limit_is_refused() {
    use pinlane_core::bitmap::{CapacityError, MAX_SLOTS};
    for capacity in [MAX_SLOTS + 1, usize::MAX] {
        assert_eq!(Bitmap::new(capacity).unwrap_err(), CapacityError::TooLarge { capacity });
        assert_eq!(IdPool::new(capacity).unwrap_err(), CapacityError::TooLarge { capacity });
    }
}
