//! The life of one rank, on a thread of its own: connect, run the op, tear down.

mod placement;

use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::thread;

use anyhow::{Context, Result, anyhow};
use pinlane::Rank;
use pinlane::domain::Accelerator;
use pinlane::transport::{Endpoint, Transport, embedded};

use self::placement::Placement;
use crate::capacity;
use crate::control::{Bootstrap, Mailbox, Measurement};
use crate::fabric::Fabric;
use crate::ops;
use crate::session::Session;
use crate::settings::Settings;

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

fn run(
    rank: Rank,
    settings: &Settings,
    mut link: Link,
    mailbox: &Arc<Mailbox>,
) -> Result<Measurement> {
    let placement = settle(&mut link, settings, Bootstrap::new(mailbox))?;
    let engine = placement.engine(settings)?;
    // Before libfabric, some of whose providers look for a GPU that is in use.
    let gpu = settings.memory.vendor().map(|vendor| Accelerator::open(vendor, 0)).transpose()?;
    let (transport, fabric) = match link {
        Link::Embedded(port) => (port.into(), None),
        Link::Libfabric(fabric) | Link::Rendezvous(fabric) => {
            let options =
                fabric.options().wait_descriptor(placement.wants_wait_descriptor(settings));
            let transport = match gpu {
                Some(_) => Fabric::for_device_memory(options)?,
                None => Transport::libfabric(&options)?,
            };
            (transport, Some(fabric))
        }
    };
    let bootstrap = Bootstrap::new(mailbox).driving(&engine);
    let all_gather = |address: &[u8]| bootstrap.all_gather(address);
    let endpoint = Endpoint::connect(&engine, transport, rank, settings.ranks, all_gather)?;
    let provider = fabric.as_ref().map(|_| endpoint.name().to_owned());
    let network = fabric.as_ref().and_then(Fabric::network).map(str::to_owned);

    let session = Session::new(settings, mailbox, &engine, endpoint);
    let measurement =
        ops::run(&session, gpu.as_ref()).inspect_err(|error| session.give_up(error))?;
    // Another rank's last transfer may still need this endpoint.
    bootstrap.barrier()?;
    drop(session);
    engine.shutdown(settings.timeout).map_err(|report| anyhow!("cannot shut down: {report}"))?;
    Ok(Measurement { provider, network, ..measurement })
}

/// Where another launcher has placed the ranks, checks that they fit and picks their network.
fn settle(link: &mut Link, settings: &Settings, bootstrap: Bootstrap<'_>) -> Result<Placement> {
    let Link::Rendezvous(fabric) = link else { return Ok(Placement::together(settings.ranks)) };
    let placement = Placement::survey(bootstrap)?;
    capacity::check(settings, placement.local_ranks, fabric.overhead())?;
    if placement.spans_hosts {
        fabric.leave_loopback()?;
    }
    Ok(placement)
}
