//! The calls and ops with which an open endpoint's peers come and go.

use std::fmt;
use std::time::{Duration, Instant};

use super::address::{Identity, MAX_OPEN_LEN};
use super::directory::{Change, Directory, Listing, PeerEvent};
use super::driver::{Driver, FlushSerial};
use super::{Endpoint, Tag, Transport, TransportError};
use crate::Rank;
use crate::domain::DomainError;
use crate::progress::{Context, Custody, Handle, Op, OpError, SourceKey, Step};

impl Endpoint {
    /// The longest [`address`](Self::address) of an open endpoint. That leaves 16 of 128 bytes.
    pub const MAX_ADDRESS_LEN: usize = MAX_OPEN_LEN;

    /// Opens an endpoint that has no peers yet, with `engine` making the progress. Allocates.
    ///
    /// It is rank 0 to itself, and gives each peer a rank of its own choosing. So two endpoints do
    /// not agree on ranks, and a rank whose peer has been removed names no later one.
    ///
    /// ```
    /// use std::time::Duration;
    /// use pinlane::buffer::{Local, Registered};
    /// use pinlane::progress::{Direction, Engine};
    /// use pinlane::transport::{Endpoint, Tag, Tags, embedded::Network};
    ///
    /// let (engine, network) = (Engine::spawn()?, Network::new());
    /// let lane = engine.independent_lane(Direction::Send);
    /// let server = Endpoint::open(&engine, network.open()?)?;
    /// let client = Endpoint::open(&engine, network.open()?)?;
    ///
    /// let peer = client.add_peer(server.address())?;
    /// let hello = Registered::<Local>::new(b"hello".to_vec().into(), &[client.domain().clone()])?;
    /// lane.submit(client.send(peer, Tag::new(7), hello))?;
    ///
    /// let room = Registered::<Local>::new(vec![0; 64].into(), &[server.domain().clone()])?;
    /// let request = lane.submit(server.recv_any(Tags::ANY, room))?.wait(Duration::from_secs(60))??;
    /// assert_eq!((request.tag(), request.received()), (Some(Tag::new(7)), 5));
    /// assert_eq!(server.peers(), [request.source().unwrap()]);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    ///
    /// The engine has stopped, the provider has fewer than 40 tag bits or too long an address, or
    /// the endpoint's own small buffer cannot be registered.
    pub fn open(engine: &Handle, transport: impl Into<Transport>) -> Result<Self, TransportError> {
        Self::start_open(engine, transport.into())
    }

    /// What others need in order to reach this endpoint. Pass it on whole, and no more.
    ///
    /// An open endpoint's is for [`add_peer`](Self::add_peer), and is never that of another, not
    /// even of one that restarts on the same port. In a fixed job it is [`Transport::address`].
    pub fn address(&self) -> &[u8] {
        &self.roster().address
    }

    /// Makes a peer of the open endpoint with this [`address`](Self::address), and gives its rank.
    ///
    /// The other side learns of this one by itself. Ops can be submitted at once: transmits wait
    /// for its answer, and fail with [`TransportError::PeerLost`] if it has gone. An address that is
    /// a peer's already gives that peer's rank, unless it has [left](PeerEvent::Left).
    ///
    /// It takes a short lock and allocates, but waits for neither the peer nor the engine.
    ///
    /// # Errors
    ///
    /// The address is damaged, a fixed job's, or on another network; there are 65,536 peers; or
    /// this endpoint belongs to a fixed job.
    pub fn add_peer(&self, address: &[u8]) -> Result<Rank, TransportError> {
        self.add_peer_within(address, Duration::MAX)
    }

    /// As [`add_peer`](Self::add_peer), but a new peer that has not answered after `timeout` has
    /// [left](PeerEvent::Left), up to 250 ms later. On verbs nothing else tells that a peer which
    /// was never reached has died. One that was only slow is told, and can be added again.
    pub fn add_peer_within(
        &self,
        address: &[u8],
        timeout: Duration,
    ) -> Result<Rank, TransportError> {
        let (identity, deadline) = (self.identity()?, Instant::now().checked_add(timeout));
        let address = identity.read_address(address)?;
        if address.incarnation == identity.incarnation {
            return Ok(self.rank());
        }
        self.change(|directory, listing| match listing.rank_of(address.incarnation) {
            Some(rank) => Ok(rank),
            None => {
                let rank = listing.add(&address)?;
                directory.request(listing, Change::Add(rank, address, deadline));
                Ok(rank)
            }
        })
    }

    /// Ends a peer's ops with [`TransportError::NoSuchPeer`], discards the messages that it has sent
    /// or goes on to send, and tells it so. Sends that have completed still reach it.
    ///
    /// Call it for a peer that has [left](PeerEvent::Left), too: that frees what is kept for it.
    /// It takes a short lock and allocates, but waits for neither the peer nor the engine.
    ///
    /// # Errors
    ///
    /// `peer` is not a peer, or this endpoint belongs to a fixed job.
    pub fn remove_peer(&self, peer: Rank) -> Result<(), TransportError> {
        self.identity()?;
        self.change(|directory, listing| {
            listing.remove(peer)?;
            directory.request(listing, Change::Remove(peer));
            Ok(())
        })
    }

    /// The peers that were added, by either side, and have not been removed here, in rising order.
    /// A fixed job has none. It takes a short lock, and allocates.
    pub fn peers(&self) -> Vec<Rank> {
        let mut peers: Vec<_> = self.look(|listing| listing.peers().collect()).unwrap_or_default();
        peers.sort_unstable();
        peers
    }

    /// The address of one of the [`peers`](Self::peers). It takes a short lock, and allocates.
    pub fn peer_address(&self, peer: Rank) -> Option<Vec<u8>> {
        self.look(|listing| Some(listing.address_of(peer)?.record.to_vec())).ok()?
    }

    /// Takes the oldest [`PeerEvent`], and waits if there is none. The next op of its lane starts
    /// at once. Cancelling it loses no event, and removing a peer drops those that are about it.
    #[must_use = "an op does nothing until it is submitted"]
    pub fn peer_event(&self) -> PeerEventOp {
        PeerEventOp { endpoint: self.driver(), event: None }
    }

    /// Waits until `peer`'s engine has answered, and so has every message whose send had completed
    /// when this op started. This endpoint can then close, or its process exit, and lose none.
    ///
    /// The next op of its lane starts at once.
    #[must_use = "an op does nothing until it is submitted"]
    pub fn flush(&self, peer: Rank) -> FlushOp {
        FlushOp { endpoint: self.driver(), peer, serial: None }
    }

    /// Drops the next message from `from` with `tag`, such as the reply to a call that has timed out.
    ///
    /// It is a receive with no buffer and no ticket, so it takes its turn after those that have
    /// started and before those that are submitted later. It lasts until its message comes or the
    /// peer goes. It takes a short lock and allocates, but waits for neither the peer nor the engine.
    ///
    /// # Errors
    ///
    /// The rank or the tag is wrong.
    pub fn discard(&self, from: Rank, tag: Tag) -> Result<(), TransportError> {
        self.roster().tags.pack(from, tag)?;
        self.change(|directory, listing| {
            if listing.address_of(from).is_none() {
                self.roster().contact(from)?;
            }
            directory.request(listing, Change::Discard(from, tag));
            Ok(())
        })
    }

    fn identity(&self) -> Result<&Identity, TransportError> {
        self.roster().identity.as_ref().ok_or(TransportError::FixedJob)
    }

    /// A forked child keeps off the lock, which a thread that it lacks may hold.
    pub(super) fn look<T>(&self, look: impl FnOnce(&mut Listing) -> T) -> Result<T, DomainError> {
        DomainError::check_origin(self.roster().origin, self.name())?;
        Ok(look(&mut self.roster().directory.lock()))
    }

    fn change<T>(
        &self,
        change: impl FnOnce(&Directory, &mut Listing) -> Result<T, TransportError>,
    ) -> Result<T, TransportError> {
        let directory = &*self.roster().directory;
        let result =
            self.look(|listing| listing.check_open().and_then(|()| change(directory, listing)))?;
        self.engine().nudge();
        result
    }
}

/// Waits for a peer to join or leave. Made by [`Endpoint::peer_event`].
pub struct PeerEventOp {
    endpoint: SourceKey<Driver>,
    event: Option<PeerEvent>,
}

impl PeerEventOp {
    /// The event, if the op is done. Submitting it again takes the next.
    pub fn event(&self) -> Option<PeerEvent> {
        self.event
    }
}

impl Op for PeerEventOp {
    fn poll(&mut self, cx: &mut Context<'_>) -> Step {
        let token = cx.token();
        let driver = cx.source(self.endpoint).ok_or(TransportError::Closed);
        let taken = driver.and_then(|driver| driver.take_event(token));
        self.event = taken.as_ref().ok().copied().flatten();
        step(taken.map(|event| event.is_some()), cx)
    }

    fn stop(&mut self, cx: &mut Context<'_>) -> Custody {
        stop_waiting(self.endpoint, cx)
    }

    fn abandon(&mut self, _: &mut Context<'_>) {
        self.event = None;
    }
}

/// Waits until a peer has what was sent to it. Made by [`Endpoint::flush`].
pub struct FlushOp {
    endpoint: SourceKey<Driver>,
    peer: Rank,
    /// `Some` while it runs.
    serial: Option<FlushSerial>,
}

impl FlushOp {
    /// The rank at the other end.
    pub fn peer(&self) -> Rank {
        self.peer
    }
}

impl Op for FlushOp {
    fn poll(&mut self, cx: &mut Context<'_>) -> Step {
        let token = cx.token();
        let driver = cx.source(self.endpoint).ok_or(TransportError::Closed);
        let awaited = driver.and_then(|driver| driver.flush(self.peer, self.serial, token));
        self.serial = awaited.as_ref().ok().copied().flatten();
        step(awaited.map(|serial| serial.is_none()), cx)
    }

    fn stop(&mut self, cx: &mut Context<'_>) -> Custody {
        self.serial = None;
        stop_waiting(self.endpoint, cx)
    }
}

fn step(is_done: Result<bool, TransportError>, cx: &mut Context<'_>) -> Step {
    match is_done {
        Ok(true) => Step::Done,
        Ok(false) => {
            cx.mark_posted();
            Step::Parked
        }
        Err(error) => Step::Failed(OpError::new(error)),
    }
}

fn stop_waiting(endpoint: SourceKey<Driver>, cx: &mut Context<'_>) -> Custody {
    let token = cx.token();
    if let Some(driver) = cx.source(endpoint) {
        driver.stop_waiting(token);
    }
    Custody::Released
}

impl fmt::Debug for PeerEventOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("PeerEventOp").field(&self.event).finish()
    }
}

impl fmt::Debug for FlushOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("FlushOp").field(&self.peer).finish()
    }
}
