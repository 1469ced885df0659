//! Jobs whose ranks something else starts.

use std::fs;
use std::path::Path;
use std::process::Command;
use std::thread;
use std::time::Duration;

use nix::sys::signal::Signal;
use tempfile::TempDir;

use crate::checksums::assert_verified;
use crate::support::{BINARY, ENDLESS, Ended, Job, Process, pinlane, program, wait_for};

const SMALL: &str = "--size 8104 --iters 2 --json";

fn rank_command(directory: &Path, flags: &str) -> Command {
    let mut command = pinlane(flags);
    command.arg("--rendezvous").arg(directory);
    command
}

/// One rank, started by hand.
fn start(directory: &Path, rank: usize, ranks: usize, flags: &str) -> Job {
    let mut command = rank_command(directory, flags);
    Job::start(command.env("RANK", rank.to_string()).env("WORLD_SIZE", ranks.to_string()))
}

fn start_all(directory: &Path, ranks: usize, flags: &str) -> Vec<Job> {
    (0..ranks).map(|rank| start(directory, rank, ranks, flags)).collect()
}

pub(crate) fn wait_all(jobs: impl IntoIterator<Item = Job>) -> Vec<Ended> {
    jobs.into_iter().map(Job::wait).collect()
}

/// Checks that rank 0 reported for the job, and that the others succeeded in silence.
#[track_caller]
pub(crate) fn assert_all_verified(ended: &[Ended], op: &str) -> serde_json::Value {
    let report = assert_verified(&ended[0], op, ended.len() as u32, 8104);
    ended[1..].iter().for_each(|rank| assert_eq!(rank.text(), ""));
    report
}

pub(crate) fn files(directory: &Path) -> usize {
    fs::read_dir(directory).unwrap().count()
}

/// Open MPI, with its own traffic on loopback and its own files in `scratch`.
fn mpirun(scratch: &TempDir, ranks: usize, flags: &str) -> Job {
    let mut command = program("mpirun");
    command
        .args("--allow-run-as-root --oversubscribe --bind-to none --host localhost".split(' '))
        .args("--mca oob_tcp_if_include lo --mca plm isolated".split(' '))
        .args(["-np", &ranks.to_string(), BINARY, "--iface", "lo"])
        .args(flags.split(' '))
        .arg("--rendezvous")
        .arg(scratch.path().join("meet"))
        .env("TMPDIR", scratch.path());
    Job::start(&mut command)
}

#[test]
fn mpirun_runs_a_job_that_prints_one_report() {
    let scratch = TempDir::new().unwrap();
    for op in ["allreduce", "rma"] {
        let ended = mpirun(&scratch, 4, &format!("--op {op} --ranks-per-node 2 {SMALL}")).wait();
        assert_verified(&ended, op, 4, 8104);
        assert_eq!(files(&scratch.path().join("meet")), 0);
    }
}

#[test]
fn under_mpirun_a_stopped_rank_is_named_once_even_if_it_is_rank_0() {
    for victim in [2, 0] {
        let scratch = TempDir::new().unwrap();
        let job = mpirun(&scratch, 3, &format!("{ENDLESS} --timeout 3"));
        let variable = format!("OMPI_COMM_WORLD_RANK={victim}\0");
        let is_victim = |child: &Process| child.read("environ").contains(&variable);
        let process = wait_for("the rank", || job.process().children().into_iter().find(is_victim));
        process.wait_until_busy();
        process.signal(Signal::SIGSTOP);

        let ended = job.wait();
        let ours: Vec<_> =
            ended.stderr.lines().filter(|line| line.starts_with("pinlane:")).collect();
        assert!(!ended.status.success() && ours.len() == 1, "{ended:#?}");
        assert!(ours[0].starts_with(&format!("pinlane: rank {victim} stopped")), "{ended:#?}");
    }
}

#[test]
fn a_launcher_that_ends_the_job_after_a_death_gets_one_message_and_an_empty_directory() {
    let directory = TempDir::new().unwrap();
    let flags = format!("{ENDLESS} --provider shm --timeout 3600");
    let start = |rank| {
        let variables = [("RANK", rank), ("WORLD_SIZE", "3"), ("TORCHELASTIC_RUN_ID", "7")];
        Job::start(rank_command(directory.path(), &flags).envs(variables))
    };
    let [leader, deputy, victim] = ["0", "1", "2"].map(start);
    victim.process().wait_until_busy();
    wait_for("its shm file to go", || victim.process().shm_files().is_empty().then_some(()));
    victim.kill();
    thread::sleep(Duration::from_secs(1));
    [&leader, &deputy].iter().for_each(|job| job.process().signal(Signal::SIGTERM));

    leader.wait().assert_failure("pinlane: rank 2 stopped responding");
    assert_eq!(deputy.wait().stderr, "");
    assert_eq!(files(directory.path()), 0);
}

#[test]
fn the_variables_of_srun_and_torchrun_place_a_rank() {
    for [rank_name, ranks_name, job_name] in [
        ["SLURM_PROCID", "SLURM_NTASKS", "SLURM_STEP_ID"],
        ["RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID"],
    ] {
        let directory = TempDir::new().unwrap();
        let jobs = ["0", "1"].map(|rank| {
            let variables = [(rank_name, rank), (ranks_name, "2"), (job_name, "7")];
            Job::start(rank_command(directory.path(), SMALL).envs(variables))
        });
        assert_eq!(assert_all_verified(&wait_all(jobs), "allreduce")["network"], "loopback");
    }
}

#[test]
fn the_files_of_a_killed_job_do_not_confuse_the_next_whoever_starts_first() {
    let earlier = TempDir::new().unwrap();
    let killed = start_all(earlier.path(), 3, ENDLESS);
    killed[1].process().wait_until_busy();
    killed.iter().for_each(|job| job.process().signal(Signal::SIGSTOP));
    killed.into_iter().for_each(Job::kill);
    assert!(files(earlier.path()) >= 3);

    for first in [0, 2] {
        let directory = TempDir::new().unwrap();
        for file in fs::read_dir(earlier.path()).unwrap().flatten() {
            fs::copy(file.path(), directory.path().join(file.file_name())).unwrap();
        }
        let its_file = directory.path().join(format!("pinlane-v1-rank-{first}.json"));
        let stale = fs::read(&its_file).unwrap();
        let early = start(directory.path(), first, 3, SMALL);
        wait_for("the first rank to write", || (fs::read(&its_file).ok()? != stale).then_some(()));

        let others = (0..3).filter(|&rank| rank != first);
        let mut jobs: Vec<Job> =
            others.map(|rank| start(directory.path(), rank, 3, SMALL)).collect();
        jobs.insert(first, early);
        assert_all_verified(&wait_all(jobs), "allreduce");
        assert_eq!(files(directory.path()), 0);
    }
}

#[test]
fn damaged_files_are_replaced_and_other_files_left_alone() {
    let directory = TempDir::new().unwrap();
    for name in ["pinlane-v1-rank-0.json", "pinlane-v1-rank-1.draft", "notes.txt"] {
        fs::write(directory.path().join(name), b"{\"nonce\": \xff").unwrap();
    }
    assert_all_verified(&wait_all(start_all(directory.path(), 2, SMALL)), "allreduce");
    assert_eq!(files(directory.path()), 1);
}

#[test]
fn a_rank_that_never_comes_is_named() {
    for (present, absent) in [(0, 1), (1, 0)] {
        let directory = TempDir::new().unwrap();
        let ended = start(directory.path(), present, 2, "--timeout 0.5").wait();
        ended.assert_failure(&format!("rank {absent} did not join the job"));
        assert_eq!(files(directory.path()), 0);
    }
}

#[test]
fn a_killed_rank_is_named_by_every_survivor() {
    for victim in [0, 2] {
        let directory = TempDir::new().unwrap();
        let mut jobs = start_all(directory.path(), 3, &format!("{ENDLESS} --timeout 4"));
        jobs[victim].process().wait_until_busy();
        jobs.remove(victim).kill();
        for survivor in wait_all(jobs) {
            survivor.assert_failure(&format!("pinlane: rank {victim} stopped responding"));
        }
        assert_eq!(files(directory.path()), 0);
    }
}

#[test]
fn sigterm_to_one_rank_ends_them_all_and_empties_the_directory() {
    for victim in [0, 1] {
        let directory = TempDir::new().unwrap();
        let jobs =
            start_all(directory.path(), 2, &format!("{ENDLESS} --provider shm --timeout 10"));
        jobs[victim].process().wait_until_busy();
        jobs[victim].process().signal(Signal::SIGTERM);
        let ended = wait_all(jobs);
        ended[victim].assert_message("interrupted by SIGTERM");
        ended[1 - victim].assert_failure(&format!("rank {victim}"));
        assert_eq!(files(directory.path()), 0);
    }
}

#[test]
fn ranks_with_different_flags_are_told_so() {
    let directory = TempDir::new().unwrap();
    let jobs = [(0, "--size 8"), (1, "--size 16")];
    let ended = wait_all(jobs.map(|(rank, flags)| start(directory.path(), rank, 2, flags)));
    ended[0].assert_failure("the ranks disagree");
    ended[0].assert_failure("--size 16");
    assert!(!ended[1].status.success());
}

#[test]
fn bad_input_to_a_rendezvous_names_its_cause() {
    let directory = TempDir::new().unwrap();
    let alone = |flags| start(directory.path(), 0, 1, flags).wait();
    alone("--size 900T").assert_failure("does not fit in memory");
    alone("--provider carrier-pigeon").assert_failure("carrier-pigeon");
    alone("--iface no-such-nic").assert_failure("no-such-nic");
    alone("--ranks 3").assert_bad_usage("--ranks disagrees");
    start(directory.path(), 2, 2, "").wait().assert_bad_usage("RANK=2 is not below WORLD_SIZE=2");
    assert_eq!(files(directory.path()), 0);

    let file = directory.path().join("file");
    fs::write(&file, "").unwrap();
    start(&file, 0, 1, "").wait().assert_failure("as a rendezvous directory");
}

#[test]
fn ranks_started_by_hand_inside_a_slurm_step_form_their_own_job() {
    let directory = TempDir::new().unwrap();
    let step = [("SLURM_PROCID", "0"), ("SLURM_STEP_NUM_TASKS", "1"), ("SLURM_STEP_ID", "0")];
    let ranks = ["0", "1"].map(|rank| {
        let mut command = rank_command(directory.path(), SMALL);
        Job::start(command.envs(step).env("RANK", rank).env("WORLD_SIZE", "2"))
    });
    assert_all_verified(&wait_all(ranks), "allreduce");
}
