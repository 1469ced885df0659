//! More transfers than the provider's queues hold, and peers that take none.

use pinlane::buffer::{Buffer, Pool};
use pinlane::progress::{Direction, OpError, Options, Phase};
use pinlane::transport::Tag;

use crate::job::{
    Fabric, Member, PATIENCE, TAG, done, failed, faulty_pair, inline, join, pattern, threaded,
};

on_transports!({
    a_group_keeps_its_order_on_first_contact,
    the_last_of_more_receives_than_the_provider_holds_gets_its_message,
    receives_for_a_silent_peer_leave_room_for_anothers,
    more_sends_than_the_provider_holds_arrive_in_order,
});

const MANY: u32 = 3000;

fn words(member: &Member) -> Pool {
    Pool::builder(4).domain(member.endpoint.domain().clone()).build().unwrap()
}

fn a_group_keeps_its_order_on_first_contact(fabric: Fabric) {
    let [a, b] = fabric.job();
    let lengths = [0, 4096, 0, 100_000, 1, 4097, 0, 2];
    let (lane, mut batch) = (a.engine.lane(Direction::Send), a.engine.batch());
    let sent = lengths.map(|len| {
        let send = a.endpoint.send(b.rank(), TAG, a.buffer(pattern(len, 1)));
        batch.push_with(&lane, send, Options::new().group(1)).unwrap()
    });
    batch.commit().unwrap();
    assert_eq!(lengths.map(|_| b.receive(&a, TAG, 100_000).len()), lengths);
    drop(sent.map(done));
}

fn the_last_of_more_receives_than_the_provider_holds_gets_its_message(fabric: Fabric) {
    let [a, b] = fabric.job();
    let (rooms, lane) = (words(&b), b.engine.lane(Direction::Receive));
    let receive =
        |tag| lane.submit(b.endpoint.recv(a.rank(), Tag::new(tag), rooms.take().unwrap()));
    let mut receives: Vec<_> = (0..MANY).map(|tag| receive(tag).unwrap()).collect();
    for tag in [MANY - 1, MANY - 2, 2500, 0] {
        let sent = a.send(&b, Tag::new(tag), tag.to_le_bytes());
        assert_eq!(done(receives.remove(tag as usize)).buffer()[..], tag.to_le_bytes());
        done(sent);
    }
}

fn receives_for_a_silent_peer_leave_room_for_anothers(fabric: Fabric) {
    let [a, silent, b] = fabric.job();
    let rooms = words(&b);
    let receive = |_| b.receives.submit(b.endpoint.recv(silent.rank(), TAG, rooms.take().unwrap()));
    let waiting: Vec<_> = (0..MANY).map(receive).map(Result::unwrap).collect();
    let sent = a.send(&b, TAG, pattern(100_000, 2));
    assert!(b.receive(&a, TAG, 100_000) == pattern(100_000, 2));
    done(sent);
    waiting.iter().rev().for_each(|ticket| ticket.cancel());
    assert!(waiting.into_iter().all(|ticket| failed(ticket).op.is_some()));
}

fn more_sends_than_the_provider_holds_arrive_in_order(fabric: Fabric) {
    // An inline engine that nobody polls is a stopped rank.
    let [a, b] = join(fabric.open(), [threaded(), inline()]);
    let len_of = |number: u32| [4, 5000, 4, 20_000][number as usize % 4];
    let pool = Pool::builder(20_000).domain(a.endpoint.domain().clone()).build().unwrap();
    let send = |number: u32| {
        let mut message = pool.take().unwrap();
        message[..4].copy_from_slice(&number.to_le_bytes());
        let message = message.slice(..len_of(number)).unwrap();
        a.sends.submit(a.endpoint.send(b.rank(), TAG, message)).unwrap()
    };
    let sent: Vec<_> = (0..MANY).map(send).collect();
    let mut receive = b.endpoint.recv(a.rank(), TAG, b.buffer(vec![0; 20_000]));
    for number in 0..MANY {
        receive = done(b.receives.submit(receive).unwrap());
        assert_eq!(
            (&receive.buffer()[..4], receive.received()),
            (&number.to_le_bytes()[..], len_of(number))
        );
    }
    b.engine.wait_until(PATIENCE, || sent.iter().all(|ticket| ticket.is_resolved())).unwrap();
    sent.into_iter().for_each(|ticket| drop(done(ticket)));
}

#[test]
fn a_send_that_the_provider_refuses_holds_an_ordinary_lane_and_can_be_cancelled() {
    let ([a, b], [faults, _]) = faulty_pair();
    faults.refuse_posts(u32::MAX);
    let lane = a.engine.lane(Direction::Send);
    let [first, second] = ["first", "second"]
        .map(|text| lane.submit(a.endpoint.send(b.rank(), TAG, a.buffer(text))).unwrap());
    let phases =
        || a.engine.snapshot(PATIENCE).unwrap().ops().map(|op| op.phase).collect::<Vec<_>>();
    a.engine.wait_until(PATIENCE, || phases() == [Phase::Parked, Phase::Queued]).unwrap();
    first.cancel();
    assert!(failed(first).op.is_some());
    assert!(matches!(failed(second).error, OpError::LaneFailed(_)));
}
