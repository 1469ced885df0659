//! Ranks as child processes, on libfabric. Each runs [`child`](super::child), with a socket to this
//! launcher as its standard input.

use std::io::BufReader;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::mpsc::{self, Sender};
use std::{env, thread};

use anyhow::{Context, Result};
use nix::sys::signal::Signal;
use pinlane::Rank;

use super::lines;
use crate::control::{Status, Verdict, Watch, all_ranks};
use crate::fabric::{self, Fabric};
use crate::settings::Settings;
use crate::signals::Signals;

enum Event {
    Status(Rank, Status),
    Gone(Rank),
}

/// Runs the job. However it ends, every child is gone, with its files, when this returns.
pub(crate) fn run(settings: &Settings, fabric: &Fabric, signals: &Signals) -> Result<Verdict> {
    let (sender, events) = mpsc::channel();
    let mut ranks = Ranks(Vec::new());
    for rank in all_ranks(settings.ranks) {
        ranks
            .start(rank, settings, fabric, sender.clone())
            .with_context(|| format!("cannot start rank {rank}"))?;
    }

    let mut watch = Watch::new(settings);
    loop {
        let mut death = None;
        let first = events.recv_timeout(settings.heartbeat()).ok();
        for event in first.into_iter().chain(events.try_iter()) {
            match event {
                Event::Status(rank, status) => watch.hear(rank, status),
                Event::Gone(rank) if watch.has_ended(rank) => {}
                Event::Gone(rank) => death = death.or(Some(rank)),
            }
        }
        if let Some(gathered) = watch.gather() {
            for process in &ranks.0 {
                // A rank that cannot be told is dead or stopped, and will be found out as such.
                let _ = lines::send(&process.socket, &gathered);
            }
        }
        // Ctrl-C reaches the children too, so a signal here explains a death there.
        let verdict = (signals.take().map(Verdict::Interrupted))
            .or_else(|| death.map(|rank| Verdict::Failed(ranks.0[rank.index()].obituary(rank))))
            .or_else(|| watch.judge());
        if let Some(verdict) = verdict {
            return Ok(verdict);
        }
    }
}

struct Ranks(Vec<Process>);

struct Process {
    child: Child,
    socket: Arc<UnixStream>,
}

impl Ranks {
    fn start(
        &mut self,
        rank: Rank,
        settings: &Settings,
        fabric: &Fabric,
        events: Sender<Event>,
    ) -> Result<()> {
        let (socket, theirs) = UnixStream::pair()?;
        socket.set_write_timeout(Some(settings.timeout))?;
        lines::send(&socket, &(settings, fabric))?;
        let child = Command::new(env::current_exe()?)
            .args(["rank", &rank.to_string()])
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .spawn()?;
        let socket = Arc::new(socket);
        self.0.push(Process { child, socket: socket.clone() });

        thread::Builder::new().name(format!("hear rank {rank}")).spawn(move || {
            // Nobody listens once the job is over, and then the socket closes too.
            let mut socket = BufReader::new(&*socket);
            while let Some(status) = lines::receive(&mut socket) {
                let _ = events.send(Event::Status(rank, status));
            }
            let _ = events.send(Event::Gone(rank));
        })?;
        Ok(())
    }
}

impl Drop for Ranks {
    fn drop(&mut self) {
        // SIGKILL also ends a rank that is stopped or stuck. All are killed before any is awaited,
        // so that none has time to notice.
        for process in &mut self.0 {
            let _ = process.child.kill();
        }
        for process in &mut self.0 {
            let _ = process.child.wait();
            fabric::remove_files_of(process.child.id());
        }
    }
}

impl Process {
    /// Says how a rank whose socket has closed came to its end.
    fn obituary(&mut self, rank: Rank) -> String {
        // A process that is already exiting keeps its status; any other must not hold up the wait.
        let _ = self.child.kill();
        let status = self.child.wait().ok();
        let signal = status.and_then(|status| Signal::try_from(status.signal()?).ok());
        let how = match (signal, status.and_then(|status| status.code())) {
            (Some(signal), _) => format!("was killed by {signal}"),
            (None, Some(code)) => format!("exited early with status {code}"),
            (None, None) => "was killed".to_owned(),
        };
        format!("rank {rank} (process {}) {how}", self.child.id())
    }
}
