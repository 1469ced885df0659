//! `c/pool`: `pool/1-thread` from C, through the installed header and the shared library.

use std::env;
use std::path::Path;
use std::process::Command;
use std::sync::LazyLock;

use libloading::Library;

use super::pool::Mimalloc;
use crate::harness::{OURS, Suite};
use crate::workloads::c_loops::{self, PoolPeer};
use crate::workloads::entries::{self, Shape};

/// The loops with the header's inline functions, and with calls into the library.
static LOOPS: LazyLock<[&PoolPeer; 2]> = LazyLock::new(|| {
    let prefix = tempfile::tempdir().expect("a temporary directory");
    let profile = if cfg!(debug_assertions) { "dev" } else { "release" };
    let mut install = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/install-c"));
    install
        .env("CARGO", env::var_os("CARGO").unwrap_or(env!("CARGO").into()))
        .env_remove("DESTDIR");
    succeed(install.args(["--profile", profile, "--prefix"]).arg(prefix.path()));
    ["INLINE", "CALLS"].map(|variant| compile_and_load(prefix.path(), variant))
});

pub(super) fn run(suite: &mut Suite<'_>) {
    let shape = Shape::Cycle { threads: 1 };
    suite.case("c/pool", |case| {
        c_loops::enter(case, OURS, LOOPS[0], shape);
        c_loops::enter(case, "pinlane-calls", LOOPS[1], shape);
        case.enter("mimalloc", |contender| entries::start(contender, shape, || Mimalloc));
    });
}

/// Builds the loops as a plugin would be built.
fn compile_and_load(prefix: &Path, variant: &str) -> &'static PoolPeer {
    let (plugin, libdir) = (prefix.join(format!("{variant}.so")), prefix.join("lib"));
    let mut cc = Command::new("cc");
    cc.args(["-O3", "-DNDEBUG", "-shared", "-fPIC", "-D", variant, "-o"]).arg(&plugin);
    cc.arg(concat!(env!("CARGO_MANIFEST_DIR"), "/c/pinlane.c"))
        .arg("-I")
        .arg(prefix.join("include"));
    succeed(
        cc.arg("-L")
            .arg(&libdir)
            .args(["-lpinlane", "-Xlinker", "-rpath", "-Xlinker"])
            .arg(&libdir),
    );
    // SAFETY: we have just built it from `c/pinlane.c`, which defines this constant, and it is
    // never unloaded.
    unsafe {
        let library = Box::leak(Box::new(Library::new(plugin).expect("it has just been built")));
        &**library.get::<*const PoolPeer>(b"peer_pinlane").expect("it has the loops")
    }
}

fn succeed(command: &mut Command) {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
}
