//! `pinlane check` and `pinlane info` on the stand-ins for uGNI, CUDA and HIP, which abort the
//! binary if it misuses them, or leaks and exits with success.

use std::process::Command;

use pinlane_test_support::StandIn::{self, Cuda, Hip, Ugni};
use serde_json::Value;

use crate::support::{Ended, Job, pinlane};

fn name_of(library: StandIn) -> &'static str {
    match library {
        Ugni => "ugni",
        Cuda => "cuda",
        Hip(_) => "hip",
    }
}

fn check(library: StandIn, change: impl FnOnce(&mut Command) -> &mut Command) -> Ended {
    let mut command = pinlane(&format!("check --domain {} --json", name_of(library)));
    StandIn::install(&[library], &mut command);
    Job::start(change(&mut command)).wait()
}

fn steps_of(report: &Value) -> Vec<&Value> {
    assert_eq!(report["passed"], true);
    report["steps"].as_array().unwrap().iter().map(|step| &step["step"]).collect()
}

#[test]
fn check_round_trips_keys_on_ugni() {
    let report = check(Ugni, |command| command).json();
    assert_eq!(steps_of(&report), ["open", "pool", "keys", "teardown"]);
    assert_eq!(report["steps"][2]["result"], "12 packed and unpacked");
}

#[test]
fn check_grows_a_pinned_pool_and_a_device_pool_on_each_gpu() {
    for library in [Cuda, Hip(5), Hip(6), Hip(7)] {
        let report = check(library, |command| command).json();
        assert_eq!(steps_of(&report), ["open", "pool", "keys", "device pool", "teardown"]);
    }
}

#[test]
fn check_names_the_missing_library_device_or_variable() {
    for library in [Ugni, Cuda, Hip(6)] {
        let path = format!("PINLANE_{}", name_of(library).to_uppercase());
        check(library, |command| command.env(path, "/nonexistent"))
            .assert_failure(&library.soname());
        let missing = if library == Ugni { "no Gemini or Aries device" } else { "no device" };
        check(library, |command| command.env("STAND_IN_DEVICES", "0")).assert_failure(missing);
    }
    for variable in ["PMI_GNI_PTAG", "PMI_GNI_COOKIE"] {
        check(Ugni, |command| command.env_remove(variable)).assert_failure(variable);
    }
}

#[test]
fn check_fails_and_names_the_call_even_if_only_teardown_goes_wrong() {
    for (library, call) in [
        (Ugni, "GNI_MemRegister"),
        (Ugni, "GNI_MemDeregister"),
        (Ugni, "GNI_CdmDestroy"),
        (Cuda, "cuMemHostRegister_v2"),
        (Cuda, "cuMemcpyDtoH_v2"),
        (Cuda, "cuMemHostUnregister"),
        (Cuda, "cuDevicePrimaryCtxRelease_v2"),
        (Hip(6), "hipMalloc"),
        (Hip(6), "hipHostUnregister"),
        (Hip(6), "hipFree"),
    ] {
        let failure = format!("{call}:999");
        check(library, |command| command.env("STAND_IN_FAIL", failure)).assert_failure(call);
    }
}

#[test]
fn info_lists_each_of_them_as_usable() {
    let (libraries, mut command) = ([Ugni, Cuda, Hip(7)], pinlane("info --json"));
    StandIn::install(&libraries, &mut command);
    let info = Job::start(&mut command).wait().json();
    for name in libraries.map(name_of) {
        let mut back_ends = info["back_ends"].as_array().unwrap().iter();
        assert!(back_ends.any(|each| each["name"] == name && each["usable"] == true), "{info}");
    }
}
