//! Opens a rank's endpoint, memory and window, and makes its flows.

use std::slice;
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use fastrand::Rng;
use pinlane::Rank;
use pinlane::buffer::{Exposed, Registered, Staging};
use pinlane::domain::{LibfabricOptions, RemoteKey};
use pinlane::memory::Memory;
use pinlane::progress::{Direction, Engine, Handle, Idle};
use pinlane::transport::{Endpoint, Transport};
use pinlane::window::{Window, WindowError};

use super::accesses::Accessor;
use super::flow::{Flow, Links, Tools};
use super::messages::{Receiver, Sender};
use super::pages::{PageTarget, PageWriter};
use super::{Member, report};
use crate::children::PATIENCE;
use crate::pattern::Pattern;
use crate::plan::{Driving, Flavour, Kind, Plan};
use crate::protocol::{Card, Milestone, Order, Report};

pub(super) fn join(plan: Plan, me: Rank, orders: mpsc::Receiver<Order>) -> Result<Member> {
    let builder = Engine::builder().max_in_flight(1 << 16);
    let engine = match plan.engines[me.index()] {
        Driving::Inline => builder.inline(),
        Driving::Sleeping => builder,
        Driving::Yielding => builder.idle(Idle::YieldThenSleep { awake: Duration::from_millis(1) }),
    };
    let engine = engine.build()?;
    let options = LibfabricOptions::new().provider(plan.provider).interface("lo");
    let transport = Transport::libfabric(&options)?;
    let domain = transport.domain().clone();

    let pattern = Pattern::new(plan.seed);
    let exposed = Registered::<Exposed>::new(memory(&plan, &pattern)?, slice::from_ref(&domain))?;
    let key = exposed.remote_key(&*domain)?.pack().to_vec();
    report(&Report::Card(Card { address: transport.address(), key }))?;
    report(&Report::Reached(Milestone::Opened))?;

    let Order::Connect(cards) = orders.recv()? else { bail!("the first order is to connect") };
    let addresses: Vec<_> = cards.iter().map(|card| &card.address).collect();
    let endpoint = Endpoint::with_addresses(&engine, transport, me, &addresses)?;
    let keys = cards.iter().map(|card| RemoteKey::unpack(&card.key)).collect::<Result<_, _>>()?;
    let window = plan.window.map(|flavour| window(&plan, &pattern, &endpoint, flavour));
    let window = window.transpose().context("making the window")?;

    let tools = Tools {
        links: Some(Links { window, endpoint, keys }),
        staging: Staging::builder().domain(domain).build()?,
        exposed,
        pattern,
        rng: Rng::with_seed(plan.seed.rotate_left(8) ^ u64::from(me.get())),
        resumed: false,
    };
    Ok(Member {
        flows: flows(&plan, me, &engine),
        plan,
        me,
        orders,
        reached: Milestone::Opened,
        is_started: false,
        tools,
        handle: engine.handle().clone(),
        engine: Some(engine),
    })
}

fn memory(plan: &Plan, pattern: &Pattern) -> Result<Memory> {
    let mut memory = Memory::host(plan.exposed_len)?;
    let bytes = memory.as_mut_slice().context("host memory gives slices")?;
    bytes[..pattern.table().len()].copy_from_slice(pattern.table());
    Ok(memory)
}

fn window(plan: &Plan, pattern: &Pattern, endpoint: &Endpoint, flavour: Flavour) -> Result<Window> {
    // Longer than the supervisor waits, so that a hang is explained while it lasts.
    let builder = Window::builder(endpoint).timeout(4 * PATIENCE);
    Ok(match flavour {
        Flavour::Created => builder.create(memory(plan, pattern)?).map_err(WindowError::from)?,
        Flavour::Allocated => {
            let window = builder.allocate(plan.exposed_len)?;
            window.copy_in(0, pattern.table())?;
            window
        }
        Flavour::Dynamic => {
            let window = builder.dynamic()?;
            window.attach(0, memory(plan, pattern)?).map_err(WindowError::from)?;
            window
        }
    })
}

fn flows(plan: &Plan, me: Rank, engine: &Handle) -> Vec<Box<dyn Flow>> {
    let shared = [Direction::Send, Direction::Receive].map(|way| engine.independent_lane(way));
    let lane = |way| match shared.iter().find(|lane| lane.direction() == way) {
        Some(lane) if plan.shared_lanes => lane.clone(),
        _ => engine.independent_lane(way),
    };
    let mut flows: Vec<Box<dyn Flow>> = Vec::new();
    for &stream in &plan.streams {
        let may_fail = plan.may_fail(&stream);
        match stream.kind {
            Kind::Messages { posted, impatient_receives } if stream.to == me => {
                let lane = lane(Direction::Receive);
                let receiver = Receiver::new(stream, may_fail, lane, posted, impatient_receives);
                flows.push(Box::new(receiver));
            }
            Kind::Pages { base } if stream.to == me => {
                let lane = lane(Direction::Receive);
                flows.push(Box::new(PageTarget::new(stream, base, may_fail, lane)));
            }
            _ if stream.from != me => {}
            Kind::Pages { base } => {
                flows.push(Box::new(PageWriter::new(
                    stream,
                    base,
                    may_fail,
                    lane(Direction::Send),
                )));
            }
            Kind::Messages { .. } => {
                flows.push(Box::new(Sender::new(stream, may_fail, lane(Direction::Send))));
            }
            Kind::Reads(route) | Kind::Writes { route, .. } => {
                let (lane, is_pipelined) =
                    (lane(Direction::Send), plan.shared_lanes || stream.is_burst());
                flows.push(Box::new(Accessor::new(stream, route, may_fail, lane, is_pipelined)));
            }
        }
    }
    flows
}
