//! Jobs across three network namespaces, which stand in for three hosts. Needs root and iproute2.

use std::process::Command;

use tempfile::TempDir;

use crate::rendezvous::{assert_all_verified, files, wait_all};
use crate::support::{BINARY, ENDLESS, Job, program};

const HOSTS: usize = 3;

/// Hosts on a bridge that has a namespace of its own, so nothing touches the machine's network.
struct Cluster {
    prefix: String,
    namespaces: Vec<String>,
    directory: TempDir,
}

impl Cluster {
    fn new() -> Self {
        let directory = tempfile::Builder::new().prefix("pinlane-test-").tempdir().unwrap();
        let prefix = directory.path().file_name().unwrap().to_str().unwrap().to_owned();
        let mut cluster = Self { prefix, namespaces: Vec::new(), directory };

        let switch = cluster.add_namespace("switch");
        ip(&format!("-n {switch} link add bridge0 up type bridge"));
        for number in 0..HOSTS {
            let host = cluster.add_namespace(&number.to_string());
            ip(&format!("-n {switch} link add port{number} type veth peer name net0 netns {host}"));
            ip(&format!("-n {switch} link set port{number} master bridge0 up"));
            ip(&format!("-n {host} address add 192.0.2.{}/24 dev net0", number + 1));
            ip(&format!("-n {host} link set net0 up"));
            ip(&format!("-n {host} link set lo up"));
        }
        cluster
    }

    fn add_namespace(&mut self, name: &str) -> String {
        let name = format!("{}-{name}", self.prefix);
        ip(&format!("netns add {name}"));
        self.namespaces.push(name.clone());
        name
    }

    fn start(&self, flags: &str) -> Vec<Job> {
        let rank = |number: usize| {
            let mut command = program("ip");
            command
                .args(["netns", "exec", &format!("{}-{number}", self.prefix), BINARY])
                .args(flags.split(' '))
                .arg("--rendezvous")
                .arg(self.directory.path())
                .envs([("RANK", number.to_string()), ("WORLD_SIZE", HOSTS.to_string())]);
            Job::start(&mut command)
        };
        (0..HOSTS).map(rank).collect()
    }

    /// The host's own interface stays up, so its packets just vanish.
    fn cut(&self, host: usize) {
        ip(&format!("-n {}-switch link set port{host} nomaster", self.prefix));
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        for name in &self.namespaces {
            let deleted = Command::new("ip").args(["netns", "delete", name]).status();
            assert!(deleted.is_ok_and(|status| status.success()) || std::thread::panicking());
        }
    }
}

#[track_caller]
fn ip(args: &str) {
    let output = Command::new("ip").args(args.split(' ')).output().expect("iproute2 is needed");
    let complaint = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "`ip {args}` failed, and needs root: {complaint}");
}

#[test]
fn a_job_runs_across_three_hosts_on_the_named_or_the_routed_network() {
    let cluster = Cluster::new();
    for (op, network) in
        [("rma", " --iface net0"), ("rma-dynamic", " --iface net0"), ("allreduce", "")]
    {
        let ended =
            wait_all(cluster.start(&format!("--op {op} --size 8104 --iters 2 --json{network}")));
        assert_eq!(assert_all_verified(&ended, op)["network"], "net0");
    }
}

#[test]
fn a_cut_link_fails_every_rank_and_names_the_host_behind_it() {
    let cluster = Cluster::new();
    let jobs = cluster.start(&format!("--op rma --iface net0 {ENDLESS} --timeout 4"));
    jobs[2].process().wait_until_busy();
    cluster.cut(2);
    for rank in wait_all(jobs) {
        rank.assert_failure("rank 2");
        rank.assert_failure("timed out after 4s without progress");
    }
    assert_eq!(files(cluster.directory.path()), 0);
}
