//! The collectives of a window that exists: fence and close.

use std::sync::{Arc, PoisonError};

use crate::lock::lock;
use crate::memory::Memory;
use crate::progress::{Op, Outcome};
use crate::window::collective::communicator::{Communicator, ENGINE_GRACE, RoundTimer};
use crate::window::collective::message::{Barrier, Close, Fence};
use crate::window::inner::WindowInner;
use crate::window::ops::flush::RetireOp;
use crate::window::ops::tracker::Scope;
use crate::window::{FlushOp, Window, WindowError};

impl Window {
    /// Waits until every op that any rank submitted before its own fence has ended, so that all
    /// their puts are visible. Then it releases what this rank had [detached](Self::detach).
    ///
    /// Collective and blocking; allocates. Ranks with nothing to flush take part too.
    ///
    /// # Errors
    ///
    /// If an op of this rank failed, the fence completes and then reports that, as a flush would.
    /// If the fence itself fails, later collectives are refused, but puts and gets still work.
    /// An op or callback of the window's engine is refused at once, and changes nothing.
    pub fn fence(&self) -> Result<(), WindowError> {
        self.check_origin()?;
        self.inner.endpoints[0].engine().check_may_wait()?;
        let mut communicator = lock(&self.communicator);
        let retired = self.inner.attachments().retired();
        let mut op_failure = None;
        let mut round = |communicator: &Communicator, detached: bool| {
            let drained = self.drain(self.flush_until_released()).map(|failure| {
                op_failure = op_failure.take().or(failure);
                Barrier(detached)
            });
            communicator.all_reduce::<Fence>(
                &self.inner.scratch,
                drained,
                RoundTimer::start(self.timeout),
            )
        };
        // Another thread may start an op after its rank has drained but before a slower rank has
        // detached. An op that starts after the first round sees every detach, so a second round
        // drains all that can still reach a detached region.
        let in_step = usable(&communicator)?;
        let rounds = round(in_step, retired > 0)
            .and_then(|Barrier(any)| if any { round(in_step, false).map(drop) } else { Ok(()) });
        if let Err(failure) = rounds {
            *communicator = Err(failure.error.clone());
            return Err(failure.error);
        }
        // SAFETY: every rank has drained twice since these were unlisted.
        let released = unsafe { self.inner.attachments().release(retired) };
        op_failure.map_or(released, Err)
    }

    /// Waits for every rank's ops to end, then deregisters and releases the window's memory. It
    /// gives back what the window was [created](crate::window::WindowBuilder::create) over, if anything.
    ///
    /// Collective and blocking; allocates. It does not report ops that failed: flush to learn that.
    ///
    /// # Errors
    ///
    /// If a rank does not take part in time, it may still be using our memory, so that stays until
    /// the engine stops, as it does for a window that is dropped.
    pub fn close(self) -> Result<Option<Memory>, WindowError> {
        self.check_origin()?;
        {
            let communicator = lock(&self.communicator);
            let communicator = usable(&communicator)?;
            let drained = self.drain(self.flush_until_released().closing()).map(|_| Barrier(false));
            communicator.all_reduce::<Close>(
                &self.inner.scratch,
                drained,
                RoundTimer::start(self.timeout),
            )?;
        }
        self.run(RetireOp(self.tracker))?.map_err(|failure| WindowError::Engine(failure.error))?;

        let inner = Arc::into_inner(self.inner).expect("the tracker had the only other handle");
        let WindowInner { attachments, own, segment, .. } = inner;
        let attachments = attachments.into_inner().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: every rank has drained, and admits no further op.
        let (attachments, own, segment) = unsafe {
            let own = own.map(|own| own.into_memory_unchecked()).transpose();
            (attachments.release_all(), own, segment.into_memory_unchecked())
        };
        attachments?;
        segment?;
        Ok(own?)
    }

    fn flush_until_released(&self) -> FlushOp {
        FlushOp::new(self.tracker, Scope { target: None, until_released: true }, self.timeout)
    }

    /// Waits until no op of ours can touch a peer any more, and returns how one of them failed.
    fn drain(&self, flush: FlushOp) -> Result<Option<WindowError>, WindowError> {
        let Err(failure) = self.run(flush)? else { return Ok(None) };
        let cause = failure.error.downcast_ref::<WindowError>().cloned();
        let cause = cause.unwrap_or(WindowError::Engine(failure.error));
        if failure.op.is_some_and(|flush| flush.settled) { Ok(Some(cause)) } else { Err(cause) }
    }

    fn run<O: Op>(&self, op: O) -> Result<Outcome<O>, WindowError> {
        Ok(self.submit(op)?.wait(self.timeout.saturating_add(ENGINE_GRACE))?)
    }
}

fn usable(communicator: &Result<Communicator, WindowError>) -> Result<&Communicator, WindowError> {
    communicator.as_ref().map_err(|error| WindowError::Broken(Box::new(error.clone())))
}
