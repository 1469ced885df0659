//! What ranks tell each other while they create, fence and close a window.

use crate::Rank;
use crate::domain::RemoteKey;
use crate::memory::SharedName;
use crate::window::layout::plan::{Flavour, MAX_ENDPOINTS, MAX_HOLDERS, MAX_REGIONS, Plan};
use crate::window::wire::frame::{Decoder, Encoder, Kind, OVERHEAD, Owner, SHORT_LEN, require};
use crate::window::wire::record::DirectoryEntry;
use crate::window::{RecordError, WindowError};

const KIND: Kind = *b"PLWM";
/// A longer account of a failure is cut short.
const MAX_REPORT_LEN: usize = 400;

const _: () = assert!(OVERHEAD + 20 + MAX_REPORT_LEN <= SHORT_LEN);
const _: () = assert!(OVERHEAD + 12 + DirectoryEntry::len(MAX_ENDPOINTS) <= SHORT_LEN);

/// Two ranks can be related in three ways at once, and each way has a tag of its own.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Channel {
    Tree,
    Node,
    Directory,
}

/// Why a collective failed. It travels in place of a body, so that nobody waits in vain.
#[derive(Clone, Debug)]
pub(crate) struct CollectiveError {
    pub(crate) error: WindowError,
    /// No rank can have seen the collective succeed.
    pub(crate) unanimous: bool,
}

impl From<WindowError> for CollectiveError {
    fn from(error: WindowError) -> Self {
        Self { error, unanimous: true }
    }
}

impl From<CollectiveError> for WindowError {
    fn from(failure: CollectiveError) -> Self {
        failure.error
    }
}

/// The contents of one kind of message.
pub(crate) trait Body: Sized {
    /// Tells the kinds apart, so that ranks in different collectives notice.
    const STEP: u32;
    const CHANNEL: Channel = Channel::Tree;
    const MAX_LEN: usize = SHORT_LEN;

    fn encode(&self, frame: Encoder) -> Encoder;

    fn decode(from: &mut Decoder<'_>) -> Result<Self, RecordError>;
}

/// A body that is combined on its way up the tree.
pub(crate) trait Reduce: Body {
    /// Adds what `child` sent on behalf of its subtree.
    fn merge(&mut self, child: Rank, other: Self) -> Result<(), WindowError>;
}

pub(crate) fn encode<B: Body>(sender: Owner, message: &Result<B, CollectiveError>) -> Vec<u8> {
    let frame = Encoder::new(KIND, sender).u32(B::STEP);
    let CollectiveError { error, unanimous } = match message {
        Ok(body) => return body.encode(frame.u32(0)).finish(),
        Err(failure) => failure,
    };
    let (rank, mut report) = match error {
        WindowError::Reported { rank, message } => (*rank, message.clone()),
        error => (sender.rank, error.to_string()),
    };
    while report.len() > MAX_REPORT_LEN {
        report.pop();
    }
    let frame = frame.u32(1).u32((*unanimous).into()).u32(rank.get());
    frame.u32(report.len() as u32).bytes(report.as_bytes()).finish()
}

pub(crate) fn decode<B: Body>(
    bytes: &[u8],
    sender: Owner,
) -> Result<Result<B, CollectiveError>, RecordError> {
    Decoder::read(bytes, KIND, sender, |from| {
        require(from.u32()? == B::STEP, "it comes from another collective than this rank is in")?;
        if !flag(from)? {
            return B::decode(from).map(Ok);
        }
        let (unanimous, rank) = (flag(from)?, from.rank()?);
        let report = from.list(|from| from.array().map(u8::from_le_bytes))?;
        require(report.len() <= MAX_REPORT_LEN, "its report of a failure is too long")?;
        let message = String::from_utf8(report)
            .map_err(|_| RecordError::Field("its report of a failure is not text"))?;
        Ok(Err(CollectiveError { error: WindowError::Reported { rank, message }, unanimous }))
    })
}

fn flag(from: &mut Decoder<'_>) -> Result<bool, RecordError> {
    let value = from.u32()?;
    require(value <= 1, "a flag is neither 0 nor 1").map(|()| value == 1)
}

fn counted_keys(frame: Encoder, keys: &[RemoteKey]) -> Encoder {
    frame.u32(keys.len() as u32).keys(keys)
}

fn read_counted_keys(from: &mut Decoder<'_>) -> Result<Vec<RemoteKey>, RecordError> {
    let count = from.u32()?;
    from.keys(count as usize)
}

/// The first round of creation: what all ranks must agree on.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Proposal {
    pub(crate) plan: Plan,
    /// See [`Node::placement_checksum`](crate::window::layout::node::Node::placement_checksum).
    pub(crate) placement_checksum: u64,
}

impl Body for Proposal {
    const STEP: u32 = 1;
    const MAX_LEN: usize = SHORT_LEN + 4 * MAX_HOLDERS;

    fn encode(&self, frame: Encoder) -> Encoder {
        let Plan { window, ranks, flavour, endpoints, max_regions, shape, holders } = &self.plan;
        let frame = frame.u64(*window).u32(*ranks).u32(*flavour as u32).u32(*endpoints as u32);
        let frame = match shape {
            Some(shape) => frame.u32(*max_regions).u32(1).shape(*shape),
            None => frame.u32(*max_regions).u32(0),
        };
        let frame = frame.u32(holders.len() as u32);
        holders
            .iter()
            .fold(frame, |frame, holder| frame.u32(holder.get()))
            .u64(self.placement_checksum)
    }

    fn decode(from: &mut Decoder<'_>) -> Result<Self, RecordError> {
        let plan = Plan {
            window: from.u64()?,
            ranks: from.u32()?,
            flavour: Flavour::from_wire(from.u32()?)?,
            endpoints: from.u32()? as usize,
            max_regions: from.u32()?,
            shape: if flag(from)? { Some(from.shape()?) } else { None },
            holders: from.list(Decoder::rank)?,
        };
        let within_limits = (1..=MAX_ENDPOINTS).contains(&plan.endpoints)
            && plan.max_regions <= MAX_REGIONS
            && plan.holders.len() <= MAX_HOLDERS;
        require(within_limits, "it is beyond the limits of a window")?;
        let in_order = plan.holders.is_sorted_by(|a, b| a < b)
            && plan.holders.iter().all(|holder| holder.get() < plan.ranks);
        require(in_order, "its leaders are out of order or out of range")?;
        Ok(Self { plan, placement_checksum: from.u64()? })
    }
}

impl Reduce for Proposal {
    fn merge(&mut self, child: Rank, other: Self) -> Result<(), WindowError> {
        self.placement_checksum = self.placement_checksum.wrapping_add(other.placement_checksum);
        self.plan.merge(child, other.plan)
    }
}

/// From a rank to its leader: how many bytes of the segment it needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Request(pub(crate) u64);

impl Body for Request {
    const STEP: u32 = 2;
    const CHANNEL: Channel = Channel::Node;

    fn encode(&self, frame: Encoder) -> Encoder {
        frame.u64(self.0)
    }

    fn decode(from: &mut Decoder<'_>) -> Result<Self, RecordError> {
        from.u64().map(Self)
    }
}

/// From a leader to a rank of its node: the segment, and the rank's place in it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Grant {
    pub(crate) segment: SharedName,
    pub(crate) offset: u64,
    /// The leader's keys for the whole segment.
    pub(crate) keys: Vec<RemoteKey>,
}

impl Body for Grant {
    const STEP: u32 = 3;
    const CHANNEL: Channel = Channel::Node;

    fn encode(&self, frame: Encoder) -> Encoder {
        counted_keys(frame.bytes(&self.segment.pack()).u64(self.offset), &self.keys)
    }

    fn decode(from: &mut Decoder<'_>) -> Result<Self, RecordError> {
        let segment = SharedName::unpack(&from.array::<{ SharedName::PACKED_LEN }>()?)
            .map_err(|_| RecordError::Field("it does not name a shared segment"))?;
        Ok(Self { segment, offset: from.u64()?, keys: read_counted_keys(from)? })
    }
}

/// From a rank to the leader that holds its directory entry.
impl Body for DirectoryEntry {
    const STEP: u32 = 4;
    const CHANNEL: Channel = Channel::Directory;

    fn encode(&self, frame: Encoder) -> Encoder {
        counted_keys(frame.u32(self.leader.get()).u32(self.local_rank), &self.keys)
    }

    fn decode(from: &mut Decoder<'_>) -> Result<Self, RecordError> {
        Ok(Self { leader: from.rank()?, local_rank: from.u32()?, keys: read_counted_keys(from)? })
    }
}

/// The last round of creation: each holder's keys for its part of the directory, in rank order.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Holders(pub(crate) Vec<(Rank, Vec<RemoteKey>)>);

impl Body for Holders {
    const STEP: u32 = 5;
    const MAX_LEN: usize = SHORT_LEN + MAX_HOLDERS * (8 + MAX_ENDPOINTS * RemoteKey::PACKED_LEN);

    fn encode(&self, frame: Encoder) -> Encoder {
        let frame = frame.u32(self.0.len() as u32);
        self.0.iter().fold(frame, |frame, (rank, keys)| counted_keys(frame.u32(rank.get()), keys))
    }

    fn decode(from: &mut Decoder<'_>) -> Result<Self, RecordError> {
        from.list(|from| Ok((from.rank()?, read_counted_keys(from)?))).map(Self)
    }
}

impl Reduce for Holders {
    fn merge(&mut self, _: Rank, other: Self) -> Result<(), WindowError> {
        self.0.extend(other.0);
        self.0.sort_by_key(|(rank, _)| *rank);
        Ok(())
    }
}

/// A barrier that also tells everybody whether anybody raised its flag.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Barrier<const STEP: u32>(pub(crate) bool);

/// Its flag says that a region has been detached.
pub(crate) type Fence = Barrier<6>;
pub(crate) type Close = Barrier<7>;

impl<const STEP: u32> Body for Barrier<STEP> {
    const STEP: u32 = STEP;

    fn encode(&self, frame: Encoder) -> Encoder {
        frame.u32(self.0.into())
    }

    fn decode(from: &mut Decoder<'_>) -> Result<Self, RecordError> {
        flag(from).map(Self)
    }
}

impl<const STEP: u32> Reduce for Barrier<STEP> {
    fn merge(&mut self, _: Rank, other: Self) -> Result<(), WindowError> {
        self.0 |= other.0;
        Ok(())
    }
}
