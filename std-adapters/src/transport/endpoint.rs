//! A transport that knows its job.

use std::fmt;
use std::sync::{Arc, Mutex, Weak};

use pinlane_core::sync::{AtomicU32, Ordering};

use super::address::{Contact, Identity};
use super::backend::Siblings;
use super::directory::Directory;
use super::driver::{Driver, Membership};
use super::paged::{PageList, PagedOp, Way};
use super::rank_map::RankMap;
use super::roster::Roster;
use super::tag::TagLayout;
use super::transfer::Transfer;
use super::{ReadOp, RecvOp, SendOp, Tag, Transport, TransportError, WriteOp};
use crate::Rank;
use crate::buffer::{Readable, Writable};
use crate::domain::{Domain, RemoteKey};
use crate::fork::Origin;
use crate::progress::{Handle, SourceKey};

/// One rank's connection to its job, or to [peers that come and go](Self::open).
///
/// Making an op is wait-free, allocates nothing and cannot fail, and the same goes for each getter.
/// The op checks its rank, tag, key, bounds and buffer when it starts, and fails with a
/// [`TransportError`] before anything is posted.
///
/// Transmits to one peer keep their order. On an [independent
/// lane](crate::progress::Handle::independent_lane), a send, receive or pipelined transfer that
/// waits for one peer holds up no other's.
///
/// Ops for a peer that is known to be dead fail with [`TransportError::PeerLost`]. A stopped peer
/// is not, and in a fixed job nor is a dead one from which there are only receives. So wait with a
/// timeout, or give the op a [deadline](crate::progress::Options::timeout).
///
/// Clones are the same endpoint. It closes when the last is dropped or its engine stops, and ops
/// that have not finished by then fail.
///
/// ```
/// use std::convert::Infallible;
/// use std::time::Duration;
/// use pinlane::Rank;
/// use pinlane::buffer::{Buffer, Pool};
/// use pinlane::progress::{Direction, Engine};
/// use pinlane::transport::{Endpoint, embedded::Network};
///
/// let (engine, rank) = (Engine::inline()?, Rank::new(0));
/// let all_gather = |own: &[u8]| Ok::<_, Infallible>(vec![own.to_vec()]);
/// let endpoint = Endpoint::connect(&engine, Network::new().open()?, rank, 1, all_gather)?;
///
/// let pool = Pool::builder(4).exposed().domain(endpoint.domain().clone()).build()?;
/// let (target, mut source) = (pool.take()?, pool.take()?);
/// source.copy_in(0, b"ping")?;
/// let write = endpoint.write(rank, &target.remote_key(&**endpoint.domain())?, source);
/// engine.lane(Direction::Send).submit(write)?.wait(Duration::from_secs(60))??;
///
/// let mut bytes = [0; 4];
/// target.copy_out(0, &mut bytes)?;
/// assert_eq!(&bytes, b"ping");
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Endpoint(Arc<Inner>);

struct Inner {
    roster: Roster,
    driver: SourceKey<Driver>,
    engine: Handle,
    siblings: Siblings,
    /// The driver closes when this has gone.
    in_use: Option<Arc<()>>,
    windows: AtomicU32,
    /// Weak, because what is kept holds this endpoint.
    kept: Mutex<Weak<KeptMemory>>,
}

/// Where a new endpoint stands among its peers.
struct Place {
    rank: Rank,
    tags: TagLayout,
    contacts: Arc<[Option<Contact>]>,
    address: Vec<u8>,
    identity: Option<Identity>,
}

/// The memory of an endpoint's windows that were never closed.
pub(crate) type KeptMemory = Mutex<Vec<Box<dyn Send>>>;

impl Endpoint {
    /// Joins a job of `ranks` ranks as `rank`, with `engine` making the progress.
    ///
    /// `all_gather` is the runtime's own bootstrap: it is given this rank's address, and returns
    /// every rank's, in rank order. It is the only thing here that waits for peers, so it must
    /// have a deadline. Blocking; allocates.
    ///
    /// # Errors
    ///
    /// `rank` is not below `ranks`, `all_gather` failed or gave bad addresses, or the engine has
    /// stopped.
    pub fn connect<E: fmt::Display>(
        engine: &Handle,
        transport: impl Into<Transport>,
        rank: Rank,
        ranks: u32,
        all_gather: impl FnOnce(&[u8]) -> Result<Vec<Vec<u8>>, E>,
    ) -> Result<Self, TransportError> {
        if rank.get() >= ranks {
            return Err(TransportError::NoSuchRank { rank, ranks });
        }
        let transport = transport.into();
        let addresses = all_gather(&transport.address())
            .map_err(|error| TransportError::Bootstrap(error.to_string()))?;
        if addresses.len() != ranks as usize {
            let found = addresses.len();
            return Err(TransportError::Bootstrap(format!(
                "got {found} addresses for {ranks} ranks"
            )));
        }
        Self::with_addresses(engine, transport, rank, &addresses)
    }

    /// As [`connect`](Self::connect), with each rank's [`Transport::address`] already at hand.
    ///
    /// A rank whose address is empty, or is on another network, is unreachable. A peer enters the
    /// provider's address vector on first use.
    pub fn with_addresses(
        engine: &Handle,
        transport: impl Into<Transport>,
        rank: Rank,
        addresses: &[impl AsRef<[u8]>],
    ) -> Result<Self, TransportError> {
        let transport = transport.into();
        let too_many = || {
            let (ranks, name) = (addresses.len(), transport.name());
            TransportError::Bootstrap(format!("{ranks} ranks do not fit in the tag bits of {name}"))
        };
        let ranks = u32::try_from(addresses.len()).map_err(|_| too_many())?;
        let tags = TagLayout::new(transport.limits.tag_bits, ranks).ok_or_else(too_many)?;
        let own = addresses.get(rank.index()).ok_or(TransportError::NoSuchRank { rank, ranks })?;
        if own.as_ref() != transport.address() {
            let fault = format!("the address in place {rank} is not that of rank {rank}");
            return Err(TransportError::Bootstrap(fault));
        }
        let contacts = (0..).zip(addresses);
        let contacts =
            contacts.map(|(peer, record)| transport.contact(Rank::new(peer), record.as_ref()));
        let contacts = contacts.collect::<Result<_, _>>()?;

        let address = transport.address();
        Self::start(engine, transport, Place { rank, tags, contacts, address, identity: None })
    }

    pub(super) fn start_open(
        engine: &Handle,
        mut transport: Transport,
    ) -> Result<Self, TransportError> {
        let tags = TagLayout::open(transport.limits.tag_bits).ok_or_else(|| {
            let (name, bits) = (transport.name(), transport.limits.tag_bits);
            TransportError::Bootstrap(format!(
                "{name} has {bits} tag bits, and peers that come and go need 40"
            ))
        })?;
        transport.backend.become_open(&mut transport.network);
        if !transport.limits.has_wildcards {
            transport = transport.with_announcements(tags);
        }
        let (identity, address) = transport.open_address()?;
        let contacts = Arc::from([Some(identity.read_address(&address)?.contact)]);
        let (rank, identity) = (Rank::new(0), Some(identity));
        Self::start(engine, transport, Place { rank, tags, contacts, address, identity })
    }

    fn start(engine: &Handle, transport: Transport, place: Place) -> Result<Self, TransportError> {
        let Place { rank, tags, contacts, address, identity } = place;
        let Transport { backend, domain, name, limits, siblings, .. } = transport;
        let max_rank = tags.max_source() / 2;
        let (membership, salt) = match identity {
            Some(Identity { incarnation, .. }) => {
                (Membership::open(&domain)?, incarnation.0 as u32 & max_rank | (max_rank + 1))
            }
            None => (Membership::default(), 0),
        };
        let roster = Roster {
            name,
            rank,
            domain,
            limits,
            tags,
            contacts,
            guests: RankMap::new(1),
            directory: Arc::new(Directory::new(max_rank)),
            address: address.into(),
            identity,
            salt,
            origin: Origin::current(),
        };
        let in_use = Arc::new(());
        let driver = Driver::new(backend, roster.clone(), membership, Arc::downgrade(&in_use));
        let driver = engine.attach(driver).map_err(|_| TransportError::EngineStopped)?;
        let (engine, windows) = (engine.clone(), AtomicU32::new(0));
        Ok(Self(Arc::new(Inner {
            roster,
            driver,
            engine,
            siblings,
            in_use: Some(in_use),
            windows,
            kept: Mutex::default(),
        })))
    }

    /// Opens another transport on this endpoint's domain, as [`Transport::sibling`] does.
    pub fn sibling_transport(&self) -> Result<Transport, TransportError> {
        (self.0.siblings)()
    }

    /// Sends all of `buffer` to rank `to`.
    ///
    /// The op is done when the buffer can be reused, which may be before the message arrives, or
    /// only after its receive is posted. The next op of its lane starts once it is posted.
    #[inline]
    #[must_use = "an op does nothing until it is submitted"]
    pub fn send<B: Readable>(&self, to: Rank, tag: Tag, buffer: B) -> SendOp<B> {
        SendOp { transfer: Transfer::new(self.0.driver, to, buffer), tag }
    }

    /// Receives the oldest unmatched message from rank `from` with `tag`, however early it came.
    ///
    /// A message longer than `buffer` is an error. The next op of its lane starts at once.
    ///
    /// If it is cancelled or times out, a message that it has matched is either in its outcome, as
    /// [`RecvOp::received`] tells, or goes to the next receive from that rank with that tag.
    #[inline]
    #[must_use = "an op does nothing until it is submitted"]
    pub fn recv<B: Writable>(&self, from: Rank, tag: Tag, buffer: B) -> RecvOp<B> {
        RecvOp { transfer: Transfer::new(self.0.driver, from, buffer), tag }
    }

    /// Fills `buffer` from the start of `key`'s range, which rank `from` must have issued.
    ///
    /// The peer's engine must be making progress. The op holds its lane until it is done.
    #[inline]
    #[must_use = "an op does nothing until it is submitted"]
    pub fn read<B: Writable>(&self, from: Rank, key: &RemoteKey, buffer: B) -> ReadOp<B> {
        self.read_any(from, key, buffer)
    }

    /// As [`read`](Self::read), for a caller whose types do not show that the buffer is writable.
    /// If it is not, the op fails.
    #[inline]
    pub(crate) fn read_any<B>(&self, from: Rank, key: &RemoteKey, buffer: B) -> ReadOp<B> {
        ReadOp { transfer: Transfer::new(self.0.driver, from, buffer), key: *key, pipelined: false }
    }

    /// Copies all of `buffer` to the start of `key`'s range, which rank `to` must have issued.
    ///
    /// The peer's engine must be making progress. The op holds its lane until it is done, which is
    /// when the provider says that the bytes are delivered. On verbs they may then still be in the
    /// peer's NIC, so tell the peer with a [dependent](crate::progress::Options::depend_on_earlier)
    /// send.
    #[inline]
    #[must_use = "an op does nothing until it is submitted"]
    pub fn write<B: Readable>(&self, to: Rank, key: &RemoteKey, buffer: B) -> WriteOp<B> {
        WriteOp { transfer: Transfer::new(self.0.driver, to, buffer), key: *key, pipelined: false }
    }

    /// Copies the `local` pages of `buffer` to the `remote` pages of `key`'s range, which rank `to`
    /// must have issued. It looks at no page: the engine does.
    ///
    /// As with [`write`](Self::write), the peer's engine must be making progress, and the op holds
    /// its lane until it is done. To tell the peer, give it a [notice](PagedOp::notice).
    #[inline]
    #[must_use = "an op does nothing until it is submitted"]
    pub fn write_pages<B: Readable>(
        &self,
        to: Rank,
        key: &RemoteKey,
        buffer: B,
        local: PageList,
        remote: PageList,
    ) -> PagedOp<B> {
        PagedOp::new(self.0.driver, (Way::Write, to, key), buffer, [local, remote])
    }

    /// Fills the `local` pages of `buffer` from the `remote` pages of `key`'s range, which rank
    /// `from` must have issued. Otherwise as [`write_pages`](Self::write_pages).
    #[inline]
    #[must_use = "an op does nothing until it is submitted"]
    pub fn read_pages<B: Writable>(
        &self,
        from: Rank,
        key: &RemoteKey,
        buffer: B,
        local: PageList,
        remote: PageList,
    ) -> PagedOp<B> {
        PagedOp::new(self.0.driver, (Way::Read, from, key), buffer, [local, remote])
    }

    /// The domain that this endpoint's buffers must be registered with.
    #[inline]
    pub fn domain(&self) -> &Arc<dyn Domain> {
        &self.0.roster.domain
    }

    /// The engine whose lanes run this endpoint's ops.
    #[inline]
    pub fn engine(&self) -> &Handle {
        &self.0.engine
    }

    /// This endpoint's rank. An open endpoint's is 0.
    #[inline]
    pub fn rank(&self) -> Rank {
        self.0.roster.rank
    }

    /// How many ranks the job has. For an open endpoint that is 1: see [`peers`](Self::peers).
    #[inline]
    pub fn ranks(&self) -> u32 {
        self.0.roster.contacts.len() as u32
    }

    /// The provider's name, or `embedded`.
    pub fn name(&self) -> &str {
        &self.0.roster.name
    }

    /// Whether `rank` is on this endpoint's network. It says nothing of whether it is alive.
    /// An open endpoint reaches its [`peers`](Self::peers), and takes a short lock to tell.
    pub fn reaches(&self, rank: Rank) -> bool {
        let is_guest = || self.look(|listing| listing.address_of(rank).is_some()) == Ok(true);
        self.0.roster.contact(rank).is_ok() || self.0.roster.identity.is_some() && is_guest()
    }

    /// The longest message, in bytes. Reads and writes have no limit.
    pub fn max_message_len(&self) -> usize {
        self.0.roster.limits.max_message
    }

    /// The largest tag: at least 65,535, and `u32::MAX` in a job of up to 32,768 ranks on a
    /// provider with 48 tag bits or more. An open endpoint has 24 bits of those 48, and all 32 of 56.
    pub fn max_tag(&self) -> Tag {
        Tag::new(self.0.roster.tags.max())
    }

    #[inline]
    pub(super) fn roster(&self) -> &Roster {
        &self.0.roster
    }

    #[inline]
    pub(super) fn driver(&self) -> SourceKey<Driver> {
        self.0.driver
    }

    pub(crate) fn kept_memory(&self) -> &Mutex<Weak<KeptMemory>> {
        &self.0.kept
    }

    /// Numbers the windows on this endpoint, which every rank creates in the same order.
    pub(crate) fn next_window(&self) -> u32 {
        self.0.windows.fetch_add(1, Ordering::Relaxed)
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        self.in_use = None;
        self.engine.nudge();
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Endpoint")
            .field("name", &self.name())
            .field("rank", &self.rank())
            .field("ranks", &self.ranks())
            .finish_non_exhaustive()
    }
}
