use std::sync::Mutex;

use pinlane_core::queue::{Batch, Cursor, Ring, Wake};
use pinlane_core::ticket::Signals;

use crate::inject::{failing_every_first_try, pausing_after_a_rival, pausing_at_every_step};

struct Inbox {
    ring: Ring,
    /// The consumer's place, and all that it has drained.
    consumer: Mutex<(Cursor, Vec<u32>)>,
}

impl Inbox {
    fn new() -> Self {
        Self { ring: Ring::new(9).unwrap(), consumer: Mutex::default() }
    }

    /// Pushes `first` alone, and the next two numbers as a batch.
    fn push_three(&self, first: u32) {
        let mut batch = Batch::default();
        self.ring.push(first).unwrap();
        (1..3).for_each(|step| self.ring.stage(&mut batch, first + step));
        self.ring.push_batch(batch).unwrap();
        self.ring.nudge();
    }

    fn drained(&self) -> Vec<u32> {
        let (cursor, seen) = &mut *self.consumer.lock().unwrap();
        self.ring.drain(cursor, |index| seen.push(index));
        seen.clone()
    }

    fn try_sleep(&self) -> bool {
        self.ring.try_sleep(&self.consumer.lock().unwrap().0)
    }
}

#[test]
fn spurious_cas_failures_lose_no_index_wake_or_close() {
    let inbox = Inbox::new();
    failing_every_first_try(|| {
        inbox.push_three(0);
        let ring = &inbox.ring;
        let wakers: [&dyn Fn() -> Wake; 3] =
            [&|| ring.push(3).unwrap(), &|| ring.nudge(), &|| ring.close()];
        for wake in wakers {
            inbox.drained();
            assert!(inbox.try_sleep() && wake() == Wake::Needed);
        }
        assert!(inbox.drained() == [0, 1, 2, 3] && ring.is_closed());
    });
}

#[test]
fn a_stopped_producer_hides_nothing_from_the_consumer_and_survives_being_lapped() {
    pausing_at_every_step(
        Inbox::new,
        |inbox| inbox.push_three(0),
        |inbox| {
            for _ in 0..12 {
                inbox.push_three(3);
                assert!(inbox.drained().ends_with(&[3, 4, 5]) && inbox.try_sleep());
            }
        },
        |inbox| {
            inbox.push_three(6);
            let all = inbox.drained();
            assert!(all.len() == 42 && all.ends_with(&[6, 7, 8]));
            assert!(all.into_iter().filter(|&index| index < 3).eq(0..3));
        },
    );
}

#[test]
fn a_producer_stopped_in_a_retry_stops_no_other() {
    pausing_after_a_rival(
        Inbox::new,
        |inbox| inbox.push_three(0),
        |inbox| inbox.push_three(3),
        |inbox| inbox.push_three(6),
        |inbox| {
            let mut all = inbox.drained();
            // A stable sort, which keeps each producer's order.
            all.sort_by_key(|index| index / 3);
            assert!(all.into_iter().eq(0..9));
        },
    );
}

#[test]
fn a_stopped_consumer_stops_no_producer() {
    pausing_at_every_step(
        || Some(Inbox::new()).inspect(|inbox| inbox.push_three(0)).unwrap(),
        |inbox| _ = (inbox.drained(), inbox.try_sleep()),
        |inbox| (inbox.push_three(3), _ = inbox.ring.close()).0,
        |inbox| assert!(inbox.drained().into_iter().eq(0..6) && inbox.ring.push(6).is_err()),
    );
}

#[test]
fn a_stopped_signaller_hides_no_other_signal_not_even_its_own_number() {
    let taken = |signals: &Signals| {
        let mut numbers = Vec::new();
        signals.take(|number| numbers.push(number));
        numbers
    };
    pausing_at_every_step(
        || (Signals::new(5000).unwrap(), Ring::new(1).unwrap()),
        |(signals, ring)| _ = signals.send(4500, ring),
        |(signals, ring)| {
            _ = [4500, 7].map(|number| signals.send(number, ring));
            assert_eq!(taken(signals), [7, 4500]);
        },
        |(signals, _)| assert!(matches!(taken(&signals)[..], [] | [4500])),
    );
}
