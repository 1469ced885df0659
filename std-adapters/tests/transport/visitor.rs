//! An open endpoint in a process that the test can stop, kill and start again.

use std::io::{BufRead, BufReader, Lines};
use std::process::{self, Child, ChildStdout, Command, Stdio};
use std::{env, io, thread};

use pinlane::domain::Libfabric;
use rustix::process::{Pid, Signal, WaitOptions, kill_process, waitpid};

use crate::victim::{read_bytes, write_bytes};

const IS_VISITOR: &str = "PINLANE_TEST_VISITOR";

pub(crate) struct Visitor {
    child: Child,
    from: Lines<BufReader<ChildStdout>>,
}

/// The visitor's line to the test.
pub(crate) struct Host(Lines<io::StdinLock<'static>>);

impl Host {
    pub(crate) fn tell(&mut self, bytes: &[u8]) {
        write_bytes(&mut io::stdout(), bytes);
    }

    pub(crate) fn hear(&mut self) -> Vec<u8> {
        read_bytes(&mut self.0)
    }
}

/// Call it first in a test: a visitor runs the same test up to here, and then runs `part`.
pub(crate) fn if_visitor(part: impl FnOnce(&mut Host)) {
    if env::var_os(IS_VISITOR).is_some() {
        part(&mut Host(io::stdin().lines()));
        process::exit(0)
    }
}

impl Visitor {
    pub(crate) fn start(variables: &[(&str, String)]) -> Self {
        let mut child = Command::new(env::current_exe().unwrap())
            .args([thread::current().name().unwrap(), "--exact", "--nocapture"])
            .env(IS_VISITOR, "1")
            .envs(variables.iter().cloned())
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        Self { from: BufReader::new(child.stdout.take().unwrap()).lines(), child }
    }

    pub(crate) fn tell(&mut self, bytes: &[u8]) {
        write_bytes(self.child.stdin.as_mut().unwrap(), bytes);
    }

    pub(crate) fn hear(&mut self) -> Vec<u8> {
        read_bytes(&mut self.from)
    }

    pub(crate) fn stop(&self) {
        kill_process(Pid::from_child(&self.child), Signal::STOP).unwrap();
        waitpid(Some(Pid::from_child(&self.child)), WaitOptions::UNTRACED).unwrap();
    }

    pub(crate) fn resume(&self) {
        kill_process(Pid::from_child(&self.child), Signal::CONT).unwrap();
    }

    /// Waits for it to finish its part.
    pub(crate) fn finish(mut self) {
        assert!(self.child.wait().unwrap().success());
    }
}

/// Kills it.
impl Drop for Visitor {
    fn drop(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
        Libfabric::remove_files_of(self.child.id()).unwrap();
    }
}
