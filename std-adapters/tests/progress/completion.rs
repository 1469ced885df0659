//! Tickets, futures and callbacks.

use std::sync::{Arc, mpsc};
use std::task::{self, Poll, Wake, Waker};
use std::thread;
use std::time::Duration;

use pinlane::buffer::Pool;
use pinlane::progress::{
    Context, Direction, Engine, Lane, MAX_OP_SIZE, Op, Options, Step, WaitError,
};

use crate::support::*;

#[test]
fn a_ticket_can_be_polled_and_gives_its_outcome_once() {
    in_both_modes(|builder| {
        let (engine, end) = (builder.build().unwrap(), Flag::default());
        let mut ticket =
            engine.lane(Direction::Send).submit(Log::default().until(0, &end)).unwrap();
        assert!(ticket.try_wait().is_none());
        assert_eq!(ticket.wait(Duration::ZERO).unwrap_err(), WaitError::TimedOut);
        assert_eq!(ticket.wait(SHORT).unwrap_err(), WaitError::TimedOut);
        end.raise();
        while ticket.try_wait().map(Result::unwrap).is_none() {
            thread::yield_now();
        }
        assert!(ticket.try_wait().is_none());
        assert_eq!(ticket.wait(LONG).unwrap_err(), WaitError::Taken);
    });
}

#[test]
fn a_wait_times_out_while_other_ops_keep_the_engine_busy() {
    in_both_modes(|builder| {
        let engine = builder.build().unwrap();
        let mut busy = engine.lane(Direction::Send).submit(op(|_| Step::Progressed)).unwrap();
        assert_eq!(busy.wait(SHORT).unwrap_err(), WaitError::TimedOut);
    });
}

#[test]
fn the_longest_timeouts_do_not_overflow() {
    in_both_modes(|builder| {
        let engine = builder.grace(Duration::MAX).max_backoff(Duration::MAX).build().unwrap();
        let mut looks = 0;
        let slow = op(move |_| {
            looks += 1;
            if looks < 10 { Step::Idle } else { Step::Done }
        });
        let forever = Options::new().timeout(Duration::MAX);
        let mut ticket = engine.lane(Direction::Send).submit_with(slow, forever).unwrap();
        ticket.wait(Duration::MAX).unwrap().unwrap();
        engine.shutdown(Duration::MAX).unwrap();
    });
}

#[test]
fn ops_of_the_largest_size_and_boxed_ones_come_back_intact() {
    let engine = Engine::spawn().unwrap();
    let lane = engine.lane(Direction::Send);
    let bytes: [u8; MAX_OP_SIZE] = std::array::from_fn(|index| index as u8);
    let options = Options::new().timeout(LONG).group(1);
    assert_eq!(done(lane.submit_with(Carry(bytes), options).unwrap()).0, bytes);
    assert_eq!(done(lane.submit(Carry(u128::MAX)).unwrap()).0, u128::MAX);
    assert_eq!(done(lane.submit(Box::new(Carry([7u8; 4096]))).unwrap()).0, [7; 4096]);
}

struct Sender(mpsc::Sender<()>);

impl Wake for Sender {
    fn wake(self: Arc<Self>) {
        let _ = self.0.send(());
    }
}

#[test]
fn a_future_wakes_the_task_that_polled_it_last() {
    in_both_modes(|builder| {
        let (engine, end) = (builder.build().unwrap(), Flag::default());
        let mut ticket =
            engine.lane(Direction::Send).submit(Log::default().until(0, &end)).unwrap();
        let mut poll = |waker: &Waker| {
            std::pin::Pin::new(&mut ticket).poll(&mut task::Context::from_waker(waker))
        };
        let (sender, woken) = mpsc::channel();
        let waker = Waker::from(Arc::new(Sender(sender)));
        assert!(poll(Waker::noop()).is_pending());
        assert!(poll(&waker).is_pending());
        end.raise();
        loop {
            woken.recv_timeout(LONG).unwrap();
            if let Poll::Ready(outcome) = poll(&waker) {
                break assert!(outcome.is_ok());
            }
        }
    });
}

#[test]
fn a_callback_can_submit_even_to_an_engine_of_one() {
    fn count_down(lane: Lane, from: u32, log: Log) {
        let next = lane.clone();
        let callback = move |outcome: Result<Carry<u32>, _>| {
            log.add(outcome.unwrap().0);
            if from > 0 {
                count_down(next, from - 1, log);
            }
        };
        lane.submit_then(Carry(from), Options::new(), callback).unwrap();
    }
    in_both_modes(|builder| {
        let (engine, log) = (builder.max_in_flight(1).build().unwrap(), Log::default());
        count_down(engine.lane(Direction::Send), 999, log.clone());
        engine.drain(LONG).unwrap();
        assert!(log.get().into_iter().eq((0..1000).rev()));
    });
}

#[test]
fn a_blocked_callback_does_not_block_a_submitter() {
    let engine = Engine::spawn().unwrap();
    let (lane, entered) = (engine.lane(Direction::Send), Flag::default());
    let ((unblock, blocked), inside) = (mpsc::channel(), entered.clone());
    let callback = move |_| {
        inside.raise();
        blocked.recv().unwrap()
    };
    lane.submit_then(Carry(()), Options::new(), callback).unwrap();
    until(|| entered.is_up());
    let tickets: Vec<_> = (0..1000).map(|n| lane.submit(Carry(n)).unwrap()).collect();
    unblock.send(()).unwrap();
    assert!(tickets.into_iter().map(|ticket| done(ticket).0).eq(0..1000));
}

#[test]
fn a_buffer_is_not_recycled_while_its_op_runs_although_the_ticket_is_dropped() {
    in_both_modes(|builder| {
        let (engine, end) = (builder.build().unwrap(), Flag::default());
        let pool = Pool::builder(64).initial(1).max_entries(1).build().unwrap();
        let (mut buffer, ended) = (pool.take().unwrap(), end.clone());
        let writes = op(move |_| {
            buffer[0] = 1;
            if ended.is_up() { Step::Done } else { Step::Idle }
        });
        drop(engine.lane(Direction::Receive).submit(writes).unwrap());
        assert!(engine.drain(SHORT).is_err());
        assert!(pool.take().is_err());
        end.raise();
        engine.drain(LONG).unwrap();
        assert_eq!(pool.take().unwrap()[0], 1);
    });
}

#[test]
fn the_thread_flushes_its_implicit_caches_before_it_sleeps() {
    let engine = sleepy().build().unwrap();
    let pool = Pool::builder(64).initial(64).max_entries(64).implicit_cache(true).build().unwrap();
    let on_thread = pool.clone();
    let borrows = op(move |_| on_thread.take().map_or(Step::Idle, |_entry| Step::Done));
    done(engine.lane(Direction::Send).submit(borrows).unwrap());
    until(|| std::iter::from_fn(|| pool.take().ok()).collect::<Vec<_>>().len() == 64);
}

#[test]
fn a_ticket_outlives_its_engine() {
    in_both_modes(|builder| {
        let (engine, buffer) = (builder.build().unwrap(), Arc::new(()));
        let submit = || engine.lane(Direction::Send).submit(Carry(Arc::clone(&buffer))).unwrap();
        let (taken, dropped) = (submit(), submit());
        engine.shutdown(LONG).unwrap();
        taken.cancel();
        done(taken);
        drop(dropped);
        assert_eq!(Arc::strong_count(&buffer), 1);
    });
}

#[test]
fn a_blocking_wait_on_the_progress_thread_is_an_error() {
    struct Waits(Lane);

    impl Op for Waits {
        fn poll(&mut self, _: &mut Context<'_>) -> Step {
            let (engine, refused) = (self.0.engine(), WaitError::OnProgressThread);
            assert_eq!(self.0.submit(Carry(())).unwrap().wait(LONG).unwrap_err(), refused);
            assert_eq!(engine.wait_until(LONG, || false), Err(refused));
            assert_eq!(engine.snapshot(LONG).unwrap_err(), refused);
            assert!(engine.drain(LONG).unwrap_err().blocked_in.unwrap().ends_with("Waits"));
            assert!(!engine.poll());
            Step::Done
        }
    }
    in_both_modes(|builder| {
        let engine = builder.build().unwrap();
        let lane = engine.lane(Direction::Send);
        done(lane.submit(Waits(lane.clone())).unwrap());
    });
}
