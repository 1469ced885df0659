//! Running the programs that time themselves: the `pinlane` binary, and its peers.

use std::io::{self, BufRead, BufReader, Error, Read, Write};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, thread};

use serde_json::Value;

use crate::harness::Options;

const DEADLINE: Duration = Duration::from_secs(60);

/// The `pinlane` binary, which is built on first use unless the command line names one.
pub(super) struct Binary(Option<PathBuf>);

impl Binary {
    pub(super) fn new(options: &Options) -> Self {
        Self(options.binary.clone())
    }

    /// Runs an op between two processes that poll without a thread. Gives the nanoseconds per iteration.
    pub(super) fn time(
        &mut self,
        op: &str,
        provider: &str,
        bytes: u32,
        iters: u32,
        flags: &[&str],
    ) -> io::Result<f64> {
        let mut command = Command::new(match &self.0 {
            Some(path) => path,
            None => self.0.insert(build_binary()?),
        });
        command.args(["run", "--op", op, "--progress", "inline", "--json"]).args(flags);
        command.args(["--transport", "libfabric", "--provider", provider]);
        command.args(["--size", &bytes.to_string(), "--iters", &iters.to_string()]);
        let output = Process::start(&mut command, "build pinlane-cli")?.finish()?;
        let report: Value = serde_json::from_str(&output)?;
        let usec = report["usec_per_iter"].as_f64().filter(|_| report["verified"] == true);
        Ok(1e3 * usec.ok_or_else(|| Error::other(format!("pinlane did not verify: {output}")))?)
    }
}

fn build_binary() -> io::Result<PathBuf> {
    let output = Command::new(env::var_os("CARGO").unwrap_or(env!("CARGO").into()))
        .args(["build", "--release", "-p", "pinlane-cli", "--message-format=json"])
        .current_dir(env!("CARGO_MANIFEST_DIR"))
        .stderr(Stdio::inherit())
        .output()?;
    let executable = |line| {
        let message: Value = serde_json::from_str(line).ok()?;
        Some(message["executable"].as_str()?.into())
    };
    let binary = String::from_utf8_lossy(&output.stdout).lines().rev().find_map(executable);
    binary.ok_or_else(|| Error::other("cargo could not build pinlane-cli; give --binary PATH"))
}

/// A child that prints little, and is killed if it is dropped while running.
pub(super) struct Process {
    name: String,
    pub(super) child: Child,
}

impl Process {
    pub(super) fn start(command: &mut Command, cure: &str) -> io::Result<Self> {
        let name = command.get_program().display().to_string();
        match command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn() {
            Ok(child) => Ok(Self { name, child }),
            Err(error) => Err(Error::other(format!("cannot start {name}: {error}; {cure}"))),
        }
    }

    /// Waits until `ready` or until the child exits, looking seldom enough not to disturb it.
    pub(super) fn wait_until(&mut self, ready: impl Fn() -> bool) -> io::Result<()> {
        let start = Instant::now();
        while !ready() && self.child.try_wait()?.is_none() {
            if start.elapsed() > DEADLINE {
                return Err(Error::other(format!("{} is stuck after {DEADLINE:?}", self.name)));
            }
            thread::sleep(Duration::from_millis(20));
        }
        Ok(())
    }

    /// Writes an empty line, and reads one line. The child must have a deadline of its own.
    pub(super) fn ask(&mut self) -> io::Result<String> {
        let mut answer = String::new();
        if self.child.stdin.as_mut().expect("it was piped").write_all(b"\n").is_ok() {
            BufReader::new(self.child.stdout.as_mut().expect("it was piped"))
                .read_line(&mut answer)?;
        }
        if answer.is_empty() {
            return Err(Error::other(format!("{} ended with {}", self.name, self.child.wait()?)));
        }
        Ok(answer)
    }

    pub(super) fn finish(mut self) -> io::Result<String> {
        self.wait_until(|| false)?;
        let status = self.child.wait()?;
        if !status.success() {
            return Err(Error::other(format!("{} failed with {status}", self.name)));
        }
        let mut output = String::new();
        self.child.stdout.take().expect("it was piped").read_to_string(&mut output)?;
        Ok(output)
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}
