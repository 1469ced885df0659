//! Whole jobs over an embedded transport that misbehaves, which no flag of the binary can ask for.

use std::thread;
use std::time::Duration;

use pinlane::transport::embedded::{Faults, Network, Port};

use crate::control::Verdict;
use crate::launch::threads;
use crate::settings::{Op, Progress, Settings};
use crate::signals::Signals;

const MESSAGE_OPS: [Op; 6] =
    [Op::Allreduce, Op::TreeAllreduce, Op::Broadcast, Op::Reduce, Op::Alltoall, Op::Pingpong];

fn settings(op: Op, iters: u64) -> Settings {
    let (progress, timeout) = (Progress::Inline, Duration::from_secs(60));
    Settings {
        op,
        ranks: 3,
        ranks_per_node: 1,
        bytes: 4096,
        pages: 0,
        memory: Default::default(),
        iters,
        progress,
        timeout,
    }
}

/// The message of a job in which `sabotage` has had the port of rank 1. That
/// rank sends data in every op.
fn failure(settings: &Settings, sabotage: impl FnOnce(Faults)) -> String {
    let network = Network::new();
    let ports: Vec<Port> = (0..settings.ranks).map(|_| network.open().unwrap()).collect();
    sabotage(ports[1].faults());
    match threads::run(settings, ports, &Signals::intercept().unwrap()).unwrap() {
        Verdict::Failed(message) => message,
        verdict => panic!("{settings:?} ended with {verdict:?}"),
    }
}

#[test]
fn one_flipped_bit_fails_every_op_that_sends_messages() {
    for op in MESSAGE_OPS {
        let message = failure(&settings(op, 1), |faults| faults.corrupt_transfers(1));
        assert!(message.contains("verification failed: element"), "{op:?}: {message}");
    }
}

#[test]
fn flipped_bits_fail_one_sided_transfers() {
    // Damage that comes too soon hits the window's own records, which is an error of another kind.
    let is_caught_after = |delay| {
        let message = failure(&settings(Op::Rma, u64::MAX), |faults| {
            thread::spawn(move || {
                thread::sleep(delay);
                faults.corrupt_transfers(u32::MAX);
                thread::sleep(Duration::from_secs(30));
                faults.fail_fatally();
            });
        });
        assert!(!message.contains("injected failure"), "the damage went unnoticed");
        message.contains("verification failed: element")
    };
    assert!((0..8).map(|attempt| Duration::from_millis(100 << attempt)).any(is_caught_after));
}

#[test]
fn one_flipped_bit_fails_a_paged_write() {
    let settings = Settings { ranks: 2, pages: 9, ..settings(Op::Paged, 1) };
    let network = Network::new();
    let ports = vec![network.open().unwrap(), network.open().unwrap()];
    ports[0].faults().corrupt_transfers(1);
    let verdict = threads::run(&settings, ports, &Signals::intercept().unwrap()).unwrap();
    let Verdict::Failed(message) = verdict else { panic!("{verdict:?}") };
    assert!(message.contains("page 0: verification failed: element 511"), "{message}");
}

#[test]
fn a_failed_transfer_names_both_its_ends() {
    let message = failure(&settings(Op::Broadcast, 1), |faults| faults.fail_transfers(1));
    assert!(message.starts_with("rank 1: ") && message.contains("rank 0"), "{message}");
    assert!(message.contains("injected failure"), "{message}");
}

#[test]
fn a_failed_registration_is_the_cause_and_not_its_effect_on_the_other_ranks() {
    for op in MESSAGE_OPS {
        let message = failure(&settings(op, 1), |faults| faults.fail_registrations(1));
        assert!(message.starts_with("rank 1: ") && message.contains("regist"), "{message}");
    }
}

#[test]
fn a_port_that_goes_quiet_times_out_and_is_waited_for() {
    let settings = Settings { timeout: Duration::from_secs(2), ..settings(Op::Allreduce, 1) };
    let message = failure(&settings, |faults| faults.pause());
    assert!(message.starts_with("timed out after 2s"), "{message}");
    assert!(message.contains("waits for rank 1"), "{message}");
}
