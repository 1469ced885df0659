//! Windows on tcp, one of whose ranks is a process that is stopped or killed.

use std::io::{self, Read, Write};
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::Instant;

use pinlane::Rank;
use pinlane::buffer::Registered;
use pinlane::domain::LibfabricOptions;
use pinlane::progress::{Engine, Ticket};
use pinlane::transport::{Endpoint, Transport, TransportError};
use pinlane::window::{RmaOp, Window, WindowError};
use pinlane_test_support::isolated;
use rustix::process::{
    Pid, Signal, WaitOptions, kill_process, set_parent_process_death_signal, waitpid,
};

use crate::support::*;

const VICTIM: u32 = 2;
const SIZE: usize = 8 << 10;
/// Over all the windows, more ops than the provider's queue holds.
const BACKLOG: usize = 600;

/// Dropping it kills the process.
struct Victim(Pid);

impl Victim {
    fn stop(&self) {
        kill_process(self.0, Signal::STOP).unwrap();
        waitpid(Some(self.0), WaitOptions::UNTRACED).unwrap();
    }
}

impl Drop for Victim {
    fn drop(&mut self) {
        kill_process(self.0, Signal::KILL).unwrap();
        waitpid(Some(self.0), WaitOptions::empty()).unwrap();
    }
}

/// Opens `ranks`, and swaps addresses, which all have one length, with the process at `other`.
fn connect(ranks: &[u32], mut other: &UnixStream) -> io::Result<Vec<Member>> {
    let open = |_| Transport::libfabric(&LibfabricOptions::new().interface("lo")).unwrap();
    let transports: Vec<_> = ranks.iter().map(open).collect();
    let mut addresses = vec![transports[0].address(); 3];
    for (&rank, transport) in ranks.iter().zip(&transports) {
        addresses[rank as usize] = transport.address();
        other.write_all(&transport.address())?;
    }
    other.set_read_timeout(Some(PATIENCE))?;
    for rank in (0..3).filter(|rank| !ranks.contains(rank)) {
        other.read_exact(&mut addresses[rank as usize])?;
    }
    let join = |(transport, &rank)| {
        let engine = Engine::spawn().unwrap();
        let endpoint = Endpoint::with_addresses(&engine, transport, Rank::new(rank), &addresses);
        Member::new(engine, endpoint.unwrap())
    };
    Ok(transports.into_iter().zip(ranks).map(join).collect())
}

/// Two of each flavour.
fn make_windows(member: &Member) -> Vec<Window> {
    FLAVOURS.repeat(2).into_iter().map(|flavour| make(member.builder(), flavour, SIZE)).collect()
}

/// Ranks 0 and 1 with their windows. Rank 0 has set the victim up in one of each flavour.
fn job_with_victim() -> (Vec<Member>, Vec<Vec<Window>>, Victim) {
    let (ours, theirs) = UnixStream::pair().unwrap();
    // SAFETY: the process is isolated, so no other thread is at work, and the child never returns.
    let Some(child) = Pid::from_raw(unsafe { libc::fork() }) else {
        set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
        let member = connect(&[VICTIM], &theirs).unwrap().remove(0);
        let _windows = make_windows(&member);
        (&theirs).write_all(&[0]).unwrap();
        loop {
            thread::park();
        }
    };
    let victim = Victim(child);
    let job = connect(&[0, 1], &ours).unwrap();
    let windows = on_each(&job, make_windows);
    (&ours).read_exact(&mut [0]).unwrap();
    for window in &windows[0][..FLAVOURS.len()] {
        job[0].put(window, VICTIM, 0, b"alive").unwrap();
    }
    (job, windows, victim)
}

fn pile_up(member: &Member, windows: &[Window]) -> Vec<Ticket<RmaOp<Registered>>> {
    let start = |(window, number): (&Window, usize)| {
        let (target, buffer) = (Rank::new(VICTIM), member.buffer(&[7; SIZE]));
        match number % 2 {
            0 => window.put(target, 0, buffer).unwrap(),
            _ => window.get(target, 0, buffer).unwrap(),
        }
    };
    let each = |window| (0..BACKLOG).map(move |number| (window, number));
    windows.iter().flat_map(each).map(start).collect()
}

fn assert_rank_1_is_served(member: &Member, windows: &[Window]) {
    for (window, mark) in windows.iter().zip(1..) {
        member.put(window, 1, 0, &[mark; SIZE]).unwrap();
        finish(window.flush(Rank::new(1)).unwrap()).unwrap();
        assert_eq!(member.get(window, 1, 0, SIZE).unwrap(), [mark; SIZE]);
    }
}

/// A fence on the last window, and closing the one before it, fail on both survivors.
fn assert_collectives_fail(job: &[Member], windows: &mut [Vec<Window>]) {
    together(job, windows, |_, windows| {
        let (mut fenced, mut closed) = (windows.pop().unwrap(), windows.pop().unwrap());
        fenced.set_timeout(BRIEFLY);
        closed.set_timeout(BRIEFLY);
        let start = Instant::now();
        assert!(fenced.fence().is_err() && closed.close().is_err());
        assert!(start.elapsed() < PATIENCE / 2, "they waited for the ops' longer timeout");
    });
}

#[test]
fn a_stopped_rank_holds_up_only_its_own_ops_and_collectives() {
    let body = || {
        let (job, mut windows, victim) = job_with_victim();
        victim.stop();
        let backlog = pile_up(&job[0], &windows[0]);
        assert_rank_1_is_served(&job[0], &windows[0]);
        assert_collectives_fail(&job, &mut windows);
        assert!(!backlog.iter().any(Ticket::is_resolved));

        kill_process(victim.0, Signal::CONT).unwrap();
        backlog.into_iter().for_each(|ticket| drop(finish(ticket).unwrap()));
    };
    isolated(|_| (), body);
}

#[test]
fn ops_for_a_killed_rank_fail_with_the_cause_and_hold_up_no_others() {
    #[track_caller]
    fn assert_lost<T>(result: Result<T, WindowError>) {
        match result.map(drop) {
            Err(WindowError::Transport(to, TransportError::PeerLost)) => {
                assert_eq!(to.rank, Rank::new(VICTIM));
            }
            other => panic!("{other:?}"),
        }
    }
    let body = || {
        let (job, mut windows, victim) = job_with_victim();
        victim.stop();
        let backlog = pile_up(&job[0], &windows[0]);
        drop(victim);
        assert_rank_1_is_served(&job[0], &windows[0]);
        backlog.into_iter().for_each(|ticket| assert_lost(finish(ticket)));
        for window in &windows[0] {
            assert_lost(finish(window.flush_all().unwrap()));
            assert_lost(job[0].put(window, VICTIM, 0, b"late"));
        }
        // This rank has never been connected to the victim.
        assert_lost(job[1].put(&windows[1][0], VICTIM, 0, b"late"));
        assert_collectives_fail(&job, &mut windows);
    };
    isolated(|_| (), body);
}
