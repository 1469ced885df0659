//! Transfers of a GPU's memory on any provider: directly, or through pinned staging.

mod op;
mod pipeline;
mod plan;

use std::sync::Arc;
use std::{fmt, slice};

pub use self::op::DeviceOp;
use self::pipeline::{CHUNK, DEPTH, Pipeline, Stager};
use self::plan::{Plan, Verb};
use super::paged::Way;
use super::{Endpoint, PageList, Tag, Tags, TransportError};
use crate::Rank;
use crate::buffer::{Device, Readable, Registered, Staging, Writable};
use crate::deferred;
use crate::domain::{Accelerator, Domain, RemoteKey};
use crate::gpu::{Copier, GpuError};
use crate::memory::{HostMemory, Memory, MemoryError, MemoryKind, MemorySource, page_size};

/// An [`Endpoint`] for buffers that may be in one GPU's memory, whatever the provider.
///
/// A buffer that is registered with the endpoint's domain goes directly, as host memory always does.
/// Any other of the GPU's goes through pinned staging. The peer cannot tell which, and needs nothing
/// but a plain endpoint. Only memory that peers read or write themselves cannot be staged.
///
/// Its ops are as the endpoint's, with these differences when they are staged:
///
/// - Making one takes its staging: the whole length for a message, and up to 2 MiB for a read or a
///   write. That is lock-free once warm, and otherwise blocks to pin more. A progress thread pins
///   nothing, so an op that is made there fails unless enough is [free](Self::staging).
/// - A send takes its place among its peer's transmits when its copy has ended. Its lane waits for
///   that, but a direct send of the same group may overtake it.
///
/// ```no_run
/// # use pinlane::{Rank, buffer::Pool, domain::Accelerator, memory::Vendor, progress::Lane};
/// use pinlane::transport::{DeviceEndpoint, Endpoint, Tag};
///
/// # fn send(endpoint: &Endpoint, lane: &Lane) -> Result<(), Box<dyn std::error::Error>> {
/// let gpu = Accelerator::open(Vendor::Cuda, 0)?;
/// let endpoint = DeviceEndpoint::new(endpoint, &gpu)?;
/// let pool = Pool::builder(8 << 20).device().memory_source(gpu);
/// let pool = endpoint.domains().iter().cloned().fold(pool, |pool, nic| pool.domain(nic)).build()?;
/// let ticket = lane.submit(endpoint.send(Rank::new(1), Tag::new(1), pool.take()?))?;
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct DeviceEndpoint {
    endpoint: Endpoint,
    stager: Arc<Stager>,
    is_direct: bool,
}

/// Host memory, which a progress thread does not get, since pinning it may wait for the device.
struct Pinnable;

impl MemorySource for Pinnable {
    fn allocate(&self, len: usize, align: usize) -> Result<Memory, MemoryError> {
        if deferred::is_progress_thread() {
            let cure = "a progress thread pins none, so take and drop that much on another first";
            return Err(MemoryError::Unsuitable(cure));
        }
        HostMemory.allocate(len, align)
    }
}

/// A provider may offer `FI_HMEM` although its libfabric was built without this vendor, or its NIC
/// cannot reach this GPU. Only registering some of the memory tells.
fn takes_memory_of(domain: &Arc<dyn Domain>, gpu: &Accelerator) -> Result<bool, MemoryError> {
    if !domain.info().memory_kinds.contains(MemoryKind::Device(gpu.device()).into()) {
        return Ok(false);
    }
    let trial = Registered::<Device>::new(gpu.allocate(page_size(), 1)?, slice::from_ref(domain));
    let note =
        |error: &_| tracing::warn!(%error, "the provider refuses GPU memory, which is staged");
    Ok(trial.inspect_err(note).is_ok())
}

impl DeviceEndpoint {
    /// Makes streams of its own, so that no copy of the caller's holds up a transfer. It pins
    /// nothing until an op needs it. Blocking; allocates.
    ///
    /// # Errors
    ///
    /// The driver refuses, or the endpoint's engine has stopped.
    pub fn new(endpoint: &Endpoint, gpu: &Arc<Accelerator>) -> Result<Self, TransportError> {
        let copier = Copier::new(endpoint.engine(), gpu).map_err(|error| match error {
            GpuError::Closed => TransportError::EngineStopped,
            error => error.into(),
        })?;
        let staging = Staging::builder().segment_size(4 * DEPTH * CHUNK).memory_source(Pinnable);
        let staging = staging.domain(gpu.clone()).domain(endpoint.domain().clone()).build();
        let stager = Stager::new(copier, staging.expect("the settings are constants"));
        let is_direct = takes_memory_of(endpoint.domain(), gpu)?;
        Ok(Self { endpoint: endpoint.clone(), stager: Arc::new(stager), is_direct })
    }

    /// Whether the provider takes this GPU's memory itself. That needs
    /// [`device_memory`](crate::domain::LibfabricOptions::device_memory), and a trial registration
    /// in [`new`](Self::new) to have succeeded.
    pub fn is_direct(&self) -> bool {
        self.is_direct
    }

    /// What to register the GPU's buffers with: the endpoint's domain if it [takes
    /// them](Self::is_direct), and otherwise nothing.
    pub fn domains(&self) -> &[Arc<dyn Domain>] {
        if self.is_direct() { slice::from_ref(self.endpoint.domain()) } else { &[] }
    }

    /// The endpoint underneath.
    #[inline]
    pub fn endpoint(&self) -> &Endpoint {
        &self.endpoint
    }

    /// The pinned memory that it stages through, to count, to trim, or to reserve by taking a block
    /// and dropping it.
    pub fn staging(&self) -> &Staging {
        &self.stager.staging
    }

    /// As [`Endpoint::send`]. A staged message is copied whole, and then sent.
    #[must_use = "an op does nothing until it is submitted"]
    pub fn send<B: Readable>(&self, to: Rank, tag: Tag, buffer: B) -> DeviceOp<B> {
        self.op(to, Verb::Send(tag), buffer)
    }

    /// As [`Endpoint::recv`]. A staged message is received whole, and then copied. If the op is
    /// cancelled or times out during that copy, its outcome waits for the copy, and has the message.
    #[must_use = "an op does nothing until it is submitted"]
    pub fn recv<B: Writable>(&self, from: Rank, tag: Tag, buffer: B) -> DeviceOp<B> {
        self.op(from, Verb::Receive(tag), buffer)
    }

    /// As [`Endpoint::recv_any`], and otherwise as [`recv`](Self::recv).
    #[must_use = "an op does nothing until it is submitted"]
    pub fn recv_any<B: Writable>(&self, tags: impl Into<Tags>, buffer: B) -> DeviceOp<B> {
        self.op(self.endpoint.rank(), Verb::ReceiveAny(tags.into()), buffer)
    }

    /// As [`Endpoint::read`]. A staged one goes in chunks of 512 KiB, four at a time, so that the
    /// copies overlap the network.
    #[must_use = "an op does nothing until it is submitted"]
    pub fn read<B: Writable>(&self, from: Rank, key: &RemoteKey, buffer: B) -> DeviceOp<B> {
        self.op(from, Verb::Access(Way::Read, *key), buffer)
    }

    /// As [`Endpoint::write`], and staged as a [`read`](Self::read) is.
    #[must_use = "an op does nothing until it is submitted"]
    pub fn write<B: Readable>(&self, to: Rank, key: &RemoteKey, buffer: B) -> DeviceOp<B> {
        self.op(to, Verb::Access(Way::Write, *key), buffer)
    }

    /// As [`Endpoint::write_pages`], with the local list and then the remote one, and a
    /// [notice](super::PagedOp::notice) if it is given a tag.
    ///
    /// A staged one is gathered into chunks, as a [`write`](Self::write) is, and allocates a list for
    /// each. Its lists are checked here, and not by the engine.
    #[must_use = "an op does nothing until it is submitted"]
    pub fn write_pages<B: Readable>(
        &self,
        to: Rank,
        key: &RemoteKey,
        buffer: B,
        [local, remote]: [PageList; 2],
        notice: Option<Tag>,
    ) -> DeviceOp<B> {
        self.op(to, Verb::Paged(Way::Write, *key, [local, remote], notice), buffer)
    }

    /// As [`Endpoint::read_pages`], and otherwise as [`write_pages`](Self::write_pages).
    #[must_use = "an op does nothing until it is submitted"]
    pub fn read_pages<B: Writable>(
        &self,
        from: Rank,
        key: &RemoteKey,
        buffer: B,
        [local, remote]: [PageList; 2],
        notice: Option<Tag>,
    ) -> DeviceOp<B> {
        self.op(from, Verb::Paged(Way::Read, *key, [local, remote], notice), buffer)
    }

    fn op<B: Readable>(&self, peer: Rank, verb: Verb, buffer: B) -> DeviceOp<B> {
        let plan = Plan { driver: self.endpoint.driver(), peer, verb };
        let is_on_host = B::span_of(&buffer).kind() == MemoryKind::Host;
        if is_on_host || B::descriptor_of(&buffer, &**self.endpoint.domain()).is_some() {
            return DeviceOp::direct(plan.whole(buffer));
        }
        DeviceOp::staged(Pipeline::new(&self.stager, plan, &buffer), buffer)
    }
}

impl fmt::Debug for DeviceEndpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeviceEndpoint")
            .field("endpoint", &self.endpoint)
            .field("copier", &self.stager.copier)
            .finish_non_exhaustive()
    }
}
