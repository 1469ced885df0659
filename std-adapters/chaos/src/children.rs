//! The processes of one round, as the supervisor sees them.

use std::fmt::{self, Write};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{self, Receiver};
use std::time::{Duration, Instant};
use std::{env, thread};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::{self, Signal};
use nix::sys::signalfd::SignalFd;
use nix::unistd::Pid;
use pinlane::Rank;
use pinlane::domain::{Libfabric, ProviderFault};

use crate::plan::Plan;
use crate::protocol::{self, Card, Log, Milestone, Order, Report};

/// How long every rank may go without ending a transfer or a step. Only a hang comes near it.
pub(crate) const PATIENCE: Duration = Duration::from_secs(30);
/// For a rank to say what it is waiting for.
const EXPLANATION_WITHIN: Duration = Duration::from_secs(3);
/// How often the supervisor looks for a signal of its own.
const TICK: Duration = Duration::from_millis(50);

/// This program, with `library` as its libfabric.
pub(crate) fn command(library: &str) -> Result<Command> {
    let mut command = Command::new(env::current_exe()?);
    command.env("PINLANE_LIBFABRIC", library);
    Ok(command)
}

/// A rank's segmentation fault.
#[derive(Debug)]
pub(crate) struct Crash {
    pub(crate) stack: String,
}

impl fmt::Display for Crash {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "it got SIGSEGV in\n{}", self.stack)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    Running,
    Stopped,
    Killed,
}

struct Member {
    process: Child,
    state: State,
    reached: Milestone,
    card: Option<Card>,
    explanation: Option<String>,
}

/// Dropping them kills what is left, and removes their shared-memory files.
pub(crate) struct Children<'a> {
    members: Vec<Member>,
    reports: Receiver<(Rank, Option<Report>)>,
    interrupts: &'a SignalFd,
    pub(crate) logs: Vec<Log>,
}

impl<'a> Children<'a> {
    pub(crate) fn spawn(plan: &Plan, library: &str, interrupts: &'a SignalFd) -> Result<Self> {
        let (sender, reports) = mpsc::channel();
        let mut children = Self { members: Vec::new(), reports, interrupts, logs: Vec::new() };
        for rank in plan.ranks() {
            let mut process = command(library)?
                .args(["rank", &plan.seed.to_string(), &rank.to_string()])
                .envs(plan.faults.iter().filter_map(ProviderFault::avoided_by))
                .stdin(Stdio::piped())
                .stdout(Stdio::piped())
                // Out of the terminal's reach, so that every signal that they get is ours.
                .process_group(0)
                .spawn()?;
            let (output, sender) = (process.stdout.take().expect("it is piped"), sender.clone());
            protocol::listen(output, move |report| _ = sender.send((rank, report)));
            let (state, reached) = (State::Running, Milestone::Spawned);
            children.members.push(Member {
                process,
                state,
                reached,
                card: None,
                explanation: None,
            });
        }
        Ok(children)
    }

    pub(crate) fn cards(&self) -> Vec<Card> {
        self.members.iter().filter_map(|member| member.card.clone()).collect()
    }

    pub(crate) fn tell(&mut self, order: &Order) {
        for input in self.members.iter_mut().filter_map(|member| member.process.stdin.as_mut()) {
            // That a rank has died shows when its output ends.
            let _ = protocol::write(input, order);
        }
    }

    pub(crate) fn signal(&mut self, rank: Rank, signal: Signal) -> Result<()> {
        let member = &mut self.members[rank.index()];
        ensure!(member.reached != Milestone::Exited, "rank {rank} has exited too soon");
        // Its id is still ours, because it has not been waited for.
        signal::kill(Pid::from_raw(member.process.id().try_into()?), signal)?;
        member.state = match signal {
            Signal::SIGSTOP => State::Stopped,
            Signal::SIGKILL => State::Killed,
            _ => State::Running,
        };
        Ok(())
    }

    /// Waits until every rank that is running has reached `milestone`.
    pub(crate) fn await_all(&mut self, milestone: Milestone) -> Result<()> {
        let is_there = |each: &Member| each.state != State::Running || each.reached >= milestone;
        self.await_until(milestone, |members| members.iter().all(is_there))
    }

    pub(crate) fn await_one(&mut self, rank: Rank, milestone: Milestone) -> Result<()> {
        self.await_until(milestone, |members| members[rank.index()].reached >= milestone)
    }

    fn await_until(&mut self, goal: Milestone, is_met: impl Fn(&[Member]) -> bool) -> Result<()> {
        if !self.listen(PATIENCE, is_met)? {
            bail!("nothing moved for {PATIENCE:?} on the way to {goal:?}{}", self.explain()?);
        }
        Ok(())
    }

    /// Takes reports until `is_met`, and says whether that came before `timeout` with no work.
    fn listen(&mut self, timeout: Duration, is_met: impl Fn(&[Member]) -> bool) -> Result<bool> {
        let mut last_work = Instant::now();
        while !is_met(&self.members) {
            ensure!(self.interrupts.read_signal()?.is_none(), "interrupted");
            if last_work.elapsed() > timeout {
                return Ok(false);
            }
            if let Ok((rank, report)) = self.reports.recv_timeout(TICK) {
                if matches!(report, Some(Report::Busy)) {
                    last_work = Instant::now();
                }
                self.hear(rank, report).with_context(|| format!("rank {rank}"))?;
            }
        }
        Ok(true)
    }

    fn hear(&mut self, rank: Rank, report: Option<Report>) -> Result<()> {
        let member = &mut self.members[rank.index()];
        match report {
            Some(Report::Card(card)) => member.card = Some(card),
            Some(Report::Reached(milestone)) => member.reached = member.reached.max(milestone),
            Some(Report::Busy) => {}
            Some(Report::Log(log)) => self.logs.push(log),
            Some(Report::Explanation(text)) => member.explanation = Some(text),
            Some(Report::Failed(text)) => bail!("{text}{}", self.casualties()),
            Some(Report::Crashed(stack)) => bail!(Crash { stack }),
            None => {
                let status = member.process.wait()?;
                let reached = std::mem::replace(&mut member.reached, Milestone::Exited);
                let is_expected = match member.state {
                    State::Killed => status.signal() == Some(Signal::SIGKILL as i32),
                    _ => status.success() && reached == Milestone::Concluded,
                };
                ensure!(is_expected, "it ended after {reached:?}, with {status}");
            }
        }
        Ok(())
    }

    /// The ranks that have died unbidden, which may be why another has failed.
    fn casualties(&mut self) -> String {
        thread::sleep(TICK);
        let died = |(rank, member): (usize, &mut Member)| {
            let status = member.process.try_wait().ok()??;
            let is_unbidden = member.state != State::Killed && status.signal().is_some();
            is_unbidden.then(|| format!("\nrank {rank} ended with {status}"))
        };
        self.members.iter_mut().enumerate().filter_map(died).collect()
    }

    /// What each rank is waiting for.
    fn explain(&mut self) -> Result<String> {
        self.tell(&Order::Explain);
        let is_silent = |each: &Member| each.state == State::Running && each.explanation.is_none();
        self.listen(EXPLANATION_WITHIN, |members| !members.iter().any(is_silent))?;
        let mut text = String::new();
        for (rank, member) in self.members.iter().enumerate() {
            write!(text, "\nrank {rank} is {:?}, after {:?}", member.state, member.reached)?;
            match &member.explanation {
                Some(explanation) => write!(text, "{}", explanation.replace('\n', "\n    "))?,
                None if is_silent(member) => write!(text, ", and is blocked in a call")?,
                None => {}
            }
        }
        Ok(text)
    }
}

impl Drop for Children<'_> {
    fn drop(&mut self) {
        // All at once, or the last would report the death of the first.
        self.members.iter_mut().for_each(|member| _ = member.process.kill());
        for Member { process, .. } in &mut self.members {
            if let Err(error) =
                process.wait().and_then(|_| Libfabric::remove_files_of(process.id()))
            {
                eprintln!("chaos: cannot clean up after process {}: {error}", process.id());
            }
        }
    }
}
