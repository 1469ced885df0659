//! KeepingAlive up with a peer's region list, with reads alone.
//!
//! The peer writes its list, then its stamp. Every access reads the stamp first. If the generation
//! is new, it reads the list and the stamp again, and believes the list only if its checksum is
//! right and all three name one generation. Anything else may be a write in progress, so it starts
//! over; only a record that stays wrong is corrupt.

use std::time::{Duration, Instant};

use super::discovery::ReadRequest;
use super::table::DynamicPeer;
use crate::Rank;
use crate::window::layout::plan::{LIST_OFFSET, Plan};
use crate::window::wire::record::{ListStamp, RegionList};
use crate::window::{RecordError, WindowError};

/// How long a list may stay inconsistent. Its writer needs microseconds, but can lose its core.
const MAX_TORN_TIME: Duration = Duration::from_secs(2);

/// A check of one peer's list that is waiting for a record.
#[derive(Debug)]
pub(crate) struct Refresh {
    rank: Rank,
    wanted: Wanted,
    max_torn_time: Duration,
    /// When the records were first found wrong, with no sign since that the writer is at work.
    wrong_since: Option<Instant>,
    last_stamp: Option<ListStamp>,
}

#[derive(Debug)]
enum Wanted {
    StampBefore,
    List(ListStamp),
    StampAfter(RegionList),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ReadOutcome {
    /// No more records are needed. After a refresh, the cached list is at least as new as the peer's
    /// was when the refresh began.
    Done,
    ReadNext,
    /// The peer was caught writing its records, so read them again in a later poll.
    Torn,
}

impl Refresh {
    /// Starts on `rank`, for an op that may take `timeout`.
    pub(crate) fn new(rank: Rank, timeout: Duration) -> Self {
        let max_torn_time = MAX_TORN_TIME.min(timeout / 2);
        Self {
            rank,
            wanted: Wanted::StampBefore,
            max_torn_time,
            wrong_since: None,
            last_stamp: None,
        }
    }

    pub(crate) fn next_read(
        &self,
        plan: &Plan,
        peer: &DynamicPeer,
    ) -> Result<ReadRequest, WindowError> {
        let (offset, len) = match self.wanted {
            Wanted::List(stamp) => (LIST_OFFSET, plan.list_len(stamp.count)),
            Wanted::StampBefore | Wanted::StampAfter(_) => (0, ListStamp::LEN as u64),
        };
        let place =
            peer.slot.slice(offset, len).map_err(|cause| self.corrupt(peer, cause.into()))?;
        Ok(ReadRequest { place, len: len as usize })
    }

    /// Takes in the record that `next_read` named.
    pub(crate) fn on_record(
        &mut self,
        plan: &Plan,
        peer: &DynamicPeer,
        bytes: &[u8],
    ) -> Result<ReadOutcome, WindowError> {
        self.advance(plan, peer, bytes).or_else(|cause| {
            if self.wrong_since.get_or_insert_with(Instant::now).elapsed() >= self.max_torn_time {
                return Err(self.corrupt(peer, cause));
            }
            Ok(ReadOutcome::Torn)
        })
    }

    fn advance(
        &mut self,
        plan: &Plan,
        peer: &DynamicPeer,
        bytes: &[u8],
    ) -> Result<ReadOutcome, RecordError> {
        const OUT_OF_STEP: RecordError = RecordError::Field("its region list and stamp disagree");
        let owner = plan.owner(self.rank);
        match std::mem::replace(&mut self.wanted, Wanted::StampBefore) {
            Wanted::StampBefore => {
                let stamp = ListStamp::decode(bytes, owner, plan.max_regions)?;
                if peer.with_list(|list| list.generation >= stamp.generation) {
                    return Ok(ReadOutcome::Done);
                }
                if self.last_stamp.replace(stamp) != Some(stamp) {
                    self.wrong_since = None;
                }
                self.wanted = Wanted::List(stamp);
            }
            Wanted::List(stamp) => {
                let list = RegionList::decode(bytes, owner, plan.endpoints)?;
                if list.stamp() != stamp {
                    return Err(OUT_OF_STEP);
                }
                self.wanted = Wanted::StampAfter(list);
            }
            Wanted::StampAfter(list) => {
                if ListStamp::decode(bytes, owner, plan.max_regions)? != list.stamp() {
                    return Err(OUT_OF_STEP);
                }
                peer.update(list);
                return Ok(ReadOutcome::Done);
            }
        }
        Ok(ReadOutcome::ReadNext)
    }

    fn corrupt(&self, peer: &DynamicPeer, cause: RecordError) -> WindowError {
        WindowError::Corrupt(peer.slot.destination(self.rank), cause)
    }
}
