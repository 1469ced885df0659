//! Windows in processes that drop their privileges, or fork.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::thread;

use pinlane::Rank;
use pinlane::domain::LibfabricOptions;
use pinlane::memory::Memory;
use pinlane::progress::Engine;
use pinlane::transport::{Endpoint, Transport};
use pinlane::window::WindowError;
use pinlane_test_support::{become_undumpable, in_a_forked_child, isolated};

use crate::support::*;

/// One of two ranks on tcp, whose addresses have the same length.
fn connect(rank: u32, mut peer: &UnixStream) -> Member {
    let engine = Engine::spawn().unwrap();
    let transport = Transport::libfabric(&LibfabricOptions::new().interface("lo")).unwrap();
    let all_gather = |own: &[u8]| {
        let mut addresses = vec![own.to_vec(); 2];
        peer.set_read_timeout(Some(PATIENCE))?;
        peer.write_all(own)?;
        peer.read_exact(&mut addresses[1 - rank as usize])?;
        io::Result::Ok(addresses)
    };
    let endpoint = Endpoint::connect(&engine, transport, Rank::new(rank), 2, all_gather).unwrap();
    Member::new(engine, endpoint)
}

#[test]
fn ranks_that_are_not_dumpable_share_a_node() {
    let rank = |rank: u32, peer: &UnixStream| {
        let member = connect(rank, peer);
        become_undumpable();
        for flavour in FLAVOURS {
            let window = make(member.builder().ranks_per_node(2), flavour, 64);
            member.put(&window, 1 - rank, 0, &[rank as u8 + 1; 64]).unwrap();
            window.fence().unwrap();
            assert_eq!(own(&window, 0, 64), [2 - rank as u8; 64]);
            window.close().unwrap();
        }
        // Neither closes its endpoint while the other still needs it.
        (&*peer).write_all(&[0]).unwrap();
        (&*peer).read_exact(&mut [0]).unwrap();
    };
    let body = || {
        let (first, second) = UnixStream::pair().unwrap();
        thread::scope(|scope| {
            scope.spawn(move || in_a_forked_child(|| rank(0, &first)));
            in_a_forked_child(|| rank(1, &second));
        });
    };
    isolated(|_| (), body);
}

#[test]
fn a_forked_child_is_refused_by_a_window_and_its_drop_harms_nobody() {
    let body = || {
        for (fabric, flavour) in ALL.into_iter().flat_map(|one| FLAVOURS.map(|other| (one, other)))
        {
            let mut job = job(fabric, 3);
            let mut windows = windows(&job, flavour, 2);
            let mut buffer = Some(job[0].buffer(b"nope"));
            in_a_forked_child(|| {
                let (window, peer) = (windows.swap_remove(0), Rank::new(1));
                assert_says(window.put(peer, 0, buffer.take().unwrap()), &["fork"]);
                assert_says(window.flush_all(), &["fork"]);
                assert_says(window.contact(peer), &["fork"]);
                assert_says(window.copy_in(0, b"nope"), &["fork"]);
                assert_says(window.copy_out(0, &mut [0]), &["fork"]);
                assert_says(window.attach(64, Memory::host(1).unwrap()), &["fork"]);
                assert_says(window.detach(0), &["fork"]);
                assert_says(window.fence(), &["fork"]);
                assert_says(window.close(), &["fork"]);
                assert!(matches!(job[0].builder().allocate(1), Err(WindowError::Forked)));
                windows.clear();
                job.clear();
            });
            together(&job, &windows, |member, window| {
                assert_eq!(own(window, 0, 4), [0; 4]);
                member.put(window, (member.me() + 1) % 3, 4, b"fine").unwrap();
                window.fence().unwrap();
                assert_eq!(own(window, 4, 4), b"fine");
            });
            close(&job, windows);
        }
    };
    isolated(|_| (), body);
}
