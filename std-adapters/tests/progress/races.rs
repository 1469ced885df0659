//! Real threads against an engine that sleeps at every chance.

use std::sync::{Arc, Barrier, mpsc};
use std::thread;
use std::time::Duration;

use pinlane::progress::{
    Activity, Direction, Handle, Lane, OpError, Options, Sleep, Source, Step, Wakeups,
};

use crate::support::*;

/// Runs an action between the engine's last look at its queue and its sleep.
struct AtTheBrink(Option<Box<dyn FnOnce() + Send>>);

impl Source for AtTheBrink {
    fn poll(&mut self, _: &mut Wakeups<'_>) -> Activity {
        Activity::Idle
    }

    fn prepare_sleep(&mut self) -> Sleep<'_> {
        self.0.take().into_iter().for_each(|action| action());
        Sleep::Indefinitely
    }
}

fn at_the_brink(engine: &Handle, action: impl FnOnce() + Send + 'static) {
    engine.attach(AtTheBrink(Some(Box::new(action)))).unwrap();
}

#[test]
fn a_submit_cancel_release_abort_or_stop_at_the_brink_of_sleep_is_acted_on() {
    let engine = sleepy().build().unwrap();
    let (lane, counter, ran) = (engine.lane(Direction::Send), engine.counter(), Log::default());
    let (submitter, submitted) = (lane.clone(), ran.op(1));
    at_the_brink(&engine, move || drop(submitter.submit(submitted)));
    until(|| ran.get() == [1]);

    let held = lane.submit_with(Carry(()), Options::new().hold(&counter, 1)).unwrap();
    at_the_brink(&engine, move || counter.release(1));
    done(held);

    let cancelled = Arc::new(lane.submit(Never).unwrap());
    let canceller = Arc::clone(&cancelled);
    at_the_brink(&engine, move || canceller.cancel());
    until(|| cancelled.is_resolved());

    let (aborted, aborter) = (engine.lane(Direction::Send).submit(Never).unwrap(), engine.clone());
    at_the_brink(&engine, move || aborter.abort());
    assert_returned!(aborted, OpError::Aborted);

    let engine = sleepy().build().unwrap();
    let (stopped, handle) = (engine.lane(Direction::Send).submit(Never).unwrap(), engine.clone());
    at_the_brink(&handle, move || drop(engine));
    assert_returned!(stopped, OpError::Aborted);
}

#[test]
fn no_wake_up_is_lost_when_engine_and_waiters_sleep_after_every_op() {
    in_both_modes(|builder| {
        let engine = builder.build().unwrap();
        thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| {
                    let lane = engine.lane(Direction::Send);
                    for number in 0..300 {
                        assert_eq!(done(lane.submit(Carry(number)).unwrap()).0, number);
                    }
                });
            }
        });
    });
}

#[test]
fn a_waiter_takes_over_an_inline_engine_when_its_driver_leaves() {
    let engine = sleepy().inline().build().unwrap();
    let (counter, asleep) = (engine.counter(), Flag::default());
    let submit = |count| {
        let held = Options::new().hold(&counter, count);
        engine.lane(Direction::Send).submit_with(Carry(()), held).unwrap()
    };
    let (first, second, falls_asleep) = (submit(1), submit(2), asleep.clone());
    at_the_brink(&engine, move || falls_asleep.raise());
    thread::scope(|scope| {
        let driver = scope.spawn(|| done(first));
        until(|| asleep.is_up());
        let standby = scope.spawn(|| { second }.wait(Duration::MAX).unwrap().unwrap());
        thread::sleep(SHORT);
        counter.release(1);
        driver.join().unwrap();
        counter.release(2);
        until(|| standby.is_finished());
    });
}

#[test]
fn dropping_a_batch_wakes_a_waiter_that_sleeps_in_an_inline_engine() {
    let (engine, asleep) = (sleepy().inline().build().unwrap(), Flag::default());
    let (lane, falls_asleep) = (engine.lane(Direction::Send), asleep.clone());
    let mut batch = engine.batch();
    let mut ticket = batch.push(&lane, Never).unwrap();
    at_the_brink(&engine, move || falls_asleep.raise());
    let waiter = thread::spawn(move || ticket.wait(Duration::MAX).unwrap().is_err());
    until(|| asleep.is_up());
    drop(batch);
    until(|| waiter.is_finished());
    assert!(waiter.join().unwrap());
}

/// Reports its number when the op that carries it is dropped.
struct Tracked(u32, mpsc::Sender<u32>);

impl Drop for Tracked {
    fn drop(&mut self) {
        self.1.send(self.0).unwrap();
    }
}

/// Submits one op, in a way and with a fate that depend on its number.
fn submit_somehow(lane: &Lane, tracked: Tracked) {
    let (number, mut steps) = (tracked.0, tracked.0 % 3);
    let varied = op(move |cx| {
        cx.mark_posted();
        match (steps.checked_sub(1), tracked.0 % 7) {
            (Some(left), _) => (steps = left, Step::Progressed).1,
            (None, 0) => link_down({ &tracked }.0),
            (None, _) => Step::Done,
        }
    });
    let timeout = if number % 11 == 0 { Duration::ZERO } else { LONG };
    let options = Options::new().wait_for_room(LONG).timeout(timeout);
    if number % 5 == 0 {
        lane.reset();
        return drop(lane.submit_then(varied, options, drop));
    }
    let Ok(mut ticket) = lane.submit_with(varied, options) else { return };
    if number % 2 == 0 {
        ticket.cancel();
    }
    if number % 5 > 2 {
        drop(ticket.wait(LONG).unwrap());
    }
}

#[test]
fn every_op_resolves_exactly_once_whatever_races_with_it() {
    const EACH: u32 = 200;
    for abort_after in [0, 100, 400, 4 * EACH] {
        in_both_modes(|builder| {
            let engine = builder.max_in_flight(16).build().unwrap();
            let (lane, start) = (engine.lane(Direction::Send), Barrier::new(4));
            let (sender, dropped) = mpsc::channel();
            let mut numbers = Vec::new();
            thread::scope(|scope| {
                for thread in 0..4 {
                    let (lane, start, sender) = (&lane, &start, sender.clone());
                    scope.spawn(move || {
                        start.wait();
                        for number in thread * EACH..(thread + 1) * EACH {
                            submit_somehow(lane, Tracked(number, sender.clone()));
                        }
                    });
                }
                let enough = || {
                    numbers.extend(dropped.try_iter());
                    numbers.len() >= abort_after as usize
                };
                engine.wait_until(LONG, enough).unwrap();
                engine.abort();
            });
            engine.drain(LONG).unwrap();
            let handle = engine.clone();
            drop(engine);
            let counts = handle.audit(LONG).unwrap();
            assert_eq!(counts.available, counts.capacity);
            numbers.extend(dropped.try_iter());
            numbers.sort_unstable();
            assert!(numbers.into_iter().eq(0..4 * EACH));
        });
    }
}
