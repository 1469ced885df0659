//! Creating, fencing and closing.

use std::ptr::NonNull;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use pinlane::Rank;
use pinlane::memory::{Backing, Memory, MemoryKind};
use pinlane::progress::{Direction, Options};
use pinlane::window::{WindowBuilder, WindowError};

use crate::support::*;

/// What some memory held when it was released, which is after it was deregistered.
type Remains = Arc<Mutex<Option<Vec<u8>>>>;

fn watched_memory(len: usize) -> (Memory, Remains) {
    struct Watched(Vec<u8>, Remains);
    impl Backing for Watched {}
    impl Drop for Watched {
        fn drop(&mut self) {
            *self.1.lock().unwrap() = Some(std::mem::take(&mut self.0));
        }
    }
    let (mut bytes, remains) = (vec![0; len], Remains::default());
    let start = NonNull::new(bytes.as_mut_ptr()).unwrap();
    let backing = Watched(bytes, Arc::clone(&remains));
    // SAFETY: the vector's bytes do not move with it, and only its drop touches them.
    (unsafe { Memory::from_raw(start, len, MemoryKind::Host, backing) }, remains)
}

#[test]
fn closing_with_two_ops_pending_deregisters_after_both_finish() {
    let job = job(Fabric::Embedded, 3);
    let (mut windows, remains): (Vec<_>, Vec<_>) = on_each(&job, |member| {
        let (memory, remains) = watched_memory(4);
        (member.builder().create(memory).unwrap(), remains)
    })
    .into_iter()
    .unzip();
    // Rank 2's own posts wait, so its puts are pending while the others are ready to close.
    job[2].faults().pause();
    let puts = [(0, b"ab"), (2, b"cd")]
        .map(|(offset, bytes)| windows[2].put(Rank::new(1), offset, job[2].buffer(bytes)).unwrap());

    thread::scope(|scope| {
        let close = |window: pinlane::window::Window| scope.spawn(|| drop(window.close().unwrap()));
        let closers: Vec<_> = windows.drain(..).map(close).collect();
        thread::sleep(Duration::from_millis(100));
        assert!(!closers.iter().any(|closer| closer.is_finished()));
        assert!(remains.iter().all(|remains| remains.lock().unwrap().is_none()));
        job[2].faults().resume();
    });
    assert!(puts.iter().all(|put| put.is_resolved()));
    puts.into_iter().for_each(|put| drop(finish(put).unwrap()));
    assert_eq!(remains[1].lock().unwrap().as_deref(), Some(&b"abcd"[..]));
}

#[test]
fn a_window_that_is_dropped_or_fails_to_close_keeps_its_memory_until_the_engine_stops() {
    for tries_to_close in [false, true] {
        let job = job(Fabric::Embedded, 2);
        let mut made = on_each(&job, |member| {
            let (memory, remains) = watched_memory(4);
            (member.builder().create(memory).unwrap(), remains)
        });
        let (mut window, remains) = made.remove(0);
        window.set_timeout(BRIEFLY);
        match tries_to_close {
            true => assert_says(window.close(), &["rank 1", "in time"]),
            false => drop(window),
        }
        job[1].put(&made[0].0, 0, 0, b"safe").unwrap();
        assert_eq!(*remains.lock().unwrap(), None);
        drop(job);
        assert_eq!(remains.lock().unwrap().as_deref(), Some(&b"safe"[..]));
    }
}

#[test]
fn a_failed_deregistration_is_reported_by_close() {
    let job = job(Fabric::Embedded, 1);
    let (memory, remains) = watched_memory(4);
    let window = job[0].builder().create(memory).unwrap();
    job[0].faults().fail_deregistrations(1);
    assert!(matches!(window.close(), Err(WindowError::Domain(_))));
    assert_eq!(*remains.lock().unwrap(), None);
}

#[test]
fn a_rank_that_never_joins_fails_creation_everywhere() {
    for fabric in BOTH {
        let job = job(fabric, 4);
        let results = on_each(&job[..3], |member| {
            member.builder().timeout(3 * BRIEFLY).create(vec![5].into())
        });
        for refused in results.into_iter().map(Result::unwrap_err) {
            // On a busy machine a rank may give up on its neighbour before it hears of rank 3.
            assert_says(Err::<(), _>(&refused), &["did not answer in time"]);
            assert_eq!(refused.into_memory().unwrap().into_vec().unwrap(), [5]);
        }
    }
}

#[test]
fn a_fence_that_fails_tells_every_rank_who_was_missing_and_refuses_later_collectives() {
    let job = job(Fabric::Embedded, 4);
    let mut windows = windows(&job, Flavour::Allocated, 1);
    // Rank 1 is the one that waits for rank 3.
    windows[1].set_timeout(BRIEFLY);
    let fences = thread::scope(|scope| {
        let fences = [0, 1, 2].map(|rank| &windows[rank]).map(|each| scope.spawn(|| each.fence()));
        fences.map(|fence| fence.join().unwrap())
    });
    fences.into_iter().for_each(|fence| assert_says(fence, &["rank 3 did not answer"]));

    job[0].put(&windows[0], 2, 0, b"still").unwrap();
    assert_says(windows[0].fence(), &["earlier collective", "rank 3"]);
    assert_says(windows.remove(0).close(), &["earlier collective", "rank 3"]);
}

#[test]
fn ranks_in_different_collectives_notice() {
    let job = job(Fabric::Embedded, 2);
    let results = together(&job, windows(&job, Flavour::Allocated, 1), |member, window| {
        if member.me() == 0 { window.fence() } else { window.close().map(drop) }
    });
    results.into_iter().for_each(|result| assert_says(result, &["another collective"]));
}

#[test]
fn one_ranks_bad_option_fails_every_rank_with_the_reason_and_the_next_window_works() {
    type Spoil = fn(WindowBuilder) -> Result<pinlane::window::Window, WindowError>;
    let cases: [(Spoil, &str); 11] = [
        (|odd| odd.displacement_unit(0).allocate(8), "`displacement_unit` must be at least 1"),
        (|odd| odd.displacement_unit(2).dynamic(), "`displacement_unit` must be 1"),
        (|odd| odd.max_regions(4097).dynamic(), "`max_regions` must be"),
        (|odd| odd.ranks_per_node(0).allocate(8), "`ranks_per_node` must be"),
        (|odd| odd.node([Rank::new(4)]).allocate(8), "no rank 4"),
        (|odd| odd.node((0..).map(Rank::new)).allocate(8), "at most 65536 ranks"),
        (|odd| odd.node([]).allocate(8), "share a node"),
        (|odd| odd.ranks_per_node(u32::MAX).allocate(8), "share a node"),
        (|odd| odd.dynamic(), "flavour"),
        (|odd| odd.allocate(usize::MAX), "out of memory"),
        (|odd| odd.allocate(1 << 50), "out of memory"),
    ];
    let job = job(Fabric::Embedded, 4);
    for (spoil, reason) in cases {
        for odd in [2, 3] {
            on_each(&job, |member| {
                let builder = member.builder().ranks_per_node(2);
                let made = if member.me() == odd { spoil(builder) } else { builder.allocate(8) };
                assert_says(made, &[reason]);
            });
        }
    }
    close(&job, windows(&job, Flavour::Allocated, 2));
}

#[test]
fn a_failed_registration_gives_every_rank_its_memory_back() {
    let job = job(Fabric::Embedded, 3);
    job[1].faults().fail_registrations(1);
    on_each(&job, |member| {
        let refused = member.builder().create(vec![member.me() as u8].into()).unwrap_err();
        match refused.reason {
            WindowError::Domain(_) => assert_eq!(member.me(), 1),
            WindowError::Reported { rank, .. } => assert_eq!(rank, Rank::new(1)),
            _ => panic!("{refused}"),
        }
        assert_eq!(refused.into_memory().unwrap().into_vec().unwrap(), [member.me() as u8]);
    });
}

#[test]
fn a_corrupt_message_fails_creation() {
    let job = job(Fabric::Embedded, 2);
    job[1].faults().corrupt_transfers(1);
    on_each(&job, |member| assert_says(member.builder().allocate(8), &["rank 1", "corrupt"]));
}

#[test]
fn a_fence_from_a_callback_is_refused_and_breaks_nothing() {
    let job = job(Fabric::Embedded, 2);
    let windows: Vec<_> = windows(&job, Flavour::Created, 1).into_iter().map(Arc::new).collect();
    let (window, (tell, told)) = (Arc::clone(&windows[0]), std::sync::mpsc::channel());
    let any_op = finish(window.flush_all().unwrap()).unwrap();
    let fence = move |_| tell.send(window.fence()).unwrap();
    job[0].engine.lane(Direction::Send).submit_then(any_op, Options::new(), fence).unwrap();
    assert_says(told.recv_timeout(PATIENCE).unwrap(), &["cannot wait"]);
    together(&job, &windows, |_, window| window.fence().unwrap());
}
