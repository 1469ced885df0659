//! Copies a message that a stopped receive passes on, between a buffer and the heap.
//!
//! A device's copy blocks, so a progress thread starts another thread for it, and goes on. Such
//! copies are rare, and the heap is not pinned, which rules out queueing one on a stream.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::thread;
use std::time::{Duration, Instant};

use super::{Tag, TransportError};
use crate::Rank;
use crate::buffer::Readable;
use crate::deferred::{is_progress_thread, off_default_stream};
use crate::lock::lock;
use crate::memory::{MemoryError, MemoryKind};
use crate::progress::Token;
use crate::signal_mask::BlockedSignals;

/// How long a stopping engine gives the copies that are running, whose buffers it must else leak.
const GRACE: Duration = Duration::from_millis(100);

/// A message on the heap, or why the receive that is due to get it will fail.
pub(super) type Message = Result<Vec<u8>, TransportError>;

pub(super) enum Direction {
    /// This many bytes, out of the buffer.
    Out(usize),
    In(Vec<u8>),
}

pub(super) enum Copied {
    Out(Message),
    /// The length of the message.
    In(Result<usize, TransportError>),
}

/// One copy, which has the buffer until it has ended.
pub(super) struct MessageCopy<B>(Arc<Job<B>>);

struct Job<B> {
    envelope: Option<(Rank, Tag)>,
    /// Locked only by the thread that copies. The op waits to be the job's sole owner.
    work: Mutex<Work<B>>,
}

struct Work<B> {
    buffer: B,
    direction: Direction,
    result: Result<Vec<u8>, MemoryError>,
}

impl<B: Readable> Work<B> {
    fn run(&mut self) {
        let buffer: &mut dyn Readable = &mut self.buffer;
        let copy = || match &self.direction {
            &Direction::Out(len) => {
                let mut bytes = Vec::new();
                bytes.try_reserve_exact(len).map_err(|_| MemoryError::OutOfMemory { len })?;
                bytes.resize(len, 0);
                buffer.copy_out(0, &mut bytes).map(|()| bytes)
            }
            Direction::In(bytes) => buffer.copy_in(0, bytes).map(|()| Vec::new()),
        };
        if let Ok(result) = catch_unwind(AssertUnwindSafe(|| off_default_stream(copy))) {
            self.result = result;
        }
    }
}

impl<B: Readable> MessageCopy<B> {
    /// A copy of host memory has ended on return, and so has one for an inline engine, which starts
    /// no thread. For any other, `running` wakes `token`.
    pub(super) fn start(
        buffer: B,
        direction: Direction,
        envelope: Option<(Rank, Tag)>,
        (running, token): (&mut RunningCopies, Token),
    ) -> Self {
        let is_on_host = B::span_of(&buffer).kind() == MemoryKind::Host;
        let result = Err(MemoryError::Unsuitable("its backing panicked in a copy"));
        let job = Arc::new(Job { envelope, work: Mutex::new(Work { buffer, direction, result }) });
        if !is_on_host && is_progress_thread() {
            let (theirs, _mask) = (Arc::clone(&job), BlockedSignals::new());
            let thread = thread::Builder::new().name("pinlane-copy".into());
            match thread.spawn(move || lock(&theirs.work).run()) {
                Ok(_detached) => {
                    running.0.push((token, Arc::downgrade(&job) as _));
                    return Self(job);
                }
                // A delay is better than a lost message.
                Err(error) => tracing::warn!(%error, "no thread for a copy, so the engine waits"),
            }
        }
        lock(&job.work).run();
        Self(job)
    }
}

impl<B> MessageCopy<B> {
    /// The source and tag of the message.
    pub(super) fn envelope(&self) -> Option<(Rank, Tag)> {
        self.0.envelope
    }

    /// Gives back the buffer, or itself while the copy is running.
    pub(super) fn try_finish(self) -> Result<(B, Copied), Self> {
        let work = Arc::try_unwrap(self.0).map_err(Self)?.work;
        let Work { buffer, direction, result } =
            work.into_inner().unwrap_or_else(PoisonError::into_inner);
        let result = result.map_err(TransportError::from);
        let copied = match direction {
            Direction::Out(_) => Copied::Out(result),
            Direction::In(bytes) => Copied::In(result.map(|_| bytes.len())),
        };
        Ok((buffer, copied))
    }
}

/// The copies that an endpoint's ops are waiting for.
#[derive(Default)]
pub(super) struct RunningCopies(Vec<(Token, Weak<dyn Send + Sync>)>);

impl RunningCopies {
    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Forgets the copies that have ended, and gives their ops.
    pub(super) fn ended(&mut self) -> impl Iterator<Item = Token> {
        // A job's owners are its op and, until the copy ends, its thread.
        self.0.extract_if(.., |(_, job)| job.strong_count() < 2).map(|(token, _)| token)
    }

    /// For an engine that is stopping.
    pub(super) fn wait_briefly(&mut self) {
        let start = Instant::now();
        while !self.is_empty() && start.elapsed() < GRACE {
            self.ended().for_each(drop);
            thread::yield_now();
        }
    }
}
