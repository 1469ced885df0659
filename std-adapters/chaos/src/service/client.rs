//! Joins the server over and over, makes calls, and leaves in one of several ways.

use std::sync::mpsc::Receiver;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use fastrand::Rng;
use pinlane::Rank;
use pinlane::buffer::{Block, Staging};
use pinlane::progress::{Direction, Engine, Lane};
use pinlane::transport::{Endpoint, RecvOp, SendOp, Transport};

use super::call::{Call, LONGEST, Way, Wish, hash};
use super::{NAP, Order, Setting, is_told_to_finish};
use crate::children::PATIENCE;
use crate::pattern::Pattern;
use crate::protocol::{Milestone, Report};
use crate::rank::flight::{Ending, Flight, Patience};
use crate::rank::report;

const MOST_IN_FLIGHT: usize = 3;
const STEADY_PART: u32 = 1;
/// How often a client that is being served says so.
const HEARTBEAT: Duration = Duration::from_millis(30);

/// How a stay ends. All but the first come with calls in flight.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Leaving {
    Politely,
    Abruptly,
    ByClosing,
    ByRemoval,
}

struct Client<'a> {
    orders: &'a Receiver<Order>,
    part: u32,
    wish: Wish,
    engine: Engine,
    lane: Lane,
    staging: Staging,
    pattern: Pattern,
    rng: Rng,
    calls: u32,
    checked: u32,
    last_beat: Instant,
    is_finishing: bool,
}

type Flights = (Call, Option<Flight<SendOp<Block>>>, Option<Flight<RecvOp<Block>>>);

pub(super) fn run(setting: &Setting, part: u64, orders: &Receiver<Order>) -> Result<u32> {
    let Order::Visit(address) = orders.recv()? else { bail!("the first order is to visit") };
    let (mut rng, part) = (Rng::with_seed(hash((setting.seed, part))), u32::try_from(part)?);
    let is_inline = setting.is_harmed_between_polls() || rng.bool();
    let engine = if is_inline { Engine::inline()? } else { Engine::spawn()? };
    let mut endpoint = Endpoint::open(&engine, Transport::libfabric(&setting.options())?)?;
    let is_spared = setting.spares_long_replies() && part != STEADY_PART;
    let mut client = Client {
        orders,
        part,
        wish: if is_spared { Wish::ShortReply } else { Wish::Reply },
        lane: engine.independent_lane(Direction::Send),
        engine,
        staging: Staging::builder().domain(endpoint.domain().clone()).build()?,
        pattern: Pattern::new(setting.seed),
        rng,
        calls: 0,
        checked: 0,
        last_beat: Instant::now(),
        is_finishing: false,
    };
    report(&Report::Reached(Milestone::Connected))?;
    while !client.is_finishing {
        let leaving = match client.rng.u8(..12) {
            _ if part == STEADY_PART => Leaving::Politely,
            0 => Leaving::ByClosing,
            1..=3 => Leaving::Abruptly,
            4..=6 => Leaving::ByRemoval,
            _ => Leaving::Politely,
        };
        let server = endpoint.add_peer(&address)?;
        client.stay(&endpoint, server, leaving)?;
        if leaving == Leaving::ByClosing {
            endpoint = Endpoint::open(&client.engine, endpoint.sibling_transport()?)?;
        } else {
            endpoint.remove_peer(server)?;
        }
    }
    Ok(client.checked)
}

impl Client<'_> {
    fn stay(&mut self, endpoint: &Endpoint, server: Rank, leaving: Leaving) -> Result<()> {
        let (mut left, mut flights) = (self.rng.u32(..20), Vec::<Flights>::new());
        let (mut may_fail, mut last_move) = (false, Instant::now());
        loop {
            if left > 0 && flights.len() < MOST_IN_FLIGHT {
                left -= 1;
                may_fail = left == 0 && leaving == Leaving::ByRemoval;
                let wish = if may_fail { Wish::Removal } else { self.wish };
                flights.push(self.call(endpoint, server, wish)?);
            }
            let is_abrupt = matches!(leaving, Leaving::Abruptly | Leaving::ByClosing);
            if left == 0 && (flights.is_empty() || is_abrupt) {
                return Ok(());
            }
            let (has_polled, before) = (self.engine.poll(), flights.len());
            for each in &mut flights {
                let call = each.0;
                self.step(endpoint, server, each, may_fail).with_context(|| format!("{call:?}"))?;
            }
            flights.retain(|(_, send, receive)| send.is_some() || receive.is_some());
            self.is_finishing = self.is_finishing || is_told_to_finish(self.orders)?;
            if flights.len() < before {
                last_move = Instant::now();
            } else if !has_polled {
                thread::sleep(NAP);
            }
            if last_move.elapsed() > PATIENCE / 2 {
                let waits = |each: &Flights| (each.0, each.1.is_some(), each.2.is_some());
                let waits: Vec<_> = flights.iter().map(waits).collect();
                bail!("these calls, and whether their sends and receives, are stuck: {waits:?}");
            }
        }
    }

    fn call(&mut self, endpoint: &Endpoint, server: Rank, wish: Wish) -> Result<Flights> {
        self.calls += 1;
        let (caller, number) = (hash(endpoint.address()), self.calls);
        let call = Call { caller, number, part: self.part, wish };
        let request = call.write(Way::Request, &self.pattern, &self.staging)?;
        let send = endpoint.send(server, number.into(), request);
        let receive = endpoint.recv(server, number.into(), self.staging.take(LONGEST)?);
        let patience = Patience::choose(wish != Wish::Removal && self.rng.bool(), &mut self.rng);
        let send = Flight::submit(&self.lane, send, Patience::Endless)?;
        Ok((call, Some(send), Some(Flight::submit(&self.lane, receive, patience)?)))
    }

    fn step(
        &mut self,
        endpoint: &Endpoint,
        server: Rank,
        (call, send, receive): &mut Flights,
        may_fail: bool,
    ) -> Result<()> {
        if send.as_mut().map(|send| send.ending(may_fail)).transpose()?.flatten().is_some() {
            *send = None;
        }
        let Some(flight) = receive else { return Ok(()) };
        flight.cancel_if_due();
        let Some(ending) = flight.ending(may_fail)? else { return Ok(()) };
        *receive = None;
        let op = match ending {
            Ending::Done(op) => op,
            Ending::Early(Some(op)) if op.received() > 0 => op,
            Ending::Early(_) => return Ok(endpoint.discard(server, call.number.into())?),
            Ending::Lost(_) => return Ok(()),
        };
        let answered = Call::read(&op.buffer()[..op.received()], Way::Reply, &self.pattern)?;
        ensure!(answered == *call, "it got the reply to {answered:?}");
        self.checked += 1;
        if self.part == STEADY_PART && self.last_beat.elapsed() > HEARTBEAT {
            self.last_beat = Instant::now();
            report(&Report::Busy)?;
        }
        Ok(())
    }
}
