//! Puts, gets and flushes that work, and those that are refused.

use pinlane::Rank;
use pinlane::buffer::{Buffer, Frozen, Loan, Local, Pool, Registered};
use pinlane::domain::Access;
use pinlane::memory::{Memory, Span};
use pinlane::progress::Direction;
use pinlane::window::WindowError;

use crate::support::*;

fn pattern(rank: u32, len: usize) -> Vec<u8> {
    (0..len).map(|index| (index % 251) as u8 ^ rank as u8).collect()
}

#[test]
fn every_rank_reaches_every_rank_and_itself_in_every_flavour() {
    for fabric in ALL {
        let job = job(fabric, 3);
        for flavour in FLAVOURS {
            on_each(&job, |member| {
                let window = make(member.builder().ranks_per_node(2), flavour, 12);
                let me = member.me();
                for target in 0..3 {
                    let word = member.buffer(&[me as u8, target as u8, 7, 7]);
                    drop(window.put(Rank::new(target), 4 * u64::from(me), word).unwrap());
                }
                window.fence().unwrap();
                let expected = |rank| [0, 1, 2].map(|from| [from, rank as u8, 7, 7]).concat();
                assert_eq!(own(&window, 0, 12), expected(me), "{fabric:?} {flavour:?}");
                for target in 0..3 {
                    assert_eq!(member.get(&window, target, 0, 12).unwrap(), expected(target));
                }
                assert_eq!(window.stats().peers_set_up, 2);
                window.close().unwrap();
            });
        }
    }
}

#[test]
fn frozen_views_are_put_and_lent_memory_is_got_within_a_node_and_across() {
    for fabric in BOTH {
        on_each(&job(fabric, 3), |member| {
            let window = member.builder().ranks_per_node(2).allocate(6).unwrap();
            let me = member.me();
            let frozen = Frozen::new(member.buffer(&pattern(me, 4)));
            for target in 0..3 {
                let view = frozen.view(target as usize..target as usize + 2).unwrap();
                drop(window.put(Rank::new(target), 2 * u64::from(me), view).unwrap());
            }
            window.fence().unwrap();

            let mut tensor = [0u8; 18];
            let span = Span::host(tensor.as_mut_ptr(), tensor.len());
            let domains = std::slice::from_ref(member.endpoint.domain());
            // SAFETY: the tensor is left alone until the loan has gone.
            let loan = unsafe { Loan::new(span, domains, Access::LOCAL, ()) }.unwrap();
            for target in 0..3 {
                let view = loan.view(6 * target as usize..).unwrap().view(..6).unwrap();
                finish(window.get(Rank::new(target), 0, view).unwrap()).unwrap();
            }
            drop(loan);
            let at = |target: usize| {
                [0, 1, 2].map(|from| pattern(from, 4)[target..][..2].to_vec()).concat()
            };
            assert_eq!(tensor[..], [0, 1, 2].map(at).concat());
            window.close().unwrap();
        });
    }
}

#[test]
fn a_ring_of_ten_on_nodes_of_three_sets_up_only_its_neighbours() {
    for fabric in BOTH {
        on_each(&job(fabric, 10), |member| {
            let window = member.builder().ranks_per_node(3).allocate(2).unwrap();
            assert_eq!(window.stats(), Default::default());
            let me = member.me();
            let (left, right) = ((me + 9) % 10, (me + 1) % 10);
            for _ in 0..3 {
                member.put(&window, left, 1, &[me as u8]).unwrap();
                member.put(&window, right, 0, &[me as u8]).unwrap();
            }
            window.fence().unwrap();
            assert_eq!(own(&window, 0, 2), [left as u8, right as u8]);
            let off_node = [left, right].iter().filter(|&&rank| rank / 3 != me / 3).count();
            assert_eq!(window.stats().peers_set_up, 2);
            assert!((off_node..=2 * off_node).contains(&window.stats().set_up_reads));
            window.close().unwrap();
        });
    }
}

#[test]
fn a_window_of_one_rank_reaches_itself_and_sets_up_nobody() {
    for fabric in BOTH {
        let job = job(fabric, 1);
        for flavour in FLAVOURS {
            let window = make(job[0].builder().timeout(std::time::Duration::MAX), flavour, 8);
            job[0].put(&window, 0, 5, b"abc").unwrap();
            assert_eq!(job[0].get(&window, 0, 4, 4).unwrap(), b"\0abc");
            assert_eq!(window.stats(), Default::default());
            window.close().unwrap();
        }
    }
}

#[test]
fn long_transfers_arrive_whole_on_and_off_the_node() {
    const LEN: usize = 600_001;
    for fabric in BOTH {
        let job = job(fabric, 3);
        let windows =
            on_each(&job, |member| member.builder().ranks_per_node(2).allocate(LEN + 3).unwrap());
        for target in [1, 2] {
            let bytes = pattern(target, LEN);
            job[0].put(&windows[0], target, 3, &bytes).unwrap();
            assert!(own(&windows[target as usize], 3, LEN) == bytes);
            assert!(job[0].get(&windows[0], target, 3, LEN).unwrap() == bytes);
        }
        close(&job, windows);
    }
}

#[test]
fn displacements_count_in_the_targets_unit_and_a_rank_may_have_no_bytes() {
    const SHAPES: [(usize, u32); 4] = [(0, 1), (24, 8), (10, 3), (0, 5)];
    for fabric in BOTH {
        let job = job(fabric, 4);
        for flavour in [Flavour::Allocated, Flavour::Created] {
            let windows = on_each(&job, |member| {
                let (size, unit) = SHAPES[member.me() as usize];
                make(member.builder().ranks_per_node(2).displacement_unit(unit), flavour, size)
            });
            let (member, window) = (&job[0], &windows[0]);
            assert_eq!(window.shape(Rank::new(2)), None);
            member.put(window, 1, 2, b"eight").unwrap();
            member.put(window, 2, 2, b"tri").unwrap();
            assert_eq!(own(&windows[1], 15, 7), b"\0eight\0");
            assert_eq!(own(&windows[2], 0, 10), b"\0\0\0\0\0\0tri\0");
            let shape = window.shape(Rank::new(2)).unwrap();
            assert_eq!((shape.size, shape.displacement_unit), (10, 3));

            for empty in [0, 3] {
                assert_says(member.put(window, empty, 0, b"x"), &["outside", "0 bytes"]);
                assert_says(member.get(window, empty, 1, 0), &["outside"]);
                member.put(window, empty, 0, b"").unwrap();
            }
            close(&job, windows);
        }
    }
}

#[test]
fn bad_ranks_and_displacements_are_refused_before_anything_is_posted() {
    let job = job(Fabric::Embedded, 2);
    let windows =
        on_each(&job, |member| member.builder().displacement_unit(8).allocate(64).unwrap());
    let (member, window) = (&job[0], &windows[0]);
    // Anything that was posted would use this up.
    member.faults().fail_transfers(1);

    for rank in [2, u32::MAX].map(Rank::new) {
        let refused = window.put(rank, 0, member.buffer(b"kept")).unwrap_err();
        assert!(matches!(refused.reason, WindowError::NoSuchRank { ranks: 2, .. }));
        assert_eq!(&refused.value[..], b"kept");
        assert_says(window.flush(rank), &["no rank"]);
        assert_says(window.contact(rank), &["no rank"]);
        assert_eq!(window.shape(rank), None);
    }
    for (displacement, len) in [(8, 1), (7, 9), (9, 0), (1 << 61, 1), (u64::MAX, 1)] {
        let refused = window.get(Rank::new(1), displacement, member.buffer(&vec![1; len]));
        assert!(matches!(refused.unwrap_err().reason, WindowError::OutOfRange { .. }));
    }
    let stranger = Registered::<Local>::new(vec![0].into(), &[]).unwrap();
    assert_says(window.put(Rank::new(0), 0, stranger), &["not registered", "embedded"]);
    assert_says(window.copy_in(63, b"ab"), &["outside"]);
    assert_says(window.copy_out(u64::MAX, &mut [0; 2]), &["outside"]);

    assert_eq!(window.stats(), Default::default());
    assert_says(member.put(window, 1, 7, &[1; 8]), &["injected"]);
    member.put(window, 1, 7, &[1; 8]).unwrap();
    close(&job, windows);
}

#[test]
fn bytes_beyond_a_peer_of_unknown_size_fail_the_op_and_touch_nothing() {
    for fabric in BOTH {
        let job = job(fabric, 3);
        let windows = on_each(&job, |member| {
            let node = if member.me() == 0 { vec![] } else { vec![Rank::new(1), Rank::new(2)] };
            member.builder().node(node).allocate(64 << member.me()).unwrap()
        });
        // Rank 2's data follows rank 1's under one registration, so no provider would object.
        let ticket = windows[0].put(Rank::new(1), 120, job[0].buffer(&[1; 16])).unwrap();
        assert!(matches!(finish(ticket), Err(WindowError::OutOfRange { .. })));
        assert_eq!([own(&windows[1], 120, 8), own(&windows[2], 0, 8)], [[0; 8]; 2]);
        assert!(windows[0].put(Rank::new(1), 120, job[0].buffer(&[1; 16])).is_err());
        close(&job, windows);
    }
}

#[test]
fn a_flush_makes_every_earlier_put_visible_at_its_target() {
    for fabric in BOTH {
        let job = job(fabric, 2);
        let windows = on_each(&job, |member| member.builder().allocate(300).unwrap());
        let pool = Pool::builder(8).domain(job[0].endpoint.domain().clone()).build().unwrap();
        let bytes = pattern(9, 300);
        for (index, &byte) in bytes.iter().enumerate() {
            let mut entry = pool.take().unwrap();
            entry[5] = byte;
            drop(windows[0].put(Rank::new(1), index as u64, entry.slice(5..6).unwrap()).unwrap());
        }
        finish(windows[0].flush(Rank::new(1)).unwrap()).unwrap();
        assert_eq!(own(&windows[1], 0, 300), bytes);
        close(&job, windows);
    }
}

#[test]
fn a_flush_waits_only_for_earlier_ops_on_its_target() {
    let job = job(Fabric::Embedded, 3);
    let windows = windows(&job, Flavour::Created, 1);
    let (member, window) = (&job[0], &windows[0]);
    job[1].faults().pause();
    let before = window.flush_all().unwrap();
    let stuck = window.put(Rank::new(1), 0, member.buffer(b"late")).unwrap();
    let behind = [window.flush(Rank::new(1)).unwrap(), window.flush_all().unwrap()];
    drop(window.put(Rank::new(2), 0, member.buffer(b"soon")).unwrap());

    finish(before).unwrap();
    finish(window.flush(Rank::new(2)).unwrap()).unwrap();
    assert_eq!(own(&windows[2], 0, 4), b"soon");
    assert!(!stuck.is_resolved() && !behind.iter().any(|flush| flush.is_resolved()));

    job[1].faults().resume();
    assert!(behind.into_iter().all(|flush| finish(flush).is_ok()));
    assert_eq!(own(&windows[1], 0, 4), b"late");
    close(&job, windows);
}

#[test]
fn a_failed_put_whose_ticket_was_dropped_is_reported_once() {
    let job = job(Fabric::Embedded, 2);
    let windows = windows(&job, Flavour::Allocated, 1);
    let (member, window, peer) = (&job[0], &windows[0], Rank::new(1));
    finish(window.contact(peer).unwrap()).unwrap();

    member.faults().fail_transfers(1);
    drop(window.put(peer, 0, member.buffer(b"lost")).unwrap());
    finish(window.flush(Rank::new(0)).unwrap()).unwrap();
    assert_says(finish(window.flush(peer).unwrap()), &["rank 1", "injected"]);
    finish(window.flush_all().unwrap()).unwrap();

    member.faults().fail_transfers(1);
    drop(window.put(peer, 0, member.buffer(b"lost")).unwrap());
    let fences = together(&job, &windows, |_, window| window.fence());
    assert_says(fences[0].clone(), &["rank 1", "injected"]);
    assert!(fences[1].is_ok());
    close(&job, windows);
}

#[test]
fn a_flush_does_not_vouch_for_a_put_that_was_cancelled_before_it_started() {
    let job = job(Fabric::Inline, 1);
    let window = job[0].builder().allocate(4).unwrap();
    window.put(Rank::new(0), 0, job[0].buffer(b"gone")).unwrap().cancel();
    assert_says(finish(window.flush_all().unwrap()), &["cancelled"]);
    assert_eq!(own(&window, 0, 4), [0; 4]);
    window.close().unwrap();
}

#[test]
fn an_op_that_is_submitted_again_repeats_until_its_window_closes() {
    let job = job(Fabric::Embedded, 2);
    let windows = windows(&job, Flavour::Created, 1);
    let op = finish(windows[0].put(Rank::new(1), 0, job[0].buffer(b"echo")).unwrap()).unwrap();
    windows[1].copy_in(0, b"wipe").unwrap();
    let lane = job[0].engine.lane(Direction::Send);
    let op = finish(lane.submit(op).unwrap()).unwrap();
    assert_eq!(own(&windows[1], 0, 4), b"echo");
    close(&job, windows);
    assert_says(finish(lane.submit(op).unwrap()), &["closed"]);
}

#[test]
fn closing_gives_back_the_callers_memory_with_what_peers_put() {
    for fabric in BOTH {
        let memories = on_each(&job(fabric, 2), |member| {
            let window = member.builder().create(Memory::from(b"hello, _".to_vec())).unwrap();
            let name = member.buffer(&[b'0' + member.me() as u8]);
            drop(window.put(Rank::new(1 - member.me()), 7, name).unwrap());
            window.close().unwrap().unwrap().into_vec().unwrap()
        });
        assert_eq!(memories, [b"hello, 1", b"hello, 0"]);
    }
}

#[test]
fn windows_on_one_endpoint_are_independent() {
    let job = job(Fabric::Embedded, 3);
    on_each(&job, |member| {
        let pair = [1u8, 2].map(|mark| (mark, member.builder().allocate(1).unwrap()));
        std::thread::scope(|scope| {
            for (mark, window) in pair {
                scope.spawn(move || {
                    for round in 0..20 {
                        member.put(&window, (member.me() + 1) % 3, 0, &[mark * round]).unwrap();
                        window.fence().unwrap();
                        assert_eq!(own(&window, 0, 1), [mark * round]);
                        window.fence().unwrap();
                    }
                    window.close().unwrap();
                });
            }
        });
    });
}
