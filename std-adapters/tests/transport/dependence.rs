//! A send that says "it has landed" goes only after a write that did.

use std::time::Duration;

use pinlane::progress::{Direction, OpError, Options};
use pinlane::transport::TransportError;

use crate::job::{Fabric, TAG, cause, contents, done, failed, faulty_pair, pattern};

const DEPENDENT: Options<'static> = Options::new().depend_on_earlier();

on_transports!({
    a_notice_is_not_sent_after_a_write_that_timed_out_while_it_was_queued,
    a_notice_after_a_pipelined_write_finds_it_landed,
});

fn a_notice_is_not_sent_after_a_write_that_timed_out_while_it_was_queued(fabric: Fabric) {
    let [a, b] = fabric.job();
    let (lane, (target, key)) = (a.engine.lane(Direction::Send), b.expose(vec![0; 4]));
    let gate = a.engine.counter();
    let ahead = a.endpoint.send(b.rank(), TAG, a.buffer("ahead"));
    let ahead = lane.submit_with(ahead, Options::new().hold(&gate, 1)).unwrap();
    let brief = Options::new().group(1).timeout(Duration::from_millis(5));
    let write = lane.submit_with(a.endpoint.write(b.rank(), &key, a.buffer("data")), brief);
    let notice = a.endpoint.send(b.rank(), TAG, a.buffer("landed"));
    let notice = lane.submit_with(notice, DEPENDENT.group(2)).unwrap();

    assert!(matches!(failed(write.unwrap()).error, OpError::TimedOut));
    gate.release(1);
    done(ahead);
    let failure = failed(notice);
    assert!(matches!(failure.error.root(), OpError::TimedOut) && failure.op.is_some());
    done(a.send(&b, TAG, "next"));
    assert_eq!([b.receive(&a, TAG, 8), b.receive(&a, TAG, 8)], [&b"ahead"[..], b"next"]);
    assert_eq!(contents(&target), [0; 4]);
}

fn a_notice_after_a_pipelined_write_finds_it_landed(fabric: Fabric) {
    let [a, b] = fabric.job();
    let (target, key) = b.expose(vec![0; 300_000]);
    let write = a.endpoint.write(b.rank(), &key, a.buffer(pattern(300_000, 1))).pipelined();
    let write = a.sends.submit(write).unwrap();
    let notice = a.sends.submit_with(a.endpoint.send(b.rank(), TAG, a.buffer("landed")), DEPENDENT);
    assert_eq!(b.receive(&a, TAG, 8), b"landed");
    assert!(write.is_resolved() && contents(&target) == pattern(300_000, 1));
    drop((done(write), done(notice.unwrap())));
}

#[test]
fn a_notice_is_not_sent_after_a_pipelined_write_that_fails_once_it_is_posted() {
    let ([a, b], [faults, _]) = faulty_pair();
    let (_target, key) = b.expose(vec![0; 4]);
    faults.fail_transfers(1);
    let mut batch = a.engine.batch();
    let write = a.endpoint.write(b.rank(), &key, a.buffer("data")).pipelined();
    let write = batch.push(&a.sends, write).unwrap();
    let notice = a.endpoint.send(b.rank(), TAG, a.buffer("landed"));
    let notice = batch.push_with(&a.sends, notice, DEPENDENT).unwrap();
    batch.commit().unwrap();
    assert_eq!(cause(&failed(write)), TransportError::Injected);
    assert_eq!(cause(&failed(notice)), TransportError::Injected);
    done(a.send(&b, TAG, "next"));
    assert_eq!(b.receive(&a, TAG, 8), b"next");
}
