//! The window that users hold.

use std::fmt;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use super::collective::communicator::Communicator;
use super::inner::WindowInner;
use super::layout::place::local_offset;
use super::layout::plan::Flavour;
use super::ops::rma::Verb;
use super::ops::setup::TargetSetup;
use super::ops::tracker::{OpTracker, Scope};
use super::regions::attachments::Detached;
use super::regions::keep_alive::attach_or_leak;
use super::{ContactOp, ExposeError, FlushOp, Refused, RmaOp, Shape, WindowError, WindowStats};
use crate::Rank;
use crate::buffer::{Extent, Readable, Writable};
use crate::fork::Origin;
use crate::memory::Memory;
use crate::progress::{Direction, Lane, Op, Options, SourceKey, Ticket};

/// Memory that every rank of a job has exposed to the others, for one-sided puts and gets.
///
/// A rank learns about a peer the first time it targets it. Threads can share a window.
///
/// ```
/// use std::time::Duration;
///
/// use pinlane::buffer::Pool;
/// use pinlane::progress::Engine;
/// use pinlane::transport::embedded::Network;
/// use pinlane::{Rank, window::Window};
///
/// let engine = Engine::spawn()?;
/// let endpoint = Network::new().connect_all(&[&engine])?.remove(0);
/// let pool = Pool::builder(4).domain(endpoint.domain().clone()).build()?;
/// let window = Window::builder(&endpoint).displacement_unit(4).allocate(64)?;
///
/// let mut word = pool.take()?;
/// word.copy_from_slice(b"ping");
/// window.put(Rank::new(0), 3, word)?;
/// window.flush(Rank::new(0))?.wait(Duration::from_secs(60))??;
///
/// let mut seen = [0; 4];
/// window.copy_out(12, &mut seen)?;
/// assert_eq!(&seen, b"ping");
/// window.close()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// Peers can write its memory at any time, so it gives copies and never a slice:
///
/// ```compile_fail,E0608
/// fn first_byte(window: &pinlane::window::Window) -> u8 {
///     window[0]
/// }
/// ```
///
/// A buffer cannot be touched while an op has it:
///
/// ```compile_fail,E0382
/// # use pinlane::{Rank, buffer::Entry, window::Window};
/// fn scribble(window: &Window, mut buffer: Entry) {
///     let _ticket = window.put(Rank::new(1), 0, buffer);
///     buffer[0] = 1;
/// }
/// ```
///
/// Dropping a window does not wait for anybody. Since peers may still be using its memory, that
/// and its endpoints then stay until the engine stops. [`close`](Self::close) releases them.
pub struct Window {
    pub(super) inner: Arc<WindowInner>,
    pub(super) tracker: SourceKey<OpTracker>,
    lane: Lane,
    /// Locked for the length of a collective. An error is why the last one failed.
    pub(super) communicator: Mutex<Result<Communicator, WindowError>>,
    shape: Shape,
    /// Where our data starts in the segment, if the window is allocated.
    offset: u64,
    pub(super) timeout: Duration,
    origin: Origin,
    /// The segment's, if we made it. It goes with the handle, even where the memory has to stay.
    _descriptor: Option<OwnedFd>,
}

impl Window {
    pub(super) fn start(
        inner: WindowInner,
        descriptor: Option<OwnedFd>,
        communicator: Communicator,
        shape: Shape,
        offset: u64,
        timeout: Duration,
    ) -> Result<Self, WindowError> {
        let inner = Arc::new(inner);
        let engine = inner.endpoints[0].engine();
        let lane = engine.independent_lane(Direction::Send);
        let tracker = attach_or_leak(engine, OpTracker::new(Arc::clone(&inner), lane.clone()))?;
        Ok(Self {
            inner,
            tracker,
            lane,
            communicator: Mutex::new(Ok(communicator)),
            shape,
            offset,
            timeout,
            origin: Origin::current(),
            _descriptor: descriptor,
        })
    }

    /// A forked child shares the segment with its parent, and may have inherited a held lock.
    #[inline]
    pub(super) fn check_origin(&self) -> Result<(), WindowError> {
        if self.origin.is_inherited() { Err(WindowError::Forked) } else { Ok(()) }
    }

    /// This rank.
    pub fn rank(&self) -> Rank {
        self.inner.topology.me
    }

    /// How many ranks there are.
    #[inline]
    pub fn ranks(&self) -> u32 {
        self.inner.topology.plan.ranks
    }

    /// Changes how long each later op, and each round of a later collective, may take.
    pub fn set_timeout(&mut self, timeout: Duration) {
        self.timeout = timeout;
    }

    /// Copies all of `buffer` into `target`'s memory, starting `displacement` of its units in.
    ///
    /// The ticket resolves once the bytes are visible there. Ops keep no order among themselves:
    /// wait for one, or for a [`flush`](Self::flush), before starting another that depends on it.
    /// The ticket can be dropped, since a flush reports failures too.
    ///
    /// Lock-free and allocates nothing, once the peer is set up. It blocks only while the engine
    /// has as many ops as it allows.
    ///
    /// # Errors
    ///
    /// The call refuses a rank that is out of range, a buffer that is not registered with each of
    /// the window's domains, and bytes that are known not to fit. Where that takes asking the peer,
    /// it is the op that fails, with the same error and before any of the bytes is sent.
    #[inline]
    pub fn put<B: Readable>(
        &self,
        target: Rank,
        displacement: u64,
        buffer: B,
    ) -> Result<Ticket<RmaOp<B>>, Refused<B>> {
        self.access(Verb::Put, target, displacement, buffer)
    }

    /// Fills all of `buffer` from `target`'s memory. Otherwise as [`put`](Self::put).
    #[inline]
    pub fn get<B: Writable>(
        &self,
        target: Rank,
        displacement: u64,
        buffer: B,
    ) -> Result<Ticket<RmaOp<B>>, Refused<B>> {
        self.access(Verb::Get, target, displacement, buffer)
    }

    #[inline]
    fn access<B: Readable>(
        &self,
        verb: Verb,
        target: Rank,
        displacement: u64,
        buffer: B,
    ) -> Result<Ticket<RmaOp<B>>, Refused<B>> {
        if let Err(reason) = self.check_access(target, displacement, buffer.extent()) {
            return Err(Refused { reason, value: buffer });
        }
        self.submit(RmaOp::new(self.setup(target), verb, displacement, buffer))
            .map_err(|Refused { reason, value }| Refused { reason, value: value.into_buffer() })
    }

    #[inline]
    fn check_access(
        &self,
        target: Rank,
        displacement: u64,
        Extent { region, range, .. }: Extent<'_>,
    ) -> Result<(), WindowError> {
        self.check_rank(target)?;
        if let Some(shape) = self.inner.peers.shape(target) {
            shape.offset(target, displacement, range.len() as u64)?;
        }
        // Even for a direct copy, so that what works does not depend on where ranks are placed.
        match self.inner.domains.iter().find(|&domain| region.registration(&**domain).is_none()) {
            Some(domain) => Err(WindowError::NotRegistered { domain: domain.info().name.clone() }),
            None => Ok(()),
        }
    }

    #[inline]
    fn check_rank(&self, rank: Rank) -> Result<(), WindowError> {
        match self.ranks() {
            ranks if rank.get() < ranks => Ok(()),
            ranks => Err(WindowError::NoSuchRank { rank, ranks }),
        }
    }

    #[inline]
    fn setup(&self, target: Rank) -> TargetSetup {
        TargetSetup::new(self.tracker, target, self.timeout)
    }

    #[inline]
    pub(super) fn submit<O: Op>(&self, op: O) -> Result<Ticket<O>, Refused<O>> {
        if let Err(reason) = self.check_origin() {
            return Err(Refused { reason, value: op });
        }
        self.lane
            .submit_with(op, Options::new().wait_for_room(self.timeout))
            .map_err(|refused| Refused { reason: refused.reason.into(), value: refused.value })
    }

    /// Resolves once every earlier op on `target` has ended, so that its puts are visible there.
    ///
    /// It fails if one of them failed or was cancelled, unless a flush or fence has reported that
    /// already. Its guarantees are those of [`put`](Self::put).
    pub fn flush(&self, target: Rank) -> Result<Ticket<FlushOp>, WindowError> {
        self.check_rank(target)?;
        let scope = Scope { target: Some(target), until_released: false };
        Ok(self.submit(FlushOp::new(self.tracker, scope, self.timeout))?)
    }

    /// As [`flush`](Self::flush), for every target. Of several failures it reports one.
    pub fn flush_all(&self) -> Result<Ticket<FlushOp>, WindowError> {
        let scope = Scope { target: None, until_released: false };
        Ok(self.submit(FlushOp::new(self.tracker, scope, self.timeout))?)
    }

    /// Sets `rank` up now rather than on first use, which makes its [`shape`](Self::shape) known.
    /// In a dynamic window it brings its [`regions`](Self::regions) up to date instead.
    ///
    /// Its guarantees are those of [`put`](Self::put).
    pub fn contact(&self, rank: Rank) -> Result<Ticket<ContactOp>, WindowError> {
        self.check_rank(rank)?;
        Ok(self.submit(ContactOp(self.setup(rank)))?)
    }

    /// The size and unit of `rank`'s part: known from the start for this rank or if all are alike,
    /// and otherwise once it is set up. `None` in a dynamic window. Wait-free; allocates nothing.
    pub fn shape(&self, rank: Rank) -> Option<Shape> {
        self.check_rank(rank).ok()?;
        let is_ours = rank == self.rank() && self.inner.topology.plan.flavour != Flavour::Dynamic;
        if is_ours { Some(self.shape) } else { self.inner.peers.shape(rank) }
    }

    /// The addresses that `rank` had attached to a dynamic window when an op last looked, in order.
    /// Lock-free, apart from allocating the result.
    pub fn regions(&self, rank: Rank) -> Vec<Range<u64>> {
        self.inner.peers.dynamic(rank).map_or_else(Vec::new, |peer| {
            peer.with_list(|list| {
                list.regions.iter().map(|each| each.address..each.address + each.len).collect()
            })
        })
    }

    /// How many peers this rank has set up, and the remote reads that took. Wait-free.
    pub fn stats(&self) -> WindowStats {
        let counters = &self.inner.counters;
        WindowStats {
            peers_set_up: counters.peers_set_up.get(),
            set_up_reads: counters.set_up_reads.get(),
            region_list_reads: counters.region_list_reads.get(),
        }
    }

    /// Copies `source` into this rank's own part, `offset` bytes in. In a dynamic window, `offset`
    /// is an address. A peer that writes the same bytes meanwhile leaves a mix of both.
    ///
    /// Allocates nothing. Lock-free, except in a dynamic window or on device memory.
    pub fn copy_in(&self, offset: u64, source: &[u8]) -> Result<(), WindowError> {
        self.with_own(offset, source.len(), |memory, offset| Ok(memory.copy_in(offset, source)?))
    }

    /// Fills `target` from this rank's own part. Otherwise as [`copy_in`](Self::copy_in).
    pub fn copy_out(&self, offset: u64, target: &mut [u8]) -> Result<(), WindowError> {
        self.with_own(offset, target.len(), |memory, offset| Ok(memory.copy_out(offset, target)?))
    }

    fn with_own(
        &self,
        offset: u64,
        len: usize,
        copy: impl FnOnce(&Memory, usize) -> Result<(), WindowError>,
    ) -> Result<(), WindowError> {
        self.check_origin()?;
        let (rank, len) = (self.rank(), len as u64);
        if self.inner.topology.plan.flavour == Flavour::Dynamic {
            let attachments = self.inner.attachments();
            return match attachments.find(offset, len) {
                Some((memory, offset)) => copy(memory, offset),
                None if len == 0 => Ok(()),
                None => Err(WindowError::NotAttached { rank, address: offset, len }),
            };
        }
        let offset = Shape { displacement_unit: 1, ..self.shape }.offset(rank, offset, len)?;
        match &self.inner.own {
            Some(own) => copy(own.memory(), local_offset(offset)),
            None => copy(self.inner.segment.memory(), local_offset(self.offset + offset)),
        }
    }

    /// Registers `memory`, and lets peers of a dynamic window reach it from `address` on.
    ///
    /// Addresses are the caller's to choose: numbers that the ranks have agreed on, or the memory's
    /// real address. One access cannot span two regions. Not collective; blocking; allocates.
    pub fn attach(&self, address: u64, memory: Memory) -> Result<(), ExposeError> {
        let WindowInner { topology, segment, domains, .. } = &*self.inner;
        match self.check_dynamic() {
            Ok(()) => self.inner.attachments().attach(topology, segment, domains, address, memory),
            Err(reason) => Err(ExposeError::new(reason, Some(memory))),
        }
    }

    /// Withdraws the region that was attached at `address`. Not collective; blocking; allocates.
    ///
    /// An access that starts after this returns is refused. One that is under way may still land,
    /// and no provider can be trusted to stop it, so the memory stays registered, and counts
    /// towards `max_regions`, until the next [`fence`](Self::fence).
    pub fn detach(&self, address: u64) -> Result<Detached, WindowError> {
        self.check_dynamic()?;
        self.inner.attachments().detach(&self.inner.topology, &self.inner.segment, address)
    }

    fn check_dynamic(&self) -> Result<(), WindowError> {
        self.check_origin()?;
        match self.inner.topology.plan.flavour {
            Flavour::Dynamic => Ok(()),
            _ => Err(WindowError::invalid("only a dynamic window attaches and detaches memory")),
        }
    }
}

impl fmt::Debug for Window {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Window")
            .field("rank", &self.rank())
            .field("ranks", &self.ranks())
            .field("flavour", &self.inner.topology.plan.flavour)
            .field("stats", &self.stats())
            .finish_non_exhaustive()
    }
}
