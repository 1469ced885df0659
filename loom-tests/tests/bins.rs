//! Models of the staging allocator's bins. Each value has a cell that its owners write.

#![cfg(pinlane_loom)]

use std::sync::Arc;

use loom::thread;
use pinlane_core::bins::{Bins, Item, Writer};
use pinlane_core::sync::UnsafeCell;
use pinlane_loom_tests::{check, check_outcomes};

/// A clone of `alive` for each value shows whether all were dropped.
struct Value {
    uses: UnsafeCell<u32>,
    _alive: Arc<()>,
}

impl Value {
    fn write(&self) {
        // SAFETY: the caller owns the value; loom panics first if that is not so.
        self.uses.with_mut(|uses| unsafe { *uses += 1 });
    }
}

impl Drop for Value {
    fn drop(&mut self) {
        self.write();
    }
}

fn insert(writer: &mut Writer<Value>, alive: &Arc<()>) -> Item<Value> {
    let value = Value { uses: UnsafeCell::new(0), _alive: Arc::clone(alive) };
    writer.insert(0, value).ok().unwrap()
}

fn used(item: Option<Item<Value>>) -> bool {
    item.map(|item| item.write()).is_some()
}

#[test]
fn a_stolen_value_returns_to_the_thief() {
    check_outcomes(3, [(true, true), (true, false), (false, true)], || {
        let (bins, mut writer) = Bins::new(2);
        let (bins, alive) = (std::rc::Rc::new(bins), Arc::new(()));
        drop(insert(&mut writer, &alive));
        let thief = bins.clone();
        let thief = thread::spawn(move || used(thief.steal(0, 1)));
        let (popped, stolen) = (used(bins.pop(0)), thief.join().unwrap());
        assert_eq!((used(bins.pop(0)), used(bins.pop(1))), (!stolen, stolen));
        (popped, stolen)
    });
}

/// A pop reads the top and its link, and meanwhile both nodes are emptied and the top one reused.
#[test]
fn a_pop_survives_its_node_being_removed_and_reused() {
    check_outcomes(3, [false, true], || {
        let (bins, mut writer) = Bins::new(1);
        let (bins, alive) = (std::rc::Rc::new(bins), Arc::new(()));
        drop([insert(&mut writer, &alive), insert(&mut writer, &alive)]);
        let popper = bins.clone();
        let popper = thread::spawn(move || used(popper.pop(0)));
        let items = [bins.pop(0), bins.pop(0)];
        for item in items.into_iter().flatten().rev() {
            drop(writer.remove(item));
        }
        drop(insert(&mut writer, &alive));
        let popped = popper.join().unwrap();
        let left: Vec<_> = std::iter::from_fn(|| bins.pop(0)).take(3).collect();
        assert_eq!(left.len(), Arc::strong_count(&alive) - 1);
        popped
    });
}

#[test]
fn a_value_is_dropped_once_whether_it_returns_before_or_after_the_close() {
    for closer_is_spawned in [false, true] {
        check(3, move || {
            let (bins, mut writer) = Bins::new(1);
            let alive = Arc::new(());
            let items = [insert(&mut writer, &alive), insert(&mut writer, &alive)];
            drop(writer);
            let [first, second] = items.map(|item| move || assert!(used(Some(item))));
            let mut threads = vec![thread::spawn(first)];
            if closer_is_spawned {
                threads.push(thread::spawn(move || drop(bins)));
                second();
            } else {
                threads.push(thread::spawn(second));
                drop(bins);
            }
            threads.into_iter().for_each(|thread| thread.join().unwrap());
            assert_eq!(Arc::strong_count(&alive), 1);
        });
    }
}
