//! What the comms of one device share.

use std::collections::HashMap;
use std::ops::RangeFrom;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use pinlane::Rank;
use pinlane::buffer::{Loan, RegistrationCache, View};
use pinlane::domain::{Access, LibfabricOptions};
use pinlane::memory::Span;
use pinlane::progress::{Direction, Engine, Lane, OpError, Options, Ticket};
use pinlane::transport::{Endpoint, FlushOp, PeerEvent, PeerEventOp, Transport};

use crate::error::Result;
use crate::lock;
use crate::registration::Gpus;
use crate::tags::Channel;

/// The ops that may be outstanding, two for each send or receive. Beyond it NCCL is told to try again.
const MAX_IN_FLIGHT: usize = 1 << 16;
/// A new peer gets this many timeouts to answer, since a large job connects all at once.
const FIRST_CONTACT_TIMEOUTS: u32 = 10;
/// How long the peers get to take the news that we are going, before the endpoint closes.
const GOODBYE: Duration = Duration::from_millis(100);

pub(crate) struct Network {
    pub(crate) endpoint: Endpoint,
    pub(crate) cache: RegistrationCache,
    pub(crate) gpus: Gpus,
    /// For the messages that have no bytes, for which NCCL need not register any.
    pub(crate) empty: View,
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
        let domains = [endpoint.domain().clone()];
        // It keeps no idle entry, since NCCL frees memory as soon as it has deregistered it.
        let cache = RegistrationCache::builder().domain(domains[0].clone()).build()?;

        let mut byte = vec![0u8];
        let span = Span::host(byte.as_mut_ptr(), 1);
        // SAFETY: the loan keeps the vector, and its only view has no bytes to touch.
        let loan = unsafe { Loan::new(span, &domains, Access::LOCAL, byte)? };
        let empty = loan.view(..0).expect("it is inside the loan");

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
        Ok(Arc::new(Self { endpoint, cache, gpus, empty, timeout, membership, engine }))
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

    /// As `peer`, for a listener's address. A new peer is given up if it does not answer, because on
    /// verbs nothing tells that one which was never reached has died.
    pub(crate) fn add_peer(&self, address: &[u8], lane: &Lane) -> Result<Arc<Peer>> {
        let mut membership = lock(&self.membership);
        let rank = self.endpoint.add_peer(address)?;
        if !membership.peers.contains_key(&rank) {
            let (endpoint, patience) =
                (self.endpoint.clone(), self.timeout * FIRST_CONTACT_TIMEOUTS);
            lane.submit_then(endpoint.flush(rank), Options::new().timeout(patience), move |answer| {
                if answer.is_err_and(|failure| matches!(failure.error, OpError::TimedOut)) {
                    tracing::warn!(%rank, "gave up on a listener that was silent for {patience:?}");
                    let _ = endpoint.remove_peer(rank);
                }
            })?;
        }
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

impl Drop for Network {
    /// On verbs an endpoint that closes tells nobody, so a peer that closed its comms later would
    /// wait for us in vain. Removing the peers tells them.
    fn drop(&mut self) {
        let peers = self.endpoint.peers();
        if peers.into_iter().filter(|&rank| self.endpoint.remove_peer(rank).is_ok()).count() > 0 {
            thread::sleep(GOODBYE.min(self.timeout));
        }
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
