//! What a rank writes about itself when a window is created. This only computes: `creation` sends
//! and copies the records, and so does the tests' simulation of a job that is too big to run.

use crate::domain::RemoteKey;
use crate::memory::MemoryError;
use crate::window::collective::message::{Holders, Request};
use crate::window::layout::node::Node;
use crate::window::layout::plan::{ALIGN, Flavour, Plan};
use crate::window::wire::record::{DirectoryEntry, ListStamp, StateRecord};
use crate::window::{Destination, Shape, WindowError};

/// A rank's own part of a window.
pub(crate) struct Part<'a> {
    pub(crate) shape: Shape,
    /// Its place in the segment, if the window is allocated.
    pub(crate) offset: u64,
    /// The keys of the memory that it was created over, if any.
    pub(crate) own_keys: &'a [RemoteKey],
}

/// Where the data of each of `node`'s ranks starts, and how long that makes the segment.
pub(crate) fn lay_out(
    plan: &Plan,
    node: &Node,
    requests: &[Request],
) -> Result<(Vec<u64>, usize), WindowError> {
    let mut end = plan.data_offset(node);
    let mut place = |&Request(size): &Request| {
        let start = end.checked_next_multiple_of(ALIGN)?;
        end = start.checked_add(size)?;
        Some(start)
    };
    let offsets: Option<Vec<u64>> = requests.iter().map(&mut place).collect();
    let laid_out = offsets.zip(usize::try_from(end).ok());
    laid_out.ok_or_else(|| MemoryError::OutOfMemory { len: usize::MAX }.into())
}

/// The first contents of our slot, and our directory entry.
pub(crate) fn records(
    plan: &Plan,
    node: &Node,
    segment_keys: &[RemoteKey],
    &Part { shape, offset, own_keys }: &Part<'_>,
) -> Result<(Vec<u8>, DirectoryEntry), WindowError> {
    let local_rank = node.own_local_rank();
    let owner = plan.owner(node.members()[local_rank as usize]);
    let slot = match plan.flavour {
        Flavour::Created => StateRecord { shape, offset: 0, keys: own_keys.to_vec() }.encode(owner),
        Flavour::Allocated => {
            let keys = narrow(node, segment_keys, offset, shape.size)?;
            StateRecord { shape, offset, keys }.encode(owner)
        }
        Flavour::Dynamic => ListStamp { generation: 0, count: 0 }.encode(owner),
    };
    let keys = narrow(node, segment_keys, 0, plan.table_len(node))?;
    Ok((slot, DirectoryEntry { leader: node.leader(), local_rank, keys }))
}

/// Our keys for the part of the directory that we hold, if we are a holder.
pub(crate) fn directory_keys(
    plan: &Plan,
    node: &Node,
    segment_keys: &[RemoteKey],
) -> Result<Holders, WindowError> {
    if !node.is_led_by_us() || plan.holders.binary_search(&node.leader()).is_err() {
        return Ok(Holders::default());
    }
    let keys = narrow(node, segment_keys, plan.table_len(node), plan.directory_len(node))?;
    Ok(Holders(vec![(node.leader(), keys)]))
}

fn narrow(
    node: &Node,
    segment_keys: &[RemoteKey],
    offset: u64,
    len: u64,
) -> Result<Vec<RemoteKey>, WindowError> {
    let keys: Result<_, _> = segment_keys.iter().map(|key| key.slice(offset, len)).collect();
    keys.map_err(|cause| WindowError::Corrupt(Destination::direct(node.leader()), cause.into()))
}
