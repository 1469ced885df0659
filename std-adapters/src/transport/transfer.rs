//! One buffer's trip to a device and back: the state machine inside every transport op.

use std::fmt;

use super::backend::Action;
use super::driver::{Claim, Driver, Progress};
use super::roster::Intent;
use super::{Tag, TransportError};
use crate::Rank;
use crate::buffer::Readable;
use crate::progress::{Context, Custody, OpError, SourceKey, Step};

pub(super) struct Transfer<B> {
    /// `None` only while the transfer is being taken apart.
    buffer: Option<B>,
    endpoint: SourceKey<Driver>,
    peer: Rank,
    /// The piece that the endpoint has. While this is `Some`, the buffer is neither given back nor
    /// dropped, and is lent only to the endpoint.
    flight: Option<Claim>,
    /// The bytes of this run's pieces, that one included.
    submitted: usize,
    /// The bytes that the last run moved.
    moved: usize,
}

const IN_FLIGHT: &str = "the op is in flight, so the device owns its buffer";

impl<B> Transfer<B> {
    #[inline]
    pub(super) fn new(endpoint: SourceKey<Driver>, peer: Rank, buffer: B) -> Self {
        Self { buffer: Some(buffer), endpoint, peer, flight: None, submitted: 0, moved: 0 }
    }

    #[inline]
    pub(super) fn peer(&self) -> Rank {
        self.peer
    }

    #[inline]
    pub(super) fn moved(&self) -> usize {
        self.moved
    }

    #[inline]
    pub(super) fn is_in_flight(&self) -> bool {
        self.flight.is_some()
    }

    /// The source and tag of the message that a receive in flight has, or is sure to get.
    pub(super) fn envelope(&self, cx: &mut Context<'_>) -> Option<(Rank, Tag)> {
        cx.source(self.endpoint)?.envelope(self.flight.as_ref()?)
    }

    #[inline]
    pub(super) fn buffer(&self) -> &B {
        self.buffer.as_ref().filter(|_| self.flight.is_none()).expect(IN_FLIGHT)
    }

    #[inline]
    pub(super) fn buffer_mut(&mut self) -> &mut B {
        self.buffer.as_mut().filter(|_| self.flight.is_none()).expect(IN_FLIGHT)
    }

    #[inline]
    pub(super) fn into_buffer(mut self) -> B {
        self.buffer.take_if(|_| self.flight.is_none()).expect(IN_FLIGHT)
    }
}

impl<B: Readable> Transfer<B> {
    /// With `pipelined`, the lane moves on before the transfer is done.
    #[inline(always)]
    pub(super) fn poll(
        &mut self,
        intent: Intent<'_>,
        pipelined: bool,
        cx: &mut Context<'_>,
    ) -> Step {
        match self.advance(intent, pipelined, cx) {
            Ok(step) => step,
            Err(error) => Step::Failed(self.fail(error)),
        }
    }

    #[cold]
    #[inline(never)]
    fn fail(&mut self, error: TransportError) -> OpError {
        (self.submitted, self.moved) = (0, 0);
        OpError::new(error)
    }

    /// Inlined, so that the intent is a constant and the step is not copied through memory.
    #[inline(always)]
    fn advance(
        &mut self,
        intent: Intent<'_>,
        pipelined: bool,
        cx: &mut Context<'_>,
    ) -> Result<Step, TransportError> {
        let token = cx.token();
        let driver = cx.source(self.endpoint).ok_or(TransportError::Closed)?;
        let buffer = self.buffer.as_mut().ok_or(TransportError::Closed)?;
        let len = buffer.extent().range.len();
        let is_receive = matches!(intent, Intent::Receive(_) | Intent::ReceiveAny(_));
        let progress = if let Some(claim) = self.flight.take() {
            driver.collect(claim, token, buffer)
        } else if driver.is_closed() {
            return Err(TransportError::Closed);
        } else {
            driver.catch_up();
            // An op that holds this one may have swapped the buffer between pieces.
            let (done, bytes) = (self.submitted.min(len), buffer.extent());
            let (action, local) = driver.roster.check(intent, self.peer, bytes, done)?;
            (self.submitted, self.moved) = (done + local.bytes.len(), 0);
            match action {
                Action::Read(_) | Action::Write(_) if local.bytes.is_empty() => {
                    Progress::Ended(Ok(0))
                }
                // SAFETY: the buffer keeps these bytes, and `flight` keeps everyone from it, `drop`
                // included, for as long as there is a claim.
                _ => unsafe { driver.submit(self.peer, (action, local), token) },
            }
        };
        let is_last_piece = is_receive || self.submitted >= len;
        let (claim, is_posted) = match progress {
            Progress::Ended(result) => {
                let received = result?;
                if !is_last_piece {
                    return Ok(Step::Progressed);
                }
                (self.submitted, self.moved) = (0, if is_receive { received } else { len });
                return Ok(Step::Done);
            }
            Progress::Stuck(claim, error) => {
                self.flight = Some(claim);
                return Err(error);
            }
            // A receive that waits may be the one whose message comes first.
            Progress::Waiting(claim) => (claim, is_receive),
            Progress::Posted(claim) => (claim, is_last_piece),
        };
        self.flight = Some(claim);
        // The peer's FIFO keeps the order, so on an independent lane other peers need not wait.
        if pipelined && (is_posted || cx.is_lane_independent()) {
            cx.mark_posted();
        }
        Ok(Step::Parked)
    }

    /// Forgets the last run, so that it is not taken for one that never started.
    pub(super) fn abandon(&mut self) {
        self.moved = 0;
    }

    pub(super) fn stop(&mut self, cx: &mut Context<'_>) -> Custody {
        self.stop_noting(&mut None, cx)
    }

    /// As `stop`. If a receive is to report a message, `envelope` gets its source and tag.
    pub(super) fn stop_noting(
        &mut self,
        envelope: &mut Option<(Rank, Tag)>,
        cx: &mut Context<'_>,
    ) -> Custody {
        self.submitted = 0;
        let token = cx.token();
        if let (Some(driver), Some(buffer)) = (cx.source(self.endpoint), &self.buffer)
            && let Some(claim) = self.flight.take()
        {
            match driver.withdraw_noting(claim, token, buffer, envelope) {
                Ok(received) => self.moved = received,
                Err(claim) => self.flight = Some(claim),
            }
        }
        if self.flight.is_some() { Custody::Retained } else { Custody::Released }
    }
}

impl<B> Drop for Transfer<B> {
    #[inline]
    fn drop(&mut self) {
        // The engine never drops a retained op, but a user's op that holds this one might.
        if let Some(claim) = self.flight.take() {
            // First, because the fields are dropped even if a subscriber panics.
            std::mem::forget(self.buffer.take());
            claim.orphan();
            tracing::error!(peer = %self.peer, "an op was dropped in flight; its buffer is leaked");
        }
    }
}

impl<B> fmt::Debug for Transfer<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transfer")
            .field("peer", &self.peer)
            .field("in_flight", &self.flight.is_some())
            .finish_non_exhaustive()
    }
}
