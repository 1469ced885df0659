//! The four transport ops.

use std::fmt;

use super::Tag;
use super::roster::Intent;
use super::transfer::Transfer;
use crate::Rank;
use crate::buffer::Readable;
use crate::domain::RemoteKey;
use crate::progress::{Context, Custody, Op, Step};

/// Sends a buffer. Made by [`Endpoint::send`](super::Endpoint::send).
pub struct SendOp<B> {
    pub(super) transfer: Transfer<B>,
    pub(super) tag: Tag,
}

/// Receives into a buffer. Made by [`Endpoint::recv`](super::Endpoint::recv).
pub struct RecvOp<B> {
    pub(super) transfer: Transfer<B>,
    pub(super) tag: Tag,
}

/// Fills a buffer from a peer's memory. Made by [`Endpoint::read`](super::Endpoint::read).
pub struct ReadOp<B> {
    pub(super) transfer: Transfer<B>,
    pub(super) key: RemoteKey,
    pub(super) pipelined: bool,
}

/// Copies a buffer to a peer's memory. Made by [`Endpoint::write`](super::Endpoint::write).
pub struct WriteOp<B> {
    pub(super) transfer: Transfer<B>,
    pub(super) key: RemoteKey,
    pub(super) pipelined: bool,
}

impl<B> SendOp<B> {
    /// Whether the provider has sent the message. That can be so for a send that was cancelled or
    /// timed out, and submitting that again would send it twice.
    #[inline]
    pub fn is_sent(&self) -> bool {
        self.transfer.has_completed()
    }
}

impl<B> RecvOp<B> {
    /// The length of the message. A receive that was cancelled or timed out just as its message
    /// arrived has that length too; otherwise it has 0, and has taken no message. One that no engine took, because it was
    /// refused or its batch was dropped, is unchanged.
    #[inline]
    pub fn received(&self) -> usize {
        self.transfer.moved()
    }
}

macro_rules! transport_op {
    ($name:ident, |$op:ident| $intent:expr, $pipelined:expr) => {
        impl<B> $name<B> {
            /// The rank at the other end.
            #[inline]
            pub fn peer(&self) -> Rank {
                self.transfer.peer()
            }

            /// The buffer.
            ///
            /// # Panics
            ///
            /// As [`into_buffer`](Self::into_buffer).
            #[inline]
            pub fn buffer(&self) -> &B {
                self.transfer.buffer()
            }

            /// The buffer, to refill it. Submitting a finished op again repeats its transfer.
            ///
            /// # Panics
            ///
            /// As [`into_buffer`](Self::into_buffer).
            #[inline]
            pub fn buffer_mut(&mut self) -> &mut B {
                self.transfer.buffer_mut()
            }

            /// Gives back the buffer.
            ///
            /// # Panics
            ///
            /// If the device still has it. That is never so for an op that the engine handed back:
            /// only an op that holds this one and polls it itself can see it in flight.
            #[inline]
            pub fn into_buffer(self) -> B {
                self.transfer.into_buffer()
            }
        }

        // A receive or a read is made only of a buffer that is `Writable` too.
        impl<B: Readable> Op for $name<B> {
            #[inline]
            fn poll(&mut self, cx: &mut Context<'_>) -> Step {
                let $op = self;
                $op.transfer.poll($intent, $pipelined, cx)
            }

            fn stop(&mut self, cx: &mut Context<'_>) -> Custody {
                self.transfer.stop(cx)
            }

            fn abandon(&mut self, _: &mut Context<'_>) {
                self.transfer.abandon();
            }
        }

        impl<B> fmt::Debug for $name<B> {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                let $op = self;
                f.debug_tuple(stringify!($name)).field(&$op.transfer).field(&$intent).finish()
            }
        }
    };
}

transport_op!(SendOp, |op| Intent::Send(op.tag), true);
transport_op!(RecvOp, |op| Intent::Receive(op.tag), true);
transport_op!(ReadOp, |op| Intent::Read(&op.key), op.pipelined);
transport_op!(WriteOp, |op| Intent::Write(&op.key), op.pipelined);

macro_rules! may_pipeline {
    ($($name:ident),*) => {$(
        impl<B> $name<B> {
            /// Lets the next op of the lane start once this one is posted, or on an independent
            /// lane at once. Providers keep no order between reads, writes and messages in flight,
            /// so that op may overtake this one.
            #[inline]
            #[must_use]
            pub fn pipelined(mut self) -> Self {
                self.pipelined = true;
                self
            }
        }
    )*};
}

may_pipeline!(ReadOp, WriteOp);
