//! What the install command leaves, and what it refuses.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;

use crate::support::{PREFIX, installer, pkg_config, run};

#[test]
fn destdir_holds_the_files_and_is_not_in_them() {
    let stage = tempfile::tempdir().unwrap();
    let mut install = installer();
    install.env("DESTDIR", stage.path()).args(["--prefix=/opt/a & b", "--libdir", "lib64"]);
    run(install.arg("--from").arg(PREFIX.join("lib")).env("CARGO", "false"));

    let files =
        run(Command::new("find").arg(stage.path()).args(["!", "-type", "d", "-printf", "%P\n"]));
    let files: BTreeSet<_> = files.lines().map(|file| file.strip_prefix("opt/a & b/")).collect();
    let libraries = ["lib64/libpinlane.a", "lib64/libpinlane.so", "lib64/libpinlane.so.0"];
    let others = ["include/pinlane.h", "lib64/pkgconfig/pinlane.pc"];
    let cmake = [
        "lib64/cmake/pinlane/pinlane-config.cmake",
        "lib64/cmake/pinlane/pinlane-config-version.cmake",
    ];
    assert_eq!(files, libraries.into_iter().chain(others).chain(cmake).map(Some).collect());

    let libdir = stage.path().join("opt/a & b/lib64");
    let flags = pkg_config(&libdir, &["--cflags", "--libs", "pinlane"]).replace("\\&", "&");
    assert_eq!(flags, r"-I/opt/a\ &\ b/include -L/opt/a\ &\ b/lib64 -lpinlane");
    assert_eq!(pkg_config(&libdir, &["--modversion", "pinlane"]), env!("CARGO_PKG_VERSION"));
}

#[test]
fn a_bad_command_line_installs_nothing() {
    let stage = tempfile::tempdir().unwrap();
    for (arguments, cause) in [
        (&["--prefx", "/usr"][..], "unknown option --prefx"),
        (&["--prefix"], "--prefix needs a value"),
        (&["--red-zones", "--from", "/usr/lib"], "cannot go with --from"),
        (&["--from", "/nonexistent"], "has no libpinlane.so"),
    ] {
        let output = installer().env("DESTDIR", stage.path()).args(arguments).output().unwrap();
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && errors.contains(cause), "{errors}");
    }
    assert_eq!(fs::read_dir(stage.path()).unwrap().count(), 0);
}

#[test]
fn the_shared_library_exports_what_the_header_declares() {
    let header = fs::read_to_string(PREFIX.join("include/pinlane.h")).unwrap();
    let (header, _inline_functions) = header.split_once("#ifndef PINLANE_INLINE_H").unwrap();
    let code = header.lines().filter(|line| !line.trim_start().starts_with("//"));
    let names = code.filter_map(|line| line.split_once('(')?.0.rsplit([' ', '*']).next());
    let declared: BTreeSet<_> = names.filter(|name| !name.is_empty()).collect();

    let mut nm = Command::new("nm");
    let symbols =
        run(nm.args(["--dynamic", "--defined-only"]).arg(PREFIX.join("lib/libpinlane.so")));
    assert_eq!(declared, symbols.lines().filter_map(|line| line.rsplit(' ').next()).collect());
}

#[test]
fn the_nccl_plugin_is_installed_under_the_name_that_nccl_looks_for() {
    let plugin = PREFIX.join("lib/libnccl-net-pinlane.so");
    assert!(run(Command::new("nm").arg("--dynamic").arg(plugin)).contains(" ncclNetPlugin_v8"));
}
