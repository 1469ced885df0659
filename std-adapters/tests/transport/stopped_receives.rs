//! A receive that is cancelled or times out loses no message, and reorders none.

use std::collections::VecDeque;
use std::time::Duration;

use pinlane::buffer::Registered;
use pinlane::progress::{Options, Ticket};
use pinlane::transport::{RecvOp, TransportError};

use crate::job::{Fabric, Member, PATIENCE, TAG, cause, done, failed, inline, join, pattern};

on_transports!({
    a_message_is_in_one_outcome_whenever_its_receive_is_cancelled,
    a_receive_behind_a_cancelled_one_gets_its_message,
    a_truncated_message_is_still_reported_after_a_cancel,
    an_empty_message_keeps_its_place_when_receives_are_cancelled_from_the_back,
    hasty_receives_get_each_message_once_and_in_order,
});

type Receiving = Ticket<RecvOp<Registered>>;

/// Ranks that move only when they are polled, and that have met.
fn stepped_pair(fabric: Fabric) -> [Member; 2] {
    let [a, b] = join(fabric.open(), [inline(), inline()]);
    let (sent, received) = (a.send(&b, TAG, "hello"), receive(&b, &a, 8));
    run_until(&a, &b, || sent.is_resolved() && received.is_resolved());
    [a, b]
}

fn receive(to: &Member, from: &Member, room: usize) -> Receiving {
    to.receives.submit(to.endpoint.recv(from.rank(), TAG, to.buffer(vec![0; room]))).unwrap()
}

fn run_until(a: &Member, b: &Member, condition: impl Fn() -> bool) {
    b.engine
        .wait_until(PATIENCE, || {
            while a.engine.poll() {}
            condition()
        })
        .unwrap();
}

/// The message in a receive's outcome, if there is one.
fn message_of(mut ticket: Receiving) -> Option<Vec<u8>> {
    let op = match ticket.wait(PATIENCE).unwrap() {
        Ok(op) => op,
        Err(failure) => {
            assert!(failure.error.downcast_ref::<TransportError>().is_none(), "{failure}");
            failure.op.filter(|op| op.received() > 0)?
        }
    };
    Some(op.buffer()[..op.received()].to_vec())
}

/// Cancels the first of `posted` receives after each number of steps, and checks that two messages
/// reach the outcomes in order.
fn cancel_at_every_step(fabric: Fabric, posted: usize) {
    const ROOM: usize = 300_000;
    let [a, b] = stepped_pair(fabric);
    for (len, steps) in
        [0, 1, 50_000, ROOM].into_iter().flat_map(|len| (0..5).map(move |n| (len, n)))
    {
        let messages = [pattern(len, steps), pattern(9, steps)];
        let mut receives: VecDeque<_> = (0..posted).map(|_| receive(&b, &a, ROOM)).collect();
        b.engine.poll();
        let sent = messages.each_ref().map(|message| a.send(&b, TAG, message.clone()));
        (0..steps).for_each(|step| _ = [&a, &b][usize::from(step % 2)].engine.poll());
        receives[0].cancel();
        b.engine.poll();
        let mut got = Vec::new();
        while got.len() < messages.len() {
            let next = receives.pop_front().unwrap_or_else(|| receive(&b, &a, ROOM));
            run_until(&a, &b, || next.is_resolved());
            got.extend(message_of(next));
        }
        assert!(got == messages, "{len} bytes, {steps} steps: {:?}", got.iter().map(Vec::len));
        run_until(&a, &b, || sent.iter().all(Ticket::is_resolved));
        receives.iter().for_each(Ticket::cancel);
        assert_eq!(receives.into_iter().find_map(message_of), None);
    }
}

fn a_message_is_in_one_outcome_whenever_its_receive_is_cancelled(fabric: Fabric) {
    cancel_at_every_step(fabric, 1);
}

fn a_receive_behind_a_cancelled_one_gets_its_message(fabric: Fabric) {
    cancel_at_every_step(fabric, 2);
    cancel_at_every_step(fabric, 4);
}

fn a_truncated_message_is_still_reported_after_a_cancel(fabric: Fabric) {
    let [a, b] = stepped_pair(fabric);
    let ticket = receive(&b, &a, 4);
    b.engine.poll();
    let _sent = a.send(&b, TAG, "too long");
    while a.engine.poll() {}
    ticket.cancel();
    assert_eq!(failed(ticket).op.map_or(0, |op| op.received()), 0);
    let next = receive(&b, &a, 4);
    run_until(&a, &b, || next.is_resolved());
    assert_eq!(cause(&failed(next)), TransportError::Truncated { capacity: 4 });
}

fn an_empty_message_keeps_its_place_when_receives_are_cancelled_from_the_back(fabric: Fabric) {
    let [a, b] = stepped_pair(fabric);
    let mut receives = VecDeque::from([(); 2].map(|()| receive(&b, &a, 8)));
    b.engine.poll();
    let _sent = [a.send(&b, TAG, []), a.send(&b, TAG, "second")];
    while a.engine.poll() {}
    receives.iter().rev().for_each(Ticket::cancel);
    let next_message = || {
        let next = receives.pop_front().unwrap_or_else(|| receive(&b, &a, 8));
        run_until(&a, &b, || next.is_resolved());
        message_of(next)
    };
    let messages: Vec<_> = std::iter::repeat_with(next_message).flatten().take(2).collect();
    assert_eq!(messages, [&b""[..], b"second"]);
}

fn hasty_receives_get_each_message_once_and_in_order(fabric: Fabric) {
    const COUNT: usize = 300;
    const ROOM: usize = 200_000;
    let message = |number: usize| pattern([ROOM, 0, ROOM, 40_000, 7][number % 5], number as u8);
    let [a, b] = fabric.job();
    std::thread::scope(|scope| {
        scope.spawn(|| (0..COUNT).for_each(|number| drop(done(a.send(&b, TAG, message(number))))));
        let (mut receives, mut got) = (VecDeque::new(), 0);
        for round in 0u64.. {
            // Some are patient, so that a slow machine gets there too.
            let timeout =
                if round % 16 == 15 { PATIENCE } else { Duration::from_micros(round * 37 % 1500) };
            let op = b.endpoint.recv(a.rank(), TAG, b.buffer(vec![0; ROOM]));
            receives
                .push_back(b.receives.submit_with(op, Options::new().timeout(timeout)).unwrap());
            if round % 3 == 0 {
                receives[receives.len() / 2].cancel();
            }
            if receives.len() > 2
                && let Some(bytes) = message_of(receives.pop_front().unwrap())
            {
                assert!(bytes == message(got), "message {got} has {} bytes", bytes.len());
                got += 1;
                if got == COUNT {
                    break;
                }
            }
        }
    });
}
