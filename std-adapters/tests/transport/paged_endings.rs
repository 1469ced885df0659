//! Paged transfers that end early: cancelled, late, failed, or with a peer that stops or dies.

use std::time::Duration;

use pinlane::buffer::{Buffer, Entry, Frozen, Pool, Registered};
use pinlane::domain::RemoteKey;
use pinlane::progress::{Context, Direction, Op, OpError, Options, Step, Ticket, WaitError};
use pinlane::transport::{PageList, PagedOp, TransportError};

use crate::job::{
    Fabric, Member, PATIENCE, TAG, cause, contents, done, failed, faulty_pair, inline, join,
    never_reconnects, pattern, threaded,
};
use crate::paged::{Passes, assert_no_notice, moved, scattered};
use crate::victim::{Contact, EXPOSED_LEN, VICTIM, job_with_victim};

// `sockets` takes seconds over this many posts.
on_transports!([embedded, tcp, shm, verbs, efa, cxi] {
    a_transfer_that_ends_early_comes_back_once_nothing_more_can_land_and_sends_no_notice,
    a_newcomer_gets_pages_at_once_and_removing_it_ends_the_next_transfer,
    a_transfer_whose_key_the_peer_refuses_fails_and_sends_no_notice,
});

mod crowded {
    use super::*;

    on_transports!([tcp, shm] { more_transfers_than_the_queue_holds_each_land_whole_or_send_no_notice });
}

mod reconnecting {
    use super::*;

    on_transports!([tcp] { transfers_around_a_dropped_connection_land_whole_or_fail });
}

mod processes {
    use super::*;

    on_transports!([tcp, shm] {
        a_transfer_to_a_stopped_peer_holds_up_no_other_and_finishes_when_it_resumes,
        paged_transfers_under_way_when_a_peer_is_killed_fail_with_peer_lost,
    });
}

const PAGE: usize = 256;
/// More than go out at once, on any provider.
const COUNT: u32 = 2048;
const LEN: usize = 2 * COUNT as usize * PAGE;

fn pages() -> PageList {
    PageList::numbered(scattered(COUNT), PAGE)
}

fn write(from: &Member, to: &Member, key: &RemoteKey) -> PagedOp<Registered> {
    let source = from.buffer(pattern(LEN, 1));
    from.endpoint.write_pages(to.rank(), key, source, pages(), pages()).notice(TAG)
}

/// A key that passes the initiator's checks, but that `issuer` never gave out.
fn spoilt(issuer: &Member, key: &RemoteKey) -> RemoteKey {
    let mut token = key.token().to_vec();
    token[0] ^= 0x80;
    RemoteKey::new(issuer.endpoint.domain().info(), &token, key.base(), key.len(), key.access())
        .unwrap()
}

fn all_written() -> Vec<u8> {
    moved(&pattern(LEN, 1), &pages(), vec![0; LEN], &pages())
}

/// The target lags: its engine moves only while the test drives it.
fn a_transfer_that_ends_early_comes_back_once_nothing_more_can_land_and_sends_no_notice(
    fabric: Fabric,
) {
    let [a, b] = join(fabric.open(), [threaded(), inline()]);
    assert_no_notice(&a, &b);
    let returning = Options::new().return_retained();
    for timeout in [None, Some(Duration::from_millis(30))] {
        let (target, key) = b.expose(vec![0; LEN]);
        let options = timeout.map_or(returning, |timeout| returning.timeout(timeout));
        let mut ticket = a.sends.submit_with(write(&a, &b, &key), options).unwrap();
        // The lane moves on once the op has ended, whether or not it is retained.
        let mut next = a.sends.submit(Passes(1)).unwrap();
        if timeout.is_none() {
            _ = next.wait(Duration::from_millis(30));
            ticket.cancel();
        }
        _ = next.wait(PATIENCE);
        b.engine.wait_until(PATIENCE, || ticket.is_resolved()).unwrap();
        let Err(failure) = ticket.wait(PATIENCE).unwrap() else {
            // These move bytes with no help from the target's engine.
            assert!(matches!(fabric, Fabric::Provider(name) if name.starts_with("verbs")));
            b.receive(&a, TAG, 0);
            continue;
        };
        match timeout {
            Some(_) => assert!(matches!(failure.error, OpError::TimedOut), "{failure}"),
            None => assert!(matches!(failure.error, OpError::Cancelled), "{failure}"),
        }
        let (op, when_it_came_back) = (failure.op.unwrap(), contents(&target));
        assert_no_notice(&a, &b);
        assert!(op.landed() < LEN / 2);
        if !a.endpoint.name().starts_with("verbs;") {
            assert!(contents(&target) == when_it_came_back && when_it_came_back != all_written());
        }

        let again = a.sends.submit(op).unwrap();
        b.receive(&a, TAG, 0);
        assert!(contents(&target) == all_written());
        assert_eq!(done(again).landed(), LEN / 2);
    }
}

/// The target lags until every socket buffer and queue is full, so posts wait in mid-group.
fn more_transfers_than_the_queue_holds_each_land_whole_or_send_no_notice(fabric: Fabric) {
    const OPS: usize = 40;
    const SPAN: usize = 2 * 500 * 1100;
    let [a, b] = join(fabric.open(), [threaded(), inline()]);
    assert_no_notice(&a, &b);
    let (pages, source) = (PageList::numbered(scattered(500), 1100), pattern(SPAN, 4));
    let ((target, key), frozen) =
        (b.expose(vec![0; OPS * SPAN]), Frozen::new(a.buffer(source.clone())));
    let submit = |number: usize| {
        let (from, to) = (pages.clone(), pages.clone().with_offset(number * SPAN));
        let write = a.endpoint.write_pages(b.rank(), &key, frozen.clone(), from, to);
        let write = write.notice_with(TAG, a.buffer([number as u8])).pipelined();
        a.sends.submit_with(write, Options::new().return_retained()).unwrap()
    };
    let tickets: Vec<_> = (0..OPS).map(submit).collect();
    done(a.sends.submit(Passes(100)).unwrap());
    tickets.iter().step_by(2).for_each(Ticket::cancel);
    done(a.sends.submit(Passes(100)).unwrap());
    b.engine.wait_until(PATIENCE, || tickets.iter().all(Ticket::is_resolved)).unwrap();

    let mut succeeded = Vec::new();
    for (number, mut ticket) in tickets.into_iter().enumerate() {
        match ticket.wait(PATIENCE).unwrap() {
            Ok(_) => succeeded.push(number),
            Err(failure) => assert!(number % 2 == 0 && failure.op.is_some(), "{failure}"),
        }
    }
    let mut noticed: Vec<usize> =
        succeeded.iter().map(|_| b.receive(&a, TAG, 1)[0].into()).collect();
    noticed.sort_unstable();
    assert_eq!(noticed, succeeded);
    assert_no_notice(&a, &b);
    let (whole, mut found) = (moved(&source, &pages, vec![0; SPAN], &pages), vec![0; SPAN]);
    for number in succeeded {
        target.copy_out(number * SPAN, &mut found).unwrap();
        assert!(found == whole, "transfer {number}");
    }
}

fn a_newcomer_gets_pages_at_once_and_removing_it_ends_the_next_transfer(fabric: Fabric) {
    let [a, b] = fabric.open();
    let (a, b) = (Member::open(a, threaded()), Member::open(b, inline()));
    let ((target, key), peer) = (b.expose(vec![0; LEN]), a.endpoint.add_peer(b.endpoint.address()));
    let (peer, source) = (peer.unwrap(), a.buffer(pattern(LEN, 1)));
    let write = a.endpoint.write_pages(peer, &key, source, pages(), pages()).notice(TAG);
    let ticket = a.sends.submit(write).unwrap();
    assert_eq!(done(b.post_any(TAG, 0)).source(), Some(b.newcomer()));
    assert!(contents(&target) == all_written());

    let mut ticket = a.sends.submit_with(done(ticket), Options::new().return_retained()).unwrap();
    _ = a.engine.wait_until(Duration::from_millis(20), || ticket.is_resolved());
    a.endpoint.remove_peer(peer).unwrap();
    b.engine.wait_until(PATIENCE, || ticket.is_resolved()).unwrap();
    match ticket.wait(PATIENCE).unwrap() {
        Err(failure) => {
            assert_eq!(
                (cause(&failure), failure.op.is_some()),
                (TransportError::NoSuchPeer(peer), true)
            );
            let notice = b.endpoint.recv_any(TAG, b.buffer([0]));
            let briefly = Options::new().timeout(Duration::from_millis(20));
            assert!(matches!(
                failed(b.receives.submit_with(notice, briefly).unwrap()).error,
                OpError::TimedOut
            ));
        }
        // A NIC moves bytes with no help from the target's engine.
        Ok(_) => assert!(a.endpoint.name().starts_with("verbs;")),
    }
}

fn a_transfer_whose_key_the_peer_refuses_fails_and_sends_no_notice(fabric: Fabric) {
    let [a, b] = fabric.job();
    let (target, key) = b.expose(vec![0; LEN]);
    let key = spoilt(&b, &key);
    // Some providers drop such a write without a word.
    let options = Options::new().timeout(Duration::from_millis(500));
    let failure = failed(a.sends.submit_with(write(&a, &b, &key), options).unwrap());
    if matches!(fabric, Fabric::Embedded | Fabric::Double(_)) {
        assert!(failure.error.downcast_ref::<TransportError>().is_some(), "{failure}");
    }
    let notice = b.endpoint.recv(a.rank(), TAG, b.buffer([0]));
    let options = Options::new().timeout(Duration::from_millis(50));
    let failure = failed(b.receives.submit_with(notice, options).unwrap());
    assert!(matches!(failure.error, OpError::TimedOut), "{failure}");
    assert!(contents(&target).iter().all(|&byte| byte == 0));
}

/// A refused key makes the peer drop the connection, with whatever is in it, and the next post makes
/// another. Pages that were lost that way must not be taken for delivered.
fn transfers_around_a_dropped_connection_land_whole_or_fail(fabric: Fabric) {
    let [a, b] = fabric.job();
    let (whole, options) = (all_written(), Options::new().timeout(Duration::from_secs(10)));
    for passes in [1, 5, 40] {
        let targets = [(); 2].map(|()| b.expose(vec![0; LEN]));
        let [first, second] = targets.each_ref().map(|(_, key)| write(&a, &b, key).pipelined());
        let refused = a.endpoint.write(b.rank(), &spoilt(&b, &targets[0].1), a.buffer([1]));
        let first = a.sends.submit_with(first, options).unwrap();
        let _delay = a.sends.submit(Passes(passes)).unwrap();
        let refused = a.sends.submit_with(refused.pipelined(), options).unwrap();
        let second = a.sends.submit_with(second, options).unwrap();
        let refusal = cause(&failed(refused));
        if never_reconnects(fabric) {
            for (mut ticket, (target, _)) in [first, second].into_iter().zip(&targets) {
                assert!(ticket.wait(PATIENCE).unwrap().is_err() || contents(target) == whole);
            }
            return;
        }
        assert_ne!(refusal, TransportError::PeerLost);
        for (mut ticket, (target, key)) in [first, second].into_iter().zip(&targets) {
            if ticket.wait(PATIENCE).unwrap().is_err() {
                done(a.sends.submit(write(&a, &b, key)).unwrap());
            }
            // A read shows the bytes that are still in a NIC, too.
            done(a.sends.submit(a.endpoint.read(b.rank(), key, a.buffer([0]))).unwrap());
            assert!(contents(target) == whole);
        }
    }
}

#[test]
fn one_failed_post_fails_the_transfer_and_landed_counts_only_what_came_before_it() {
    let ([a, b], [a_faults, b_faults]) = faulty_pair();
    let (target, key) = b.expose(vec![0; LEN]);
    b_faults.pause();
    let options = Options::new().return_retained();
    let mut ticket = a.sends.submit_with(write(&a, &b, &key), options).unwrap();
    assert_eq!(ticket.wait(Duration::from_millis(20)).unwrap_err(), WaitError::TimedOut);
    a_faults.fail_transfers(1);
    b_faults.resume();

    let failure = failed(ticket);
    assert_eq!(cause(&failure), TransportError::Injected);
    assert_no_notice(&a, &b);
    let (landed, now, source) =
        (failure.op.unwrap().landed() / PAGE, contents(&target), all_written());
    let has_landed =
        |position| pages().get(position).is_some_and(|at| now[at.clone()] == source[at]);
    assert!((0..landed).all(has_landed) && !has_landed(landed), "{landed}");
}

#[test]
fn refused_posts_are_tried_again_with_the_same_pages() {
    let ([a, b], [a_faults, _]) = faulty_pair();
    let (target, key) = b.expose(vec![0; LEN]);
    let ticket = a.sends.submit(write(&a, &b, &key)).unwrap();
    for _ in 0..20 {
        a_faults.refuse_posts(3);
        std::thread::yield_now();
    }
    b.receive(&a, TAG, 0);
    assert!(contents(&target) == all_written());
    done(ticket);
}

#[test]
fn a_killed_peer_fails_the_transfer_and_its_lane() {
    let ([a, b], [_, b_faults]) = faulty_pair();
    let ((_target, key), lane) = (b.expose(vec![0; LEN]), a.engine.lane(Direction::Send));
    b_faults.pause();
    let ticket = lane.submit_with(write(&a, &b, &key), Options::new().return_retained()).unwrap();
    let next = lane.submit(a.endpoint.send(a.rank(), TAG, a.buffer("next"))).unwrap();
    b_faults.kill();
    let failure = failed(ticket);
    assert_eq!((cause(&failure), failure.op.is_some()), (TransportError::PeerLost, true));
    assert!(matches!(failed(next).error, OpError::LaneFailed(_)));
}

#[test]
fn closing_the_endpoint_ends_the_transfer_and_gives_its_buffer_back() {
    let ([a, b], [_, b_faults]) = faulty_pair();
    let (_target, key) = b.expose(vec![0; LEN]);
    b_faults.pause();
    let (mut ticket, late) = (a.sends.submit(write(&a, &b, &key)).unwrap(), write(&a, &b, &key));
    assert_eq!(ticket.wait(Duration::from_millis(20)).unwrap_err(), WaitError::TimedOut);
    drop(a.endpoint);
    for failure in [failed(ticket), failed(a.sends.submit(late).unwrap())] {
        assert_eq!((cause(&failure), failure.op.is_some()), (TransportError::Closed, true));
    }
}

/// Starts a transfer, and then wrongly drops it and claims to be done.
#[derive(Debug)]
struct Careless(Option<PagedOp<Entry>>);

impl Op for Careless {
    fn poll(&mut self, cx: &mut Context<'_>) -> Step {
        assert!(matches!(self.0.take().unwrap().poll(cx), Step::Progressed));
        Step::Done
    }
}

#[test]
fn a_paged_op_dropped_in_flight_leaks_its_buffer_and_sends_no_notice() {
    let ([a, b], [a_faults, _]) = faulty_pair();
    let ((target, key), pool) = (b.expose(vec![0; LEN]), a.pool_of_one(LEN));
    let mut source = pool.take().unwrap();
    source.fill(1);
    // So the post is made after the op has gone.
    a_faults.refuse_posts(2);
    let write = a.endpoint.write_pages(b.rank(), &key, source, pages(), pages()).notice(TAG);
    done(a.sends.submit(Careless(Some(write))).unwrap());
    assert_no_notice(&a, &b);
    assert!(pool.try_take().is_none());
    assert_eq!(contents(&target)[pages().get(1).unwrap()], [1; PAGE]);
}

fn victims_pages() -> PageList {
    PageList::numbered(scattered(EXPOSED_LEN as u32 / 8192), 4096)
}

fn assert_served(a: &Member, b: &Member) {
    // shm before 1.19 completes nothing ahead of a long transfer, so only arrival is asked for.
    let _sent = a.send(b, TAG, "still here");
    assert_eq!(b.receive(a, TAG, 16), b"still here");
}

fn a_transfer_to_a_stopped_peer_holds_up_no_other_and_finishes_when_it_resumes(fabric: Fabric) {
    let ([a, b], victim) = job_with_victim(fabric, Contact::Made);
    let (pages, source) = (victims_pages(), pattern(EXPOSED_LEN, 9));
    let write = |options| {
        let buffer = a.buffer(source.clone());
        let write =
            a.endpoint.write_pages(VICTIM, &victim.key, buffer, pages.clone(), pages.clone());
        a.sends.submit_with(write.pipelined(), options).unwrap()
    };
    victim.stop();
    let patient = write(Options::new());
    let mut hasty = write(Options::new().timeout(Duration::from_millis(300)));
    assert_served(&a, &b);
    // A NIC serves a stopped process.
    if let Err(failure) = hasty.wait(PATIENCE).unwrap() {
        assert!(matches!(failure.error, OpError::TimedOut), "{failure}");
    }
    victim.resume();
    done(patient);

    let buffer = a.buffer(vec![0; EXPOSED_LEN]);
    let read = a.endpoint.read_pages(VICTIM, &victim.key, buffer, pages.clone(), pages.clone());
    let read = done(a.sends.submit(read).unwrap());
    assert!(read.buffer()[..] == moved(&source, &pages, vec![0; EXPOSED_LEN], &pages));
}

fn paged_transfers_under_way_when_a_peer_is_killed_fail_with_peer_lost(fabric: Fabric) {
    let ([a, b], mut victim) = job_with_victim(fabric, Contact::Made);
    let pool = Pool::builder(EXPOSED_LEN).domain(a.endpoint.domain().clone()).build().unwrap();
    let (key, take) = (victim.key, || pool.take().unwrap());
    let write = || a.endpoint.write_pages(VICTIM, &key, take(), victims_pages(), victims_pages());
    let read = || a.endpoint.read_pages(VICTIM, &key, take(), victims_pages(), victims_pages());
    victim.stop();
    let tickets = [write(), read(), write()].map(|op| a.sends.submit(op.pipelined()).unwrap());
    assert_served(&a, &b);
    victim.kill();
    for ticket in tickets {
        assert_eq!(cause(&failed(ticket)), TransportError::PeerLost);
    }
    assert_eq!(a.refusal(write()), TransportError::PeerLost);
    assert_served(&a, &b);
}
