//! One buffer's trip to a device and back: the state machine inside every transport op.

use std::fmt;

use super::backend::Action;
use super::driver::{Claim, Driver, Progress, Taking, Withdrawal};
use super::message_copy::{Copied, Direction, MessageCopy};
use super::roster::Intent;
use super::{Tag, TransportError};
use crate::Rank;
use crate::buffer::Readable;
use crate::progress::{Context, Custody, OpError, SourceKey, Step, Token};

pub(super) struct Transfer<B> {
    /// `None` while `copy` has it, and while the transfer is being taken apart.
    buffer: Option<B>,
    copy: Option<MessageCopy<B>>,
    endpoint: SourceKey<Driver>,
    peer: Rank,
    /// The piece that the endpoint has. While this is `Some`, the buffer is neither given back nor
    /// dropped, and is lent only to the endpoint, or to `copy` once a message has landed.
    flight: Option<Claim>,
    /// The bytes of this run's pieces, that one included.
    submitted: usize,
    /// The bytes that the last run moved.
    moved: usize,
    /// Whether the last piece of the last run succeeded, even if the op was stopped meanwhile.
    has_completed: bool,
}

const IN_FLIGHT: &str = "the op is in flight, so the device owns its buffer";

impl<B> Transfer<B> {
    #[inline]
    pub(super) fn new(endpoint: SourceKey<Driver>, peer: Rank, buffer: B) -> Self {
        let buffer = Some(buffer);
        Self {
            buffer,
            copy: None,
            endpoint,
            peer,
            flight: None,
            submitted: 0,
            moved: 0,
            has_completed: false,
        }
    }

    #[inline]
    pub(super) fn endpoint(&self) -> SourceKey<Driver> {
        self.endpoint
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
    pub(super) fn has_completed(&self) -> bool {
        self.has_completed
    }

    #[inline]
    pub(super) fn is_in_flight(&self) -> bool {
        self.flight.is_some() || self.copy.is_some()
    }

    /// The source and tag of the message that a receive in flight has, or is sure to get.
    pub(super) fn envelope(&self, cx: &mut Context<'_>) -> Option<(Rank, Tag)> {
        match &self.flight {
            Some(claim) => cx.source(self.endpoint)?.envelope(claim),
            None => self.copy.as_ref()?.envelope(),
        }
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
        (self.submitted, self.moved, self.has_completed) = (0, 0, false);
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
        let Some(buffer) = &self.buffer else { return self.receive_saved(cx) };
        let token = cx.token();
        let driver = cx.source(self.endpoint).ok_or(TransportError::Closed)?;
        let len = buffer.extent().range.len();
        let is_receive = matches!(intent, Intent::Receive(_) | Intent::ReceiveAny(_));
        let progress = if let Some(claim) = self.flight.take() {
            driver.collect(claim, token)
        } else if driver.is_closed() {
            return Err(TransportError::Closed);
        } else {
            driver.catch_up();
            // An op that holds this one may have swapped the buffer between pieces.
            let (done, bytes) = (self.submitted.min(len), buffer.extent());
            let (action, local) = driver.roster.check(intent, self.peer, bytes, done)?;
            (self.submitted, self.moved) = (done + local.bytes.len(), 0);
            self.has_completed = false;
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
                self.has_completed = true;
                return Ok(Step::Done);
            }
            Progress::Preceded(claim) => {
                self.flight = Some(claim);
                return self.receive_saved(cx);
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

    /// Takes the message that another receive has saved, after saving the one in its own buffer.
    #[cold]
    #[inline(never)]
    fn receive_saved(&mut self, cx: &mut Context<'_>) -> Result<Step, TransportError> {
        let token = cx.token();
        loop {
            let own = match self.finish_copy() {
                Some(Copied::In(result)) => {
                    (self.submitted, self.moved) = (0, result?);
                    return Ok(Step::Done);
                }
                Some(Copied::Out(message)) => Some(message),
                None if self.copy.is_some() => return Ok(Step::Parked),
                None => None,
            };
            let driver = cx.source(self.endpoint).ok_or(TransportError::Closed)?;
            let claim = self.flight.take().ok_or(TransportError::Closed)?;
            let envelope = driver.envelope(&claim);
            let direction = match driver.take_saved(claim, own) {
                Taking::Taken(Ok(bytes)) if bytes.is_empty() => {
                    self.submitted = 0;
                    return Ok(Step::Done);
                }
                Taking::Taken(message) => Direction::In(message?),
                Taking::Occupied(claim, len) => {
                    self.flight = Some(claim);
                    Direction::Out(len)
                }
                Taking::NotDue(claim) => {
                    self.flight = Some(claim);
                    return Ok(Step::Progressed);
                }
            };
            self.start_copy(direction, envelope, driver, token);
        }
    }

    fn start_copy(
        &mut self,
        direction: Direction,
        envelope: Option<(Rank, Tag)>,
        driver: &mut Driver,
        token: Token,
    ) {
        let buffer = self.buffer.take().expect("one copy runs at a time");
        self.copy =
            Some(MessageCopy::start(buffer, direction, envelope, (&mut driver.copies, token)));
    }

    /// Takes the buffer back from a copy that has ended.
    fn finish_copy(&mut self) -> Option<Copied> {
        let finished = self.copy.take()?.try_finish();
        let (buffer, copied) = finished.map_err(|running| self.copy = Some(running)).ok()?;
        self.buffer = Some(buffer);
        Some(copied)
    }

    /// Forgets the last run, so that it is not taken for one that never started.
    pub(super) fn abandon(&mut self) {
        (self.moved, self.has_completed) = (0, false);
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
        loop {
            let (of_copy, mut own) = (self.copy.as_ref().and_then(MessageCopy::envelope), None);
            match self.finish_copy() {
                Some(Copied::In(Ok(len))) => (self.moved, *envelope) = (len, of_copy),
                Some(Copied::In(Err(error))) => {
                    tracing::error!(%error, "a stopped receive has lost its message");
                }
                Some(Copied::Out(message)) => own = Some(message),
                None => {}
            }
            let Some(driver) = cx.source(self.endpoint) else { break };
            let Some(claim) = self.flight.take() else { break };
            match (driver.withdraw(claim, token), own) {
                (Withdrawal::Ended, _) => {}
                (Withdrawal::Completed, _) => self.has_completed = true,
                (Withdrawal::Received(len, from), _) => (self.moved, *envelope) = (len, from),
                (Withdrawal::Posted(claim), _) => self.flight = Some(claim),
                (Withdrawal::Occupied(claim, _), Some(own)) => driver.save(claim, own),
                (Withdrawal::Occupied(claim, len), None) => {
                    self.flight = Some(claim);
                    if self.copy.is_none() {
                        self.start_copy(Direction::Out(len), None, driver, token);
                        continue;
                    }
                }
            }
            break;
        }
        // A copy waits for no peer, and may be bringing a message that only the outcome can report.
        if self.copy.is_some() {
            cx.delay_outcome();
        }
        if self.is_in_flight() { Custody::Retained } else { Custody::Released }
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
            .field("in_flight", &self.is_in_flight())
            .finish_non_exhaustive()
    }
}
