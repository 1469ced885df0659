//! What a successful run prints, and where.

use std::fs::{self, File};
use std::io::{self, Read};
use std::thread;

use nix::pty::openpty;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::checksums::assert_verified;
use crate::support::{ENDLESS, pinlane, run, run_without_libfabric, wait_for};

#[test]
fn with_no_arguments_it_runs_in_separate_processes_over_loopback() {
    let ended = run("");
    let text = ended.text();
    assert!(text.starts_with("allreduce of 4 MiB on 2 ranks"), "{text}");
    assert!(text.contains("libfabric (tcp;ofi_rxm), separate processes over loopback"), "{text}");
    assert!(text.contains("verified"), "{text}");
}

#[test]
fn without_libfabric_it_runs_on_embedded_and_says_why() {
    let ended = run_without_libfabric("--size 4k");
    let text = ended.text();
    assert!(text.contains("embedded") && text.contains("/nonexistent/libfabric.so.1"), "{text}");

    let report = assert_verified(&run_without_libfabric("--size 4k --json"), "allreduce", 2, 4096);
    assert_eq!(report["transport"], "embedded");
    assert!(report["fallback"].as_str().unwrap().contains("/nonexistent/libfabric.so.1"));
}

#[test]
fn the_json_has_every_field_of_the_contract() {
    let ended = run("run --transport embedded --op pingpong --size 1KiB --iters 7 --json");
    let report = assert_verified(&ended, "pingpong", 2, 1024);
    assert_eq!(ended.stdout.lines().count(), 1);
    assert_eq!(report["iters"], 7);
    assert_eq!(report.get("provider"), Some(&serde_json::Value::Null));
    assert!(report["usec_per_iter"].as_f64().unwrap() > 0.0);
    assert_eq!(report.get("peers_set_up"), None);
}

#[test]
fn an_endless_timeout_is_no_panic() {
    for op in ["allreduce", "rma"] {
        let ended = run(&format!("--op {op} --size 8 --iters 1 --timeout 1e300 --json"));
        assert_verified(&ended, op, 2, 8);
    }
}

const PRINTERS: [&str; 4] =
    ["--transport embedded --size 8", "info", "check --domain host", "--help"];

#[test]
fn a_reader_that_has_gone_is_no_failure() {
    for args in PRINTERS {
        let (reader, writer) = io::pipe().unwrap();
        drop(reader);
        let output = pinlane(args).stdout(writer).output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{args}: {output:?}");
    }
}

#[test]
fn a_result_that_cannot_be_written_is_a_failure() {
    let full = || File::options().write(true).open("/dev/full").unwrap();
    let output = pinlane(PRINTERS[0]).stdout(full()).output().unwrap();
    assert_eq!(output.status.code(), Some(1));
    assert!(String::from_utf8_lossy(&output.stderr).contains("cannot write to standard output"));

    let status = pinlane(PRINTERS[0]).stdout(full()).stderr(full()).status().unwrap();
    assert_eq!(status.code(), Some(1));
}

#[test]
fn a_long_run_shows_a_progress_bar_in_a_terminal() {
    let terminal = openpty(None, None).unwrap();
    let screen = tempfile::NamedTempFile::new().unwrap();
    let mut child = pinlane(&format!("--transport embedded {ENDLESS}"))
        .env("TERM", "xterm")
        .stderr(terminal.slave)
        .spawn()
        .unwrap();
    let (mut from, mut to) = (File::from(terminal.master), screen.reopen().unwrap());
    thread::spawn(move || io::copy(&mut from.by_ref(), &mut to));

    let shown = std::panic::catch_unwind(|| {
        let has_bar = || fs::read_to_string(screen.path()).unwrap().contains("/1000000000");
        wait_for("the bar", || has_bar().then_some(()));
    });
    kill(Pid::from_raw(child.id() as i32), Signal::SIGTERM).unwrap();
    child.wait().unwrap();
    assert!(shown.is_ok());
}
