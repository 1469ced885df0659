//! Sources, and waking parked ops.

use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::mpsc;
use std::thread;

use pinlane::progress::{
    Activity, Context, Custody, Direction, Engine, Op, OpError, Refusal, Sleep, Source, SourceKey,
    Step, Token, Wakeups,
};

use crate::support::*;

/// A transport in miniature. Each byte from its peer is a command.
#[derive(Debug)]
struct Wire {
    socket: UnixStream,
    has_descriptor: bool,
    waiting: Vec<Token>,
    received: Flag,
    closed: Flag,
}

const DATA: u8 = 0;
const FINISH: u8 = 1;
const FAIL: u8 = 2;
const PANIC: u8 = 3;

fn wire(has_descriptor: bool) -> (Wire, UnixStream) {
    let (socket, peer) = UnixStream::pair().unwrap();
    socket.set_nonblocking(true).unwrap();
    let (received, closed) = Default::default();
    (Wire { socket, has_descriptor, waiting: Vec::new(), received, closed }, peer)
}

impl Source for Wire {
    fn poll(&mut self, wakeups: &mut Wakeups<'_>) -> Activity {
        assert!(!self.closed.is_up());
        let mut command = [0];
        match self.socket.read(&mut command).map(|len| (len, command[0])) {
            Ok((1, DATA)) => {
                self.received.raise();
                self.waiting.drain(..).for_each(|token| wakeups.wake(token));
                // Idle, to show that a wake alone keeps the engine from sleeping.
                Activity::Idle
            }
            Ok((1, FAIL)) => Activity::Fatal(OpError::new(LinkDown(9))),
            Ok((1, PANIC)) => panic!("link 9 is down"),
            Ok(_) => Activity::Finished,
            Err(_) => Activity::Idle,
        }
    }

    fn prepare_sleep(&mut self) -> Sleep<'_> {
        if self.has_descriptor { Sleep::Until(self.socket.as_fd()) } else { Sleep::Backoff }
    }

    fn close(&mut self) {
        self.closed.raise();
    }
}

#[derive(Debug)]
struct Receive(SourceKey<Wire>);

impl Op for Receive {
    fn poll(&mut self, cx: &mut Context<'_>) -> Step {
        let token = cx.token();
        match cx.source(self.0) {
            None => link_down(0),
            Some(wire) if wire.received.is_up() => Step::Done,
            Some(wire) => {
                wire.waiting.push(token);
                Step::Parked
            }
        }
    }

    fn stop(&mut self, cx: &mut Context<'_>) -> Custody {
        let is_open = cx.source(self.0).is_some_and(|wire| !wire.closed.is_up());
        if is_open { Custody::Retained } else { Custody::Released }
    }
}

#[test]
fn a_source_wakes_a_sleeping_engine_and_a_parked_op() {
    for has_descriptor in [true, false] {
        in_both_modes(|builder| {
            let (engine, (wire, mut peer)) = (builder.build().unwrap(), wire(has_descriptor));
            let key = engine.attach(wire).unwrap();
            let ticket = engine.lane(Direction::Receive).submit(Receive(key)).unwrap();
            thread::scope(|scope| {
                scope.spawn(|| {
                    thread::sleep(SHORT);
                    peer.write_all(&[DATA]).unwrap();
                });
                done(ticket);
            });
        });
    }
}

#[test]
fn a_source_makes_progress_with_no_ops_also_during_a_wait_for_something_else() {
    in_both_modes(|builder| {
        let (engine, (wire, mut peer)) = (builder.build().unwrap(), wire(true));
        let received = wire.received.clone();
        engine.attach(wire).unwrap();
        assert!(engine.wait_until(SHORT, || received.is_up()).is_err());
        peer.write_all(&[DATA]).unwrap();
        engine.wait_until(LONG, || received.is_up()).unwrap();
    });
}

#[test]
fn a_finished_source_is_closed_and_its_parked_ops_find_out() {
    in_both_modes(|builder| {
        let (engine, (wire, mut peer)) = (builder.build().unwrap(), wire(true));
        let (closed, key) = (wire.closed.clone(), engine.attach(wire).unwrap());
        let mut ticket = engine.lane(Direction::Receive).submit(Receive(key)).unwrap();
        assert!(ticket.wait(SHORT).is_err());
        peer.write_all(&[FINISH]).unwrap();
        assert_returned!(ticket, OpError::Failed(_));
        assert!(closed.is_up());
    });
}

#[test]
fn a_key_finds_nothing_on_another_engine() {
    let engines = [(); 2].map(|()| Engine::inline().unwrap());
    let [(first, _peer), (second, _other_peer)] = [true; 2].map(wire);
    let (key, _) = (engines[0].attach(first).unwrap(), engines[1].attach(second).unwrap());
    let ticket = engines[1].lane(Direction::Receive).submit(Receive(key)).unwrap();
    assert_returned!(ticket, OpError::Failed(_));
}

#[test]
fn a_fatal_error_resolves_everything_and_refuses_new_work() {
    for command in [FAIL, PANIC] {
        in_both_modes(|builder| {
            let (engine, (first, mut peer)) = (builder.build().unwrap(), wire(true));
            let (key, lane) = (engine.attach(first).unwrap(), engine.lane(Direction::Receive));
            let mut receive = lane.submit(Receive(key)).unwrap();
            let unrelated = engine.lane(Direction::Send).submit(Never).unwrap();
            assert!(receive.wait(SHORT).is_err());
            peer.write_all(&[command]).unwrap();

            // Closing the source freed the buffer, so it comes back.
            assert_returned!(receive, OpError::Fatal(_));
            assert!(failure(unrelated).error.to_string().ends_with("link 9 is down"));
            let refusal = lane.submit(Never).unwrap_err().reason;
            assert!(matches!(refusal, Refusal::Stopped(OpError::Fatal(_))));
            assert!(!engine.attach(wire(true).0).unwrap_err().value.closed.is_up());
        });
    }
}

#[test]
fn another_thread_can_wake_a_parked_op() {
    in_both_modes(|builder| {
        let (engine, ready) = (builder.build().unwrap(), Flag::default());
        let ((sender, tokens), is_ready) = (mpsc::channel(), ready.clone());
        let waits = op(move |cx| {
            if is_ready.is_up() {
                return Step::Done;
            }
            sender.send(cx.token().to_bits()).unwrap();
            Step::Parked
        });
        let (ticket, handle) =
            (engine.lane(Direction::Send).submit(waits).unwrap(), engine.clone());
        let waker = thread::spawn(move || {
            let token = Token::from_bits(tokens.recv().unwrap());
            ready.raise();
            handle.wake(token);
            tokens
        });
        done(ticket);
        waker.join().unwrap();
    });
}

#[test]
fn an_op_that_wakes_itself_is_polled_again_and_wild_tokens_are_harmless() {
    let (engine, mut polls) = (Engine::inline().unwrap(), 0);
    let restless = op(move |cx| {
        polls += 1;
        [0, 7, 1 << 32, u64::MAX].map(Token::from_bits).into_iter().for_each(|wild| cx.wake(wild));
        cx.wake(cx.token());
        if polls < 3 { Step::Parked } else { Step::Done }
    });
    [0, 7, 5000, u64::MAX].map(Token::from_bits).into_iter().for_each(|wild| engine.wake(wild));
    done(engine.lane(Direction::Send).submit(restless).unwrap());
}

/// Its descriptor is never readable, and it has work each time that the engine has slept.
struct Retrying(UnixStream, mpsc::Sender<()>);

impl Source for Retrying {
    fn poll(&mut self, _: &mut Wakeups<'_>) -> Activity {
        Activity::Idle
    }

    fn prepare_sleep(&mut self) -> Sleep<'_> {
        let _ = self.1.send(());
        Sleep::UntilWithin(self.0.as_fd(), std::time::Duration::from_millis(1))
    }
}

#[test]
fn a_source_can_limit_how_long_the_engine_sleeps_on_its_descriptor() {
    let (engine, (socket, _peer)) = (Engine::spawn().unwrap(), UnixStream::pair().unwrap());
    let (sleeps, slept) = mpsc::channel();
    assert!(engine.attach(Retrying(socket, sleeps)).is_ok());
    (0..10).for_each(|_| slept.recv_timeout(LONG).unwrap());
}
