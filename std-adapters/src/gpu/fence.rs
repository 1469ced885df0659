//! A point in a stream, and what an op does until the stream has reached it.

use std::mem;

use super::watcher::{Serial, Watcher};
use super::{GpuError, Stream, release};
use crate::domain::accelerator::{Event, Parcel, RawEvent, StreamApi};
use crate::memory::Span;
use crate::progress::{Context, SourceKey};

#[derive(Debug)]
pub(crate) struct Fence {
    stream: Stream,
    event: Event,
    state: State,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum State {
    /// No work is outstanding.
    Clear,
    /// Work is queued, but the event has not been recorded after it.
    Unrecorded,
    Recorded(Serial),
    /// As `Recorded`, and the watcher will wake the op.
    Watched(Serial),
}

impl Fence {
    /// One with no work yet. It blocks if the device's pool must make more events.
    pub(super) fn new(stream: &Stream) -> Result<Self, GpuError> {
        Ok(Self { event: stream.take_event()?, stream: stream.clone(), state: State::Clear })
    }

    /// One that stands for all that is queued on `stream` now.
    pub(super) fn after(stream: &Stream) -> Result<Self, GpuError> {
        let event = stream.record()?;
        Ok(Self { event, stream: stream.clone(), state: State::Recorded(Serial::next()) })
    }

    pub(super) fn stream(&self) -> &Stream {
        &self.stream
    }

    /// Whether the stream may not have reached it yet.
    #[inline]
    pub(crate) fn is_pending(&self) -> bool {
        self.state != State::Clear
    }

    /// Queues copies, behind `after` if there is one, and stands for their end. Even after an error
    /// some may be running, if the fence [is pending](Self::is_pending).
    ///
    /// # Safety
    ///
    /// The fence is not pending. The ranges do not overlap, host memory among them is pinned, and
    /// they are the device's to read and to write until the fence is no longer pending.
    pub(crate) unsafe fn copy(
        &mut self,
        copies: impl IntoIterator<Item = (Span, *mut u8)>,
        after: Option<&Self>,
    ) -> Result<(), GpuError> {
        debug_assert!(!self.is_pending());
        let (api, stream) = (self.stream.enter()?, self.stream.raw());
        if let Some(after) = after {
            // SAFETY: the fences keep the stream and the event, which `CopyOp::after` has checked
            // to be of one vendor.
            unsafe { api.wait(stream, after.event.raw()) }?;
        }
        for (source, target) in copies.into_iter().filter(|(source, _)| !source.is_empty()) {
            // SAFETY: we keep the stream, and the caller vouches for the ranges.
            unsafe { api.copy(source, target, stream) }?;
            self.state = State::Unrecorded;
        }
        self.state = State::Unrecorded;
        self.state = self.record(&api)?;
        Ok(())
    }

    fn record(&self, api: &StreamApi<'_>) -> Result<State, GpuError> {
        // SAFETY: we keep the stream and the event, which are of one device.
        unsafe { api.record(self.event.raw(), self.stream.raw()) }?;
        Ok(State::Recorded(Serial::next()))
    }

    /// Makes up for a record that failed: a later point in the stream is as safe.
    fn ensure_recorded(&mut self) -> Result<(), GpuError> {
        if self.state == State::Unrecorded {
            self.state = self.record(&self.stream.enter()?)?;
        }
        Ok(())
    }

    /// An event that fires no sooner than the fence's work ends, if it has any.
    pub(super) fn event(&self) -> Result<Option<RawEvent>, GpuError> {
        if self.state == State::Unrecorded {
            self.record(&self.stream.enter()?)?;
        }
        Ok(self.is_pending().then(|| self.event.raw()))
    }

    /// Whether the stream has reached it. If not, the op is woken when it has.
    pub(crate) fn poll(
        &mut self,
        watcher: SourceKey<Watcher>,
        cx: &mut Context<'_>,
    ) -> Result<bool, GpuError> {
        let token = cx.token();
        let watcher = cx.source(watcher).ok_or(GpuError::Closed)?;
        self.ensure_recorded()?;
        match self.state {
            State::Clear | State::Unrecorded => {}
            State::Recorded(serial) => {
                watcher.watch(&self.stream, serial, self.event.raw(), token);
                self.state = State::Watched(serial);
            }
            State::Watched(serial) => match watcher.has_fired(&self.stream, serial) {
                Ok(false) => {}
                Ok(true) => self.state = State::Clear,
                Err(error) => {
                    self.state = State::Recorded(serial);
                    return Err(error.into());
                }
            },
        }
        Ok(!self.is_pending())
    }

    /// As [`poll`](Self::poll), for an op that is stopping: it asks the driver itself, and an error
    /// only means that the device may still be at work.
    pub(crate) fn settle(&mut self, watcher: SourceKey<Watcher>, cx: &mut Context<'_>) -> bool {
        self.unwatch(watcher, cx);
        // After an error the engine asks again in its own time. A watch would fail in every pass.
        if self.query() == Ok(false) {
            let _ = self.poll(watcher, cx);
        }
        !self.is_pending()
    }

    /// Leaves the op free to end before the stream has reached the fence.
    pub(super) fn unwatch(&mut self, watcher: SourceKey<Watcher>, cx: &mut Context<'_>) {
        if let State::Watched(serial) = self.state {
            self.state = State::Recorded(serial);
            if let Some(watcher) = cx.source(watcher) {
                watcher.forget(&self.stream, serial);
            }
        }
    }

    /// Asks the driver whether the stream has reached it.
    pub(crate) fn query(&mut self) -> Result<bool, GpuError> {
        self.ensure_recorded()?;
        // SAFETY: we keep the event.
        if self.is_pending() && unsafe { self.event.api()?.has_fired(self.event.raw()) }? {
            self.state = State::Clear;
        }
        Ok(!self.is_pending())
    }

    /// Makes a fence with no work of its own stand for what others have queued on its stream.
    pub(super) fn cover_stream(&mut self) {
        if !self.is_pending() {
            self.state = State::Unrecorded;
        }
    }

    /// Drops `buffers` once the stream has reached the fence.
    pub(crate) fn release(mut self, buffers: impl Send + 'static) {
        // First, so that a subscriber's panic does not drop them.
        let buffers = mem::ManuallyDrop::new(buffers);
        if self.query() == Ok(true) {
            return drop(mem::ManuallyDrop::into_inner(buffers));
        }
        match self.ensure_recorded() {
            Ok(()) => {
                let parcel = Parcel::new(mem::ManuallyDrop::into_inner(buffers));
                release::after(self.event, self.stream.raw(), parcel);
            }
            Err(error) => {
                tracing::error!(%error, "the buffers of a copy that may be running are leaked")
            }
        }
    }
}
