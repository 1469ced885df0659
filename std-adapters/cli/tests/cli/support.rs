//! Starting the binary, watching its processes, and reading what it printed.

use std::fs::{self, File};
use std::io::{Read, Seek};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::prctl;
use nix::sys::signal::{self, Signal};
use nix::unistd::Pid;
use serde_json::Value;

pub(crate) const BINARY: &str = env!("CARGO_BIN_EXE_pinlane");

/// Flags for a job that runs until something ends it.
pub(crate) const ENDLESS: &str = "--size 64k --iters 1000000000";

/// Only a hang should reach this, however loaded the machine.
const DEADLINE: Duration = Duration::from_secs(120);
const GRACE: Duration = Duration::from_secs(3);
const GLANCE: Duration = Duration::from_millis(5);

/// The binary with these space-separated arguments.
pub(crate) fn pinlane(args: &str) -> Command {
    let mut command = program(BINARY);
    command.args(args.split_whitespace());
    command
}

/// A program that sees no launcher that the tests themselves may be running under.
pub(crate) fn program(name: &str) -> Command {
    let mut command = Command::new(name);
    for variable in ["RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"] {
        command.env_remove(variable);
    }
    // An endless job must not outlive a test run that is itself killed.
    // SAFETY: the hook makes one system call, which is safe between `fork` and `exec`.
    unsafe { command.pre_exec(|| Ok(prctl::set_pdeathsig(Signal::SIGTERM)?)) };
    command
}

pub(crate) fn run(args: &str) -> Ended {
    Job::start(&mut pinlane(args)).wait()
}

pub(crate) fn run_without_libfabric(args: &str) -> Ended {
    Job::start(pinlane(args).env("PINLANE_LIBFABRIC", "/nonexistent/libfabric.so.1")).wait()
}

#[track_caller]
pub(crate) fn wait_for<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(start.elapsed() < DEADLINE, "gave up waiting for {what}");
        thread::sleep(GLANCE);
    }
}

/// A running command, in a process group of its own that is ended if the test fails.
pub(crate) struct Job {
    child: Child,
    command: String,
    stdout: File,
    stderr: File,
}

impl Job {
    pub(crate) fn start(command: &mut Command) -> Self {
        let stdout = tempfile::tempfile().unwrap();
        let stderr = tempfile::tempfile().unwrap();
        command.stdout(stdout.try_clone().unwrap()).stderr(stderr.try_clone().unwrap());
        let started = command.stdin(Stdio::null()).process_group(0).spawn();
        let command = format!("{command:?}");
        let child = started.unwrap_or_else(|error| panic!("cannot start {command}: {error}"));
        Self { child, command, stdout, stderr }
    }

    pub(crate) fn process(&self) -> Process {
        Process(self.child.id() as i32)
    }

    /// Signals the whole group, as a terminal does.
    pub(crate) fn signal_all(&self, signal: Signal) {
        signal::killpg(Pid::from_raw(self.process().0), signal).unwrap();
    }

    /// The launcher's children in rank order, once all have been started.
    pub(crate) fn ranks(&self, count: usize) -> Vec<Process> {
        let find = |rank| {
            let name = format!("\0rank\0{rank}\0");
            self.process()
                .children()
                .into_iter()
                .find(|child| child.read("cmdline").ends_with(&name))
        };
        wait_for("the ranks to start", || (0..count).map(find).collect())
    }

    pub(crate) fn kill(self) {
        self.signal_all(Signal::SIGKILL);
        self.wait();
    }

    pub(crate) fn wait(mut self) -> Ended {
        let status = wait_for(&self.command, || self.child.try_wait().unwrap());
        let [stdout, stderr] = [&mut self.stdout, &mut self.stderr].map(|file| {
            let mut text = String::new();
            file.rewind().and_then(|()| file.read_to_string(&mut text)).unwrap();
            text
        });
        Ended { command: self.command.clone(), status, stdout, stderr }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        // The gentler signals let it clean up. Until the child is reaped, its id is nobody else's.
        for signal in [Signal::SIGTERM, Signal::SIGCONT, Signal::SIGKILL] {
            let start = Instant::now();
            if let Ok(None) = self.child.try_wait() {
                self.signal_all(signal);
            }
            while start.elapsed() < GRACE && matches!(self.child.try_wait(), Ok(None)) {
                thread::sleep(GLANCE);
            }
        }
    }
}

#[derive(Debug)]
pub(crate) struct Ended {
    pub command: String,
    pub status: ExitStatus,
    pub stdout: String,
    pub stderr: String,
}

impl Ended {
    /// What a success printed, which includes nothing on standard error.
    #[track_caller]
    pub(crate) fn text(&self) -> &str {
        assert!(self.status.success() && self.stderr.is_empty(), "{self:#?}");
        &self.stdout
    }

    /// The one JSON object that a success printed.
    #[track_caller]
    pub(crate) fn json(&self) -> Value {
        serde_json::from_str(self.text()).unwrap_or_else(|error| panic!("{error}: {self:#?}"))
    }

    /// Checks that the command failed with one line on standard error, which holds `expected`.
    #[track_caller]
    pub(crate) fn assert_message(&self, expected: &str) {
        assert!(!self.status.success() && self.stdout.is_empty(), "{self:#?}");
        assert_eq!(self.stderr.lines().count(), 1, "{self:#?}");
        assert!(self.stderr.starts_with("pinlane: "), "{self:#?}");
        assert!(self.stderr.contains(expected), "no {expected:?} in {self:#?}");
    }

    #[track_caller]
    pub(crate) fn assert_failure(&self, expected: &str) {
        self.assert_message(expected);
        assert_eq!(self.status.code(), Some(1), "{self:#?}");
    }

    #[track_caller]
    pub(crate) fn assert_bad_usage(&self, expected: &str) {
        assert!(self.status.code() == Some(2) && self.stdout.is_empty(), "{self:#?}");
        assert!(self.stderr.contains(expected), "no {expected:?} in {self:#?}");
    }
}

/// A process that a test started, directly or not.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Process(pub i32);

impl Process {
    pub(crate) fn signal(self, signal: Signal) {
        signal::kill(Pid::from_raw(self.0), signal).unwrap();
    }

    /// One of its files in `/proc`, or nothing if it has gone.
    pub(crate) fn read(self, file: &str) -> String {
        let bytes = fs::read(format!("/proc/{}/{file}", self.0)).unwrap_or_default();
        String::from_utf8_lossy(&bytes).into_owned()
    }

    pub(crate) fn children(self) -> Vec<Process> {
        let all = fs::read_dir("/proc").unwrap().flatten();
        let all = all.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).map(Process);
        all.filter(|process| process.stat(1) == Some(self.0.to_string())).collect()
    }

    /// A zombie counts as gone: an orphan's is for the system to reap.
    pub(crate) fn is_gone(self) -> bool {
        self.stat(0).is_none_or(|state| state == "Z")
    }

    pub(crate) fn is_stopped(self) -> bool {
        self.stat(0).is_some_and(|state| state == "T")
    }

    /// Waits until it has used far more processor time than starting up takes.
    pub(crate) fn wait_until_busy(self) {
        const TICKS: u64 = 40;
        let ticks = |field| self.stat(field).and_then(|ticks| ticks.parse().ok()).unwrap_or(0u64);
        wait_for("a rank to get busy", || {
            assert!(!self.is_gone(), "{self:?} ended too soon");
            (ticks(11) + ticks(12) >= TICKS).then_some(())
        });
    }

    /// The files in `/dev/shm` that have its id in their name.
    pub(crate) fn shm_files(self) -> Vec<String> {
        let id = self.0.to_string();
        let names = fs::read_dir("/dev/shm").unwrap().flatten();
        let names = names.map(|entry| entry.file_name().to_string_lossy().into_owned());
        names.filter(|name| name.split(|c: char| !c.is_ascii_digit()).any(|n| n == id)).collect()
    }

    /// A field of its `stat`, counting from the state, which follows the name.
    fn stat(self, field: usize) -> Option<String> {
        Some(self.read("stat").rsplit_once(") ")?.1.split(' ').nth(field)?.to_owned())
    }
}

#[track_caller]
pub(crate) fn assert_nothing_left(processes: &[Process]) {
    for process in processes {
        assert!(process.is_gone(), "{process:?} is still there");
        assert_eq!(process.shm_files(), [""; 0]);
    }
}
