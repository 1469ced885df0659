//! The cell that holds a peer's region list. Each value is a loom cell, which readers read and the
//! destructor writes, so loom reports one that is used before it is whole or after it has gone.

#![cfg(pinlane_loom)]

use std::ptr::NonNull;
use std::sync::Arc;

use loom::cell::Cell;
use pinlane_core::rcu::{RcuCell, Reclaim};
use pinlane_loom_tests::{check_outcomes, spawn};

std::thread_local! {
    /// A model's threads all run on the thread of its test, so they share this.
    static RETIRED: std::cell::RefCell<Vec<Box<dyn Send>>> = const { std::cell::RefCell::new(Vec::new()) };
}

/// Frees nothing before `finish`, and so adds no ordering that could hide a missing one.
struct AtTheEnd;

// SAFETY: `finish` runs after every thread has been joined.
unsafe impl Reclaim for AtTheEnd {
    fn enter() -> Self {
        Self
    }

    unsafe fn retire<T: Send + 'static>(&self, value: NonNull<T>) {
        // SAFETY: the caller gives up this box.
        RETIRED.with_borrow_mut(|retired| retired.push(unsafe { Box::from_raw(value.as_ptr()) }));
    }
}

struct List {
    generation: Cell<u32>,
    _alive: Arc<()>,
}

// SAFETY: loom checks every access.
unsafe impl Sync for List {}

impl Drop for List {
    fn drop(&mut self) {
        self.generation.set(u32::MAX);
    }
}

struct Peer {
    list: RcuCell<List, AtTheEnd>,
    /// Its count shows how many lists there are.
    alive: Arc<()>,
}

impl Peer {
    fn new() -> Arc<Self> {
        let alive = Arc::new(());
        let list = RcuCell::new(List { generation: Cell::new(0), _alive: alive.clone() });
        Arc::new(Self { list, alive })
    }

    fn generation(&self) -> u32 {
        self.list.read(|list| list.generation.get())
    }

    fn update(&self, generation: u32) -> bool {
        let list = List { generation: Cell::new(generation), _alive: self.alive.clone() };
        self.list.replace_if(list, |new, old| new.generation.get() > old.generation.get())
    }

    fn finish(self: Arc<Self>) {
        let alive = self.alive.clone();
        RETIRED.take();
        assert_eq!(Arc::strong_count(&alive), 3, "only the current list is left");
        drop(self);
        assert_eq!(Arc::strong_count(&alive), 1);
    }
}

#[test]
fn a_reader_sees_whole_lists_and_never_an_older_one() {
    check_outcomes(3, [(0, 0), (0, 1), (0, 2), (1, 1), (1, 2), (2, 2)], || {
        let peer = Peer::new();
        let reader = spawn(&peer, |peer| (peer.generation(), peer.generation()));
        assert!(peer.update(1) && peer.update(2));
        let seen = reader.join().unwrap();
        peer.finish();
        seen
    });
}

#[test]
fn of_two_updates_the_newer_stays_whichever_finishes_first() {
    check_outcomes(3, [false, true], || {
        let peer = Peer::new();
        let older = spawn(&peer, |peer| peer.update(1));
        assert!(peer.update(2));
        let was_current = older.join().unwrap();
        assert_eq!(peer.generation(), 2);
        peer.finish();
        was_current
    });
}
