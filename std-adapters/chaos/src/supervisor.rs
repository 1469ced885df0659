//! Runs rounds, and injects their faults.

use std::collections::BTreeMap;
use std::process::Stdio;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use nix::sys::signal::Signal::{SIGCONT, SIGHUP, SIGINT, SIGKILL, SIGSTOP, SIGTERM};
use nix::sys::signalfd::{SfdFlags, SignalFd};

use crate::audit::{self, Tally};
use crate::children::{self, Children};
use crate::plan::{self, Fault, Plan};
use crate::protocol::{Milestone, Order};
use crate::service::{self, Setting};

/// Runs a round for each seed from `first` on, until one fails or `duration` has passed.
pub(crate) fn run(duration: Duration, first: u64, libraries: [&str; 2]) -> Result<()> {
    // Taken as data, so that the ranks and their files are cleaned up first.
    let signals = SIGINT | SIGTERM | SIGHUP;
    signals.thread_block()?;
    let interrupts =
        SignalFd::with_flags(&signals, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;

    let versions = [version(libraries[0])?, version(libraries[1])?];
    println!("seed {first}");
    let (start, mut total, mut rounds) = (Instant::now(), Tally::default(), 0);
    let mut avoided = BTreeMap::<String, u32>::new();
    while rounds == 0 || start.elapsed() < duration {
        let (seed, began) = (first.wrapping_add(rounds), Instant::now());
        let (library, version) = (libraries[Plan::library(seed)], versions[Plan::library(seed)]);
        let plan = Plan::new(seed, version);
        let title = format!("round {seed}: libfabric {}.{}, {plan}", version.0, version.1);
        let outcome =
            Children::spawn(&plan, library, &interrupts).and_then(|ranks| round(&plan, ranks));
        rounds += 1;
        let Tally { messages, accesses } = outcome
            .with_context(|| format!("{title}\nrepeat it with `scripts/chaos 0 {seed}`\nfailed"))?;
        println!("{title}: {messages} messages, {accesses} accesses, {:.1?}", began.elapsed());
        total = Tally { messages: total.messages + messages, accesses: total.accesses + accesses };
        for known in &plan.faults {
            let (what, how) = (known.description(), plan::precaution(known).unwrap_or_default());
            *avoided.entry(format!("{} ({what}): {how}", plan.provider)).or_default() += 1;
        }

        let (title, began) = (format!("round {seed}: clients come and go"), Instant::now());
        let outcome = service::round(&Setting::new(seed, version), library, &interrupts);
        let requests = outcome
            .with_context(|| format!("{title}\nrepeat it with `scripts/chaos 0 {seed}`\nfailed"))?;
        println!("{title}: {requests} requests, {:.1?}", began.elapsed());
        total.messages += requests as usize;
    }
    let Tally { messages, accesses } = total;
    println!(
        "passed {rounds} round(s) from seed {first}: {messages} messages, {accesses} accesses"
    );
    for (fault, rounds) in avoided {
        println!("{rounds} of them avoided a fault of {fault}");
    }
    Ok(())
}

fn version(library: &str) -> Result<(u16, u16)> {
    let output = children::command(library)?.arg("version").stderr(Stdio::inherit()).output()?;
    ensure!(output.status.success(), "cannot load {library}");
    Ok(serde_json::from_slice(&output.stdout)?)
}

fn round(plan: &Plan, mut children: Children<'_>) -> Result<Tally> {
    let (mut rng, victim) = (Rng::with_seed(!plan.seed), plan.victim);
    let mut pause = |most| thread::sleep(Duration::from_millis(rng.u64(..most)));

    children.await_all(Milestone::Opened)?;
    children.tell(&Order::Connect(children.cards()));
    children.await_all(Milestone::Connected)?;
    children.tell(&Order::Start);
    children.await_one(victim, Milestone::Onset)?;

    match plan.fault {
        Fault::Stop | Fault::StopThenKill => children.signal(victim, SIGSTOP)?,
        Fault::Kill => children.signal(victim, SIGKILL)?,
        Fault::Stutter | Fault::Close(_) | Fault::CloseAll(_) | Fault::None => {}
    }
    children.tell(&Order::Resume);
    if plan.fault == Fault::StopThenKill {
        pause(200);
        children.signal(victim, SIGKILL)?;
    } else if plan.fault == Fault::Stutter {
        for signal in [SIGSTOP, SIGCONT].repeat(20) {
            children.signal(victim, signal)?;
            pause(15);
        }
    }
    children.await_all(Milestone::SurvivorsServed)?;

    pause(100);
    if plan.fault == Fault::Stop {
        children.signal(victim, SIGCONT)?;
    }
    children.tell(&Order::GiveUp);
    children.await_all(Milestone::Resolved)?;
    let tally = audit::round(plan, &children.logs)?;

    children.tell(&Order::Conclude);
    children.await_all(Milestone::Concluded)?;
    children.tell(&Order::Exit);
    plan.ranks().try_for_each(|rank| children.await_one(rank, Milestone::Exited))?;
    Ok(tally)
}
