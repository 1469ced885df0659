//! Runs the scenarios of the C driver in `c/`, which loads the plugin as NCCL would.

use std::path::{Path, PathBuf};
use std::process::{self, Command};
use std::sync::LazyLock;
use std::{env, fs};

use pinlane::domain::Libfabric;
use pinlane_test_support::{LibfabricDouble, StandIn, network_provider};

static DRIVER: LazyLock<PathBuf> = LazyLock::new(|| {
    let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join("nccl-driver");
    // Built aside and renamed, since another run may be using the last one.
    let scratch = path.with_extension(process::id().to_string());
    let mut cc = Command::new("cc");
    cc.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/c"));
    cc.args(["-std=gnu11", "-g", "-Wall", "-Wextra", "-Werror", "-pthread", "-o"]).arg(&scratch);
    cc.args(["driver.c", "endings.c", "setup.c", "transfers.c", "-ldl"]);
    assert!(cc.status().expect("the tests need a C compiler").success());
    fs::rename(scratch, &path).unwrap();
    path
});

fn plugin() -> PathBuf {
    env::current_exe().unwrap().with_file_name("libnccl_net_pinlane.so")
}

/// With no GPU. Providers over sockets get loopback, and any other its own first device.
fn driver(provider: &str, scenario: &str) -> Command {
    let mut command = Command::new(&*DRIVER);
    command.arg(plugin()).arg(scenario).env_remove("PINLANE_NCCL_TIMEOUT_MS");
    let is_local = provider.starts_with("tcp") || provider == "shm";
    command.env("PINLANE_NCCL_IFACE", if is_local { "lo" } else { "" });
    command.env("PINLANE_NCCL_PROVIDER", provider).env("PINLANE_CUDA", "/nonexistent");
    command
}

fn on_the_double(double: &LibfabricDouble, provider: &str, scenario: &str) -> Command {
    let mut command = driver(provider, scenario);
    StandIn::install(&[StandIn::Cuda], &mut command);
    command.env("PINLANE_LIBFABRIC", double.path()).env("PINLANE_NCCL_IFACE", "nic0");
    command
}

/// The log of a driver that must succeed, and how many files its processes left in `/dev/shm`.
fn run(command: &mut Command) -> (String, usize) {
    let output = command.output().unwrap();
    let [pids, log] = [output.stdout, output.stderr].map(|text| String::from_utf8(text).unwrap());
    let remove = |pid: &str| Libfabric::remove_files_of(pid.parse().unwrap()).unwrap_or(0);
    let files = pids.lines().map(remove).sum();
    assert!(output.status.success(), "{}\n{log}", output.status);
    (log, files)
}

fn assert_logs(command: &mut Command, lines: &[&str]) {
    let (log, _) = run(command);
    assert!(lines.iter().all(|line| log.contains(line)), "{lines:#?} are not all in:\n{log}");
}

/// Makes each scenario a test on both kinds of provider.
macro_rules! scenarios {
    ($($name:ident),* $(,)?) => {
        scenarios!(@on network, super::network_provider(), $($name)*);
        scenarios!(@on shm, "shm", $($name)*);
    };
    (@on $module:ident, $provider:expr, $($name:ident)*) => {
        mod $module {$(
            #[test]
            fn $name() {
                let (log, files) = super::run(&mut super::driver($provider, stringify!($name)));
                assert!(log.contains(&format!("device 0 is {}", $provider)), "{log}");
                let kills = ["a_killed_peer", "a_listener_that_never_answers"].contains(&stringify!($name));
                assert!(files == 0 || kills, "{files} files: {log}");
            }
        )*}
    };
}

scenarios![
    many_connections,
    grouped_receives,
    a_group_ends_as_a_whole,
    short_and_empty_sends,
    a_send_that_is_too_long,
    a_late_receiver_holds_up_no_other_connection,
    short_sends_run_only_so_far_ahead,
    overlapping_registrations,
    threads,
    a_sender_that_has_gone,
    closing_at_once,
    peers_that_come_and_go,
    a_killed_peer,
    a_stopped_peer,
    a_listener_that_never_answers,
    closing_on_a_stopped_peer,
    aborted_receives,
    aborted_sends,
    a_send_that_the_provider_holds,
    both_abort,
    exiting_with_comms_open,
    unloading_and_loading,
    bad_arguments,
];

#[test]
fn it_exports_one_symbol() {
    let nm = Command::new("nm").args(["--dynamic", "--defined-only"]).arg(plugin()).output();
    let symbols = String::from_utf8(nm.unwrap().stdout).unwrap();
    assert_eq!(symbols.split_whitespace().skip(1).collect::<Vec<_>>(), ["D", "ncclNetPlugin_v8"]);
}

#[test]
fn each_interface_is_a_device_and_is_logged() {
    assert_logs(
        driver("", "properties").env("PINLANE_NCCL_IFACE", "lo, lo"),
        &[
            "INFO NET/pinlane: device 1 is tcp;ofi_rxm on lo, speed unknown, host memory only (",
            &"properties: lo path=none guid=0 kinds=1 speed=0\n".repeat(2),
        ],
    );
}

#[test]
fn a_bad_setting_gives_no_device_and_a_warning_that_names_it() {
    for (name, value) in [
        ("PINLANE_NCCL_PROVIDER", "no-such-provider"),
        ("PINLANE_NCCL_IFACE", "no-such-nic"),
        ("PINLANE_NCCL_TIMEOUT_MS", "soon"),
        ("PINLANE_LIBFABRIC", "/no/such/library"),
    ] {
        let lines = ["WARN NET/pinlane: no device", value, "devices: 0"];
        assert_logs(driver("tcp", "properties").env(name, value), &lines);
    }
}

#[test]
fn groups_beyond_the_engines_room_are_put_off() {
    run(&mut driver("shm", "a_full_engine"));
}

#[test]
fn gpu_memory_is_offered_only_where_it_works() {
    let double = LibfabricDouble::load();
    let on = |provider| on_the_double(&double, provider, "properties");
    let offered = "efa on nic0, 100000 Mbit/s, host and GPU memory, dma-bufs";
    assert_logs(&mut on("efa"), &[offered, "nic0 path=none guid=0 kinds=7 speed=100000"]);
    assert_logs(&mut on("psm3"), &["for device memory", "kinds=1"]);
    assert_logs(on("efa").env("STAND_IN_DEVICES", "0"), &["host memory only", "kinds=1"]);
    let flush = "cuFlushGPUDirectRDMAWrites";
    assert_logs(on("efa").env("STAND_IN_FAIL", format!("{flush}:801")), &[flush, "kinds=1"]);
}

#[test]
fn gpu_memory_is_registered_moved_and_flushed() {
    let double = LibfabricDouble::load();
    for provider in ["verbs", "efa", "cxi"] {
        run(&mut on_the_double(&double, provider, "gpu_memory"));
    }
}

#[test]
fn memory_inside_a_registration_is_not_registered_again() {
    let double = LibfabricDouble::load();
    for provider in ["verbs", "efa", "cxi", "psm3"] {
        run(&mut on_the_double(&double, provider, "the_cache"));
    }
}

#[test]
fn a_providers_refusal_to_register_or_deregister_is_reported() {
    let double = LibfabricDouble::load();
    run(on_the_double(&double, "verbs", "a_provider_that_refuses").env("STAND_IN_DEVICES", "0"));
}
