//! What stops a real verbs provider. `scripts/verbs limits` runs these, as root, on soft RoCE.

use crate::support::{Ended, Job, pinlane, program};

const CHECK: &str = "check --domain libfabric --provider verbs";
const RUN: &str = "run --provider verbs --size 4k --iters 1";

/// Runs the guest's copy of the binary, which is on the `PATH` and open to everyone.
fn as_a_user(locked_kib: u64, args: &str) -> Ended {
    let mut command = program("prlimit");
    command.arg(format!("--memlock={}", locked_kib * 1024));
    command.args("setpriv --reuid 1000 --regid 1000 --clear-groups pinlane".split(' '));
    Job::start(command.args(args.split(' '))).wait()
}

#[test]
#[ignore = "needs the guest of scripts/verbs"]
fn too_little_locked_memory_fails_check_and_run_and_the_error_names_the_limit() {
    for kib in [64, 8192, 30_000] {
        for args in [CHECK, RUN] {
            let ended = as_a_user(kib, args);
            ended.assert_failure(&format!("the locked-memory limit is {kib} KiB"));
            ended.assert_failure("raise `ulimit -l`");
        }
    }
}

#[test]
#[ignore = "needs the guest of scripts/verbs"]
fn forty_mebibytes_of_locked_memory_are_enough_for_a_rank() {
    for args in [CHECK, RUN] {
        assert!(as_a_user(40 << 10, args).text().contains("verbs;ofi_rxm"));
    }
}

#[test]
#[ignore = "needs the guest of scripts/verbs"]
fn a_queue_that_is_too_large_for_the_device_fails_check_and_the_error_names_the_variable() {
    let ended = Job::start(pinlane(CHECK).env_remove("FI_UNIVERSE_SIZE")).wait();
    ended.assert_failure("FI_UNIVERSE_SIZE");
}
