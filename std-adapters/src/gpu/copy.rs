//! The copy ops.

#![allow(clippy::result_large_err, reason = "a refusal gives the op back")]

use std::fmt;

use super::fence::Fence;
use super::{Copier, GpuError, Stream};
use crate::buffer::{Readable, Writable};
use crate::progress::{Context, Custody, Op, OpError, Refused, Step};

const IN_FLIGHT: &str = "the copy is running, so the device owns its buffers";

/// Copies one buffer into another. Made by [`Copier::copy`].
///
/// The engine queues it on its stream when its turn on the lane comes. From then on it cannot be
/// recalled: if it is cancelled or times out, it is [retained](crate::progress::Custody::Retained)
/// until the stream has passed it. Submitting a finished op again repeats the copy.
pub struct CopyOp<S: Readable, T: Readable> {
    /// `None` only while the op is being taken apart.
    buffers: Option<(S, T)>,
    copier: Copier,
    /// The copy's end, or why there is no event for it.
    end: Result<Fence, GpuError>,
    /// What it must wait for, until that is known to have ended.
    after: Option<Fence>,
    kernels: Kernels,
    pipelined: bool,
}

/// What a caller has queued on the stream of [`CopyOp::on`], while the copy is not behind it yet.
enum Kernels {
    None,
    Unmarked,
    /// Kept for the next look, since a fresh event takes a moment to fire even on an idle stream.
    Before(Box<Fence>),
}

impl Copier {
    /// Copies all of `source` to the start of `target`.
    ///
    /// One of them is in this device's memory. The other is too, or is on another of the vendor's
    /// devices, or is host memory that is pinned, by an accelerator or by the application. The op
    /// checks that when it starts, and fails with a [`GpuError`] before anything is queued.
    ///
    /// It is done when the bytes are in `target`. The next op of its lane starts only then, unless
    /// it is [pipelined](CopyOp::pipelined).
    ///
    /// Lock-free and without allocating, unless the device's pool must make more events.
    #[must_use = "an op does nothing until it is submitted"]
    pub fn copy<S: Readable, T: Writable>(&self, source: S, target: T) -> CopyOp<S, T> {
        let end = self.fence(S::span_of(&source).kind(), T::span_of(&target).kind());
        let (buffers, copier) = (Some((source, target)), self.clone());
        CopyOp { buffers, copier, end, after: None, kernels: Kernels::None, pipelined: false }
    }
}

impl<S: Readable, T: Readable> CopyOp<S, T> {
    /// Runs it on `stream` instead of the copier's own, behind whatever is queued there by then.
    /// If it is dropped first, its buffers are [released](Stream::release) in that stream's order.
    ///
    /// # Errors
    ///
    /// The stream is of another device, or the driver refuses.
    ///
    /// # Panics
    ///
    /// If the copy is running. That is never so for an op that the engine handed back: only
    /// an op that holds this one and polls it itself can see it running.
    pub fn on(mut self, stream: &Stream) -> Result<Self, Refused<Self, GpuError>> {
        assert!(!self.is_running(), "{IN_FLIGHT}");
        let (expected, found) = (self.copier.accelerator().device(), stream.device());
        if found != expected {
            return Err(Refused { reason: GpuError::WrongDevice { expected, found }, value: self });
        }
        match Fence::new(stream) {
            Ok(fence) => (self.end, self.kernels) = (Ok(fence), Kernels::Unmarked),
            Err(reason) => return Err(Refused { reason, value: self }),
        }
        Ok(self)
    }

    /// Makes it wait for all that is queued on `stream` now, such as the kernel that fills its
    /// source. The caller does not wait, and nor do the copier's other copies.
    ///
    /// Until then it can be cancelled, and comes back at once. But it [keeps](Self::into_buffers) its
    /// buffers for that stream, and if it is dropped they are [released](Stream::release) on it.
    ///
    /// # Errors
    ///
    /// It waits for a stream already, the stream is another vendor's or is being captured, or the
    /// driver refuses.
    pub fn after(mut self, stream: &Stream) -> Result<Self, Refused<Self, GpuError>> {
        let fence = match self.after {
            Some(_) => Err(GpuError::AlreadyWaiting),
            None => stream.check_vendor(self.copier.accelerator().device()),
        };
        match fence.and_then(|()| Fence::after(stream)) {
            Ok(fence) => self.after = Some(fence),
            Err(reason) => return Err(Refused { reason, value: self }),
        }
        Ok(self)
    }

    /// Lets the next op of the lane start once this one is queued. Copies on one stream still run
    /// in order, but any other op may overtake this one.
    #[must_use]
    pub fn pipelined(mut self) -> Self {
        self.pipelined = true;
        self
    }

    /// Queues the copy now, from this thread, so that its place among your own calls is fixed and
    /// [a stream can wait for it](Stream::wait_for). It does not wait for the device.
    ///
    /// Here the wait of [`after`](Self::after) is queued too, and so holds up all that is behind it
    /// on the copy's stream. To spare the copier's other copies, run it [`on`](Self::on) your own.
    ///
    /// # Errors
    ///
    /// As the op would fail. Nothing has been queued.
    pub fn enqueue(mut self) -> Result<QueuedCopy<S, T>, Refused<Self, GpuError>> {
        match self.start() {
            Err(reason) if !self.is_running() => Err(Refused { reason, value: self }),
            // Only its event is missing, which is recorded when it is next needed.
            Err(error) => {
                tracing::warn!(%error, "a copy is running without its event so far");
                Ok(QueuedCopy(self))
            }
            Ok(()) => Ok(QueuedCopy(self)),
        }
    }

    /// Gives back the source and the target. It does not wait, and succeeds once the op is done.
    ///
    /// # Errors
    ///
    /// [`GpuError::InUse`] if the copy is running, or has not run and your kernels on the stream of
    /// [`after`](Self::after) or [`on`](Self::on) may still be. Or the driver cannot say. Ask again
    /// later, or drop the op, which [releases](Stream::release) the buffers in stream order.
    pub fn into_buffers(mut self) -> Result<(S, T), Refused<Self, GpuError>> {
        match self.check_unused() {
            Ok(()) => Ok(self.buffers.take().expect("only this and the drop take them")),
            Err(reason) => Err(Refused { reason, value: self }),
        }
    }

    fn check_unused(&mut self) -> Result<(), GpuError> {
        if let (Kernels::Unmarked, Ok(end)) = (&self.kernels, &self.end) {
            self.kernels = Kernels::Before(Box::new(Fence::after(end.stream())?));
        }
        let kernels =
            if let Kernels::Before(fence) = &mut self.kernels { Some(&mut **fence) } else { None };
        for fence in self.end.iter_mut().chain(&mut self.after).chain(kernels) {
            if !fence.query()? {
                return Err(GpuError::InUse);
            }
        }
        Ok(())
    }

    fn is_running(&self) -> bool {
        self.end.as_ref().is_ok_and(Fence::is_pending)
    }

    fn start(&mut self) -> Result<(), GpuError> {
        assert!(!self.is_running(), "{IN_FLIGHT}");
        let (source, target) = self.buffers.as_ref().expect("only a drop leaves none");
        let (source, target) = self.copier.check(source, target)?;
        let end = self.end.as_mut().map_err(|error| error.clone())?;
        // SAFETY: `check` has seen to the ranges, the pins and the rights. We own the buffers, and
        // neither give them back nor drop them while the fence is pending.
        let queued = unsafe { end.copy([(source, target)], self.after.as_ref()) };
        if end.is_pending() {
            // The copy's end now stands for these too.
            (self.after, self.kernels) = (None, Kernels::None);
        }
        queued
    }

    fn advance(&mut self, cx: &mut Context<'_>) -> Result<Step, GpuError> {
        let watcher = self.copier.watcher();
        if !self.is_running() {
            // Another engine would never learn of the end.
            cx.source(watcher).ok_or(GpuError::Closed)?;
            // The engine does the waiting, since a wait on the stream would hold up other copies.
            if let Some(after) = &mut self.after
                && !after.poll(watcher, cx)?
            {
                return Ok(Step::Parked);
            }
            self.after = None;
            self.start()?;
        }
        self.await_end(cx)
    }

    fn await_end(&mut self, cx: &mut Context<'_>) -> Result<Step, GpuError> {
        if self.pipelined {
            cx.mark_posted();
        }
        let end = self.end.as_mut().map_err(|error| error.clone())?;
        Ok(if end.poll(self.copier.watcher(), cx)? { Step::Done } else { Step::Parked })
    }
}

impl<S: Readable, T: Readable> Op for CopyOp<S, T> {
    fn poll(&mut self, cx: &mut Context<'_>) -> Step {
        self.advance(cx).unwrap_or_else(|error| Step::Failed(OpError::new(error)))
    }

    fn stop(&mut self, cx: &mut Context<'_>) -> Custody {
        let watcher = self.copier.watcher();
        self.after.iter_mut().for_each(|after| after.unwatch(watcher, cx));
        let has_ended = self.end.iter_mut().all(|end| end.settle(watcher, cx));
        if has_ended { Custody::Released } else { Custody::Retained }
    }
}

impl<S: Readable, T: Readable> Drop for CopyOp<S, T> {
    fn drop(&mut self) {
        let Some(buffers) = self.buffers.take() else { return };
        let mut end = std::mem::replace(&mut self.end, Err(GpuError::Closed)).ok();
        if !matches!(self.kernels, Kernels::None) {
            end.iter_mut().for_each(Fence::cover_stream);
        }
        match (end.filter(Fence::is_pending), self.after.take()) {
            (Some(end), Some(after)) => end.release(ReleaseOnDrop(Some((after, buffers)))),
            (Some(fence), None) | (None, Some(fence)) => fence.release(buffers),
            (None, None) => {}
        }
    }
}

/// Buffers that have a second stream to wait for, once the first has let go of them.
struct ReleaseOnDrop<B: Send + 'static>(Option<(Fence, B)>);

impl<B: Send + 'static> Drop for ReleaseOnDrop<B> {
    fn drop(&mut self) {
        if let Some((fence, buffers)) = self.0.take() {
            fence.release(buffers);
        }
    }
}

impl<S: Readable, T: Readable> fmt::Debug for CopyOp<S, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CopyOp").field("is_running", &self.is_running()).finish_non_exhaustive()
    }
}

/// A copy that is on its stream already. Made by [`CopyOp::enqueue`].
///
/// Submit it to learn of its end. Or drop it, and its buffers are dropped when the copy has ended.
/// If kernels on another stream use them after that, [release](Stream::release) it on that stream.
#[derive(Debug)]
pub struct QueuedCopy<S: Readable, T: Readable>(CopyOp<S, T>);

impl<S: Readable, T: Readable> QueuedCopy<S, T> {
    /// Gives back the source and the target. It does not wait.
    ///
    /// # Errors
    ///
    /// [`GpuError::InUse`] if the copy has not ended, or the driver cannot say. That is never so once
    /// the op is done, but may be if it was refused, or was cancelled before its turn.
    pub fn into_buffers(self) -> Result<(S, T), Refused<Self, GpuError>> {
        let wrap = |Refused { reason, value }| Refused { reason, value: Self(value) };
        self.0.into_buffers().map_err(wrap)
    }
}

impl<S: Readable, T: Readable> Op for QueuedCopy<S, T> {
    fn poll(&mut self, cx: &mut Context<'_>) -> Step {
        self.0.await_end(cx).unwrap_or_else(|error| Step::Failed(OpError::new(error)))
    }

    fn stop(&mut self, cx: &mut Context<'_>) -> Custody {
        self.0.stop(cx)
    }
}

impl Stream {
    /// Makes all that is queued on this stream from now on wait for `copy`. The caller does not wait.
    ///
    /// The copy does not know of the kernels that then use its buffers. So once you have launched
    /// them, [`release`](Self::release) the copy on this stream, and do not just drop it.
    ///
    /// # Errors
    ///
    /// The stream is another vendor's or is being captured, or the driver refuses.
    pub fn wait_for<S: Readable, T: Readable>(
        &self,
        copy: &QueuedCopy<S, T>,
    ) -> Result<(), GpuError> {
        let end = copy.0.end.as_ref().map_err(Clone::clone)?;
        let Some(event) = end.event()? else { return Ok(()) };
        self.check_vendor(end.stream().device())?;
        // SAFETY: we keep the stream, and the copy keeps its event, which is of the same vendor.
        Ok(unsafe { self.enter()?.wait(self.raw(), event) }?)
    }
}
