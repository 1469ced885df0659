//! `pinlane run`: checks the flags against each other and the machine, and picks a launcher.

use anyhow::Result;
use pinlane::domain::Libfabric;
use pinlane::transport::embedded;

use crate::args::{self, RunArgs, TransportChoice};
use crate::capacity::{self, THREAD_OVERHEAD};
use crate::control::all_ranks;
use crate::exit::{Exit, ensure_usage};
use crate::fabric::Fabric;
use crate::launch::rendezvous::{self, Place};
use crate::launch::{processes, threads};
use crate::ops::ELEMENT;
use crate::output;
use crate::report::{Launch, Report};
use crate::settings::{MAX_LOCAL_RANKS, Memory, Op, Settings};
use crate::signals::Signals;

pub(crate) fn run(args: RunArgs) -> Result<Exit> {
    // Before any thread exists, and before libfabric can install a handler.
    let signals = Signals::intercept()?;
    let libfabric_flag = args.fabric.given().or(args.rendezvous.as_ref().map(|_| "--rendezvous"));
    if let Some(flag) = libfabric_flag {
        let conflict = args.transport == TransportChoice::Embedded;
        ensure_usage!(!conflict, "{flag} needs libfabric, and cannot go with --transport embedded");
    }

    let Some(directory) = &args.rendezvous else { return run_locally(&args, &signals) };
    let place = Place::from_environment()?;
    ensure_usage!(
        args.ranks.is_none_or(|ranks| ranks == place.ranks),
        "--ranks disagrees with the launcher, which started {}",
        output::counted(place.ranks, "rank")
    );
    let settings = settings(&args, place.ranks)?;
    let fabric = Fabric::new(&args.fabric);
    let report = Report { settings: &settings, launch: Launch::Processes, json: args.json };
    rendezvous::run(directory, place, &settings, &fabric, &signals, |end| report.announce(end))
}

fn run_locally(args: &RunArgs, signals: &Signals) -> Result<Exit> {
    let settings = &settings(args, args.ranks.unwrap_or(2))?;
    ensure_usage!(
        settings.ranks <= MAX_LOCAL_RANKS,
        "--ranks {} is above the limit of {MAX_LOCAL_RANKS} on one machine; a larger job needs a \
         launcher and --rendezvous",
        settings.ranks
    );
    let fabric = Fabric::new(&args.fabric);
    let (launch, verdict) = match choose_launch(args, &fabric)? {
        launch @ Launch::Threads { .. } => {
            capacity::check(settings, settings.ranks, THREAD_OVERHEAD)?;
            let network = embedded::Network::new();
            let ports =
                all_ranks(settings.ranks).map(|_| network.open()).collect::<Result<_, _>>()?;
            (launch, threads::run(settings, ports, signals)?)
        }
        launch @ Launch::Processes => {
            capacity::check(settings, settings.ranks, fabric.overhead())?;
            (launch, processes::run(settings, &fabric, signals)?)
        }
    };
    Ok(Report { settings, launch, json: args.json }.announce(&verdict))
}

/// Tries libfabric here, so that a fault is found once and not by every rank.
fn choose_launch(args: &RunArgs, fabric: &Fabric) -> Result<Launch> {
    if args.transport == TransportChoice::Embedded {
        return Ok(Launch::Threads { fallback: None });
    }
    // Someone who names a provider or an interface does not want the embedded transport.
    let may_fall_back = args.transport == TransportChoice::Auto && args.fabric.given().is_none();
    match Libfabric::open(&fabric.options()).map_err(anyhow::Error::from) {
        Ok(_) => Ok(Launch::Processes),
        Err(why) if may_fall_back => Ok(Launch::Threads { fallback: Some(output::describe(&why)) }),
        Err(why) => Err(why),
    }
}

fn settings(args: &RunArgs, ranks: u32) -> Result<Settings> {
    let (default_bytes, default_iters) = match args.op {
        Op::Pingpong => (64, 1000),
        Op::Paged => (4096, 20),
        _ => (4 << 20, 20),
    };
    let bytes = args.size.unwrap_or(default_bytes);
    ensure_usage!(
        !args.op.adds() || bytes.is_multiple_of(ELEMENT),
        "--size {bytes} is not a whole number of elements: {} adds {ELEMENT}-byte integers, so the \
         size must be a multiple of {ELEMENT}",
        args::word(args.op)
    );
    ensure_usage!(args.pages.is_none() || args.op == Op::Paged, "--pages needs --op paged");
    ensure_usage!(
        args.memory == Memory::Host || matches!(args.op, Op::Pingpong | Op::Paged),
        "--memory {} needs --op pingpong or --op paged",
        args::word(args.memory)
    );
    Ok(Settings {
        op: args.op,
        ranks,
        ranks_per_node: args.ranks_per_node,
        bytes,
        pages: if args.op == Op::Paged { args.pages.unwrap_or(1024) } else { 0 },
        memory: args.memory,
        iters: args.iters.unwrap_or(default_iters),
        progress: args.progress,
        timeout: args.timeout,
    })
}
