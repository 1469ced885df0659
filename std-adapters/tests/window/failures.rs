//! Ranks that die or fall silent.

use pinlane::Rank;
use pinlane::window::{Window, WindowError};

use crate::support::*;

/// Puts a byte with a short timeout, since a provider may meet a dead rank with silence.
fn hasty_put(member: &Member, window: &mut Window, target: u32) -> Result<(), WindowError> {
    window.set_timeout(BRIEFLY);
    let result = member.put(window, target, 0, b"x");
    window.set_timeout(PATIENCE);
    result
}

#[test]
fn a_dead_peer_fails_its_own_ops_and_no_others() {
    for fabric in BOTH {
        let job = job(fabric, 4);
        let mut windows = windows(&job, Flavour::Created, 2);
        job[0].put(&windows[0], 3, 0, b"alive").unwrap();
        job[3].die();
        // Rank 0 had set it up, and rank 1 does so now, from what its leader still has.
        for rank in [0, 1] {
            let error = hasty_put(&job[rank], &mut windows[rank], 3).unwrap_err();
            assert_says(Err::<(), _>(error), &["rank 3"]);
            job[rank].put(&windows[rank], 2, 0, b"fine").unwrap();
            finish(windows[rank].flush(Rank::new(2)).unwrap()).unwrap();
            assert_says(finish(windows[rank].flush_all().unwrap()), &["rank 3"]);
        }
    }
}

#[test]
fn a_dead_leader_fails_what_goes_through_it_and_the_error_names_both_ranks() {
    for (fabric, flavour) in [
        (Fabric::Embedded, Flavour::Allocated),
        (Fabric::Embedded, Flavour::Dynamic),
        (TCP, Flavour::Allocated),
    ] {
        let job = job(fabric, 4);
        let mut windows = windows(&job, flavour, 2);
        job[0].put(&windows[0], 3, 0, b"alive").unwrap();
        job[2].die();
        for rank in [0, 1] {
            let error = hasty_put(&job[rank], &mut windows[rank], 3).unwrap_err();
            let (WindowError::Transport(to, _) | WindowError::TimedOut(to)) = error else {
                panic!("{error}");
            };
            assert_eq!((to.rank, to.leader), (Rank::new(3), Some(Rank::new(2))));
            assert_says(Err::<(), _>(error), &["rank 2", "rank 3"]);
        }
        job[1].put(&windows[1], 0, 0, b"fine").unwrap();
    }
}

#[test]
fn every_op_behind_a_silent_leader_times_out_naming_both_ranks() {
    let job = job(Fabric::Embedded, 4);
    let mut windows = windows(&job, Flavour::Allocated, 2);
    job[2].faults().pause();
    let (member, target) = (&job[0], Rank::new(3));
    let patient = windows[0].put(target, 0, member.buffer(b"slow")).unwrap();
    windows[0].set_timeout(BRIEFLY);
    let queued = windows[0].get(target, 0, member.buffer(b"x")).unwrap();
    let flush = windows[0].flush(target).unwrap();
    assert_says(finish(queued), &["rank 2", "rank 3", "in time"]);
    assert_says(finish(flush), &["rank 2", "rank 3", "in time"]);

    job[2].faults().resume();
    finish(patient).unwrap();
    windows[0].set_timeout(PATIENCE);
    close(&job, windows);
}

#[test]
fn a_put_that_times_out_is_retained_and_a_fence_waits_for_it_to_land() {
    let job = job(Fabric::Embedded, 2);
    let mut windows = windows(&job, Flavour::Created, 1);
    finish(windows[0].contact(Rank::new(1)).unwrap()).unwrap();
    job[1].faults().pause();
    windows[0].set_timeout(BRIEFLY);
    let mut put = windows[0].put(Rank::new(1), 0, job[0].buffer(b"late")).unwrap();
    assert!(put.wait(PATIENCE).unwrap().unwrap_err().op.is_none());
    windows[0].set_timeout(PATIENCE);
    assert_says(finish(windows[0].flush_all().unwrap()), &["rank 1", "in time"]);
    finish(windows[0].flush_all().unwrap()).unwrap();

    job[1].faults().resume();
    together(&job, &windows, |_, window| window.fence().unwrap());
    assert_eq!(own(&windows[1], 0, 4), b"late");
    assert!(job[0].engine.snapshot(PATIENCE).unwrap().retained.is_empty());
    close(&job, windows);
}

#[test]
fn stopping_the_engine_ends_every_op_and_refuses_the_next() {
    let job = job(Fabric::Embedded, 2);
    let mut windows = windows(&job, Flavour::Dynamic, 1);
    job[1].faults().pause();
    let put = || windows[0].put(Rank::new(1), 0, job[0].buffer(b"never"));
    let (puts, flush) = ([put().unwrap(), put().unwrap()], windows[0].flush_all().unwrap());
    job[0].engine.abort();
    puts.into_iter().for_each(|put| assert_says(finish(put), &["stopped"]));
    assert_says(finish(flush), &["stopped"]);
    assert_eq!(&put().unwrap_err().value[..], b"never");
    assert_says(windows.remove(0).close(), &["stopped"]);
}

#[test]
fn a_cancelled_flush_leaves_its_failures_for_the_next() {
    let job = job(Fabric::Embedded, 3);
    let windows = windows(&job, Flavour::Dynamic, 1);
    let (member, window) = (&job[0], &windows[0]);
    let fail = |target| assert_says(member.put(window, target, 64, b"x"), &["no region"]);
    fail(1);
    fail(2);
    job[1].faults().pause();
    let slow = window.put(Rank::new(1), 0, member.buffer(b"slow")).unwrap();
    let cancelled = window.flush_all().unwrap();
    let waiting = window.flush(Rank::new(1)).unwrap();
    // Ops start in order, so both flushes have started once this is done.
    member.put(window, 2, 0, b"mark").unwrap();
    cancelled.cancel();
    assert_says(finish(cancelled), &["cancelled"]);

    job[1].faults().resume();
    finish(slow).unwrap();
    assert_says(finish(waiting), &["rank 1", "no region"]);
    assert_says(finish(window.flush(Rank::new(2)).unwrap()), &["rank 2", "no region"]);
    finish(window.flush_all().unwrap()).unwrap();
    close(&job, windows);
}
