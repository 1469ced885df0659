//! What the comms of one device share.

use std::collections::HashMap;
use std::ops::RangeFrom;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use pinlane::Rank;
use pinlane::buffer::RegistrationCache;
use pinlane::domain::LibfabricOptions;
use pinlane::progress::{Direction, Engine, Lane, Options, Ticket};
use pinlane::transport::{Endpoint, FlushOp, PeerEvent, PeerEventOp, Transport};

use crate::error::Result;
use crate::gpus::Gpus;
use crate::lock;
use crate::tags::Channel;

/// The sends and receives that may be outstanding. Beyond it NCCL is told to try again.
const MAX_IN_FLIGHT: usize = 1 << 15;
/// A new peer gets this many timeouts to answer, since a large job connects all at once.
const FIRST_CONTACT_TIMEOUTS: u32 = 10;

pub(crate) struct Network {
    pub(crate) endpoint: Endpoint,
    pub(crate) cache: RegistrationCache,
    pub(crate) gpus: Gpus,
    timeout: Duration,
    membership: Mutex<Membership>,
    /// It has a thread, because NCCL stops calling while a peer may still need our progress.
    engine: Mutex<Option<Engine>>,
}

struct Membership {
    peers: HashMap<Rank, Arc<Peer>>,
    departures: Receiver<Rank>,
    departed: Vec<Rank>,
    channels: RangeFrom<u32>,
    /// Each open listener has a clone.
    listening: Arc<()>,
}

/// Another process, or this one, for all the connections to it and from it.
pub(crate) struct Peer {
    pub(crate) rank: Rank,
    /// A flush that outlasted its deadline.
    pub(crate) overdue: Mutex<Option<Ticket<FlushOp>>>,
}

impl Membership {
    fn peer(&mut self, rank: Rank) -> Arc<Peer> {
        let new = || Arc::new(Peer { rank, overdue: Mutex::new(None) });
        Arc::clone(self.peers.entry(rank).or_insert_with(new))
    }
}

impl Network {
    pub(crate) fn open(options: &LibfabricOptions, timeout: Duration) -> Result<Arc<Self>> {
        let engine = Engine::builder().name("pinlane-nccl").max_in_flight(MAX_IN_FLIGHT).build()?;
        let endpoint = Endpoint::open(&engine, Transport::libfabric(options)?)?;
        // It keeps no idle entry, since NCCL frees memory as soon as it has deregistered it.
        let cache = RegistrationCache::builder().domain(endpoint.domain().clone()).build()?;

        let (report, departures) = mpsc::channel();
        watch(engine.independent_lane(Direction::Receive), endpoint.peer_event(), report);
        let membership = Mutex::new(Membership {
            peers: HashMap::new(),
            departures,
            departed: Vec::new(),
            channels: 0..,
            listening: Arc::new(()),
        });
        let (gpus, engine) = (Gpus::default(), Mutex::new(Some(engine)));
        Ok(Arc::new(Self { endpoint, cache, gpus, timeout, membership, engine }))
    }

    /// Fails every op, closes the endpoint and joins the thread.
    pub(crate) fn stop(&self) {
        drop(lock(&self.engine).take());
    }

    /// A channel for a new listener, and what that holds until it closes.
    pub(crate) fn start_listening(&self) -> Result<(Channel, Arc<()>)> {
        let mut membership = lock(&self.membership);
        let channel = Channel::new(membership.channels.start, &self.endpoint)?;
        membership.channels.next();
        Ok((channel, Arc::clone(&membership.listening)))
    }

    /// The peer that has greeted a listener. It is not removed while the result is held.
    pub(crate) fn peer(&self, rank: Rank) -> Arc<Peer> {
        lock(&self.membership).peer(rank)
    }

    /// As `peer`, for a listener's address.
    pub(crate) fn add_peer(&self, address: &[u8]) -> Result<Arc<Peer>> {
        let mut membership = lock(&self.membership);
        let rank = self.endpoint.add_peer_within(address, self.timeout * FIRST_CONTACT_TIMEOUTS)?;
        Ok(membership.peer(rank))
    }

    /// Frees what is kept for the peers that have gone and have no connection left.
    pub(crate) fn remove_departed_peers(&self) {
        let Membership { peers, departures, departed, listening, .. } =
            &mut *lock(&self.membership);
        departed.extend(departures.try_iter());
        // One of them may have connected, sent and closed before its listener has accepted.
        if Arc::strong_count(listening) > 1 {
            return;
        }
        departed.retain(|rank| {
            let is_in_use = peers.get(rank).is_some_and(|peer| Arc::strong_count(peer) > 1);
            if !is_in_use {
                peers.remove(rank);
                // It fails only if the endpoint has closed.
                let _ = self.endpoint.remove_peer(*rank);
                tracing::info!(%rank, "forgot a peer that has gone");
            }
            is_in_use
        });
    }

    /// How long to wait for `peer`. An abort closes many comms, and each must not take the whole
    /// timeout to find out again that it has stopped.
    pub(crate) fn patience_with(&self, peer: &Peer) -> Duration {
        let is_silent = lock(&peer.overdue).as_ref().is_some_and(|flush| !flush.is_resolved());
        if is_silent { self.timeout / 50 } else { self.timeout }
    }
}

/// Reports each peer that leaves, until the engine stops.
fn watch(lane: Lane, next: PeerEventOp, report: Sender<Rank>) {
    let _ = lane.clone().submit_then(next, Options::new(), move |outcome| {
        let Ok(op) = outcome else { return };
        if let Some(PeerEvent::Left(rank)) = op.event() {
            let _ = report.send(rank);
        }
        watch(lane, op, report);
    });
}
