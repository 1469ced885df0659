//! The first part of every op with a target: set the peer up, or queue behind the op that is doing
//! so, and in a dynamic window bring its region list up to date.

use std::time::Duration;

use super::reader::{self, Fetch, Purpose, RecordReader};
use super::tracker::{self, OpTracker, TrackingId};
use crate::Rank;
use crate::progress::{Context, Custody, OpError, SourceKey, Step};
use crate::window::WindowError;
use crate::window::peers::discovery::{Discovered, Discovery};
use crate::window::peers::refresh::ReadOutcome;
use crate::window::peers::table::PeerStatus;

enum Stage {
    Lookup,
    Reading(Box<RecordReader>),
    Ready,
}

/// What an op needs before it can reach its target, and its place in the tracker.
pub(crate) struct TargetSetup {
    pub(crate) tracker: SourceKey<OpTracker>,
    pub(crate) target: Rank,
    timeout: Duration,
    /// `Some` from the op's start until no device holds anything of it.
    id: Option<TrackingId>,
    stage: Stage,
}

impl TargetSetup {
    #[inline]
    pub(crate) fn new(tracker: SourceKey<OpTracker>, target: Rank, timeout: Duration) -> Self {
        Self { tracker, target, timeout, id: None, stage: Stage::Lookup }
    }

    /// Polls the whole op: the set-up, and once the target is ready `transfer`, which moves the bytes.
    #[inline]
    pub(crate) fn poll(
        &mut self,
        cx: &mut Context<'_>,
        transfer: impl FnOnce(&mut Context<'_>, TrackingId) -> Result<Step, WindowError>,
    ) -> Step {
        self.run(cx, transfer).unwrap_or_else(|error| {
            self.fail(cx, &error, true);
            Step::Failed(OpError::new(error))
        })
    }

    #[inline]
    fn run(
        &mut self,
        cx: &mut Context<'_>,
        transfer: impl FnOnce(&mut Context<'_>, TrackingId) -> Result<Step, WindowError>,
    ) -> Result<Step, WindowError> {
        let id = match self.id {
            Some(id) => id,
            None => self.start(cx)?,
        };
        let step = match self.advance(id, cx)? {
            Some(waiting) => waiting,
            None => transfer(cx, id)?,
        };
        match step {
            Step::Done => self.finish(cx),
            _ => tracker::with(self.tracker, cx, |tracker| tracker.check_deadline(id))??,
        }
        Ok(step)
    }

    fn start(&mut self, cx: &mut Context<'_>) -> Result<TrackingId, WindowError> {
        // The tracker keeps the order that flushes need, so no op has to hold up the lane.
        cx.mark_posted();
        let token = cx.token();
        let tracker = cx.source(self.tracker).filter(|tracker| !tracker.closing);
        let id =
            tracker.ok_or_else(WindowError::closed)?.add_access(token, self.target, self.timeout);
        Ok(*self.id.insert(id))
    }

    /// Sets the peer up as far as it can without waiting. Gives the step that the op must return
    /// meanwhile, or `None` once the peer can be used.
    #[inline]
    fn advance(
        &mut self,
        id: TrackingId,
        cx: &mut Context<'_>,
    ) -> Result<Option<Step>, WindowError> {
        loop {
            match &mut self.stage {
                Stage::Ready => return Ok(None),
                Stage::Lookup => {
                    match tracker::with(self.tracker, cx, |tracker| self.look_up(tracker, id))?? {
                        Some(stage) => self.stage = stage,
                        None => return Ok(Some(Step::Parked)),
                    }
                }
                Stage::Reading(reader) => {
                    if let Some(waiting) = read_records(reader, self.tracker, id, cx)? {
                        return Ok(Some(waiting));
                    }
                    tracker::with(self.tracker, cx, |tracker| self.end_reading(tracker))?;
                }
            }
        }
    }

    /// The next stage, or `None` to wait for another op's first contact.
    fn look_up(
        &self,
        tracker: &mut OpTracker,
        id: TrackingId,
    ) -> Result<Option<Stage>, WindowError> {
        tracker.take_failure_to_report(id)?;
        let inner = tracker.inner()?;
        let purpose = match inner.peers.lookup(self.target)? {
            PeerStatus::Ready if inner.peers.dynamic(self.target).is_none() => {
                return Ok(Some(Stage::Ready));
            }
            PeerStatus::Ready => Purpose::region_list(self.target, self.timeout),
            PeerStatus::Claimed(claim) => match Discovery::start(&inner.topology, self.target)? {
                Discovered::Read(discovery) => Purpose::FirstContact(discovery, Some(claim)),
                Discovered::Found(peer) => {
                    reader::publish(inner, self.target, claim, peer);
                    return Ok(Some(Stage::Lookup));
                }
            },
            PeerStatus::Pending => {
                tracker.enqueue(id);
                return Ok(None);
            }
        };
        Ok(Some(Stage::Reading(RecordReader::new(
            tracker.spare_readers.pop(),
            self.target,
            purpose,
        ))))
    }

    fn end_reading(&mut self, tracker: &mut OpTracker) {
        if let Stage::Reading(reader) = std::mem::replace(&mut self.stage, Stage::Ready) {
            if reader.is_first_contact() {
                tracker.end_first_contact(self.target, None);
                self.stage = Stage::Lookup;
            }
            tracker.spare_readers.push(reader);
        }
    }

    /// Tells whoever waits for this op that it has failed. Ops that queue behind its first contact
    /// fail with it if the peer is at fault, and otherwise one of them takes over.
    #[cold]
    fn fail(&mut self, cx: &mut Context<'_>, failure: &WindowError, peer_at_fault: bool) {
        let had_claim = match &mut self.stage {
            Stage::Reading(reader) => reader.give_up_claim(),
            Stage::Lookup | Stage::Ready => false,
        };
        let Some(id) = self.id else { return };
        // If the tracker has gone, no flush or queued op is left to tell.
        let _ = tracker::with(self.tracker, cx, |tracker| {
            tracker.fail(id, failure);
            if had_claim {
                tracker.end_first_contact(self.target, Some(failure).filter(|_| peer_at_fault));
            }
        });
    }

    /// Records the failure of an op that ends before its first poll, so that a flush reports it.
    pub(crate) fn abandon(&mut self, cx: &mut Context<'_>) {
        if self.start(cx).is_ok() {
            // Nothing was posted, so nothing can be retained.
            let _ = self.stop(cx, Custody::Released);
        }
    }

    /// Stops the whole op, whose transfer has been stopped already and has answered `transfer`.
    pub(crate) fn stop(&mut self, cx: &mut Context<'_>, transfer: Custody) -> Custody {
        let reason = cx.stop_reason().cloned().unwrap_or(OpError::Cancelled);
        self.fail(cx, &WindowError::Engine(reason), false);
        let custody = match &mut self.stage {
            Stage::Reading(reader) => reader.stop(cx),
            Stage::Lookup | Stage::Ready => transfer,
        };
        if custody == Custody::Released {
            self.finish(cx);
        }
        custody
    }

    #[inline]
    fn finish(&mut self, cx: &mut Context<'_>) {
        self.stage = Stage::Lookup;
        if let Some(id) = self.id.take() {
            let _ = tracker::with(self.tracker, cx, |tracker| tracker.remove(id));
        }
    }
}

/// Reads as many records as it can without waiting. `None` means that `reader` needs no more.
fn read_records(
    reader: &mut RecordReader,
    key: SourceKey<OpTracker>,
    id: TrackingId,
    cx: &mut Context<'_>,
) -> Result<Option<Step>, WindowError> {
    loop {
        let fetch = match reader.poll_read(cx) {
            Some(polled) => polled?,
            None => tracker::with(key, cx, |tracker| reader.start_read(tracker.inner()?))??,
        };
        match fetch {
            Fetch::Prepared(to) => {
                tracker::with(key, cx, |tracker| tracker.set_destination(id, to))?
            }
            Fetch::Waiting(step) => return Ok(Some(step)),
            Fetch::Arrived(bytes) => {
                match tracker::with(key, cx, |tracker| reader.on_record(tracker.inner()?, &bytes))??
                {
                    ReadOutcome::Done => return Ok(None),
                    ReadOutcome::Torn => return Ok(Some(Step::Idle)),
                    ReadOutcome::ReadNext => {}
                }
            }
        }
    }
}
