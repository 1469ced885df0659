use std::iter;
use std::sync::Mutex;

use pinlane_core::bins::{Bins, Stock};

use crate::inject::{failing_every_third_cas, pausing_at_every_step};

/// Two bins, with the values 0, 1 and 2 in the first.
fn stocked() -> (Bins<u8>, Mutex<Stock<u8>>) {
    let (bins, mut stock) = Bins::new(2);
    (0..3).for_each(|value| drop(stock.insert(0, value).unwrap()));
    (bins, Mutex::new(stock))
}

fn assert_all_free(bins: &Bins<u8>) {
    let items: Vec<_> = iter::from_fn(|| bins.pop(0).or_else(|| bins.pop(1))).take(4).collect();
    let mut values: Vec<_> = items.iter().map(|item| **item).collect();
    values.sort_unstable();
    assert_eq!(values, [0, 1, 2]);
}

#[test]
fn spurious_cas_failures_lose_no_value() {
    let (bins, _stock) = stocked();
    failing_every_third_cas(|| {
        (0..3).for_each(|_| drop(bins.steal(0, 1).unwrap()));
        assert_all_free(&bins);
    });
    assert_all_free(&bins);
}

#[test]
fn a_paused_thread_stops_no_pop_push_or_removal() {
    pausing_at_every_step(
        stocked,
        |(bins, _)| {
            drop(bins.pop(0).unwrap());
            let item = bins.steal(0, 1).unwrap();
            item.set_weight(item.weight() + 1);
        },
        |(bins, stock)| {
            let (first, second) = (bins.pop(0).unwrap(), bins.steal(0, 1).unwrap());
            let mut stock = stock.lock().unwrap();
            let value = stock.remove(first);
            drop((second, stock.insert(0, value).unwrap()));
        },
        |(bins, _)| assert_all_free(&bins),
    );
}
