//! Plugins that embed the library: how they are built, what they export, and unloading them.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use crate::C;
use crate::support::{CRATE, Linkage, PREFIX, Program, installer, limited, pkg_config, run};

const VERSION: &str = env!("CARGO_PKG_VERSION");

fn cc(output: &Path, source: &str) -> Command {
    let mut cc = Command::new(C[0]);
    cc.current_dir(CRATE).args([C[1], "-Wall", "-Werror", "-pthread", source, "-o"]).arg(output);
    cc
}

static HOST: LazyLock<PathBuf> = LazyLock::new(|| {
    let path = PREFIX.join("host");
    run(cc(&path, "tests/c/host.c").arg("-ldl"));
    path
});

/// It runs, and can be unloaded before its thread exits. Its header's version is the library's.
fn check_plugin(plugin: &Path, linkage: Linkage) {
    assert_eq!(run(limited(&*HOST).arg(plugin)), format!("{VERSION}\n{VERSION}\n"));
    let needs = run(Command::new("readelf").arg("--dynamic").arg(plugin));
    assert_eq!(needs.contains("[libpinlane.so.0]"), linkage == Linkage::Shared, "{needs}");
    let exports = run(Command::new("nm").args(["--dynamic", "--defined-only"]).arg(plugin));
    assert!(
        exports.lines().map(|line| line.rsplit(' ').next()).eq([Some("plugin_run")]),
        "{exports}"
    );
}

#[test]
fn a_static_plugin_exports_none_of_our_symbols_and_survives_being_unloaded() {
    let plugin = PREFIX.join("plugin.so");
    let flags = pkg_config(&PREFIX.join("lib"), &["--static", "--cflags", "--libs", "pinlane"]);
    let mut link = cc(&plugin, "tests/c/plugin.c");
    link.args(["-shared", "-fPIC", "-l:libpinlane.a"]);
    run(link
        .arg("-Wl,--exclude-libs,libpinlane.a,--gc-sections,--as-needed")
        .args(flags.split(' ')));
    check_plugin(&plugin, Linkage::Static);
}

#[test]
fn cmake_finds_both_libraries_in_an_installation_that_has_moved() {
    let (stage, build) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
    let mut install = installer();
    install.env("DESTDIR", stage.path()).args(["--prefix", "/opt/a b", "--from"]);
    run(install.arg(PREFIX.join("lib")));
    let mut configure = Command::new("cmake");
    configure.arg("-S").arg(Path::new(CRATE).join("tests/c")).arg("-B").arg(build.path());
    configure.arg(format!("-DCMAKE_PREFIX_PATH={}/opt/a b", stage.path().display()));
    run(configure.arg(format!("-DVERSION={VERSION}")));
    run(Command::new("cmake").arg("--build").arg(build.path()));
    check_plugin(&build.path().join("libshared.so"), Linkage::Shared);
    check_plugin(&build.path().join("libstatic.so"), Linkage::Static);
}

#[test]
fn with_red_zones_the_sanitizer_sees_misuse_from_c() {
    let zoned = PREFIX.join("red-zones");
    run(installer().args(["--profile", "dev", "--red-zones", "--prefix"]).arg(&zoned));
    let sources = ["tests/c/misuse.c", "-fsanitize=address"];
    let program = Program::build(C, &sources, Linkage::Shared, &["pinlane"]);
    let commit = |fault: &str, prefix: &Path| {
        let mut command = program.command();
        command.env("LD_LIBRARY_PATH", prefix.join("lib")).env("ASAN_OPTIONS", "symbolize=0");
        let output = command.arg(fault).output().unwrap();
        (output.status.success(), String::from_utf8_lossy(&output.stderr).into_owned())
    };
    assert_eq!(commit("none", &zoned), (true, String::new()));
    for fault in ["overrun", "after-put", "after-inline-put"] {
        let (has_passed, report) = commit(fault, &zoned);
        assert!(!has_passed && report.contains("use-after-poison"), "{fault}: {report}");
        assert!(commit(fault, &PREFIX).0, "{fault} is seen without red zones");
    }
}
