//! The first part of every op with a target: set the peer up, or queue behind the op that is doing
//! so, and in a dynamic window bring its region list up to date.

use std::time::Duration;

use super::WindowError;
use super::discovery::{Discovery, Progress};
use super::inquiry::{self, Inquiry, Topic};
use super::ledger::{self, Ledger, LineId};
use super::peers::Standing;
use crate::Rank;
use crate::progress::{Context, Custody, OpError, SourceKey, Step};

enum Stage {
    Lookup,
    Inquiring(Box<Inquiry>),
    Arrived,
}

pub(super) struct Approach {
    pub(super) ledger: SourceKey<Ledger>,
    pub(super) target: Rank,
    timeout: Duration,
    /// `Some` from the op's start until no device holds anything of it.
    line: Option<LineId>,
    stage: Stage,
}

impl Approach {
    #[inline]
    pub(super) fn new(ledger: SourceKey<Ledger>, target: Rank, timeout: Duration) -> Self {
        Self { ledger, target, timeout, line: None, stage: Stage::Lookup }
    }

    /// Polls the whole op: the approach, and after that `rest`.
    #[inline]
    pub(super) fn poll(
        &mut self,
        cx: &mut Context<'_>,
        rest: impl FnOnce(&mut Context<'_>, LineId) -> Result<Step, WindowError>,
    ) -> Step {
        self.run(cx, rest).unwrap_or_else(|error| {
            self.fail(cx, &error, true);
            Step::Failed(OpError::new(error))
        })
    }

    #[inline]
    fn run(
        &mut self,
        cx: &mut Context<'_>,
        rest: impl FnOnce(&mut Context<'_>, LineId) -> Result<Step, WindowError>,
    ) -> Result<Step, WindowError> {
        let line = match self.line {
            Some(line) => line,
            None => self.start(cx)?,
        };
        let step = match self.advance(line, cx)? {
            Some(waiting) => waiting,
            None => rest(cx, line)?,
        };
        match step {
            Step::Done => self.finish(cx),
            _ => ledger::with(self.ledger, cx, |ledger| ledger.in_time(line))??,
        }
        Ok(step)
    }

    fn start(&mut self, cx: &mut Context<'_>) -> Result<LineId, WindowError> {
        // The ledger keeps the order that flushes need, so no op has to hold up the lane.
        cx.mark_posted();
        let token = cx.token();
        let ledger = cx.source(self.ledger).filter(|ledger| !ledger.closing);
        let line = ledger.ok_or_else(ledger::closed)?.add_access(token, self.target, self.timeout);
        Ok(*self.line.insert(line))
    }

    /// `None` means that the peer can be used.
    #[inline]
    fn advance(&mut self, line: LineId, cx: &mut Context<'_>) -> Result<Option<Step>, WindowError> {
        loop {
            match &mut self.stage {
                Stage::Arrived => return Ok(None),
                Stage::Lookup => {
                    match ledger::with(self.ledger, cx, |ledger| self.look_up(ledger, line))?? {
                        Some(stage) => self.stage = stage,
                        None => return Ok(Some(Step::Parked)),
                    }
                }
                Stage::Inquiring(inquiry) => {
                    if let Some(waiting) = inquiry.poll(self.ledger, line, cx)? {
                        return Ok(Some(waiting));
                    }
                    ledger::with(self.ledger, cx, |ledger| self.end_inquiry(ledger))?;
                }
            }
        }
    }

    /// The next stage, or `None` to wait for another op's first contact.
    fn look_up(&self, ledger: &mut Ledger, line: LineId) -> Result<Option<Stage>, WindowError> {
        ledger.inherited(line)?;
        let shared = ledger.shared()?;
        let topic = match shared.peers.lookup(self.target)? {
            Standing::Ready if shared.peers.dynamic(self.target).is_none() => {
                return Ok(Some(Stage::Arrived));
            }
            Standing::Ready => Topic::region_list(self.target, self.timeout),
            Standing::Claimed(claim) => match Discovery::start(&shared.atlas, self.target)? {
                Progress::Ask(discovery) => Topic::FirstContact(discovery, Some(claim)),
                Progress::Found(peer) => {
                    inquiry::publish(shared, self.target, claim, peer);
                    return Ok(Some(Stage::Lookup));
                }
            },
            Standing::Pending => {
                ledger.enqueue(line);
                return Ok(None);
            }
        };
        Ok(Some(Stage::Inquiring(Inquiry::new(ledger, self.target, topic))))
    }

    fn end_inquiry(&mut self, ledger: &mut Ledger) {
        if let Stage::Inquiring(inquiry) = std::mem::replace(&mut self.stage, Stage::Arrived) {
            if inquiry.is_first_contact() {
                ledger.end_first_contact(self.target, None);
                self.stage = Stage::Lookup;
            }
            ledger.spare.push(inquiry);
        }
    }

    /// Tells whoever waits for this op that it has failed. Ops that queue behind its first contact
    /// fail with it if the peer is at fault, and otherwise one of them takes over.
    #[cold]
    fn fail(&mut self, cx: &mut Context<'_>, failure: &WindowError, peer_at_fault: bool) {
        let had_claim = match &mut self.stage {
            Stage::Inquiring(inquiry) => inquiry.give_up_claim(),
            Stage::Lookup | Stage::Arrived => false,
        };
        let Some(line) = self.line else { return };
        // With no ledger there is nobody to tell.
        let _ = ledger::with(self.ledger, cx, |ledger| {
            ledger.fail(line, failure);
            if had_claim {
                ledger.end_first_contact(self.target, Some(failure).filter(|_| peer_at_fault));
            }
        });
    }

    /// Lets flushes know of an op that ends before it has started.
    pub(super) fn abandon(&mut self, cx: &mut Context<'_>) {
        if self.start(cx).is_ok() {
            // Nothing was posted, so nothing can be retained.
            let _ = self.stop(cx, Custody::Released);
        }
    }

    /// Stops the whole op, whose `rest` has been stopped already.
    pub(super) fn stop(&mut self, cx: &mut Context<'_>, rest: Custody) -> Custody {
        let reason = cx.stop_reason().cloned().unwrap_or(OpError::Cancelled);
        self.fail(cx, &WindowError::Engine(reason), false);
        let custody = match &mut self.stage {
            Stage::Inquiring(inquiry) => inquiry.stop(cx),
            Stage::Lookup | Stage::Arrived => rest,
        };
        if custody == Custody::Released {
            self.finish(cx);
        }
        custody
    }

    #[inline]
    fn finish(&mut self, cx: &mut Context<'_>) {
        self.stage = Stage::Lookup;
        if let Some(line) = self.line.take() {
            let _ = ledger::with(self.ledger, cx, |ledger| ledger.remove(line));
        }
    }
}
