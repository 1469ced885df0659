//! The locked-memory limit of an ordinary user on real verbs: `scripts/verbs limits` runs these.

use pinlane::buffer::{Local, Registered};
use pinlane::domain::LibfabricOptions;
use pinlane::memory::Memory;
use pinlane::transport::Transport;
use pinlane_test_support::{isolated, network_provider};
use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

use crate::job::{Member, PATIENCE, TAG, cause, done, tcp};

/// Runs `body` in a process of its own, with that limit and without root's exemption.
fn as_a_user(limit_mib: u64, body: impl FnOnce()) {
    isolated(
        |command| _ = command.arg("--ignored"),
        || {
            let limit = Some(limit_mib << 20);
            setrlimit(Resource::Memlock, Rlimit { current: limit, maximum: limit }).unwrap();
            // Threads that this one starts inherit the loss.
            let mut capabilities = capabilities(None).unwrap();
            capabilities.effective.remove(CapabilitySet::IPC_LOCK);
            set_capabilities(None, capabilities).unwrap();
            body();
        },
    );
}

#[track_caller]
fn assert_names_the_limit(error: impl ToString, limit_mib: u64) {
    let message = error.to_string();
    let limit = format!("the locked-memory limit is {} KiB", limit_mib << 10);
    assert!(message.contains(&limit) && message.contains("`ulimit -l`"), "{message}");
}

#[test]
#[ignore = "needs the guest of scripts/verbs"]
fn a_limit_too_low_for_the_providers_buffers_is_named_at_open() {
    as_a_user(30, || {
        let options = LibfabricOptions::new().provider(network_provider());
        assert_names_the_limit(Transport::libfabric(&options).unwrap_err(), 30);
    });
}

/// Sends with only `left_mib` left of a limit of 64 MiB, which must fail, and then makes room.
fn after_a_first_connection_with(left_mib: usize) -> Member {
    let [only] = tcp().job();
    let hoard = Memory::host((64 - left_mib) << 20).unwrap();
    let _hoard = Registered::<Local>::new(hoard, &[only.endpoint.domain().clone()]).unwrap();
    let send = only.endpoint.send(only.rank(), TAG, only.buffer("first"));
    assert_names_the_limit(only.refusal(send), 64);
    only
}

#[test]
#[ignore = "needs the guest of scripts/verbs"]
fn a_limit_with_room_for_neither_pool_is_named_at_first_connection_and_the_endpoint_recovers() {
    as_a_user(64, || {
        let only = after_a_first_connection_with(8);
        let sent = only.send(&only, TAG, "second");
        assert_eq!(only.receive(&only, TAG, 8), b"second");
        done(sent);
    });
}

#[test]
#[ignore = "needs the guest of scripts/verbs"]
fn a_limit_with_room_for_one_pool_is_named_at_first_connection_and_no_later_send_hangs() {
    as_a_user(64, || {
        let only = after_a_first_connection_with(30);
        // libfabric 1.17 recovers, and 2.6 does not.
        match only.send(&only, TAG, "second").wait(PATIENCE).unwrap() {
            Ok(_) => assert_eq!(only.receive(&only, TAG, 8), b"second"),
            Err(failure) => assert_names_the_limit(cause(&failure), 64),
        }
    });
}
