//! The freelist through its public API.

use std::rc::Rc;
use std::thread;

use pinlane_core::freelist::{Chain, Freelist, Node, Slot};
use pinlane_core::queue::{Linked, Queue};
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

#[test]
#[cfg(target_os = "linux")]
fn a_static_list_of_zeros_takes_no_room_in_the_image() {
    unsafe extern "C" {
        static __bss_start: u8;
        static _end: u8;
    }
    fn is_in_bss<T>(value: &T) -> bool {
        (&raw const __bss_start..&raw const _end).contains(&std::ptr::from_ref(value).cast())
    }
    type Bytes = [u8; 1536];
    static PLAIN: Freelist<Bytes, 128> = Freelist::new([const { Node::new([0; 1536]) }; 128]);
    static LINKED: Freelist<Linked<Bytes>, 128> =
        Freelist::new([const { Node::new(Linked::new([0; 1536])) }; 128]);
    static ONES: Freelist<u8, 2> = Freelist::new([const { Node::new(1) }; 2]);
    // With faults, the head also holds the width of its tag.
    assert_eq!([is_in_bss(&PLAIN), is_in_bss(&LINKED)], [cfg!(not(pinlane_faults)); 2]);
    assert!(!is_in_bss(&ONES));
    assert_eq!((PLAIN.available(), LINKED.pop_all().len()), (128, 128));
}

#[test]
fn queued_slots_go_back_to_their_own_lists_wherever_they_are_dropped() {
    #[repr(align(256))]
    struct Aligned(usize);
    let make = |first| {
        Freelist::<_, 3>::new(std::array::from_fn(|at| Node::new(Linked::new(Aligned(first + at)))))
    };
    let (ours, theirs) = (make(0), make(10));
    let queue = Queue::new();
    for slot in ours.pop_chain(2).chain(theirs.pop_all()) {
        queue.push(slot).unwrap();
    }
    assert_eq!((ours.available(), theirs.available()), (1, 0));
    let drain = queue.consumer().unwrap().drain();
    let seen: Vec<_> = drain.take(4).map(|slot| (Slot::index(&slot), slot.0)).collect();
    assert_eq!(seen, [(0, 0), (1, 1), (0, 10), (1, 11)]);
    assert_eq!((ours.available(), theirs.available()), (3, 3));

    // A value that changes lists does not take its slot along.
    let (mut one, mut other) = (ours.pop().unwrap(), theirs.pop().unwrap());
    std::mem::swap(&mut *one, &mut *other);
    queue.push(one).unwrap();
    queue.close();
    drop(queue.push(other).unwrap_err());
    assert_eq!((ours.available(), theirs.available()), (2, 3));
    drop(queue);
    assert_eq!(ours.available(), 3);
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
