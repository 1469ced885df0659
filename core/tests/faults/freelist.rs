use std::mem::forget;

use pinlane_core::freelist::{Freelist, Node, Slot};
use pinlane_core::sync::faults::Step;

use crate::inject::{
    failing_every_third_cas, pausing, pausing_after_a_rival, pausing_at_every_step, without_retries,
};

fn list<const N: usize>() -> Freelist<usize, N> {
    Freelist::new(std::array::from_fn(Node::new))
}

fn assert_all_free<const N: usize>(list: &Freelist<usize, N>) {
    let slots: Vec<_> = std::iter::from_fn(|| list.pop()).take(N + 1).collect();
    let mut values: Vec<_> = slots.iter().map(|slot| **slot).collect();
    values.sort_unstable();
    assert_eq!(values, (0..N).collect::<Vec<_>>());
}

#[test]
fn spurious_cas_failures_lose_no_node() {
    let list = list::<2048>();
    failing_every_third_cas(|| {
        let mut slots = (0..2048).map(|_| list.pop().unwrap()).collect::<Vec<_>>().into_iter();
        assert!(list.pop().is_none());
        for _ in 0..128 {
            let mut chain = list.chain();
            slots.by_ref().take(16).for_each(|slot| chain.push(slot).unwrap());
        }
        let chains: Vec<_> = (0..128).map(|_| list.pop_chain(16)).collect();
        assert!(chains.iter().all(|chain| chain.len() == 16));
        drop(chains);
        (0..3).for_each(|_| assert_eq!(list.pop_all().len(), 2048));
        assert_all_free(&list);
    });
}

/// A victim reads A and its link B. Meanwhile A and B are taken, and A comes back on top after
/// `removals` in all. Says whether B, which has an owner, can then be popped.
fn aba_gives_a_second_owner(list: Freelist<usize, 3>, removals: usize) -> bool {
    let pop = || list.pop().map(forget);
    let steal = || {
        let (a, b) = (list.pop().unwrap(), list.pop().unwrap());
        forget(b);
        drop(a);
        (2..removals).for_each(|_| drop(list.pop()));
    };
    assert_eq!(pausing(|step| step == Step::WeakCas, pop, steal), (Some(()), Some(())));
    Slot::index(&std::mem::ManuallyDrop::new(list.pop().unwrap())) == 1
}

#[test]
fn only_a_whole_wrap_of_the_tag_fools_a_paused_pop() {
    let fooled = |removals: &usize| aba_gives_a_second_owner(list().with_tag_bits(3), *removals);
    assert_eq!((2..=17).filter(fooled).collect::<Vec<_>>(), [8, 16]);
}

#[test]
fn the_full_tag_outlasts_what_would_wrap_sixteen_bits() {
    assert!(aba_gives_a_second_owner(list().with_tag_bits(16), 1 << 16));
    assert!(!aba_gives_a_second_owner(list(), 1 << 16));
}

#[test]
fn a_wrapping_tag_never_spills_into_the_index() {
    let list = list::<6>().with_tag_bits(1);
    for count in (1..=6).cycle().take(100) {
        assert_eq!(list.pop_chain(count).len(), count);
    }
    assert_all_free(&list);
}

#[test]
fn a_thread_stopped_anywhere_stops_no_other() {
    let work = |list: &Freelist<usize, 8>| {
        drop((list.pop(), list.pop_chain(3)));
        drop(list.pop_all());
        let mut chain = list.chain();
        list.pop_chain(2).for_each(|slot| chain.push(slot).unwrap());
        assert!(list.available() <= 8);
    };
    pausing_at_every_step(list, work, work, |list| assert_all_free(&list));
    pausing_after_a_rival(
        list,
        |list| drop((list.pop(), list.pop_chain(2))),
        work,
        work,
        assert_all_free,
    );
}

#[test]
fn wait_free_operations_never_retry() {
    let list = list::<4>();
    let (mut taken, mut gathered) = (list.pop_chain(3), list.chain());
    without_retries(|| {
        taken.by_ref().for_each(|slot| gathered.push(slot).unwrap());
        assert_eq!((gathered.len(), list.available()), (3, 1));
    });
}
