//! Setting peers up: once, whole, and without holding anybody else up.

use std::thread;

use pinlane::Rank;
use pinlane::memory::Memory;

use crate::support::*;

#[test]
fn a_paused_set_up_runs_once_shows_nothing_and_blocks_no_other_rank() {
    let job = job(Fabric::Embedded, 9);
    let windows = on_each(&job, |member| {
        member.builder().create(Memory::host(8 + member.me() as usize).unwrap()).unwrap()
    });
    let (member, window, seven) = (&job[0], &windows[0], Rank::new(7));
    job[7].faults().pause();

    let tickets: Vec<_> = thread::scope(|scope| {
        let put = |index: u8| window.put(seven, index.into(), member.buffer(&[index + 1])).unwrap();
        let threads: Vec<_> = (0..8).map(|index| scope.spawn(move || put(index))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    });
    member.put(window, 8, 0, b"free").unwrap();
    assert_eq!(own(&windows[8], 0, 4), b"free");
    assert_eq!(window.shape(seven), None);
    assert!(!tickets.iter().any(|ticket| ticket.is_resolved()));
    assert_eq!((window.stats().peers_set_up, window.stats().set_up_reads), (1, 3));

    job[7].faults().resume();
    tickets.into_iter().for_each(|ticket| drop(finish(ticket).unwrap()));
    assert_eq!(own(&windows[7], 0, 8), [1, 2, 3, 4, 5, 6, 7, 8]);
    assert_eq!(window.shape(seven).unwrap().size, 15);
    assert_eq!((window.stats().peers_set_up, window.stats().set_up_reads), (2, 4));
    close(&job, windows);
}

#[test]
fn ops_that_queue_behind_a_set_up_are_posted_in_their_order() {
    let job = job(Fabric::Embedded, 2);
    let windows = windows(&job, Flavour::Created, 1);
    job[1].faults().pause();
    // Put `index` covers the bytes from `index` on, so any overtaking leaves a wrong one.
    for index in 0..64 {
        let bytes = job[0].buffer(&vec![index; 64 - usize::from(index)]);
        drop(windows[0].put(Rank::new(1), index.into(), bytes).unwrap());
    }
    finish(windows[0].flush(Rank::new(0)).unwrap()).unwrap();
    job[1].faults().resume();
    finish(windows[0].flush_all().unwrap()).unwrap();
    assert_eq!(own(&windows[1], 0, 64), (0..64).collect::<Vec<u8>>());
    close(&job, windows);
}

#[test]
fn a_failed_set_up_gives_its_cause_to_all_who_wait_and_can_be_retried() {
    let job = job(Fabric::Embedded, 2);
    let windows = windows(&job, Flavour::Allocated, 1);
    let (member, window) = (&job[0], &windows[0]);
    member.faults().pause();
    member.faults().fail_transfers(1);
    let tickets = [0; 3].map(|_| window.put(Rank::new(1), 0, member.buffer(b"one")).unwrap());
    finish(window.flush(Rank::new(0)).unwrap()).unwrap();
    member.faults().resume();
    for ticket in tickets {
        assert_says(finish(ticket), &["rank 1", "injected"]);
    }
    assert_eq!(window.stats().peers_set_up, 0);

    member.put(window, 1, 0, b"two").unwrap();
    assert_eq!((own(&windows[1], 0, 3), window.stats().peers_set_up), (b"two".into(), 1));
    close(&job, windows);
}

#[test]
fn cancelling_the_op_that_is_setting_up_passes_the_job_to_the_next() {
    let job = job(Fabric::Embedded, 2);
    let windows = windows(&job, Flavour::Allocated, 1);
    job[1].faults().pause();
    let first = windows[0].put(Rank::new(1), 0, job[0].buffer(b"first")).unwrap();
    let second = windows[0].put(Rank::new(1), 8, job[0].buffer(b"second")).unwrap();
    finish(windows[0].flush(Rank::new(0)).unwrap()).unwrap();
    first.cancel();
    assert_says(finish(first), &["cancelled"]);

    job[1].faults().resume();
    finish(second).unwrap();
    assert_eq!(own(&windows[1], 0, 14), b"\0\0\0\0\0\0\0\0second");
    close(&job, windows);
}

#[test]
fn ranks_may_be_scattered_over_nodes_of_any_size() {
    const NODE_OF: [u8; 7] = [2, 0, 1, 2, 0, 2, 2];
    for fabric in BOTH {
        let job = job(fabric, 7);
        for flavour in FLAVOURS {
            on_each(&job, |member| {
                let me = member.me();
                let together = |&rank: &u32| NODE_OF[rank as usize] == NODE_OF[me as usize];
                let node = (0..7).rev().filter(together).map(Rank::new);
                let window = make(member.builder().node(node), flavour, 1 + me as usize);
                window.copy_in(me.into(), &[100 + me as u8]).unwrap();
                window.fence().unwrap();
                for rank in (0..7).filter(together).chain([(me + 2) % 7]) {
                    assert_eq!(
                        member.get(&window, rank, rank.into(), 1).unwrap(),
                        [100 + rank as u8]
                    );
                    let reads = window.stats().set_up_reads;
                    assert!(reads <= if together(&rank) { 0 } else { 2 }, "{flavour:?}");
                }
                window.close().unwrap();
            });
        }
    }
}

#[test]
fn an_allocated_window_needs_no_transport_within_a_node_and_only_the_leaders_outside() {
    let job = job(Fabric::Embedded, 4);
    let windows = windows(&job, Flavour::Allocated, 2);
    [1, 3].iter().for_each(|&rank| job[rank].faults().pause());
    job[1].put(&windows[1], 0, 0, b"near").unwrap();
    job[0].put(&windows[0], 3, 0, b"far").unwrap();
    assert_eq!((own(&windows[0], 0, 4), own(&windows[3], 0, 3)), (b"near".into(), b"far".into()));
    [1, 3].iter().for_each(|&rank| job[rank].faults().resume());
    close(&job, windows);
}
