//! The freelist through its public API.

use std::rc::Rc;
use std::thread;

use pinlane_core::freelist::{Chain, Freelist, Node, Slot};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use static_assertions::{assert_impl_all, assert_not_impl_any};

assert_impl_all!(Slot<'static, std::cell::Cell<u8>, 1>: Send);
assert_not_impl_any!(Slot<'static, std::cell::Cell<u8>, 1>: Sync);
assert_not_impl_any!(Chain<'static, Rc<u8>, 1>: Send);

#[test]
fn every_size_around_a_power_of_two_gives_each_node_once() {
    fn check<const N: usize>() {
        let list = Freelist::<_, N>::new(std::array::from_fn(Node::new));
        let slots: Vec<_> = std::iter::from_fn(|| list.pop()).collect();
        assert!(slots.iter().map(|slot| **slot).eq(0..N));
        drop(slots);
        assert!(list.pop_chain(usize::MAX).map(|slot| Slot::index(&slot)).eq((0..N).rev()));
    }
    let sizes = [check::<0>, check::<1>, check::<2>, check::<3>, check::<254>, check::<255>];
    sizes.into_iter().chain([check::<256> as fn()]).for_each(|check| check());
}

#[test]
fn a_chain_hands_back_a_slot_of_another_list() {
    let (ours, theirs) = (Freelist::new([Node::new('a')]), Freelist::new([Node::new('b')]));
    let mut chain = ours.chain();
    let refused = chain.push(theirs.pop().unwrap()).unwrap_err();
    assert_eq!((*refused, chain.is_empty()), ('b', true));
    drop((refused, chain));
    assert_eq!((ours.available(), theirs.available()), (1, 1));
}

#[test]
fn values_are_dropped_with_the_list_even_if_a_slot_was_forgotten() {
    let value = Rc::new(());
    let list = Freelist::new([Node::new(value.clone()), Node::new(value.clone())]);
    std::mem::forget(list.pop());
    drop(list);
    assert_eq!(Rc::strong_count(&value), 1);
}

#[test]
fn threads_sharing_a_static_list_lose_no_update() {
    static LIST: Freelist<usize, 6> = Freelist::new([const { Node::new(0) }; 6]);
    let work = || {
        let mut uses = 0;
        for round in 0..20_000 {
            let mut done = LIST.chain();
            for mut slot in LIST.pop().into_iter().chain(LIST.pop_chain(round % 3)) {
                *slot += 1;
                uses += 1;
                done.push(slot).unwrap();
            }
        }
        uses
    };
    let threads: Vec<_> = (0..4).map(|_| thread::spawn(work)).collect();
    let uses: usize = threads.into_iter().map(|thread| thread.join().unwrap()).sum();
    assert_eq!(LIST.available(), 6);
    assert_eq!(LIST.pop_all().map(|slot| *slot).sum::<usize>(), uses);
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn the_list_agrees_with_a_vector(steps in prop::collection::vec((0..5, 0..12usize), 0..100)) {
        let list = Freelist::<_, 10>::new(std::array::from_fn(Node::new));
        let mut model: Vec<usize> = (0..10).rev().collect();
        let mut held = Vec::new();
        for (step, count) in steps {
            let (taken, wanted): (Vec<_>, _) = match step {
                0 => (list.pop().into_iter().collect(), 1),
                1 => (list.pop_chain(count).collect(), count),
                2 => (list.pop_all().collect(), 10),
                3 => {
                    model.extend(held.pop().map(|slot: Slot<'_, usize, 10>| *slot));
                    continue;
                }
                _ => {
                    let mut chain = list.chain();
                    for slot in held.drain(..count.min(held.len())) {
                        model.push(*slot);
                        chain.push(slot).unwrap();
                    }
                    continue;
                }
            };
            let expected: Vec<_> = (0..wanted).filter_map(|_| model.pop()).collect();
            prop_assert_eq!(taken.iter().map(|slot| **slot).collect::<Vec<_>>(), expected);
            prop_assert_eq!(list.available(), model.len());
            held.extend(taken);
        }
    }
}
