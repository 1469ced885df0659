use std::iter;
use std::sync::Mutex;

use pinlane_core::bins::{Bins, Writer};

use crate::inject::{failing_every_third_cas, pausing_at_every_step};

/// Two bins, with the values 0, 1 and 2 in the first.
fn filled() -> (Bins<u8>, Mutex<Writer<u8>>) {
    let (bins, mut writer) = Bins::new(2);
    (0..3).for_each(|value| drop(writer.insert(0, value).unwrap()));
    (bins, Mutex::new(writer))
}

fn assert_all_free(bins: &Bins<u8>) {
    let items: Vec<_> = iter::from_fn(|| bins.pop(0).or_else(|| bins.pop(1))).take(4).collect();
    let mut values: Vec<_> = items.iter().map(|item| **item).collect();
    values.sort_unstable();
    assert_eq!(values, [0, 1, 2]);
}

#[test]
fn spurious_cas_failures_lose_no_value() {
    let (bins, _stock) = filled();
    failing_every_third_cas(|| {
        (0..3).for_each(|_| drop(bins.steal(0, 1).unwrap()));
        assert_all_free(&bins);
    });
    assert_all_free(&bins);
}

#[test]
fn a_paused_thread_stops_no_pop_push_or_removal() {
    pausing_at_every_step(
        filled,
        |(bins, _)| {
            drop(bins.pop(0).unwrap());
            let item = bins.steal(0, 1).unwrap();
            item.set_weight(item.weight() + 1);
        },
        |(bins, writer)| {
            let (first, second) = (bins.pop(0).unwrap(), bins.steal(0, 1).unwrap());
            let mut writer = writer.lock().unwrap();
            let value = writer.remove(first);
            drop((second, writer.insert(0, value).unwrap()));
        },
        |(bins, _)| assert_all_free(&bins),
    );
}
