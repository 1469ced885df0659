//! Attaching and detaching.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use pinlane::Rank;
use pinlane::memory::Memory;
use pinlane::window::{Window, WindowError};

use crate::support::*;

const PEER: Rank = Rank::new(1);

fn filled(byte: u8, len: usize) -> Memory {
    vec![byte; len].into()
}

fn empty_windows(job: &[Member], max_regions: u32) -> Vec<Window> {
    on_each(job, |member| member.builder().max_regions(max_regions).dynamic().unwrap())
}

#[test]
fn an_access_must_lie_in_one_attached_region() {
    for fabric in BOTH {
        let job = job(fabric, 2);
        let windows = empty_windows(&job, 64);
        let get = |address, len| job[0].get(&windows[0], 1, address, len);
        assert!(matches!(get(0, 1), Err(WindowError::NotAttached { rank: PEER, .. })));

        for (address, byte, len) in
            [(0x1008, 2, 8), (u64::MAX - 4, 3, 4), (0x1000, 1, 8), (9, 0, 0)]
        {
            windows[1].attach(address, filled(byte, len)).unwrap();
        }
        assert_eq!(get(0x1004, 4).unwrap(), [1; 4]);
        assert_eq!(get(0x1008, 8).unwrap(), [2; 8]);
        assert_eq!(get(u64::MAX - 1, 1).unwrap(), [3]);
        assert_eq!(get(0x5000, 0).unwrap(), []);
        for (address, len) in [(0xfff, 2), (0x1007, 2), (0x1010, 1), (9, 1), (u64::MAX - 1, 4)] {
            assert_says(get(address, len), &["rank 1", "attached no region"]);
            assert_says(windows[1].copy_in(address, &vec![0; len]), &["attached no region"]);
        }
        let listed = [0x1000..0x1008, 0x1008..0x1010, u64::MAX - 4..u64::MAX];
        assert_eq!(windows[0].regions(PEER), listed);
        close(&job, windows);
    }
}

#[test]
fn a_list_is_read_again_only_when_its_generation_changes() {
    let job = job(Fabric::Embedded, 2);
    let windows = empty_windows(&job, 64);
    let reads_for_a_get = || {
        let before = windows[0].stats().region_list_reads;
        job[0].get(&windows[0], 1, 0, 1).unwrap();
        windows[0].stats().region_list_reads - before
    };
    windows[1].attach(0, filled(1, 1)).unwrap();
    assert_eq!([reads_for_a_get(), reads_for_a_get(), reads_for_a_get()], [3, 1, 1]);
    for address in 1..64 {
        windows[1].attach(address, filled(2, 1)).unwrap();
    }
    assert_eq!([reads_for_a_get(), reads_for_a_get()], [3, 1]);
    assert_eq!((windows[0].regions(PEER).len(), windows[0].stats().set_up_reads), (64, 1));
    close(&job, windows);
}

#[test]
fn a_put_after_a_detach_is_refused_or_lands_in_what_took_its_place() {
    for fabric in BOTH {
        let job = job(fabric, 2);
        let windows = empty_windows(&job, 64);
        windows[1].attach(16, filled(0, 3)).unwrap();
        job[0].put(&windows[0], 1, 16, b"old").unwrap();
        let detached = windows[1].detach(16).unwrap();
        assert_says(job[0].put(&windows[0], 1, 16, b"bad"), &["attached no region"]);
        windows[1].attach(16, filled(0, 3)).unwrap();
        job[0].put(&windows[0], 1, 16, b"new").unwrap();
        assert_eq!(own(&windows[1], 16, 3), b"new");
        close(&job, windows);
        assert_eq!(detached.into_memory().unwrap().into_vec().unwrap(), b"old");
    }
}

#[test]
fn a_detach_during_a_put_keeps_the_memory_until_the_put_has_landed() {
    // On one node the list is read directly, so the pause catches the put itself.
    let job = job(Fabric::Embedded, 2);
    let windows = on_each(&job, |member| member.builder().ranks_per_node(2).dynamic().unwrap());
    windows[1].attach(0, filled(0, 4)).unwrap();
    job[1].faults().pause();
    let put = windows[0].put(PEER, 0, job[0].buffer(b"late")).unwrap();
    eventually(|| !windows[0].regions(PEER).is_empty());

    let detached = windows[1].detach(0).unwrap().into_memory().unwrap_err();
    assert!(!put.is_resolved());
    job[1].faults().resume();
    together(&job, &windows, |_, window| window.fence().unwrap());
    finish(put).unwrap();
    assert_eq!(detached.into_memory().unwrap().into_vec().unwrap(), b"late");
    close(&job, windows);
}

#[test]
fn memory_that_was_given_back_is_never_written_however_puts_race_with_detaches() {
    const LEN: usize = 16 << 10;
    for fabric in [Fabric::Embedded, TCP, Fabric::Libfabric("shm")] {
        let job = job(fabric, 2);
        let windows = empty_windows(&job, 2);
        let (landed, done) = (AtomicBool::new(false), AtomicBool::new(false));
        let returned = thread::scope(|scope| {
            scope.spawn(|| {
                while !done.load(Ordering::Relaxed) {
                    match job[0].put(&windows[0], 1, 0, &[1; LEN]) {
                        Ok(()) => landed.store(true, Ordering::Relaxed),
                        Err(error) => assert!(matches!(error, WindowError::NotAttached { .. })),
                    }
                    assert!(windows[0].regions(PEER).iter().all(|region| region.end == LEN as u64));
                }
            });
            let round = |_| {
                landed.store(false, Ordering::Relaxed);
                windows[1].attach(0, filled(0, LEN)).unwrap();
                eventually(|| landed.load(Ordering::Relaxed));
                let detached = windows[1].detach(0).unwrap();
                // Rank 0's fence may report one of the refused puts.
                together(&job, &windows, |_, window| window.fence()).remove(1).unwrap();
                let mut bytes = detached.into_memory().unwrap().into_vec().unwrap();
                assert!(bytes.iter().all(|&byte| byte == bytes[0]), "a put was cut short");
                bytes.fill(2);
                bytes
            };
            let rounds = scope.spawn(move || (0..15).map(round).collect::<Vec<_>>()).join();
            done.store(true, Ordering::Relaxed);
            rounds.unwrap()
        });
        close(&job, windows);
        assert!(returned.iter().flatten().all(|&byte| byte == 2));
    }
}

#[test]
fn a_reader_never_sees_a_torn_list() {
    let job = job(Fabric::Embedded, 2);
    for ranks_per_node in [1, 2] {
        let builder = |member: &Member| member.builder().ranks_per_node(ranks_per_node);
        let windows = on_each(&job, |member| builder(member).max_regions(200).dynamic().unwrap());
        windows[1].attach(1000, filled(7, 1)).unwrap();
        thread::scope(|scope| {
            // Each lands in front of the others, so that every record of the list moves.
            let attach = |address| windows[1].attach(address, filled(0, 1)).unwrap();
            let writer = scope.spawn(move || (801..1000).rev().for_each(attach));
            while !writer.is_finished() {
                assert_eq!(job[0].get(&windows[0], 1, 1000, 1).unwrap(), [7]);
                let starts: Vec<_> =
                    windows[0].regions(PEER).iter().map(|each| each.start).collect();
                assert_eq!(starts, (starts[0]..=1000).collect::<Vec<_>>());
            }
        });
        close(&job, windows);
    }
}

#[test]
fn a_refused_attach_gives_the_memory_back_and_changes_nothing() {
    let job = job(Fabric::Embedded, 1);
    let window = empty_windows(&job, 2).remove(0);
    let refuse = |window: &Window, address, words: &[&str]| {
        let refused = window.attach(address, filled(9, 8)).unwrap_err();
        assert_says(Err::<(), _>(&refused), words);
        assert_eq!(refused.into_memory().unwrap().into_vec().unwrap(), [9; 8]);
    };
    window.attach(100, filled(1, 8)).unwrap();
    for address in [93, 100, 107] {
        refuse(&window, address, &["overlap", "0x64"]);
    }
    refuse(&window, u64::MAX - 7, &["wrap"]);
    job[0].faults().fail_registrations(1);
    refuse(&window, 0, &["embedded"]);
    assert_says(window.detach(101), &["no region is attached"]);

    window.attach(92, filled(2, 8)).unwrap();
    refuse(&window, 0, &["all 2 regions"]);
    drop(window.detach(92).unwrap());
    refuse(&window, 0, &["all 2 regions", "fence"]);
    window.fence().unwrap();
    window.attach(0, filled(3, 8)).unwrap();
    finish(window.contact(Rank::new(0)).unwrap()).unwrap();
    assert_eq!(window.regions(Rank::new(0)), [0..8, 100..108]);
    window.close().unwrap();

    let fixed = job[0].builder().allocate(8).unwrap();
    refuse(&fixed, 0, &["only a dynamic window"]);
    assert_says(fixed.detach(0), &["only a dynamic window"]);
    fixed.close().unwrap();
}
