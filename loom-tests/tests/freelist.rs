//! Models of the freelist. Each value is a loom cell, so two owners at once are a reported race.

#![cfg(pinlane_loom)]

use std::sync::Arc;

use loom::cell::Cell;
use pinlane_core::freelist::{Freelist, Node, Slot};
use pinlane_core::queue::{Linked, Queue};
use pinlane_loom_tests::{check, check_outcomes, spawn};

/// Each cell counts the uses of its node.
type List<const N: usize> = Freelist<Cell<u32>, N>;

fn list<const N: usize>() -> Arc<List<N>> {
    Arc::new(Freelist::new(std::array::from_fn(|_| Node::new(Cell::new(0)))))
}

fn use_once<const N: usize>(slot: &Slot<'_, Cell<u32>, N>) -> usize {
    slot.set(slot.get() + 1);
    Slot::index(slot)
}

/// Pops one at a time, so that a cycle cannot hang the model, and gives the nodes and their uses.
fn drain<const N: usize>(list: &List<N>) -> (Vec<usize>, u32) {
    let slots: Vec<_> = std::iter::from_fn(|| list.pop()).take(N + 1).collect();
    let mut indices: Vec<_> = slots.iter().map(Slot::index).collect();
    indices.sort_unstable();
    let uses = slots.iter().map(|slot| slot.get()).sum();
    slots.into_iter().for_each(std::mem::forget);
    (indices, uses)
}

#[test]
fn a_value_passes_from_owner_to_owner() {
    check_outcomes(3, [1, 2], || {
        let list = list::<1>();
        let cycle = |list: &List<1>| list.pop().map(|slot| use_once(&slot)).is_some() as u32;
        let other = spawn(&list, cycle);
        let uses = cycle(&list) + other.join().unwrap();
        assert_eq!(drain(&list), (vec![0], uses));
        uses
    });
}

#[derive(Clone, Copy)]
enum Pop {
    Singly,
    Chain,
    All,
}

/// The stack is A, B, C. The victim reads A and its link; the thief takes A and B, and returns A.
fn aba(victim: Pop, thief: Pop, expected: &[usize]) {
    fn pop(list: &List<3>, how: Pop, count: usize) -> Vec<Slot<'_, Cell<u32>, 3>> {
        match how {
            Pop::Singly => (0..count).filter_map(|_| list.pop()).collect(),
            Pop::Chain => list.pop_chain(count).collect(),
            Pop::All => list.pop_all().collect(),
        }
    }
    fn keep(slots: Vec<Slot<'_, Cell<u32>, 3>>) -> Vec<usize> {
        slots.into_iter().map(|slot| use_once(&std::mem::ManuallyDrop::new(slot))).collect()
    }

    check_outcomes(3, expected.iter().copied(), move || {
        let list = list::<3>();
        let thief = spawn(&list, move |list| {
            let mut slots = pop(list, thief, 2);
            drop(slots.remove(0));
            keep(slots)
        });
        let mut owned = keep(pop(&list, victim, 1));
        let stolen = thief.join().unwrap();
        let outcome = stolen[0];
        owned.extend(stolen);
        owned.extend(drain(&list).0);
        owned.sort_unstable();
        assert_eq!(owned, [0, 1, 2], "a node has two owners, or none");
        outcome
    });
}

#[test]
fn aba_by_single_pops_never_gives_a_node_two_owners() {
    aba(Pop::Singly, Pop::Singly, &[1, 2]);
}

#[test]
fn aba_by_a_chain_pop_never_gives_a_node_two_owners() {
    aba(Pop::Singly, Pop::Chain, &[1, 2]);
}

#[test]
fn aba_by_popping_all_never_gives_a_node_two_owners() {
    aba(Pop::Singly, Pop::All, &[1, 2]);
}

#[test]
fn aba_never_fools_a_chain_pop() {
    aba(Pop::Chain, Pop::Singly, &[1, 2]);
}

#[test]
fn chains_pushed_and_popped_at_once_lose_nothing() {
    check(3, || {
        let list = list::<3>();
        let cycle = |list: &List<3>| {
            let mut done = list.chain();
            for slot in list.pop_chain(2) {
                use_once(&slot);
                done.push(slot).unwrap();
            }
            done.len() as u32
        };
        let other = spawn(&list, cycle);
        let uses = cycle(&list) + other.join().unwrap();
        assert_eq!(drain(&list), (vec![0, 1, 2], uses));
    });
}

#[test]
fn three_threads_share_two_nodes() {
    check_outcomes(2, [2, 3], || {
        let list = list::<2>();
        let cycle = |list: &List<2>| list.pop().map(|slot| use_once(&slot)).is_some() as u32;
        let others = [(); 2].map(|()| spawn(&list, cycle));
        let uses = cycle(&list) + others.map(|other| other.join().unwrap()).iter().sum::<u32>();
        assert_eq!(drain(&list), (vec![0, 1], uses));
        uses
    });
}

#[test]
fn a_slot_goes_through_a_queue_and_back_to_its_list() {
    type Packet = Linked<Cell<u32>>;
    check_outcomes(3, [1, 2], || {
        let list = Box::new(Freelist::new([Node::new(Packet::default())]));
        // SAFETY: the queue and the producer, which borrow the list, have gone before it does.
        let borrowed: &'static Freelist<Packet, 1> = unsafe { &*std::ptr::from_ref(&*list) };
        let queue = Arc::new(Queue::<Slot<'static, Packet, 1>>::new());
        let send = move |queue: &Queue<_>| {
            let Some(slot) = borrowed.pop() else { return 0 };
            slot.set(slot.get() + 1);
            queue.push(slot).unwrap();
            1
        };
        // The list's one node is free for the producer only once the first drain has dropped it.
        assert_eq!(send(&queue), 1);
        let producer = spawn(&queue, send);
        let mut received = 0;
        let mut receive = || {
            for slot in queue.consumer().unwrap().drain() {
                received += 1;
                assert_eq!(slot.get(), received);
            }
        };
        receive();
        let sent = 1 + producer.join().unwrap();
        receive();
        assert_eq!((received, borrowed.available()), (sent, 1));
        sent
    });
}
