//! `pinlane info` and `pinlane check`.

use pinlane::domain::{Libfabric, LibfabricOptions};
use serde_json::Value;

use crate::support::{BINARY, Ended, Job, pinlane, program, run, run_without_libfabric};

const OPTIONAL: [&str; 4] = ["libfabric", "ugni", "cuda", "hip"];

fn run_with_no_library(args: &str) -> Ended {
    let mut command = pinlane(args);
    for name in OPTIONAL {
        command.env(format!("PINLANE_{}", name.to_uppercase()), format!("/nonexistent/{name}"));
    }
    Job::start(command.env("PMI_GNI_PTAG", "1").env("PMI_GNI_COOKIE", "2")).wait()
}

fn back_end<'a>(info: &'a Value, name: &str) -> &'a Value {
    info["back_ends"].as_array().unwrap().iter().find(|entry| entry["name"] == name).unwrap()
}

#[test]
fn info_lists_libfabric_with_its_providers() {
    let info = run("info --json").json();
    assert_eq!(back_end(&info, "libfabric")["usable"], true);
    for provider in ["tcp;ofi_rxm", "shm", "sockets"] {
        assert!(info["providers"].as_array().unwrap().contains(&provider.into()), "{info}");
    }
}

#[test]
fn info_warns_of_the_faults_of_this_version_of_each_provider() {
    let (info, text) = (run("info --json").json(), run("info"));
    let warnings = info["warnings"].as_array().unwrap();
    let warns = |provider: &str, fault: &str| {
        warnings.iter().any(|each| each["provider"] == provider && each["fault"] == fault)
    };
    assert!(warns("tcp;ofi_rxm", "early-messages-unbounded"), "{info}");
    assert!(warns("tcp;ofi_rxm", "sockets-survive-exec"), "{info}");
    let version = Libfabric::version(&LibfabricOptions::new()).unwrap();
    for fault in ["shared-spin-lock", "long-send-blocks", "early-messages-block"] {
        assert_eq!(warns("shm", fault), version < (1, 19), "{info}");
    }
    assert_eq!(warns("shm", "unfinished-post-blocks"), version >= (1, 19), "{info}");
    assert!(warnings.iter().all(|each| text.text().contains(each["message"].as_str().unwrap())));
    assert_eq!(run_with_no_library("info --json").json()["warnings"], Value::Array(Vec::new()));
}

#[test]
fn info_says_why_a_back_end_is_not_usable() {
    let info = run_with_no_library("info --json").json();
    assert_eq!(back_end(&info, "embedded")["usable"], true);
    assert_eq!(back_end(&info, "host")["usable"], true);
    let ended = run_with_no_library("info");
    for name in OPTIONAL {
        assert_eq!(back_end(&info, name)["usable"], false);
        let line = ended.text().lines().find(|line| line.trim().starts_with(name)).unwrap();
        assert!(line.contains("not usable") && line.contains("/nonexistent/"), "{line}");
    }
}

#[test]
fn info_shows_the_locked_memory_limit_and_huge_pages() {
    let script = "ulimit -l 48 && exec \"$0\" info";
    let ended = Job::start(program("sh").args(["-c", script, BINARY])).wait();
    assert!(ended.text().contains("locked-memory limit  48 KiB"), "{ended:#?}");
    assert!(ended.text().contains("huge pages"), "{ended:#?}");
}

#[test]
fn check_grows_a_pool_of_host_memory() {
    let ended = run_without_libfabric("check --domain host");
    assert!(ended.text().contains("grew to 3 chunks"), "{ended:#?}");
}

#[test]
fn check_round_trips_keys_on_each_software_provider() {
    for provider in ["tcp;ofi_rxm", "shm", "sockets"] {
        let report = run(&format!("check --domain libfabric --provider {provider} --json")).json();
        let steps = report["steps"].as_array().unwrap();
        let names: Vec<&Value> = steps.iter().map(|step| &step["step"]).collect();
        assert_eq!(names, ["open", "pool", "keys", "teardown"]);
        assert!(steps[0]["result"].as_str().unwrap().contains(provider), "{report}");
        assert_eq!(steps[2]["result"], "12 packed and unpacked");
    }
}

#[test]
fn check_moves_data_wherever_the_domain_has_a_transport() {
    let transfers = |domain: &str| -> Vec<Value> {
        let report = run(&format!("check --json --domain {domain}")).json();
        report["transfers"].as_array().unwrap().iter().map(|done| done["step"].clone()).collect()
    };
    let libfabric =
        ["tcp;ofi_rxm", "shm", "sockets"].map(|name| format!("libfabric --provider {name}"));
    for domain in libfabric.iter().map(String::as_str).chain(["embedded"]) {
        assert_eq!(transfers(domain), ["short message", "long message", "write", "read"]);
    }
    assert_eq!(transfers("host"), [""; 0]);
}

#[test]
fn check_says_what_is_missing() {
    for name in OPTIONAL {
        let ended = run_with_no_library(&format!("check --domain {name} --json"));
        ended.assert_failure(&format!("/nonexistent/{name}"));
    }
}
