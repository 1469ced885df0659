//! The index ring and the timer wheel, against plain collections.

#![cfg(feature = "alloc")]

use std::collections::{BTreeMap, VecDeque};

use pinlane_core::lanes::{OpId, Wheel, WheelNodes};
use pinlane_core::queue::{Batch, Cursor, Ring, Wake};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

#[test]
#[should_panic = "beyond the ring's"]
fn an_index_that_the_ring_was_not_made_for_is_refused() {
    let _ = Ring::new(4).unwrap().push(4);
}

/// Small and huge numbers alike.
fn any_magnitude() -> impl Strategy<Value = u64> {
    (any::<u64>(), 0..64u32).prop_map(|(number, shift)| number >> shift)
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(3),
        failure_persistence: None,
        cases: if cfg!(miri) { 2 } else { 256 },
        ..ProptestConfig::default()
    })]

    #[test]
    fn the_ring_agrees_with_a_deque(
        count in 1..24u32,
        actions in prop::collection::vec((0..100, 0..20usize), 0..200),
    ) {
        let (ring, mut cursor) = (Ring::new(count).unwrap(), Cursor::new());
        let (mut free, mut queued) = (Vec::from_iter(0..count), VecDeque::new());
        let (mut is_closed, mut is_asleep, mut is_nudged) = (false, false, false);
        for (action, size) in actions {
            let wake = match action {
                0..40 if !free.is_empty() => {
                    let index = free.swap_remove(size % free.len());
                    let pushed = ring.push(index).ok();
                    prop_assert_eq!(pushed.is_none(), is_closed);
                    if is_closed { free.push(index) } else { queued.push_back(index) }
                    pushed
                }
                40..55 => {
                    let (sent, mut batch) = (free.split_off(size.min(free.len())), Batch::default());
                    sent.iter().for_each(|&index| ring.stage(&mut batch, index));
                    let pushed = ring.push_batch(batch).ok();
                    prop_assert_eq!(pushed.is_none(), is_closed && !sent.is_empty());
                    match pushed {
                        Some(_) => queued.extend(&sent),
                        None => ring.unstage(batch, |index| free.push(index)),
                    }
                    prop_assert!(pushed.is_some() || free.ends_with(&sent));
                    pushed.filter(|_| !sent.is_empty())
                }
                0..75 => {
                    prop_assert_eq!(ring.is_empty(&cursor), queued.is_empty());
                    let before = free.len();
                    let drained = ring.drain(&mut cursor, |index| free.push(index));
                    prop_assert!(queued.drain(..).eq(free[before..].iter().copied()));
                    prop_assert_eq!((drained.was_nudged, drained.is_final), (is_nudged, is_closed));
                    (is_asleep, is_nudged) = (false, false);
                    None
                }
                75..90 => {
                    is_asleep = queued.is_empty() && !is_nudged;
                    prop_assert_eq!(ring.try_sleep(&cursor), is_asleep);
                    None
                }
                90..99 => (is_nudged = true, Some(ring.nudge())).1,
                _ => ((is_nudged, is_closed) = (true, true), Some(ring.close())).1,
            };
            if let Some(wake) = wake {
                prop_assert_eq!(wake == Wake::Needed, std::mem::take(&mut is_asleep));
            }
            prop_assert_eq!(ring.is_closed(), is_closed);
        }
    }

    #[test]
    fn a_wheel_gives_exactly_the_ops_that_are_due(
        steps in prop::collection::vec((0..20u32, any_magnitude()), 0..200),
    ) {
        let (mut wheel, mut nodes) = (Wheel::EMPTY, WheelNodes::new(16).unwrap());
        let (mut keys, mut now) = (BTreeMap::new(), 0u64);
        for (op, amount) in steps {
            let op = OpId::new(op);
            if op.index() >= 16 {
                now = now.saturating_add(amount >> 4);
                while let Some(due) = wheel.pop_due(&mut nodes, now) {
                    prop_assert!(keys.remove(&due).is_some_and(|key| key <= now));
                }
                prop_assert!(keys.values().all(|&key| key > now));
                prop_assert!(wheel.soonest().is_none_or(|(_, bound)| bound > now));
            } else if keys.remove(&op).is_some() {
                wheel.remove(&mut nodes, op);
            } else {
                let key = *keys.entry(op).or_insert(now.saturating_sub(2).saturating_add(amount));
                wheel.insert(&mut nodes, op, key);
            }
            prop_assert_eq!((wheel.is_empty(), wheel.soonest().is_none()), (keys.is_empty(), keys.is_empty()));
            if let Some((op, bound)) = wheel.soonest() {
                prop_assert!(keys.contains_key(&op) && keys.values().all(|&key| bound <= key.max(now)));
            }
        }
    }
}
