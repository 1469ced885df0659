//! A receive from whichever peer sends first.

use std::fmt;

use super::roster::Intent;
use super::transfer::Transfer;
use super::{Endpoint, Tag, Tags, TransportError};
use crate::Rank;
use crate::buffer::{Readable, Writable};
use crate::progress::{Context, Custody, Op, Step};

/// Receives into a buffer from any peer. Made by [`Endpoint::recv_any`].
pub struct RecvAnyOp<B> {
    transfer: Transfer<B>,
    tags: Tags,
    envelope: Option<(Rank, Tag)>,
}

impl Endpoint {
    /// Receives the oldest unmatched message, from any peer, whose tag is one of `tags`.
    ///
    /// It is as [`recv`](Self::recv), and a message goes to the oldest receive of either kind that
    /// matches. But it does not wait for those that matched before it, so a peer that stops in the
    /// middle of a message holds up no other's. A peer that dies or is removed does not fail it.
    #[inline]
    #[must_use = "an op does nothing until it is submitted"]
    pub fn recv_any<B: Writable>(&self, tags: impl Into<Tags>, buffer: B) -> RecvAnyOp<B> {
        RecvAnyOp::new(Transfer::new(self.driver(), self.rank(), buffer), tags.into())
    }
}

impl<B> RecvAnyOp<B> {
    #[inline]
    pub(super) fn new(transfer: Transfer<B>, tags: Tags) -> Self {
        Self { transfer, tags, envelope: None }
    }

    /// Who sent the message, if it has taken one. That includes one that was too long for it.
    #[inline]
    pub fn source(&self) -> Option<Rank> {
        self.envelope.map(|(source, _)| source)
    }

    /// The message's tag, whenever there is a [`source`](Self::source).
    #[inline]
    pub fn tag(&self) -> Option<Tag> {
        self.envelope.map(|(_, tag)| tag)
    }

    /// The length of the message, as [`RecvOp::received`](super::RecvOp::received).
    #[inline]
    pub fn received(&self) -> usize {
        self.transfer.moved()
    }

    /// The buffer.
    ///
    /// # Panics
    ///
    /// As [`RecvOp::into_buffer`](super::RecvOp::into_buffer).
    #[inline]
    pub fn buffer(&self) -> &B {
        self.transfer.buffer()
    }

    /// The buffer, to change it. Submitting a finished op again receives another message.
    ///
    /// # Panics
    ///
    /// As [`RecvOp::into_buffer`](super::RecvOp::into_buffer).
    #[inline]
    pub fn buffer_mut(&mut self) -> &mut B {
        self.transfer.buffer_mut()
    }

    /// Gives back the buffer.
    ///
    /// # Panics
    ///
    /// As [`RecvOp::into_buffer`](super::RecvOp::into_buffer).
    #[inline]
    pub fn into_buffer(self) -> B {
        self.transfer.into_buffer()
    }
}

impl<B: Readable> Op for RecvAnyOp<B> {
    fn poll(&mut self, cx: &mut Context<'_>) -> Step {
        use TransportError::{Interrupted, NoSuchPeer, PeerLost, Truncated};
        let envelope = self.transfer.envelope(cx);
        self.envelope = None;
        let step = self.transfer.poll(Intent::ReceiveAny(self.tags), true, cx);
        let error = match &step {
            Step::Failed(error) => error.downcast_ref(),
            _ => None,
        };
        match (&step, error) {
            (Step::Done, _) | (_, Some(Truncated { .. })) => self.envelope = envelope,
            // What it matched came to nothing, so it starts again.
            (_, Some(Interrupted | NoSuchPeer(_) | PeerLost)) if !self.transfer.is_in_flight() => {
                return Step::Progressed;
            }
            _ => {}
        }
        step
    }

    fn stop(&mut self, cx: &mut Context<'_>) -> Custody {
        self.transfer.stop_noting(&mut self.envelope, cx)
    }

    fn abandon(&mut self, _: &mut Context<'_>) {
        self.envelope = None;
        self.transfer.abandon();
    }
}

impl<B> fmt::Debug for RecvAnyOp<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RecvAnyOp")
            .field("tags", &self.tags)
            .field("source", &self.source())
            .finish_non_exhaustive()
    }
}
