//! Errors, panics, cancellation, deadlines and retained buffers.

use std::sync::mpsc;
use std::time::Instant;

use pinlane::progress::{
    Context, Custody, Direction, Engine, Op, OpError, Options, Outcome, Refusal, Step,
};

use crate::support::*;

#[test]
fn when_op_2_of_5_fails_its_waiter_gets_the_cause_and_the_rest_resolve() {
    for panics in [false, true] {
        in_both_modes(|builder| {
            let engine = builder.build().unwrap();
            let (lane, other) = (engine.lane(Direction::Send), engine.lane(Direction::Send));
            let [first, second, rest @ ..] = [1, 2, 3, 4, 5].map(|number| {
                let fails_if_second = op(move |_| match number {
                    2 if panics => panic!("link 2 is down"),
                    2 => link_down(2),
                    _ => Step::Done,
                });
                lane.submit(fails_if_second).unwrap()
            });
            done(first);
            let error = failure(second).error;
            assert!(error.to_string().ends_with("link 2 is down"));
            assert_eq!(matches!(error, OpError::Panicked(_)), panics);
            assert_eq!(error.downcast_ref(), (!panics).then_some(&LinkDown(2)));
            for failure in rest.map(failure) {
                assert!(matches!(failure.error, OpError::LaneFailed(_)) && failure.op.is_some());
                assert_eq!(failure.error.root().to_string(), error.to_string());
            }

            done(other.submit(Carry(())).unwrap());
            assert_returned!(lane.submit(Carry(())).unwrap(), OpError::LaneFailed(_));
            lane.reset();
            done(lane.submit(Carry(())).unwrap());
        });
    }
}

#[test]
fn a_reset_divides_the_ops_before_it_from_those_after_even_if_the_failure_comes_later() {
    in_both_modes(|builder| {
        let engine = builder.build().unwrap();
        let (lane, counter) = (engine.lane(Direction::Send), engine.counter());
        let fails = lane.submit_with(op(|_| link_down(0)), Options::new().hold(&counter, 1));
        let before = lane.submit(Carry(())).unwrap();
        lane.reset();
        let after = lane.submit(Carry(())).unwrap();
        counter.release(1);
        assert_returned!(fails.unwrap(), OpError::Failed(_));
        assert_returned!(before, OpError::LaneFailed(_));
        done(after);
    });
}

#[test]
fn a_failure_spares_the_ops_that_have_started_and_frees_those_that_are_held() {
    let engine = Engine::inline().unwrap();
    let (lane, counter, end) = (engine.lane(Direction::Send), engine.counter(), Flag::default());
    let group = Options::new().group(1);
    let sibling = lane.submit_with(Log::default().until(0, &end), group).unwrap();
    let fails = lane.submit_with(op(|_| link_down(0)), group).unwrap();
    let held = lane.submit_with(Carry(()), Options::new().hold(&counter, 1)).unwrap();
    assert_returned!(fails, OpError::Failed(_));
    assert_returned!(held, OpError::LaneFailed(_));
    end.raise();
    done(sibling);
}

#[test]
fn an_independent_lane_never_fails() {
    let engine = Engine::inline().unwrap();
    let lane = engine.independent_lane(Direction::Send);
    let (fails, behind) = (lane.submit(op(|_| link_down(0))), lane.submit(Carry(())));
    assert_returned!(fails.unwrap(), OpError::Failed(_));
    done(behind.unwrap());
}

#[test]
fn cancelling_a_started_op_fails_its_lane_and_cancelling_a_queued_one_does_not() {
    in_both_modes(|builder| {
        let engine = builder.build().unwrap();
        let lane = engine.lane(Direction::Send);
        let running = Unstoppable::default();
        running.released.raise();
        let started = lane.submit(running.clone()).unwrap();
        let [queued, mut last] = [(); 2].map(|()| lane.submit(Carry(())).unwrap());
        engine.wait_until(LONG, || running.started.is_up()).unwrap();

        queued.cancel();
        assert_returned!(queued, OpError::Cancelled);
        assert!(last.wait(SHORT).is_err());
        started.cancel();
        assert_returned!(started, OpError::Cancelled);
        assert!(matches!(failure(last).error.root(), OpError::Cancelled));
    });
}

#[test]
fn deadlines_wake_a_sleeping_engine_and_never_strike_early() {
    in_both_modes(|builder| {
        let (engine, start) = (builder.build().unwrap(), Instant::now());
        let (lane, (sender, ended)) = (engine.lane(Direction::Receive), mpsc::channel());
        let counter = engine.counter();
        let mut batch = engine.batch();
        for steps in [3, 1, 4, 2] {
            let (deadline, sender) = (start + SHORT * steps, sender.clone());
            let options = Options::new().deadline(deadline).hold(&counter, 1);
            let callback = move |outcome: Outcome<Never>| {
                let timed_out = matches!(outcome.unwrap_err().error, OpError::TimedOut);
                sender.send((steps, timed_out && Instant::now() >= deadline)).unwrap();
            };
            batch.push_then(&lane, Never, options, callback).unwrap();
        }
        batch.commit().unwrap();
        engine.drain(LONG).unwrap();
        let mut ended: Vec<_> = ended.try_iter().collect();
        ended.sort_unstable();
        assert_eq!(ended, [(1, true), (2, true), (3, true), (4, true)]);
        done(lane.submit(Carry(())).unwrap());
    });
}

#[test]
fn a_started_op_that_times_out_fails_its_lane() {
    let engine = Engine::inline().unwrap();
    let lane = engine.lane(Direction::Send);
    let (started, log) = (Flag::default(), Log::default());
    // On a loaded machine the deadline can pass before the op starts.
    let mut timeout = SHORT;
    while !started.is_up() {
        let starts = started.clone();
        let busy = op(move |_| (starts.raise(), Step::Progressed).1);
        let ticket = lane.submit_with(busy, Options::new().timeout(timeout)).unwrap();
        assert_returned!(ticket, OpError::TimedOut);
        timeout *= 2;
    }
    assert!(matches!(failure(lane.submit(log.op(0)).unwrap()).error.root(), OpError::TimedOut));
}

#[test]
fn the_deadline_of_a_finished_op_does_not_strike_the_next_in_its_descriptor() {
    let engine = Engine::builder().inline().max_in_flight(1).build().unwrap();
    let lane = engine.lane(Direction::Send);
    let mut quick = lane.submit_with(Carry(()), Options::new().timeout(SHORT)).unwrap();
    drop(quick.wait(LONG).unwrap());
    assert!(lane.submit(Never).unwrap().wait(SHORT * 3).is_err());
}

#[test]
fn a_retained_op_resolves_at_once_and_is_counted_and_kept_until_it_is_released() {
    for has_callback in [false, true] {
        in_both_modes(|builder| {
            let engine = builder.max_in_flight(1).build().unwrap();
            let (lane, send) = (engine.lane(Direction::Send), Unstoppable::default());
            let fails = FailsWhileSending(send.clone());
            let outcome = if has_callback {
                let (sender, receiver) = mpsc::channel();
                let callback = move |outcome| sender.send(outcome).unwrap();
                lane.submit_then(fails, Options::new(), callback).unwrap();
                let mut outcome = None;
                let has_come = || (outcome = receiver.try_recv().ok(), outcome.is_some()).1;
                engine.wait_until(LONG, has_come).unwrap();
                outcome.unwrap()
            } else {
                lane.submit(fails).unwrap().wait(LONG).unwrap()
            };
            let failure = outcome.unwrap_err();
            assert!(failure.op.is_none() && failure.to_string().contains("may still hold"));

            assert_eq!(engine.drain(SHORT).unwrap_err().stuck.len(), 1);
            assert!(matches!(lane.submit(Never).unwrap_err().reason, Refusal::Full { .. }));
            assert!(send.is_alive());
            send.released.raise();
            engine.drain(LONG).unwrap();
            assert!(!send.is_alive());
            assert_eq!(engine.audit(LONG).unwrap().available, 1);
        });
    }
}

/// Logs 1 when it is stopped and 2 when it is abandoned, for being cancelled.
#[derive(Debug)]
struct Told(mpsc::Sender<u32>);

impl Told {
    fn tell(&self, what: u32, cx: &Context<'_>) {
        assert!(matches!(cx.stop_reason().map(OpError::root), Some(OpError::Cancelled)));
        self.0.send(what).unwrap();
    }
}

impl Op for Told {
    fn poll(&mut self, _: &mut Context<'_>) -> Step {
        Step::Parked
    }

    fn stop(&mut self, cx: &mut Context<'_>) -> Custody {
        self.tell(1, cx);
        Custody::Released
    }

    fn abandon(&mut self, cx: &mut Context<'_>) {
        self.tell(2, cx);
    }
}

#[test]
fn a_started_op_is_stopped_and_an_unstarted_one_abandoned_and_both_learn_why() {
    let (engine, (sender, told)) = (Engine::inline().unwrap(), mpsc::channel());
    let lane = engine.lane(Direction::Send);
    let tickets = [(); 2].map(|()| lane.submit(Box::new(Told(sender.clone()))).unwrap());
    settle(&engine);
    tickets[0].cancel();
    settle(&engine);
    assert!(told.try_iter().eq([1, 2]));
}

struct PanicsOnDrop;

impl Drop for PanicsOnDrop {
    fn drop(&mut self) {
        panic!("in a drop");
    }
}

#[test]
fn a_panic_in_a_callback_a_drop_or_a_panics_payload_harms_nothing_else() {
    in_both_modes(|builder| {
        let engine = builder.build().unwrap();
        let lane = engine.independent_lane(Direction::Send);
        let mut batch = engine.batch();
        batch.push_then(&lane, Carry(()), Options::new(), |_| panic!("in a callback")).unwrap();
        drop(batch.push(&lane, Carry(PanicsOnDrop)).unwrap());
        let payload = batch.push(&lane, op(|_| std::panic::panic_any(PanicsOnDrop))).unwrap();
        batch.commit().unwrap();
        assert_returned!(payload, OpError::Panicked(_));
        done(lane.submit(Carry(())).unwrap());
        let counts = engine.audit(LONG).unwrap();
        assert_eq!(counts.available, counts.capacity);
    });
}

#[test]
fn an_op_whose_stop_panics_is_leaked_and_reported() {
    #[derive(Debug)]
    struct Broken(#[expect(dead_code, reason = "it stands for a buffer")] Unstoppable);

    impl Op for Broken {
        fn poll(&mut self, _: &mut Context<'_>) -> Step {
            link_down(1)
        }

        fn stop(&mut self, _: &mut Context<'_>) -> Custody {
            panic!("in stop")
        }
    }
    let (engine, buffer) = (Engine::inline().unwrap(), Unstoppable::default());
    let failure = failure(engine.lane(Direction::Send).submit(Broken(buffer.clone())).unwrap());
    assert!(failure.op.is_none() && failure.error.downcast_ref() == Some(&LinkDown(1)));
    assert_eq!(engine.shutdown(LONG).unwrap_err().leaked, 1);
    assert!(buffer.is_alive());
}
