//! The life of one rank, on a thread of its own: connect, run the op, tear down.

mod bootstrap;
mod session;

use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::{fs, thread};

use anyhow::{Context, Result, anyhow};
use pinlane::Rank;
use pinlane::domain::Libfabric;
use pinlane::progress::Engine;
use pinlane::transport::{Endpoint, Transport, embedded};

use self::bootstrap::Bootstrap;
pub(crate) use self::session::{Pending, Receiving, Sending, Session};
use crate::capacity::{self, Host};
use crate::control::{Mailbox, Measurement};
use crate::fabric::Fabric;
use crate::ops;
use crate::settings::{Progress, Settings};

/// How a rank reaches the others.
pub(crate) enum Link {
    Embedded(embedded::Port),
    Libfabric(Fabric),
    /// libfabric, where another launcher has placed the ranks, perhaps on several hosts.
    Rendezvous(Fabric),
}

/// Starts the rank's thread. Everything that it has to say goes to `mailbox`.
pub(crate) fn start(
    rank: Rank,
    settings: &Settings,
    link: Link,
    mailbox: &Arc<Mailbox>,
) -> Result<()> {
    let (settings, mailbox) = (settings.clone(), mailbox.clone());
    let body = move || {
        let run = AssertUnwindSafe(|| run(rank, &settings, link, &mailbox));
        match panic::catch_unwind(run).unwrap_or_else(|_| Err(anyhow!("panicked"))) {
            Ok(measurement) => mailbox.finish(measurement),
            Err(error) => mailbox.fail(&error),
        }
    };
    let thread = thread::Builder::new().name(format!("rank {rank}")).spawn(body);
    thread.map(drop).with_context(|| format!("cannot start a thread for rank {rank}"))
}

fn run(rank: Rank, settings: &Settings, link: Link, mailbox: &Mailbox) -> Result<Measurement> {
    let engine = match settings.progress {
        Progress::Thread => Engine::spawn(),
        Progress::Inline => Engine::inline(),
    }?;
    let bootstrap = Bootstrap::new(mailbox, &engine);
    let (transport, fabric) = match link {
        Link::Embedded(port) => (port.into(), None),
        Link::Libfabric(fabric) => open(fabric, settings)?,
        Link::Rendezvous(fabric) => open(survey(bootstrap, settings, fabric)?, settings)?,
    };
    let all_gather = |address: &[u8]| bootstrap.all_gather(address);
    let endpoint = Endpoint::connect(&engine, transport, rank, settings.ranks, all_gather)?;
    let provider = fabric.as_ref().map(|_| endpoint.name().to_owned());
    let network = fabric.as_ref().and_then(Fabric::network).map(str::to_owned);

    let session = Session::new(settings, mailbox, &engine, endpoint);
    let measurement = ops::run(&session).inspect_err(|error| session.give_up(error))?;
    // Another rank's last transfer may still need this endpoint.
    bootstrap.barrier()?;
    drop(session);
    engine.shutdown(settings.timeout).map_err(|report| anyhow!("cannot shut down: {report}"))?;
    Ok(Measurement { provider, network, ..measurement })
}

fn open(fabric: Fabric, settings: &Settings) -> Result<(Transport, Option<Fabric>)> {
    // A descriptor to sleep on costs system calls, and only a progress thread sleeps.
    let options = fabric.options().wait_descriptor(settings.progress == Progress::Thread);
    Ok((Transport::libfabric(&options)?, Some(fabric)))
}

/// Finds out where the other ranks are, to see whether the job fits and which network it needs.
fn survey(bootstrap: Bootstrap<'_>, settings: &Settings, mut fabric: Fabric) -> Result<Fabric> {
    // Unlike the host name, this is the same in all the containers that share the memory.
    let machine = fs::read("/proc/sys/kernel/random/boot_id").context("cannot read /proc")?;
    let namespace = fs::read_link("/proc/self/ns/net").unwrap_or_default();
    let here = [&machine, namespace.as_os_str().as_encoded_bytes()].concat();
    let places = bootstrap.all_gather(&here)?;

    let local_ranks = places.iter().filter(|place| place.starts_with(&machine)).count();
    capacity::check(settings, local_ranks.try_into()?, Host::Process)?;
    if places.iter().any(|place| *place != here) {
        fabric.leave_loopback()?;
    }
    Ok(fabric)
}

/// Removes the files that the shm provider made for a process, and leaves if it is killed.
pub(crate) fn remove_files_of(process: u32) {
    let _ = Libfabric::remove_files_of(process);
}
