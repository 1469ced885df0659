use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;
use std::{env, thread};

const CHILD: &str = "PINLANE_ISOLATED_TEST";

/// A value for `LD_LIBRARY_PATH` that puts `directories` before the present ones.
pub fn library_path(directories: impl IntoIterator<Item = PathBuf>) -> OsString {
    let present = env::var_os("LD_LIBRARY_PATH");
    let all = directories.into_iter().chain(present.iter().flat_map(env::split_paths));
    env::join_paths(all).expect("no directory has a colon in its name")
}

/// Runs `body` in a new process of this test binary, which `prepare` sets up.
///
/// The loader reads its search path only at start-up, and limits and loaded libraries belong to
/// the whole process. Call this from the test's own thread, as the only thing that the test does:
/// the child runs the same test again.
///
/// # Panics
///
/// If the child does not finish `body` and exit cleanly.
pub fn isolated(prepare: impl FnOnce(&mut Command), body: impl FnOnce()) {
    const FINISHED: &str = "the isolated body finished";
    if env::var_os(CHILD).is_some() {
        body();
        println!("{FINISHED}");
        return;
    }

    let thread = thread::current();
    let test = thread.name().expect("the harness names each thread after its test");
    let mut command = Command::new(env::current_exe().expect("a test knows its own path"));
    command.args([test, "--exact", "--nocapture"]).env(CHILD, "1");
    prepare(&mut command);
    let output = command.output().expect("the test binary can be started again");
    let stdout = String::from_utf8_lossy(&output.stdout);
    let stderr = String::from_utf8_lossy(&output.stderr);
    let finished = output.status.success() && stdout.contains(FINISHED);
    assert!(finished, "{test} in its own process: {}\n{stdout}\n{stderr}", output.status);
}
