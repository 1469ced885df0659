//! One buffer's trip to a device and back: the state machine inside every transport op.

use std::fmt;

use super::TransportError;
use super::driver::{Attempt, Driver, Intent};
use super::slots::SlotId;
use crate::Rank;
use crate::buffer::Buffer;
use crate::progress::{Context, Custody, OpError, SourceKey, Step};

/// A piece that the device has.
struct Flight {
    slot: SlotId,
    len: usize,
    cancel_requested: bool,
}

pub(super) struct Transfer<B> {
    /// `None` only while the transfer is being taken apart.
    buffer: Option<B>,
    endpoint: SourceKey<Driver>,
    peer: Rank,
    /// While this is `Some`, the buffer is neither lent, given back nor dropped.
    flight: Option<Flight>,
    /// The bytes of the pieces that have completed in this run.
    done: usize,
    /// The bytes that the last run moved.
    moved: usize,
}

const IN_FLIGHT: &str = "the op is in flight, so the device owns its buffer";

impl<B> Transfer<B> {
    #[inline]
    pub(super) fn new(endpoint: SourceKey<Driver>, peer: Rank, buffer: B) -> Self {
        Self { buffer: Some(buffer), endpoint, peer, flight: None, done: 0, moved: 0 }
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

impl<B: Buffer> Transfer<B> {
    /// With `pipelined`, the lane moves on once the last piece is posted.
    #[inline]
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
        (self.done, self.moved) = (0, 0);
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
        let buffer = self.buffer.as_ref().ok_or(TransportError::Closed)?;
        let is_message = matches!(intent, Intent::Send(_) | Intent::Receive(_));
        let piece = if let Some(flight) = self.flight.take() {
            match driver.slots.collect(flight.slot, token) {
                Ok(Ok(received)) if matches!(intent, Intent::Receive(_)) => received,
                Ok(Ok(_)) => flight.len,
                Ok(Err(TransportError::Truncated { .. })) => {
                    return Err(TransportError::Truncated { capacity: flight.len });
                }
                // Only the endpoint's closing cancels a transfer whose op is still being polled.
                Ok(Err(TransportError::Cancelled)) if driver.is_closed() => {
                    return Err(TransportError::Closed);
                }
                Ok(Err(error)) => return Err(error),
                Err(slot) => {
                    self.flight = Some(Flight { slot, ..flight });
                    return if driver.is_closed() {
                        Err(TransportError::Closed)
                    } else {
                        Ok(Step::Parked)
                    };
                }
            }
        } else {
            let bytes = (buffer.region(), buffer.range());
            // An op that holds this one may have swapped the buffer between pieces.
            self.done = self.done.min(bytes.1.len());
            self.moved = 0;
            let left = bytes.1.len() - self.done;
            // SAFETY: the buffer owns these bytes, and `flight` keeps everyone from it, `drop`
            // included, until the slot is collected.
            match unsafe { driver.post(intent, self.peer, bytes, self.done, token)? } {
                Attempt::Again => return Ok(Step::Idle),
                Attempt::Complete(len) => len,
                Attempt::Pending(slot, len) => {
                    self.flight = Some(Flight { slot, len, cancel_requested: false });
                    if pipelined && (is_message || len == left) {
                        cx.mark_posted();
                    }
                    return Ok(Step::Parked);
                }
            }
        };
        self.done += piece;
        if is_message || self.done >= buffer.len() {
            self.moved = std::mem::take(&mut self.done);
            Ok(Step::Done)
        } else {
            Ok(Step::Progressed)
        }
    }

    /// Forgets the last run, so that it is not taken for one that never started.
    pub(super) fn abandon(&mut self) {
        self.moved = 0;
    }

    pub(super) fn stop(&mut self, cx: &mut Context<'_>) -> Custody {
        self.done = 0;
        let token = cx.token();
        let Some(driver) = cx.source(self.endpoint) else {
            return if self.flight.is_some() { Custody::Retained } else { Custody::Released };
        };
        while let Some(flight) = self.flight.take() {
            match driver.slots.collect(flight.slot, token) {
                Ok(result) => self.moved = result.unwrap_or(0),
                Err(slot) => {
                    let again = flight.cancel_requested;
                    let flight =
                        self.flight.insert(Flight { slot, cancel_requested: true, ..flight });
                    if again {
                        return Custody::Retained;
                    }
                    driver.cancel(&flight.slot);
                }
            }
        }
        Custody::Released
    }
}

impl<B> Drop for Transfer<B> {
    #[inline]
    fn drop(&mut self) {
        // The engine never drops a retained op, but a user's op that holds this one might.
        if self.flight.is_some() {
            // First, because the fields are dropped even if a subscriber panics.
            std::mem::forget(self.buffer.take());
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
