//! One installation for all the tests, and programs built against it.

use std::ffi::OsStr;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

pub(crate) const CRATE: &str = env!("CARGO_MANIFEST_DIR");

/// Cargo builds no C library for a test, so the install command does, unoptimised.
pub(crate) static PREFIX: LazyLock<PathBuf> = LazyLock::new(|| {
    let prefix = Path::new(env!("CARGO_TARGET_TMPDIR")).join("capi-prefix");
    if prefix.exists() {
        fs::remove_dir_all(&prefix).unwrap();
    }
    run(installer().args(["--profile", "dev", "--prefix"]).arg(&prefix));
    prefix
});

pub(crate) fn installer() -> Command {
    let mut command = Command::new(Path::new(CRATE).join("../../scripts/install-c"));
    command.env_remove("DESTDIR");
    command
}

/// The output of a command that must succeed.
pub(crate) fn run(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{command:?}: {}\n{errors}", output.status);
    String::from_utf8(output.stdout).unwrap()
}

pub(crate) fn pkg_config(libdir: &Path, questions: &[&str]) -> String {
    let mut command = Command::new("pkg-config");
    run(command.env("PKG_CONFIG_PATH", libdir.join("pkgconfig")).args(questions)).trim().to_owned()
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Linkage {
    Shared,
    Static,
}

pub(crate) struct Program(PathBuf);

impl Program {
    /// Compiles `sources` as the manual says to. `compiler` is a command and its standard.
    pub(crate) fn build(
        compiler: [&str; 2],
        sources: &[&str],
        linkage: Linkage,
        packages: &[&str],
    ) -> Self {
        let name = Path::new(sources[0]).file_stem().unwrap().display();
        let (path, libdir) = (PREFIX.join(format!("{name}-{linkage:?}")), PREFIX.join("lib"));
        let mut command = Command::new(compiler[0]);
        command.current_dir(CRATE).args([compiler[1], "-Wall", "-Wextra", "-Werror", "-pedantic"]);
        command.args(["-g", "-pthread", "-o"]).arg(&path).args(sources);
        let mut questions = [&["--cflags", "--libs"], packages].concat();
        if linkage == Linkage::Static {
            command.args(["-l:libpinlane.a", "-Wl,--as-needed"]);
            questions.push("--static");
        }
        run(command.args(pkg_config(&libdir, &questions).split_whitespace()));

        let needs = run(Command::new("readelf").arg("--dynamic").arg(&path));
        assert_eq!(needs.contains("[libpinlane.so.0]"), linkage == Linkage::Shared, "{needs}");
        Self(path)
    }

    pub(crate) fn command(&self) -> Command {
        limited(&self.0)
    }

    pub(crate) fn under_valgrind(&self) -> Command {
        let mut command = limited("valgrind");
        command.args(["-q", "--error-exitcode=99", "--leak-check=full", "--fair-sched=yes"]);
        command.arg(&self.0);
        command
    }
}

/// A program that finds the installed library, and cannot hang the tests.
pub(crate) fn limited(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new("timeout");
    command.arg("300").arg(program).env("LD_LIBRARY_PATH", PREFIX.join("lib"));
    command
}
