//! Jobs that are killed, stopped or interrupted.

use std::os::unix::process::ExitStatusExt;
use std::thread;
use std::time::Duration;

use nix::sys::signal::Signal;

use crate::support::{
    BINARY, ENDLESS, Job, Process, assert_nothing_left, pinlane, program, wait_for,
};

/// Far beyond the tests' own deadline, so an ending that waits for it fails the test.
const NO_TIMEOUT: &str = "--timeout 3600";

/// Three ranks that are well into their iterations.
fn busy_job(flags: &str) -> (Job, Vec<Process>) {
    let job =
        Job::start(&mut pinlane(&format!("--transport libfabric --ranks 3 {ENDLESS} {flags}")));
    let ranks = job.ranks(3);
    ranks[1].wait_until_busy();
    (job, ranks)
}

/// A job whose rank 0 has made its shm file, and keeps it because rank 2 is stopped.
fn job_with_shm_files() -> (Job, Vec<Process>) {
    wait_for("a job to be caught while it starts", || {
        let job =
            Job::start(&mut pinlane(&format!("--provider shm --ranks 3 {ENDLESS} {NO_TIMEOUT}")));
        let ranks = job.ranks(3);
        // By the time it has a second thread, it is watching for its launcher's death.
        wait_for("rank 2 to start", || {
            (!ranks[2].read("status").contains("Threads:\t1\n")).then_some(())
        });
        ranks[2].signal(Signal::SIGSTOP);
        wait_for("rank 2 to stop", || ranks[2].is_stopped().then_some(()));
        if ranks[2].read("maps").contains("/dev/shm/") {
            job.process().signal(Signal::SIGTERM);
            job.wait();
            return None;
        }
        wait_for("an shm file", || ranks[0].shm_files().pop());
        Some((job, ranks))
    })
}

#[test]
fn a_killed_rank_ends_the_job_at_once_and_is_named() {
    for flags in ["--provider tcp;ofi_rxm", "--provider shm --progress inline", "--op rma"] {
        let (job, ranks) = busy_job(&format!("{flags} {NO_TIMEOUT}"));
        ranks[1].signal(Signal::SIGKILL);
        job.wait()
            .assert_failure(&format!("rank 1 (process {}) was killed by SIGKILL", ranks[1].0));
        assert_nothing_left(&ranks);
    }
}

#[test]
fn a_terminated_rank_is_named() {
    let (job, ranks) = busy_job(NO_TIMEOUT);
    ranks[0].signal(Signal::SIGTERM);
    job.wait().assert_failure(&format!("rank 0 (process {}) was killed by SIGTERM", ranks[0].0));
    assert_nothing_left(&ranks);
}

#[test]
fn a_stopped_rank_times_out_and_is_the_only_one_named() {
    for flags in ["--op allreduce", "--op pingpong --provider shm --progress inline"] {
        let (job, ranks) = busy_job(&format!("{flags} --timeout 4"));
        ranks[1].signal(Signal::SIGSTOP);
        job.wait().assert_failure("pinlane: rank 1 stopped responding: timed out after 4s");
        assert_nothing_left(&ranks);
    }
}

#[test]
fn a_job_outlives_its_timeout_and_a_suspension_of_all_its_processes() {
    let (job, ranks) = busy_job("--timeout 3");
    job.signal_all(Signal::SIGSTOP);
    thread::sleep(Duration::from_millis(3500));
    job.signal_all(Signal::SIGCONT);
    thread::sleep(Duration::from_millis(3500));
    job.signal_all(Signal::SIGTERM);
    job.wait().assert_message("interrupted by SIGTERM");
    assert_nothing_left(&ranks);
}

#[test]
fn ctrl_c_leaves_nothing_behind() {
    for (job, ranks) in
        [busy_job("--provider shm --op rma --ranks-per-node 2"), job_with_shm_files()]
    {
        job.signal_all(Signal::SIGINT);
        let ended = job.wait();
        ended.assert_message("pinlane: interrupted by SIGINT");
        assert_eq!(ended.status.signal(), Some(Signal::SIGINT as i32));
        assert_nothing_left(&ranks);
    }
}

#[test]
fn sigterm_to_the_launcher_alone_leaves_nothing_behind() {
    let (job, ranks) = job_with_shm_files();
    job.process().signal(Signal::SIGTERM);
    job.wait().assert_message("pinlane: interrupted by SIGTERM");
    assert_nothing_left(&ranks);
}

#[test]
fn a_signal_ends_a_job_of_threads() {
    let job = Job::start(&mut pinlane(&format!("--transport embedded {ENDLESS}")));
    job.process().wait_until_busy();
    job.process().signal(Signal::SIGINT);
    job.wait().assert_message("pinlane: interrupted by SIGINT");
}

#[test]
fn a_killed_launcher_takes_its_ranks_with_it_even_a_stopped_one() {
    let (job, ranks) = job_with_shm_files();
    job.process().signal(Signal::SIGKILL);
    wait_for("the ranks to end", || ranks.iter().all(|rank| rank.is_gone()).then_some(()));
    assert_eq!(job.wait().stderr, "");
    assert_nothing_left(&ranks);
}

#[test]
fn killing_every_process_of_a_running_job_leaves_no_file() {
    let (job, ranks) = busy_job("--provider shm");
    wait_for("the files to go", || {
        ranks.iter().all(|rank| rank.shm_files().is_empty()).then_some(())
    });
    job.kill();
    wait_for("the ranks to end", || ranks.iter().all(|rank| rank.is_gone()).then_some(()));
    assert_nothing_left(&ranks);
}

#[test]
fn a_job_under_nohup_survives_a_hangup() {
    let args = format!("--transport embedded {ENDLESS}");
    let job = Job::start(program("nohup").arg(BINARY).args(args.split(' ')));
    job.process().wait_until_busy();
    // Were both taken, the lower number would be reported.
    job.process().signal(Signal::SIGHUP);
    job.process().signal(Signal::SIGTERM);
    job.wait().assert_message("interrupted by SIGTERM");
}
