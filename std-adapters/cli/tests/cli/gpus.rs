//! `run --memory` and what `check` does on a GPU, on the stand-ins.

use std::process::Command;

use pinlane_test_support::LibfabricDouble;
use pinlane_test_support::StandIn::{self, Cuda, Hip};
use serde_json::Value;

use crate::support::{Ended, Job, pinlane, run};

const GPUS: [(StandIn, &str); 2] = [(Cuda, "cuda"), (Hip(6), "hip")];

fn on(library: StandIn, args: &str, change: impl FnOnce(&mut Command) -> &mut Command) -> Ended {
    let mut command = pinlane(args);
    StandIn::install(&[library], &mut command);
    Job::start(change(command.env("STAND_IN_PROGRESS_THREAD", "pinlane"))).wait()
}

fn names(steps: &Value) -> Vec<&Value> {
    steps.as_array().unwrap().iter().map(|step| &step["step"]).collect()
}

#[test]
fn staged_vectors_give_the_hosts_checksums_and_paged_says_where_its_pages_went() {
    for (op, target) in
        [("pingpong --size 300001", Value::Null), ("paged --pages 70 --size 40001", "host".into())]
    {
        let args = format!("run --op {op} --iters 2 --json --ranks 3");
        let on_host = run(&format!("{args} --transport embedded")).json();
        assert!(on_host.get("memory").is_none());
        let links =
            ["--transport embedded --progress inline", "--provider tcp;ofi_rxm", "--provider shm"];
        for (link, (library, memory)) in links.into_iter().zip(GPUS.into_iter().cycle()) {
            let report =
                on(library, &format!("{args} {link} --memory {memory}"), |same| same).json();
            assert_eq!(report["checksum"], on_host["checksum"], "{op} {link}");
            assert_eq!([&report["memory"], &report["device"]], [memory, "stand-in"]);
            assert_eq!((&report["staged"], &report["target_memory"]), (&true.into(), &target));
        }
    }
    let ended = on(Cuda, "run --op paged --pages 1 --iters 1 --memory cuda", |same| same);
    assert!(ended.text().contains("the pages go to host memory"), "{ended:#?}");
}

#[test]
fn with_fi_hmem_the_vectors_go_directly_and_the_pages_stay_on_the_device() {
    let double = LibfabricDouble::load();
    for (library, memory) in GPUS {
        for (op, target) in [("pingpong", Value::Null), ("paged --pages 9", memory.into())] {
            // The double's endpoints reach only those of their own process.
            let args = format!(
                "run --op {op} --ranks 1 --iters 2 --provider efa --memory {memory} --json"
            );
            let report =
                on(library, &args, |command| command.env("PINLANE_LIBFABRIC", double.path()))
                    .json();
            assert_eq!((&report["verified"], &report["staged"]), (&true.into(), &false.into()));
            assert_eq!(report["target_memory"], target);
        }
    }
}

#[test]
fn a_missing_gpu_and_an_op_that_cannot_use_one_are_named() {
    run("--memory cuda").assert_bad_usage("--memory cuda needs --op pingpong or --op paged");
    let args = "--op pingpong --memory hip --transport embedded";
    on(Hip(6), args, |command| command.env("STAND_IN_DEVICES", "0")).assert_failure("no device");
}

#[test]
fn check_covers_copies_streams_and_both_ways_of_transfer_and_times_the_driver_too() {
    let double = LibfabricDouble::load();
    for (library, domain) in GPUS {
        let args = format!("check --domain {domain} --provider efa --json");
        let report =
            on(library, &args, |command| command.env("PINLANE_LIBFABRIC", double.path())).json();
        assert_eq!(report["device"], "stand-in");
        let streams = ["copies", "waits", "own stream", "release", "progress thread"];
        assert_eq!(names(&report["streams"]), streams);
        assert_eq!(names(&report["transfers"]), ["staged", "direct"]);
        assert!(report["transfers"][1]["result"].as_str().unwrap().ends_with("moved and compared"));
        let timings = report["timings"].as_array().unwrap();
        assert!(
            timings.len() == 8 && timings.iter().all(|each| each["ratio"].as_f64() > Some(0.0))
        );
    }
}

#[test]
fn check_fails_on_a_driver_whose_events_or_waits_do_not_hold() {
    for call in ["cuEventRecord", "cuStreamWaitEvent"] {
        let lie = format!("{call}:-2");
        let ended = on(Cuda, "check --domain cuda", |command| {
            command.env("STAND_IN_FAIL", lie).env("STAND_IN_NS_PER_BYTE", "20")
        });
        assert!(
            ended.stderr.contains("but should be") || ended.stderr.contains("still has work"),
            "{ended:#?}"
        );
    }
}
