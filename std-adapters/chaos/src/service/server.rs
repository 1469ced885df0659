//! Answers every request, and removes the clients that have left.

use std::any::type_name;
use std::collections::HashSet;
use std::sync::mpsc::Receiver;
use std::time::Instant;
use std::{fs, thread};

use anyhow::{Context, Result, bail, ensure};
use fastrand::Rng;
use pinlane::buffer::{Block, Staging};
use pinlane::progress::{Direction, Engine};
use pinlane::transport::{Endpoint, PeerEvent, RecvAnyOp, SendOp, Tags, Transport};

use super::call::{Call, LONGEST, Way, Wish, hash};
use super::{NAP, Order, Setting, is_told_to_finish};
use crate::children::PATIENCE;
use crate::pattern::Pattern;
use crate::protocol::{Card, Report};
use crate::rank::flight::{Ending, Flight, Patience};
use crate::rank::report;

/// More than the stopped clients can hold between them, with every call that they have in flight.
const POSTED: usize = 8;
/// A provider opens a few more when it first needs them.
const SPARE_DESCRIPTORS: usize = 4;

fn descriptors() -> Result<usize> {
    Ok(fs::read_dir("/proc/self/fd")?.count())
}

fn retained_sends(engine: &Engine) -> Result<usize> {
    let retained = engine.snapshot(PATIENCE)?.retained;
    Ok(retained.iter().filter(|op| op.kind == type_name::<SendOp<Block>>()).count())
}

pub(super) fn run(setting: &Setting, orders: &Receiver<Order>) -> Result<u32> {
    let mut rng = Rng::with_seed(!setting.seed);
    let is_impatient = rng.bool();
    let engine = if rng.bool() { Engine::inline()? } else { Engine::spawn()? };
    let endpoint = Endpoint::open(&engine, Transport::libfabric(&setting.options())?)?;
    let staging = Staging::builder().domain(endpoint.domain().clone()).build()?;
    let (lane, pattern) = (engine.independent_lane(Direction::Send), Pattern::new(setting.seed));
    let at_first = descriptors()?;
    report(&Report::Card(Card { address: endpoint.address().into(), key: Vec::new() }))?;

    let mut receive = || {
        let op = endpoint.recv_any(Tags::ANY, staging.take(LONGEST)?);
        Flight::submit(&lane, op, Patience::choose(is_impatient, &mut rng))
    };
    let mut receives = (0..POSTED).map(|_| receive()).collect::<Result<Vec<_>>>()?;
    let mut event = Flight::submit(&lane, endpoint.peer_event(), Patience::Endless)?;
    let (mut replies, mut seen, mut finishing) = (Vec::new(), HashSet::new(), None);
    loop {
        let mut has_moved = engine.poll();
        for flight in &mut receives {
            flight.cancel_if_due();
            // A provider that cannot let go of a lost client's message fails its receive.
            let Some(ending) = flight.ending(true)? else { continue };
            (*flight, has_moved) = (receive()?, true);
            let op = match ending {
                Ending::Done(op) => op,
                Ending::Early(Some(op)) if op.source().is_some() => op,
                Ending::Lost(Some(op)) => bail!("a client's fault failed {op:?}"),
                Ending::Early(_) | Ending::Lost(None) => continue,
            };
            let (client, tag) = op.source().zip(op.tag()).context("a message has no source")?;
            let call = check(&endpoint, &op, &pattern)?;
            ensure!(seen.insert(call), "{call:?} came twice");
            if call.wish == Wish::Removal {
                // It may have left already.
                let _ = endpoint.remove_peer(client);
            } else {
                let reply = endpoint.send(client, tag, call.write(Way::Reply, &pattern, &staging)?);
                replies.push(Flight::submit(&lane, reply, Patience::Endless)?);
            }
        }
        if let Some(Ending::Done(op)) = event.ending(false)? {
            if let Some(PeerEvent::Left(client)) = op.event() {
                let _ = endpoint.remove_peer(client);
            }
            (event, has_moved) = (Flight::submit(&lane, op, Patience::Endless)?, true);
        }
        for place in (0..replies.len()).rev() {
            if replies[place].ending(true)?.is_some() {
                replies.swap_remove(place);
            }
        }

        if is_told_to_finish(orders)? {
            finishing = Some(Instant::now());
        }
        if let Some(since) = finishing {
            // shm never lets go of a long reply that a dead client has not taken.
            let retained = if setting.provider == "shm" { 0 } else { retained_sends(&engine)? };
            let (peers, open) = (endpoint.peers(), descriptors()?);
            let replies = replies.len() + retained;
            if peers.is_empty() && replies == 0 && open <= at_first + SPARE_DESCRIPTORS {
                return Ok(seen.len().try_into()?);
            }
            ensure!(
                since.elapsed() < PATIENCE / 2,
                "with every client gone, it has peers {peers:?}, {replies} replies under way, and \
                 {open} descriptors where it had {at_first}"
            );
        }
        if !has_moved {
            thread::sleep(NAP);
        }
    }
}

fn check(endpoint: &Endpoint, op: &RecvAnyOp<Block>, pattern: &Pattern) -> Result<Call> {
    let call = Call::read(&op.buffer()[..op.received()], Way::Request, pattern)?;
    ensure!(op.tag() == Some(call.number.into()), "{call:?} came with tag {:?}", op.tag());
    // There is none if the client has been removed since.
    let source = op.source().and_then(|source| endpoint.peer_address(source));
    ensure!(source.is_none_or(|it| hash(&it[..]) == call.caller), "{call:?} has the wrong source");
    Ok(call)
}
