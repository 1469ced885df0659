//! Models of the bitmap and the id pool. Every slot has a cell that its owner writes, so two
//! owners at once, or a hand-over with no ordering, is a data race that loom reports.

#![cfg(pinlane_loom)]

use std::ops::Range;
use std::sync::Arc;

use pinlane_core::bitmap::{Bitmap, FreeError, Heap, Id, IdPool, SlotIndex};
use pinlane_core::sync::UnsafeCell;
use pinlane_loom_tests::{check, check_outcomes, spawn};

/// The slots in a word.
const WORD: usize = usize::BITS as usize / 2;

struct Guarded<A> {
    allocator: A,
    cells: Vec<UnsafeCell<u32>>,
}

// SAFETY: a cell is written only by the owner of its slot, which is what the models check.
unsafe impl<A: Sync> Sync for Guarded<A> {}

impl<A> Guarded<A> {
    fn new(allocator: A, capacity: usize) -> Arc<Self> {
        Arc::new(Self { allocator, cells: (0..capacity).map(|_| UnsafeCell::new(0)).collect() })
    }

    fn write(&self, slots: Range<usize>) {
        for cell in &self.cells[slots] {
            // SAFETY: the caller owns the slot; loom panics first if that is not so.
            cell.with_mut(|uses| unsafe { *uses += 1 });
        }
    }
}

type Map = Guarded<Bitmap<Heap>>;
type Ids = Guarded<IdPool<Heap>>;

fn map(capacity: usize) -> Arc<Map> {
    Guarded::new(Bitmap::new(capacity).unwrap(), capacity)
}

impl Map {
    /// Takes a run, uses it and drops it. Returns whether there was one.
    fn use_handle(&self, len: usize) -> bool {
        self.allocator.take_run(len).map(|run| self.write(run.slots())).is_ok()
    }

    fn use_index(&self, len: usize) -> bool {
        let Ok(index) = self.allocator.take_index(len) else { return false };
        self.write(index.get()..index.get() + len);
        self.allocator.free(index, len).unwrap();
        true
    }

    fn assert_all_free(&self) {
        let whole = self.allocator.take_run(self.cells.len()).expect("a slot was lost");
        self.write(whole.slots());
    }
}

/// Two threads want runs that cannot both fit.
fn contend(capacity: usize, lens: [usize; 2], cycle: fn(&Map, usize) -> bool) {
    check_outcomes(3, [(true, true), (true, false), (false, true)], move || {
        let map = map(capacity);
        let other = spawn(&map, move |map| cycle(map, lens[0]));
        let outcome = (cycle(&map, lens[1]), other.join().unwrap());
        map.assert_all_free();
        outcome
    });
}

#[test]
fn a_slot_passes_from_handle_to_handle() {
    contend(1, [1, 1], Map::use_handle);
}

#[test]
fn a_slot_passes_from_index_to_index() {
    contend(1, [1, 1], Map::use_index);
}

#[test]
fn a_run_never_overlaps_a_single_slot() {
    contend(2, [1, 2], Map::use_handle);
    contend(2, [2, 1], Map::use_index);
}

#[test]
fn a_long_run_passes_from_owner_to_owner() {
    contend(2 * WORD, [2 * WORD, 2 * WORD], Map::use_handle);
    contend(2 * WORD, [2 * WORD, 2 * WORD], Map::use_index);
}

#[test]
fn a_long_run_never_overlaps_a_short_one() {
    contend(2 * WORD, [WORD, 2 * WORD], Map::use_handle);
}

/// The long take can win the first word, lose the second, and give the first back. The word's
/// next owner must still come after its last one.
#[test]
fn a_long_take_that_backs_out_loses_nothing() {
    check_outcomes(2, [false, true], || {
        let map = map(2 * WORD);
        let first = map.allocator.take_index(WORD).unwrap();
        // Leaves the hint at the second word.
        assert!(map.use_handle(WORD));
        let last_owner = spawn(&map, move |map| {
            map.write(0..WORD);
            map.allocator.free(first, WORD).unwrap();
        });
        let long = spawn(&map, |map| map.use_handle(2 * WORD));
        let held = map.allocator.take_run(WORD);
        map.use_handle(WORD);
        drop(held);
        last_owner.join().unwrap();
        let took_long = long.join().unwrap();
        map.assert_all_free();
        took_long
    });
}

#[test]
fn only_one_of_two_racing_frees_is_accepted() {
    for len in [2, 2 * WORD] {
        check_outcomes(3, [(true, false), (false, true)], move || {
            let map = map(len);
            let index = map.allocator.take_run(len).unwrap().into_index();
            let other = spawn(&map, move |map| map.allocator.free(index, len).is_ok());
            let outcome = (map.allocator.free(index, len).is_ok(), other.join().unwrap());
            map.assert_all_free();
            outcome
        });
    }
}

#[test]
fn a_wrong_free_is_refused_whatever_its_neighbour_does() {
    check(3, || {
        let map = map(4);
        let index = map.allocator.take_index(2).unwrap();
        let neighbour = spawn(&map, |map| map.use_index(2));
        let refusal = FreeError::WrongLength { index: 0, given: 4, actual: 2 };
        assert_eq!(map.allocator.free(index, 4), Err(refusal));
        map.allocator.free(index, 2).unwrap();
        assert!(neighbour.join().unwrap());
        map.assert_all_free();
    });
}

/// The search can mark a word full just after the free looked for a mark to clear.
#[test]
fn a_slot_freed_during_a_search_is_not_lost() {
    check_outcomes(2, [false, true], || {
        let map = map(7 * WORD);
        while map.allocator.take_index(WORD).is_ok() {}
        let searcher = spawn(&map, |map| map.use_handle(1));
        map.allocator.free(SlotIndex::new(6 * WORD), WORD).unwrap();
        let found_at_once = searcher.join().unwrap();
        assert!(map.use_handle(1));
        found_at_once
    });
}

impl Ids {
    fn write_id(&self, id: Id) {
        self.write(id.get() as usize..id.get() as usize + 1);
    }

    fn use_id(&self) -> bool {
        self.allocator.take().map(|owned| self.write_id(owned.id())).is_some()
    }
}

#[test]
fn an_id_passes_from_owner_to_owner() {
    check_outcomes(3, [(true, true), (true, false), (false, true)], || {
        let ids = Guarded::new(IdPool::new(1).unwrap(), 1);
        let other = spawn(&ids, Ids::use_id);
        let outcome = (ids.use_id(), other.join().unwrap());
        assert_eq!(ids.allocator.available(), 1);
        outcome
    });
}

/// One id is free at every moment, but it moves from the word ahead of the search to the word
/// behind it.
#[test]
fn an_id_freed_behind_the_search_is_found() {
    check_outcomes(3, [0, WORD as u32], || {
        let ids = Guarded::new(IdPool::new(WORD + 1).unwrap(), WORD + 1);
        while ids.allocator.take_id().is_some() {}
        ids.allocator.free(Id::new(WORD as u32)).unwrap();
        let searcher = spawn(&ids, |ids| {
            let id = ids.allocator.take_id().expect("an id is free");
            ids.write_id(id);
            id
        });
        ids.write_id(Id::new(0));
        ids.allocator.free(Id::new(0)).unwrap();
        ids.write_id(ids.allocator.take_id().expect("an id is free"));
        let id = searcher.join().unwrap();
        assert_eq!(ids.allocator.available(), 0);
        id.get()
    });
}

/// A search marks the first word full just as an id in it is freed. If the mark stayed, the last
/// take would pass over that id.
#[test]
fn an_id_freed_under_a_search_is_still_the_lowest_afterwards() {
    check_outcomes(3, [0, WORD as u32], || {
        let ids = Arc::new(IdPool::new(WORD + 2).unwrap().lowest_first());
        (0..WORD).for_each(|_| _ = ids.take_id());
        let searcher = spawn(&ids, |ids| ids.take_id().unwrap().get());
        ids.free(Id::new(0)).unwrap();
        let first = searcher.join().unwrap();
        assert_eq!(ids.take_id().unwrap().get(), WORD as u32 - first);
        first
    });
}
