//! The ops that have a target: put, get and contact.

use std::fmt;

use super::setup::TargetSetup;
use super::tracker::{self, OpTracker, TrackingId};
use crate::Rank;
use crate::buffer::Readable;
use crate::memory::{Memory, MemoryKind};
use crate::progress::{Context, Custody, Op, SourceKey, Step};
use crate::transport::{ReadOp, WriteOp};
use crate::window::layout::place::Place;
use crate::window::{Destination, WindowError};

/// Copies within a node go through this much stack at a time, since neither side gives slices.
const BOUNCE_LEN: usize = 4096;
/// The most that one poll copies, so that a long copy shares the engine.
const COPY_PER_POLL: usize = 256 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verb {
    Put,
    Get,
}

/// A put or a get, made by [`Window::put`](crate::window::Window::put) or
/// [`Window::get`](crate::window::Window::get). It comes back in the outcome, with its buffer.
pub struct RmaOp<B> {
    setup: TargetSetup,
    access: Access<B>,
}

/// The part of a put or a get that moves the bytes, once its target is set up.
struct Access<B> {
    verb: Verb,
    displacement: u64,
    /// `None` only while the buffer moves from one variant to another.
    transfer: Option<Transfer<B>>,
}

enum Transfer<B> {
    /// No transport op has the buffer. The number counts the bytes copied so far within the node.
    Held(B, usize),
    Writing(WriteOp<B>),
    Reading(ReadOp<B>),
}

const PRESENT: &str = "the op has its buffer between polls";

impl<B> Transfer<B> {
    #[inline]
    fn into_buffer(self) -> B {
        match self {
            Self::Held(buffer, _) => buffer,
            Self::Writing(write) => write.into_buffer(),
            Self::Reading(read) => read.into_buffer(),
        }
    }
}

impl<B> RmaOp<B> {
    #[inline]
    pub(crate) fn new(setup: TargetSetup, verb: Verb, displacement: u64, buffer: B) -> Self {
        let transfer = Some(Transfer::Held(buffer, 0));
        Self { setup, access: Access { verb, displacement, transfer } }
    }

    /// The rank whose memory the op accesses.
    pub fn target(&self) -> Rank {
        self.setup.target
    }

    /// Gives back the buffer.
    ///
    /// # Panics
    ///
    /// If a device still has it, which is never so for an op that the engine handed back.
    #[inline]
    pub fn into_buffer(self) -> B {
        self.access.transfer.expect(PRESENT).into_buffer()
    }
}

impl<B: Readable> Access<B> {
    #[inline]
    fn poll(
        &mut self,
        key: SourceKey<OpTracker>,
        target: Rank,
        id: TrackingId,
        cx: &mut Context<'_>,
    ) -> Result<Step, WindowError> {
        if let Some(step) = tracker::with(key, cx, |tracker| self.route(tracker, target, id))?? {
            return Ok(step);
        }
        let (step, host) = match self.transfer.as_mut().expect(PRESENT) {
            Transfer::Writing(write) => (write.poll(cx), write.peer()),
            Transfer::Reading(read) => (read.poll(cx), read.peer()),
            Transfer::Held(..) => unreachable!("`route` gave the buffer to a transport op"),
        };
        match step {
            Step::Failed(error) => {
                Err(WindowError::on_the_way_to(Destination::through(target, host), error))
            }
            step => Ok(step),
        }
    }

    /// Copies directly if both sides are host memory that is mapped here. Otherwise it gives the
    /// buffer to a transport op, and returns `None`.
    #[inline]
    fn route(
        &mut self,
        tracker: &mut OpTracker,
        target: Rank,
        id: TrackingId,
    ) -> Result<Option<Step>, WindowError> {
        let Some(Transfer::Held(buffer, done)) = &mut self.transfer else { return Ok(None) };
        let inner = tracker.inner()?;
        let len = buffer.extent().range.len();
        if len == 0 && inner.peers.dynamic(target).is_some() {
            return Ok(Some(Step::Done));
        }
        let mut place = inner.peers.locate(target, self.displacement, len as u64)?;
        if let Some((memory, offset)) = inner.local(&place) {
            if len == 0 || [memory.kind(), B::span_of(buffer).kind()] == [MemoryKind::Host; 2] {
                return copy_some(self.verb, buffer, done, memory, offset).map(Some);
            }
            // The engine would have to wait for a device's copy.
            place = inner.through_endpoint(target, &place, len as u64)?;
        }
        let Place::Remote { host, endpoint, key } = &place else {
            return Err(WindowError::closed());
        };
        let endpoint = &inner.endpoints[endpoint.get()];
        let buffer = self.transfer.take().expect(PRESENT).into_buffer();
        self.transfer = Some(match self.verb {
            Verb::Put => Transfer::Writing(endpoint.write(*host, key, buffer)),
            Verb::Get => Transfer::Reading(endpoint.read_any(*host, key, buffer)),
        });
        tracker.set_destination(id, place.destination(target));
        Ok(None)
    }

    /// Takes the buffer back, so that the op starts afresh if it is submitted again.
    #[inline]
    fn rewind(&mut self) {
        self.transfer =
            self.transfer.take().map(|transfer| Transfer::Held(transfer.into_buffer(), 0));
    }
}

/// Copies the next part of `buffer`, of which `done` bytes are done, to or from `memory`.
fn copy_some(
    verb: Verb,
    buffer: &mut dyn Readable,
    done: &mut usize,
    memory: &Memory,
    offset: usize,
) -> Result<Step, WindowError> {
    let len = buffer.extent().range.len();
    let end = len.min(done.saturating_add(COPY_PER_POLL));
    let mut bounce = [0; BOUNCE_LEN];
    while *done < end {
        let part = &mut bounce[..BOUNCE_LEN.min(end - *done)];
        let there = offset.saturating_add(*done);
        match verb {
            Verb::Put => buffer.copy_out(*done, part).and_then(|()| memory.copy_in(there, part)),
            Verb::Get => memory.copy_out(there, part).and_then(|()| buffer.copy_in(*done, part)),
        }?;
        *done += part.len();
    }
    Ok(if end == len { Step::Done } else { Step::Progressed })
}

impl<B: Readable> Op for RmaOp<B> {
    #[inline]
    fn poll(&mut self, cx: &mut Context<'_>) -> Step {
        let TargetSetup { tracker, target, .. } = self.setup;
        let step = self.setup.poll(cx, |cx, id| self.access.poll(tracker, target, id, cx));
        if matches!(step, Step::Done) {
            self.access.rewind();
        }
        step
    }

    fn stop(&mut self, cx: &mut Context<'_>) -> Custody {
        let custody = match &mut self.access.transfer {
            Some(Transfer::Writing(write)) => write.stop(cx),
            Some(Transfer::Reading(read)) => read.stop(cx),
            Some(Transfer::Held(..)) | None => Custody::Released,
        };
        if custody == Custody::Released {
            self.access.rewind();
        }
        self.setup.stop(cx, custody)
    }

    fn abandon(&mut self, cx: &mut Context<'_>) {
        self.setup.abandon(cx);
    }
}

impl<B> fmt::Debug for RmaOp<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RmaOp")
            .field("verb", &self.access.verb)
            .field("target", &self.setup.target)
            .field("displacement", &self.access.displacement)
            .finish_non_exhaustive()
    }
}

/// The set-up of one peer, made by [`Window::contact`](crate::window::Window::contact).
pub struct ContactOp(pub(crate) TargetSetup);

impl Op for ContactOp {
    fn poll(&mut self, cx: &mut Context<'_>) -> Step {
        self.0.poll(cx, |_, _| Ok(Step::Done))
    }

    fn stop(&mut self, cx: &mut Context<'_>) -> Custody {
        self.0.stop(cx, Custody::Released)
    }

    fn abandon(&mut self, cx: &mut Context<'_>) {
        self.0.abandon(cx);
    }
}

impl fmt::Debug for ContactOp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("ContactOp").field(&self.0.target).finish()
    }
}
