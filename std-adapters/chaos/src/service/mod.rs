//! A round in which clients join, leave, stop, die and restart around one server.
//!
//! The server takes every request with a receive from anyone. The first client is never harmed, and none of
//! its calls may fail. No message may reach the wrong life of a client, come twice, or be damaged.

mod call;
mod client;
mod server;

use std::os::unix::process::CommandExt;
use std::process::{Child, Stdio};
use std::sync::mpsc::{self, Receiver, TryRecvError};
use std::time::{Duration, Instant};
use std::{fmt, io, thread};

use anyhow::{Context, Result, bail, ensure};
use fastrand::Rng;
use nix::sys::prctl;
use nix::sys::signal::{self, Signal};
use nix::sys::signalfd::SignalFd;
use nix::unistd::Pid;
use pinlane::domain::{Libfabric, LibfabricOptions, ProviderBehaviour, ProviderFault};
use serde::{Deserialize, Serialize};

use crate::children::{self, Crash, PATIENCE};
use crate::plan::{CRITICAL_SECTIONS, LONG_SEND_BLOCKS, Plan};
use crate::protocol::{self, Log, Milestone, Report};
use crate::rank::{crash, report};

const CLIENTS: usize = 3;
const FAULTS: usize = 5;
const NAP: Duration = Duration::from_micros(50);

#[derive(Debug, Serialize, Deserialize)]
enum Order {
    /// Be a client of the server with this address.
    Visit(Vec<u8>),
    /// Reach the onset, and make no call into libfabric until the next order.
    Hold,
    GoOn,
    /// Say how many messages you checked, and exit.
    Finish,
}

/// What every process of a round works out from its seed.
pub(crate) struct Setting {
    seed: u64,
    provider: &'static str,
    faults: Vec<&'static ProviderFault>,
}

impl Setting {
    pub(crate) fn new(seed: u64, version: (u16, u16)) -> Self {
        let provider = Plan::provider(seed);
        Self { seed, provider, faults: ProviderBehaviour::of(provider, version).faults().collect() }
    }

    fn is_harmed_between_polls(&self) -> bool {
        self.faults.iter().any(|fault| CRITICAL_SECTIONS.contains(&fault.name()))
    }

    /// Whether a client that may be harmed must be sent only short messages.
    fn spares_long_replies(&self) -> bool {
        self.faults.iter().any(|fault| fault.name() == LONG_SEND_BLOCKS)
    }

    fn options(&self) -> LibfabricOptions {
        LibfabricOptions::new().provider(self.provider).interface("lo")
    }
}

/// Plays the server, which is part 0, or one life of a client.
pub(crate) fn play(setting: &Setting, part: u64) -> Result<()> {
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    crash::report_crashes()?;
    let (sender, orders) = mpsc::channel();
    protocol::listen(io::stdin(), move |order| _ = order.map(|order| sender.send(order)));
    let checked = match part {
        0 => server::run(setting, &orders),
        _ => client::run(setting, part, &orders),
    };
    match checked {
        Ok(checked) => Ok(report(&Report::Log(Log::Accessed { checked }))?),
        Err(error) => Ok(report(&Report::Failed(format!("{error:#}")))?),
    }
}

/// Obeys any order that has come, and says whether it was to finish.
fn is_told_to_finish(orders: &Receiver<Order>) -> Result<bool> {
    match orders.try_recv() {
        Ok(Order::Finish) => return Ok(true),
        Ok(Order::Hold) => {
            report(&Report::Reached(Milestone::Onset))?;
            orders.recv()?;
        }
        Ok(order) => bail!("{order:?} is out of turn"),
        Err(TryRecvError::Empty) => {}
        Err(TryRecvError::Disconnected) => bail!("the supervisor has gone"),
    }
    Ok(false)
}

/// Dropping it kills it, and removes its shared-memory files.
struct Process {
    part: u64,
    child: Child,
    reports: Receiver<Option<Report>>,
}

impl Process {
    fn start(setting: &Setting, library: &str, part: u64) -> Result<Self> {
        let mut child = children::command(library)?
            .args(["service", &setting.seed.to_string(), &part.to_string()])
            .envs(setting.faults.iter().filter_map(|fault| fault.avoided_by()))
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .process_group(0)
            .spawn()?;
        let (output, (sender, reports)) = (child.stdout.take(), mpsc::channel());
        protocol::listen(output.expect("it is piped"), move |report| _ = sender.send(report));
        Ok(Self { part, child, reports })
    }

    fn tell(&mut self, order: &Order) {
        // That it has died shows when its output ends.
        let _ = protocol::write(self.child.stdin.as_mut().expect("it is piped"), order);
    }

    fn signal(&self, signal: Signal) -> Result<()> {
        // Its id is still ours, because it has not been waited for.
        Ok(signal::kill(Pid::from_raw(self.child.id().try_into()?), signal)?)
    }

    /// The next report, if one comes in time. One of a failure is an error.
    fn hear(&mut self, timeout: Duration) -> Result<Option<Report>> {
        match self.reports.recv_timeout(timeout) {
            Ok(Some(Report::Failed(text))) => bail!("{self}: {text}"),
            Ok(Some(Report::Crashed(stack))) => {
                Err(anyhow::Error::msg(Crash { stack }).context(self.to_string()))
            }
            Ok(None) => bail!("{self} ended with {}", self.child.wait()?),
            heard => Ok(heard.ok().flatten()),
        }
    }

    /// Waits for a report that `pick` takes. A failure of the `server` is the likelier cause of any.
    fn await_report<T>(
        &mut self,
        (mut server, interrupts): (Option<&mut Self>, &SignalFd),
        pick: impl Fn(Report) -> Option<T>,
    ) -> Result<T> {
        let began = Instant::now();
        while began.elapsed() < PATIENCE {
            ensure!(interrupts.read_signal()?.is_none(), "interrupted");
            let heard = self.hear(Duration::from_millis(50));
            let grace = Duration::from_millis(if heard.is_err() { 500 } else { 0 });
            server.as_mut().map(|server| server.hear(grace)).transpose()?;
            if let Some(picked) = heard?.and_then(&pick) {
                return Ok(picked);
            }
        }
        bail!("{self} said nothing of use for {PATIENCE:?}")
    }
}

impl fmt::Display for Process {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.part == 0 { write!(f, "the server") } else { write!(f, "life {}", self.part) }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        if let Err(error) =
            self.child.wait().and_then(|_| Libfabric::remove_files_of(self.child.id()))
        {
            eprintln!("chaos: cannot clean up after {self}: {error}");
        }
    }
}

/// Runs one round, and counts the messages that the server checked.
pub(crate) fn round(setting: &Setting, library: &str, interrupts: &SignalFd) -> Result<u32> {
    let mut rng = Rng::with_seed(setting.seed);
    let mut server = Process::start(setting, library, 0)?;
    let card = |report| if let Report::Card(card) = report { Some(card.address) } else { None };
    let visit = Order::Visit(server.await_report((None, interrupts), card)?);
    let mut lives = 1..;
    let mut start = || {
        let mut client = Process::start(setting, library, lives.next().context("too many lives")?)?;
        client.tell(&visit);
        anyhow::Ok(client)
    };
    let mut clients = (0..CLIENTS).map(|_| start()).collect::<Result<Vec<_>>>()?;
    let reached =
        |goal| move |report| matches!(report, Report::Reached(it) if it == goal).then_some(());
    for client in &mut clients {
        client.await_report((Some(&mut server), interrupts), reached(Milestone::Connected))?;
    }

    // Their files stay until the server has gone, as they do until a launcher cleans up.
    let mut killed = Vec::new();
    for _ in 0..FAULTS {
        thread::sleep(Duration::from_millis(rng.u64(..150)));
        let (steady, others) = clients.split_first_mut().expect("there are clients");
        let victim = &mut others[rng.usize(..CLIENTS - 1)];
        if setting.is_harmed_between_polls() {
            victim.tell(&Order::Hold);
            victim.await_report((Some(&mut server), interrupts), reached(Milestone::Onset))?;
        }
        let (is_stopped, is_killed) = [(true, false), (false, true), (true, true)][rng.usize(..3)];
        if is_stopped {
            victim.signal(Signal::SIGSTOP)?;
            while steady.hear(Duration::ZERO)?.is_some() {}
            let served = |report| matches!(report, Report::Busy).then_some(());
            let waited = steady.await_report((Some(&mut server), interrupts), served);
            waited.with_context(|| format!("while {victim} was stopped"))?;
        }
        if is_killed {
            while victim.hear(Duration::ZERO)?.is_some() {}
            victim.signal(Signal::SIGKILL)?;
            killed.push(std::mem::replace(victim, start()?));
        } else {
            victim.signal(Signal::SIGCONT)?;
            if setting.is_harmed_between_polls() {
                victim.tell(&Order::GoOn);
            }
        }
    }

    let count = |report| match report {
        Report::Log(Log::Accessed { checked }) => Some(checked),
        _ => None,
    };
    for client in &mut clients {
        client.tell(&Order::Finish);
        client.await_report((Some(&mut server), interrupts), count)?;
    }
    server.tell(&Order::Finish);
    server.await_report((None, interrupts), count)
}
