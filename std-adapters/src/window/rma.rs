//! The ops that have a target: put, get and contact.

use std::fmt;

use super::approach::Approach;
use super::atlas::Place;
use super::ledger::{self, Ledger, LineId};
use super::{Destination, WindowError};
use crate::Rank;
use crate::buffer::Readable;
use crate::memory::Memory;
use crate::progress::{Context, Custody, Op, SourceKey, Step};
use crate::transport::{ReadOp, WriteOp};

/// Copies within a node go through this much stack at a time, so that either side can be a device.
const BOUNCE_LEN: usize = 4096;
/// The most that one poll copies, so that a long copy shares the engine.
const COPY_PER_POLL: usize = 256 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verb {
    Put,
    Get,
}

/// A put or a get, made by [`Window::put`](super::Window::put) or
/// [`Window::get`](super::Window::get). It comes back in the outcome, with its buffer.
pub struct RmaOp<B> {
    approach: Approach,
    access: Access<B>,
}

struct Access<B> {
    verb: Verb,
    displacement: u64,
    /// `None` only while the buffer moves from one variant to another.
    cargo: Option<Cargo<B>>,
}

enum Cargo<B> {
    /// With us, and this many bytes have been copied directly.
    Held(B, usize),
    Writing(WriteOp<B>),
    Reading(ReadOp<B>),
}

const PRESENT: &str = "the op has its buffer between polls";

impl<B> Cargo<B> {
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
    pub(super) fn new(approach: Approach, verb: Verb, displacement: u64, buffer: B) -> Self {
        let cargo = Some(Cargo::Held(buffer, 0));
        Self { approach, access: Access { verb, displacement, cargo } }
    }

    /// The rank whose memory the op accesses.
    pub fn target(&self) -> Rank {
        self.approach.target
    }

    /// Gives back the buffer.
    ///
    /// # Panics
    ///
    /// If a device still has it, which is never so for an op that the engine handed back.
    #[inline]
    pub fn into_buffer(self) -> B {
        self.access.cargo.expect(PRESENT).into_buffer()
    }
}

impl<B: Readable> Access<B> {
    #[inline]
    fn poll(
        &mut self,
        key: SourceKey<Ledger>,
        target: Rank,
        line: LineId,
        cx: &mut Context<'_>,
    ) -> Result<Step, WindowError> {
        if let Some(step) = ledger::with(key, cx, |ledger| self.route(ledger, target, line))?? {
            return Ok(step);
        }
        let (step, host) = match self.cargo.as_mut().expect(PRESENT) {
            Cargo::Writing(write) => (write.poll(cx), write.peer()),
            Cargo::Reading(read) => (read.poll(cx), read.peer()),
            Cargo::Held(..) => unreachable!("`route` gave the buffer to a transport op"),
        };
        match step {
            Step::Failed(error) => {
                Err(WindowError::on_the_way_to(Destination::through(target, host), error))
            }
            step => Ok(step),
        }
    }

    /// Copies if the target's bytes are within reach. `None` means that a transport op has the job.
    #[inline]
    fn route(
        &mut self,
        ledger: &mut Ledger,
        target: Rank,
        line: LineId,
    ) -> Result<Option<Step>, WindowError> {
        let Some(Cargo::Held(buffer, done)) = &mut self.cargo else { return Ok(None) };
        let shared = ledger.shared()?;
        let len = buffer.extent().range.len();
        if len == 0 && shared.peers.dynamic(target).is_some() {
            return Ok(Some(Step::Done));
        }
        let place = shared.peers.locate(target, self.displacement, len as u64)?;
        let Place::Remote { host, endpoint, key } = &place else {
            let (memory, offset) = shared.local(&place).ok_or_else(ledger::closed)?;
            return copy_some(self.verb, buffer, done, memory, offset).map(Some);
        };
        let endpoint = &shared.endpoints[endpoint.get()];
        let buffer = self.cargo.take().expect(PRESENT).into_buffer();
        self.cargo = Some(match self.verb {
            Verb::Put => Cargo::Writing(endpoint.write(*host, key, buffer)),
            Verb::Get => Cargo::Reading(endpoint.read_any(*host, key, buffer)),
        });
        ledger.set_destination(line, place.destination(target));
        Ok(None)
    }

    /// Takes the buffer back, so that the op starts afresh if it is submitted again.
    #[inline]
    fn rewind(&mut self) {
        self.cargo = self.cargo.take().map(|cargo| Cargo::Held(cargo.into_buffer(), 0));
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
            Verb::Put => buffer.copy_out(*done, part).and_then(|()| memory.copy_in(there, part))?,
            Verb::Get => memory.copy_out(there, part).and_then(|()| buffer.copy_in(*done, part))?,
        }
        *done += part.len();
    }
    Ok(if end == len { Step::Done } else { Step::Progressed })
}

impl<B: Readable> Op for RmaOp<B> {
    #[inline]
    fn poll(&mut self, cx: &mut Context<'_>) -> Step {
        let Approach { ledger, target, .. } = self.approach;
        let step = self.approach.poll(cx, |cx, line| self.access.poll(ledger, target, line, cx));
        if matches!(step, Step::Done) {
            self.access.rewind();
        }
        step
    }

    fn stop(&mut self, cx: &mut Context<'_>) -> Custody {
        let custody = match &mut self.access.cargo {
            Some(Cargo::Writing(write)) => write.stop(cx),
            Some(Cargo::Reading(read)) => read.stop(cx),
            Some(Cargo::Held(..)) | None => Custody::Released,
        };
        if custody == Custody::Released {
            self.access.rewind();
        }
        self.approach.stop(cx, custody)
    }

    fn abandon(&mut self, cx: &mut Context<'_>) {
        self.approach.abandon(cx);
    }
}

impl<B> fmt::Debug for RmaOp<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RmaOp")
            .field("verb", &self.access.verb)
            .field("target", &self.approach.target)
            .field("displacement", &self.access.displacement)
            .finish_non_exhaustive()
    }
}

/// The set-up of one peer, made by [`Window::contact`](super::Window::contact).
pub struct ContactOp(pub(super) Approach);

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
