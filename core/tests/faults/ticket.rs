// `Signal` is deprecated, and must go on working.
#![allow(deprecated)]

use std::sync::OnceLock;

use pinlane_core::ticket::{
    Completion, Counter, Departure, EventCount, Signal, TryLock, WakerSlot, Watchers,
};

use crate::inject::{
    failing_every_first_try, failing_every_third_cas, pausing_at_every_step, without_retries,
};

/// One op, and what each of its two owners was told.
#[derive(Default)]
struct Op {
    completion: Completion,
    slot: WakerSlot<&'static str>,
    engine: OnceLock<(Option<&'static str>, Departure)>,
    /// Whether the ticket was promised a wake, too.
    ticket: OnceLock<(bool, Departure)>,
}

impl Op {
    fn engine(&self, stays: bool) {
        let (completion, slot) = (&self.completion, &self.slot);
        _ = completion.is_cancelled();
        // SAFETY: each test runs the engine once on an op.
        let told = unsafe {
            match stays {
                true => (completion.resolve_and_stay(slot), completion.engine_leaves()),
                false => completion.resolve(slot),
            }
        };
        self.engine.set(told).unwrap();
    }

    fn ticket(&self) {
        let (completion, slot) = (&self.completion, &self.slot);
        // SAFETY: each test runs the ticket once on an op.
        let is_promised = unsafe {
            _ = completion.register(slot, "earlier");
            completion.register(slot, "latest")
        };
        _ = (completion.cancel(), completion.is_resolved());
        self.ticket.set((is_promised, completion.ticket_leaves())).unwrap();
    }

    fn check(self) {
        let ((woken, engine), (is_promised, ticket)) =
            (*self.engine.get().unwrap(), *self.ticket.get().unwrap());
        assert_eq!(woken == Some("latest"), is_promised);
        assert_ne!(engine, ticket, "exactly one owner is last");
        assert!(self.completion.is_resolved());
        // SAFETY: both owners have left.
        unsafe { self.completion.reset() };
        assert!(!self.completion.is_resolved());
    }
}

#[test]
fn an_engine_and_a_ticket_never_wait_for_each_other() {
    for stays in [false, true] {
        pausing_at_every_step(Op::default, |op| op.engine(stays), Op::ticket, Op::check);
        pausing_at_every_step(Op::default, Op::ticket, |op| op.engine(stays), Op::check);
    }
}

#[test]
fn an_engine_stopped_while_it_takes_a_waker_stops_no_ticket() {
    let waiting = || {
        let op = Op::default();
        // SAFETY: we are the ticket, and the op is not shared yet.
        assert!(unsafe { op.completion.register(&op.slot, "first") });
        op
    };
    pausing_at_every_step(waiting, |op| op.engine(false), Op::ticket, Op::check);
}

#[test]
fn spurious_cas_failures_lose_no_outcome_or_waker() {
    failing_every_third_cas(|| {
        for round in 0..12 {
            let op = Op::default();
            if round % 4 < 3 {
                op.ticket();
                op.engine(round % 2 == 0);
            } else {
                op.engine(false);
                op.ticket();
            }
            op.check();
        }
    });
}

#[test]
fn a_stopped_holder_of_the_lock_makes_nobody_wait() {
    pausing_at_every_step(
        || (TryLock::new(0), OnceLock::new(), OnceLock::new()),
        |(lock, heard, _)| {
            let mut held = lock.try_take().unwrap();
            *held += 1;
            let first = held.release();
            drop(lock.take_or_ask().unwrap());
            heard.set(first).unwrap();
        },
        |(lock, _, refused)| refused.set(lock.take_or_ask().is_none()).unwrap(),
        |(lock, heard, refused)| {
            assert!(heard.get() <= refused.get());
            assert_eq!(*lock.try_take().unwrap(), 1);
        },
    );
}

#[test]
fn signals_and_counters_make_nobody_wait() {
    let announce = |count| {
        move |(signal, counter): &(Signal, Counter)| {
            _ = counter.raise_to(count);
            if signal.raise() {
                signal.lower();
            }
            assert!(counter.get() >= count);
        }
    };
    pausing_at_every_step(Default::default, announce(1), announce(2), |(signal, counter)| {
        assert!(signal.raise() && counter.get() == 2);
    });
}

#[test]
fn wait_free_operations_never_retry() {
    let (op, lock, signal) = (Op::default(), TryLock::new(()), Signal::new());
    without_retries(|| {
        op.ticket();
        assert_eq!(op.completion.engine_leaves(), Departure::Last);
        assert!(!lock.try_take().unwrap().release() && lock.take_or_ask().unwrap().release());
        assert!(signal.raise() && Counter::new().get() == 0);
        signal.lower();
    });
}

/// As the engine finishes an op that succeeded, and as its ticket then goes about sleeping.
#[test]
fn a_plain_store_and_a_watching_ticket_never_wait_for_each_other() {
    let engine = |(op, watchers): &(Op, Watchers)| {
        if !op.completion.try_finish() {
            return op.engine(false);
        }
        // SAFETY: we are the only engine, and have finished the op.
        let late =
            watchers.have_come(&mut 0).then(|| unsafe { op.completion.resolve_late(&op.slot) });
        op.engine.set(late.flatten().unwrap_or((None, Departure::First))).unwrap();
    };
    let ticket = |(op, watchers): &(Op, Watchers)| {
        op.completion.watch(watchers);
        op.ticket();
    };
    pausing_at_every_step(Default::default, engine, ticket, |(op, _)| op.check());
    pausing_at_every_step(Default::default, ticket, engine, |(op, _)| op.check());
}

#[test]
fn a_spurious_cas_failure_loses_no_notification() {
    let events = EventCount::default();
    events.listen(2);
    failing_every_first_try(|| assert!(!events.notify(1) && events.notify(2) && !events.notify(2)));
}
