use std::iter;

use pinlane_core::bitmap::{Bitmap, Heap, Id, IdPool};

use crate::inject::{
    failing_every_first_try, failing_every_third_cas, pausing_after_a_rival, pausing_at_every_step,
    without_retries,
};

fn cycle(map: &Bitmap<Heap>, len: usize) {
    drop(map.take_run(len).unwrap());
    map.free(map.take_run(len).unwrap().into_index(), len).unwrap();
    map.free(map.take_index(len).unwrap(), len).unwrap();
}

#[test]
fn spurious_cas_failures_neither_lose_a_slot_nor_report_full() {
    let (map, ids) = (Bitmap::new(256).unwrap(), IdPool::new(67).unwrap());
    let work = || {
        for len in (0..=8).map(|order| 1 << order) {
            let runs: Vec<_> = iter::from_fn(|| map.take_index(len).ok()).collect();
            assert_eq!(runs.len(), 256 / len);
            runs.into_iter().for_each(|index| map.free(index, len).unwrap());
        }
        let taken: Vec<_> = iter::from_fn(|| ids.take_id()).collect();
        assert_eq!(taken.len(), 67);
        taken.into_iter().for_each(|id| ids.free(id).unwrap());
    };
    failing_every_third_cas(work);
    failing_every_first_try(work);
    assert!(map.take_run(256).is_ok());
}

#[test]
fn a_paused_thread_hides_only_the_run_that_it_is_working_on() {
    for len in [1, 4, 128] {
        pausing_at_every_step(
            || Bitmap::new(256).unwrap(),
            |map| cycle(map, len),
            |map| {
                [1, 4, 128].into_iter().for_each(|len| cycle(map, len));
                assert!(iter::from_fn(|| map.take()).collect::<Vec<_>>().len() >= 256 - len);
            },
            |map| assert!(map.take_run(256).is_ok()),
        );
    }
}

/// The others free a slot in a word that the victim has read as full, and is about to mark so.
#[test]
fn a_slot_freed_during_a_paused_search_is_found_later() {
    pausing_at_every_step(
        || {
            let map = Bitmap::new(512).unwrap();
            // No search has failed yet, so no word is marked.
            let taken: Vec<_> = (0..512).map(|_| map.take_index(1).unwrap()).collect();
            (map, taken[300])
        },
        |(map, _)| drop(map.take()),
        |(map, index)| map.free(*index, 1).unwrap(),
        |(map, index)| assert_eq!(map.take_index(1), Ok(index)),
    );
}

#[test]
fn a_paused_thread_never_makes_the_id_pool_look_exhausted() {
    let cycle = |ids: &IdPool<Heap>| {
        drop(ids.take().expect("an id is free"));
        ids.free(ids.take_id().expect("an id is free")).unwrap();
        ids.free(ids.take().expect("an id is free").into_id()).unwrap();
        assert!(ids.available() >= 1);
    };
    pausing_at_every_step(
        || {
            let ids = IdPool::new(130).unwrap();
            assert_eq!(iter::from_fn(|| ids.take_id()).count(), 130);
            [3, 129].into_iter().for_each(|id| ids.free(Id::new(id)).unwrap());
            ids
        },
        cycle,
        |ids| (0..3).for_each(|_| cycle(ids)),
        |ids| assert_eq!(iter::from_fn(|| ids.take_id()).count(), 2),
    );
}

#[test]
fn wait_free_operations_never_retry() {
    let (map, ids) = (Bitmap::new(256).unwrap(), IdPool::new(67).unwrap());
    let handles = ([1, 4, 128].map(|len| map.take_run(len).unwrap()), ids.take().unwrap());
    without_retries(|| {
        drop(handles);
        assert_eq!(ids.available(), 67);
    });
    assert!(map.take_run(256).is_ok());
}

#[test]
fn a_thread_stopped_while_it_undoes_a_long_run_stops_no_other() {
    pausing_after_a_rival(
        || {
            let map = Bitmap::new(64).unwrap();
            // This leaves the next search for a single slot at the far end.
            let all: Vec<_> = (0..64).map(|_| map.take_index(1).unwrap()).collect();
            all.into_iter().for_each(|index| map.free(index, 1).unwrap());
            map
        },
        |map| drop(map.take_run(64)),
        |map| _ = map.take_index(1),
        |map| drop((map.take(), map.take_run(32))),
        |map| assert!(iter::from_fn(|| map.take_index(1).ok()).count() >= 63),
    );
}

/// The rival frees an id behind the victim's scan, and takes the one ahead of it.
#[test]
fn a_thread_stopped_in_its_second_search_for_an_id_stops_no_other() {
    pausing_after_a_rival(
        || {
            let ids = IdPool::new(70).unwrap();
            assert_eq!(iter::from_fn(|| ids.take_id()).count(), 70);
            ids.free(Id::new(40)).unwrap();
            ids
        },
        |ids| drop(ids.take().expect("an id is free")),
        |ids| {
            for id in [41, 0] {
                ids.free(Id::new(id)).unwrap();
                ids.take_id().expect("we have just freed one");
            }
        },
        |ids| {
            ids.free(Id::new(69)).unwrap();
            drop(ids.take().expect("we have just freed one"));
        },
        |ids| assert_eq!(iter::from_fn(|| ids.take_id()).count(), 2),
    );
}
