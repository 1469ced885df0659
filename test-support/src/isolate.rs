use std::ffi::OsString;
use std::path::PathBuf;
use std::process::Command;
use std::{env, thread};

/// Set in a child, to its round.
const ROUND: &str = "PINLANE_ISOLATED_ROUND";
const FINISHED: &str = "the isolated body finished, and wants another round:";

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
    let mut prepare = Some(prepare);
    isolated_rounds(
        |command, _| prepare.take().expect("there is one round")(command),
        |_| {
            body();
            false
        },
    );
}

/// As [`isolated`], with a new process for each round from 0, until `body` returns `false`.
pub fn isolated_rounds(
    mut prepare: impl FnMut(&mut Command, usize),
    body: impl FnOnce(usize) -> bool,
) {
    if let Ok(round) = env::var(ROUND) {
        println!("{FINISHED} {}", body(round.parse().expect("the parent wrote a number")));
        return;
    }

    let thread = thread::current();
    let test = thread.name().expect("the harness names each thread after its test");
    for round in 0.. {
        let mut command = Command::new(env::current_exe().expect("a test knows its own path"));
        // With more threads, the harness allocates beside a slow test, to say that it is slow.
        command.args([test, "--exact", "--nocapture", "--test-threads=1"]);
        command.env(ROUND, round.to_string());
        prepare(&mut command, round);
        let output = command.output().expect("the test binary can be started again");
        let stdout = String::from_utf8_lossy(&output.stdout);
        let stderr = String::from_utf8_lossy(&output.stderr);
        let finished = output.status.success() && stdout.contains(FINISHED);
        assert!(finished, "{test}, round {round}: {}\n{stdout}\n{stderr}", output.status);
        if stdout.contains(&format!("{FINISHED} false")) {
            break;
        }
    }
}
