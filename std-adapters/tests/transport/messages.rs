use pinlane::Rank;
use pinlane::buffer::{Buffer, Local, Registered, SharedBuffers, Staging};
use pinlane::domain::Access;
use pinlane::progress::Direction;
use pinlane::transport::{Tag, TransportError};

use crate::job::{Fabric, TAG, cause, contents, done, failed, pattern};

on_transports!({
    every_length_arrives_whole_and_reports_its_length,
    receives_match_on_source_and_tag,
    messages_with_one_tag_keep_their_order_whatever_their_size,
    an_early_message_from_a_stranger_waits_for_its_receive,
    a_rank_can_send_to_itself,
    a_long_first_message_arrives_between_every_two_of_four_ranks,
    truncation_is_an_error_and_the_next_message_arrives,
    an_early_message_is_truncated_too_even_by_a_buffer_with_no_bytes,
    every_kind_of_buffer_can_be_sent_and_received,
    bad_requests_are_refused_with_their_buffers,
    a_symmetric_exchange_of_16_mib_in_one_batch_completes,
    more_receives_than_the_provider_queues_all_complete,
});

fn every_length_arrives_whole_and_reports_its_length(fabric: Fabric) {
    let [a, b] = fabric.job();
    for len in [
        0,
        1,
        64,
        255,
        4096,
        4097,
        16 << 10,
        (16 << 10) + 1,
        32 << 10,
        128 << 10,
        (128 << 10) + 1,
        (1 << 20) + 3,
    ] {
        let sent = a.send(&b, TAG, pattern(len, 1));
        assert!(b.receive(&a, TAG, len + 5) == pattern(len, 1), "{len} bytes");
        done(sent);
    }
    let sent = a.send(&b, TAG, []);
    assert_eq!(b.receive(&a, TAG, 0), []);
    done(sent);
}

fn receives_match_on_source_and_tag(fabric: Fabric) {
    let [a, b, c] = fabric.job();
    let (low, high) = (Tag::new(0), c.endpoint.max_tag());
    assert_eq!(high, Tag::new(u32::MAX));
    let sent = [
        a.send(&c, low, "a0"),
        a.send(&c, high, "a1"),
        b.send(&c, low, "b0"),
        b.send(&c, high, "b1"),
    ];
    let received =
        [(&b, high), (&a, high), (&b, low), (&a, low)].map(|(from, tag)| c.receive(from, tag, 8));
    assert_eq!(received, [b"b1", b"a1", b"b0", b"a0"]);
    drop(sent.map(done));
}

fn messages_with_one_tag_keep_their_order_whatever_their_size(fabric: Fabric) {
    let [a, b] = fabric.job();
    let lengths = [300_000, 1, 20_000, 2, 300_001, 3];
    let sent = lengths.map(|len| a.send(&b, TAG, pattern(len, 2)));
    assert_eq!(lengths.map(|_| b.receive(&a, TAG, 400_000).len()), lengths);
    drop(sent.map(done));
}

fn an_early_message_from_a_stranger_waits_for_its_receive(fabric: Fabric) {
    let [a, b] = fabric.job();
    done(a.send(&b, TAG, "early"));
    assert_eq!(b.receive(&a, TAG, 8), b"early");
}

fn a_long_first_message_arrives_between_every_two_of_four_ranks(fabric: Fabric) {
    let ranks = fabric.job::<4>();
    for (from, to) in ranks.iter().flat_map(|from| ranks.iter().map(move |to| (from, to))) {
        let sent = from.send(to, TAG, pattern(10_000, 6));
        assert!(to.receive(from, TAG, 10_000) == pattern(10_000, 6));
        done(sent);
    }
}

fn a_rank_can_send_to_itself(fabric: Fabric) {
    let [only] = fabric.job();
    for len in [3, 100_000] {
        let sent = only.send(&only, TAG, pattern(len, 3));
        assert!(only.receive(&only, TAG, len) == pattern(len, 3));
        done(sent);
    }
}

fn truncation_is_an_error_and_the_next_message_arrives(fabric: Fabric) {
    let [a, b] = fabric.job();
    let short = [(9, 8), (1, 0), (1000, 999), (10_000, 100)];
    // `ofi_rxm` sends up to 128 KiB in segments, and has a longer message read by its receiver.
    let segmented = [(50_000, 0), (50_000, 100), (50_000, 25_000), (128 << 10, 0)];
    let long = [((128 << 10) + 1, 1), (300_000, 200_000), (1_000_000, 100), (1_000_000, 0)];
    for (len, capacity) in [short, segmented, long].concat() {
        let room = b.buffer(vec![0xEE; capacity + 8]).slice(..capacity).unwrap();
        let receive = b.receives.submit(b.endpoint.recv(a.rank(), TAG, room)).unwrap();
        let _either_way = a.send(&b, TAG, pattern(len, 4));
        let failure = failed(receive);
        assert_eq!(cause(&failure), TransportError::Truncated { capacity }, "{len} bytes");
        assert_eq!(failure.op.unwrap().into_buffer().into_inner()[capacity..], [0xEE; 8]);

        let sent = a.send(&b, TAG, "next");
        assert_eq!(b.receive(&a, TAG, 8), b"next");
        done(sent);
    }
}

fn an_early_message_is_truncated_too_even_by_a_buffer_with_no_bytes(fabric: Fabric) {
    let [a, b] = fabric.job();
    for (len, capacity) in [(50_000, 100), (50_000, 25_000), (50_000, 0), (1_000_000, 0)] {
        let _either_way = a.send(&b, TAG, pattern(len, 4));
        // A round trip gives the message time to come first.
        let sent = b.send(&a, TAG, "ready");
        a.receive(&b, TAG, 8);
        done(sent);
        let receive = b.endpoint.recv(a.rank(), TAG, b.buffer(vec![0; capacity]));
        assert_eq!(b.refusal(receive), TransportError::Truncated { capacity }, "{len} bytes");

        let sent = a.send(&b, TAG, pattern(10, 5));
        assert_eq!(b.receive(&a, TAG, 10), pattern(10, 5));
        done(sent);
    }
}

fn every_kind_of_buffer_can_be_sent_and_received(fabric: Fabric) {
    let [only] = fabric.job();
    let domain = || only.endpoint.domain().clone();
    let shared =
        SharedBuffers::builder().slots(2).slot_size(8192).domain(domain()).build().unwrap();
    let staging = Staging::builder().domain(domain()).build().unwrap();
    let mut entry = only.pool_of_one(5000).take().unwrap();
    entry.copy_from_slice(&pattern(5000, 5));

    fn relay<B: Buffer>(rank: &crate::job::Member, source: impl Buffer, target: B) -> B {
        let sent = rank.sends.submit(rank.endpoint.send(rank.rank(), TAG, source)).unwrap();
        let received = rank.receives.submit(rank.endpoint.recv(rank.rank(), TAG, target)).unwrap();
        done(sent);
        done(received).into_buffer()
    }
    let run = relay(&only, entry, shared.take(0, Direction::Receive, 5000).unwrap());
    let block = relay(&only, run, staging.take(5000).unwrap());
    let exposed = relay(&only, block, only.expose(vec![0; 5003]).0.slice(3..).unwrap());
    let plain = relay(&only, exposed, only.buffer(vec![0; 5000]));
    assert_eq!(contents(&plain), pattern(5000, 5));
}

fn bad_requests_are_refused_with_their_buffers(fabric: Fabric) {
    let [a, b] = fabric.job();
    let (rank, ranks) = (Rank::new(2), 2);
    let end = &a.endpoint;
    assert_eq!(
        a.refusal(end.send(rank, TAG, a.buffer("x"))),
        TransportError::NoSuchRank { rank, ranks }
    );
    assert_eq!(
        a.refusal(end.recv(rank, TAG, a.buffer("x"))),
        TransportError::NoSuchRank { rank, ranks }
    );
    assert_eq!(a.refusal(end.send(b.rank(), TAG, b.buffer("x"))), TransportError::NotRegistered);
    assert_eq!(a.refusal(b.endpoint.send(a.rank(), TAG, b.buffer("x"))), TransportError::Closed);

    let only = |access| {
        Registered::<Local>::with_access(vec![0].into(), &[end.domain().clone()], access).unwrap()
    };
    let (read, write) = (Access::LOCAL_READ, Access::LOCAL_WRITE);
    assert_eq!(a.refusal(end.recv(b.rank(), TAG, only(read))), TransportError::AccessDenied(write));
    assert_eq!(a.refusal(end.send(b.rank(), TAG, only(write))), TransportError::AccessDenied(read));
}

fn a_symmetric_exchange_of_16_mib_in_one_batch_completes(fabric: Fabric) {
    let [a, b] = fabric.job();
    let len = a.endpoint.max_message_len().min(16 << 20);
    let tickets = [(&a, &b), (&b, &a)].map(|(me, peer)| {
        let (mine, room) =
            (me.buffer(pattern(len, me.rank().get() as u8)), me.buffer(vec![0; len]));
        let mut batch = me.engine.batch();
        let sent = batch.push(&me.sends, me.endpoint.send(peer.rank(), TAG, mine)).unwrap();
        let received = batch.push(&me.receives, me.endpoint.recv(peer.rank(), TAG, room)).unwrap();
        batch.commit().unwrap();
        (sent, received)
    });
    for (sent, received) in tickets {
        done(sent);
        let received = done(received);
        assert!(received.buffer()[..] == pattern(len, received.peer().get() as u8));
    }
}

fn more_receives_than_the_provider_queues_all_complete(fabric: Fabric) {
    let [a, b] = fabric.job();
    let pool = |member: &crate::job::Member| {
        pinlane::buffer::Pool::builder(4).domain(member.endpoint.domain().clone()).build().unwrap()
    };
    let (sources, rooms) = (pool(&a), pool(&b));
    let receive =
        |_| b.receives.submit(b.endpoint.recv(a.rank(), TAG, rooms.take().unwrap())).unwrap();
    let receives: Vec<_> = (0..3000).map(receive).collect();
    for number in 0..3000u32 {
        let mut entry = sources.take().unwrap();
        entry.copy_from_slice(&number.to_le_bytes());
        drop(a.sends.submit(a.endpoint.send(b.rank(), TAG, entry)).unwrap());
    }
    for (receive, number) in receives.into_iter().zip(0u32..) {
        assert_eq!(done(receive).buffer()[..], number.to_le_bytes());
    }
}
