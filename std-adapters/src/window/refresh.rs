//! Keeping up with a peer's region list, with reads alone.
//!
//! The peer writes its list, then its stamp. Every access reads the stamp first. If the generation
//! is new, it reads the list and the stamp again, and believes the list only if its checksum is
//! right and all three name one generation. Anything else may be a write in progress, so it starts
//! over; only a record that stays wrong is corrupt.

use std::time::{Duration, Instant};

use super::discovery::Question;
use super::peers::DynamicPeer;
use super::plan::{LIST_OFFSET, Plan};
use super::record::{RegionList, Stamp};
use super::{RecordError, WindowError};
use crate::Rank;

/// How long a list may stay inconsistent. Its writer needs microseconds, but can lose its core.
const PATIENCE: Duration = Duration::from_secs(2);

/// A check of one peer's list that is waiting for a record.
#[derive(Debug)]
pub(super) struct Refresh {
    rank: Rank,
    wanted: Wanted,
    patience: Duration,
    /// When the records were first found wrong, with no sign since that the writer is at work.
    wrong_since: Option<Instant>,
    last_stamp: Option<Stamp>,
}

#[derive(Debug)]
enum Wanted {
    StampBefore,
    List(Stamp),
    StampAfter(RegionList),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    /// The peer's cached list is at least as new as it was when the refresh began.
    Current,
    AskAgain,
    /// As `AskAgain`, but the writer needs time.
    Torn,
}

impl Refresh {
    /// Starts on `rank`, for an op that may take `timeout`.
    pub(super) fn new(rank: Rank, timeout: Duration) -> Self {
        let patience = PATIENCE.min(timeout / 2);
        Self { rank, wanted: Wanted::StampBefore, patience, wrong_since: None, last_stamp: None }
    }

    pub(super) fn question(
        &self,
        plan: &Plan,
        peer: &DynamicPeer,
    ) -> Result<Question, WindowError> {
        let (offset, len) = match self.wanted {
            Wanted::List(stamp) => (LIST_OFFSET, plan.list_len(stamp.count)),
            Wanted::StampBefore | Wanted::StampAfter(_) => (0, Stamp::LEN as u64),
        };
        let place =
            peer.slot.slice(offset, len).map_err(|cause| self.corrupt(peer, cause.into()))?;
        Ok(Question { place, len: len as usize })
    }

    /// Goes on with the `bytes` that were asked for.
    pub(super) fn answer(
        &mut self,
        plan: &Plan,
        peer: &DynamicPeer,
        bytes: &[u8],
    ) -> Result<Verdict, WindowError> {
        self.advance(plan, peer, bytes).or_else(|cause| {
            if self.wrong_since.get_or_insert_with(Instant::now).elapsed() >= self.patience {
                return Err(self.corrupt(peer, cause));
            }
            Ok(Verdict::Torn)
        })
    }

    fn advance(
        &mut self,
        plan: &Plan,
        peer: &DynamicPeer,
        bytes: &[u8],
    ) -> Result<Verdict, RecordError> {
        const OUT_OF_STEP: RecordError = RecordError::Field("its region list and stamp disagree");
        let owner = plan.owner(self.rank);
        match std::mem::replace(&mut self.wanted, Wanted::StampBefore) {
            Wanted::StampBefore => {
                let stamp = Stamp::decode(bytes, owner, plan.max_regions)?;
                if peer.with_list(|list| list.generation >= stamp.generation) {
                    return Ok(Verdict::Current);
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
                if Stamp::decode(bytes, owner, plan.max_regions)? != list.stamp() {
                    return Err(OUT_OF_STEP);
                }
                peer.update(list);
                return Ok(Verdict::Current);
            }
        }
        Ok(Verdict::AskAgain)
    }

    fn corrupt(&self, peer: &DynamicPeer, cause: RecordError) -> WindowError {
        WindowError::Corrupt(peer.slot.destination(self.rank), cause)
    }
}
