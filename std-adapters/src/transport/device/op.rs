//! The op of a [`DeviceEndpoint`](super::DeviceEndpoint).

use std::fmt;

use super::pipeline::Pipeline;
use super::plan::{Arrival, Wire};
use crate::Rank;
use crate::buffer::Readable;
use crate::progress::{Context, Custody, Op, OpError, Step};
use crate::transport::{Tag, TransportError};

const IN_FLIGHT: &str = "the op is in flight, so a device owns its buffer";

/// A send, receive, read or write of a buffer that may be on a GPU. Made by a
/// [`DeviceEndpoint`](super::DeviceEndpoint). Submitting a finished op again repeats its transfer.
pub struct DeviceOp<B: Readable>(Route<B>);

enum Route<B: Readable> {
    Direct(Wire<B>),
    Staged(Staged<B>),
}

struct Staged<B: Readable> {
    /// `None` only while the op is being taken apart.
    buffer: Option<B>,
    /// Or why the op will fail when it starts.
    pipeline: Result<Pipeline, TransportError>,
}

impl<B: Readable> DeviceOp<B> {
    pub(super) fn direct(wire: Wire<B>) -> Self {
        Self(Route::Direct(wire))
    }

    pub(super) fn staged(pipeline: Result<Pipeline, TransportError>, buffer: B) -> Self {
        Self(Route::Staged(Staged { buffer: Some(buffer), pipeline }))
    }

    /// Whether it goes through pinned staging.
    pub fn is_staged(&self) -> bool {
        matches!(self.0, Route::Staged(_))
    }

    /// For a read or a write, as [`WriteOp::pipelined`](crate::transport::WriteOp::pipelined).
    #[must_use]
    pub fn pipelined(self) -> Self {
        match self.0 {
            Route::Direct(wire) => Self::direct(wire.pipelined()),
            Route::Staged(mut staged) => {
                staged.pipeline.iter_mut().for_each(Pipeline::set_pipelined);
                Self(Route::Staged(staged))
            }
        }
    }

    /// For a receive, as [`RecvOp::received`](crate::transport::RecvOp::received). Otherwise 0.
    pub fn received(&self) -> usize {
        self.arrival().len
    }

    /// For a receive from any peer, who sent the message that it has taken, and with which tag.
    pub fn envelope(&self) -> Option<(Rank, Tag)> {
        self.arrival().envelope
    }

    fn arrival(&self) -> Arrival {
        match &self.0 {
            Route::Direct(wire) => wire.arrival(),
            Route::Staged(staged) => {
                staged.pipeline.as_ref().map(Pipeline::arrival).unwrap_or_default()
            }
        }
    }

    /// The buffer.
    ///
    /// # Panics
    ///
    /// As [`into_buffer`](Self::into_buffer).
    pub fn buffer(&self) -> &B {
        match &self.0 {
            Route::Direct(wire) => wire.buffer(),
            Route::Staged(staged) => {
                staged.buffer.as_ref().filter(|_| !staged.is_copying()).expect(IN_FLIGHT)
            }
        }
    }

    /// Gives back the buffer, and frees the staging.
    ///
    /// # Panics
    ///
    /// As [`SendOp::into_buffer`](crate::transport::SendOp::into_buffer).
    pub fn into_buffer(self) -> B {
        match self.0 {
            Route::Direct(wire) => wire.into_buffer(),
            Route::Staged(mut staged) => {
                let is_free = !staged.is_copying();
                staged.buffer.take_if(|_| is_free).expect(IN_FLIGHT)
            }
        }
    }
}

impl<B: Readable> Staged<B> {
    fn is_copying(&self) -> bool {
        self.pipeline.as_ref().is_ok_and(Pipeline::is_copying)
    }
}

impl<B: Readable> Op for DeviceOp<B> {
    fn poll(&mut self, cx: &mut Context<'_>) -> Step {
        match &mut self.0 {
            Route::Direct(wire) => wire.op().poll(cx),
            Route::Staged(Staged { pipeline: Ok(pipeline), buffer: Some(buffer) }) => {
                // SAFETY: the pipeline was made for this buffer, which we neither give back nor
                // drop while it is copying.
                unsafe { pipeline.poll(B::span_of(buffer), cx) }.unwrap_or_else(|error| {
                    pipeline.forget_arrival();
                    Step::Failed(error)
                })
            }
            Route::Staged(Staged { pipeline, .. }) => {
                let error = pipeline.as_ref().err().cloned();
                Step::Failed(OpError::new(error.unwrap_or(TransportError::Closed)))
            }
        }
    }

    fn stop(&mut self, cx: &mut Context<'_>) -> Custody {
        match &mut self.0 {
            Route::Direct(wire) => wire.op().stop(cx),
            // SAFETY: as in `poll`.
            Route::Staged(Staged { pipeline: Ok(pipeline), buffer: Some(buffer) }) => unsafe {
                pipeline.stop(B::span_of(buffer), cx)
            },
            Route::Staged(_) => Custody::Released,
        }
    }

    fn abandon(&mut self, cx: &mut Context<'_>) {
        match &mut self.0 {
            Route::Direct(wire) => wire.op().abandon(cx),
            Route::Staged(staged) => staged.pipeline.iter_mut().for_each(Pipeline::forget_arrival),
        }
    }
}

impl<B: Readable> Drop for Staged<B> {
    fn drop(&mut self) {
        // The engine never drops a retained op, but a user's op that holds this one might.
        if self.is_copying() {
            let pipeline = std::mem::replace(&mut self.pipeline, Err(TransportError::Closed));
            std::mem::forget((self.buffer.take(), pipeline));
            tracing::error!("a staged op was dropped in flight; its buffer and staging are leaked");
        }
    }
}

impl<B: Readable> fmt::Debug for DeviceOp<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeviceOp").field("is_staged", &self.is_staged()).finish_non_exhaustive()
    }
}
