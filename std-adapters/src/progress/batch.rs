//! Submitting several ops in one step.

use std::{fmt, mem};

use pinlane_core::queue::{Chain, Closed};

use super::descriptor::Job;
use super::{Direction, Handle, Lane, Op, OpError, Options, Outcome, Refusal, Refused, Ticket};

/// Ops that are staged privately, and reach the engine together or not at all.
///
/// Each lane keeps the order of the pushes. Between lanes receives go before sends, so that two
/// ranks which exchange data cannot wait for each other.
///
/// Dropping a batch cancels it: every op resolves with [`OpError::Cancelled`], which returns it to
/// its ticket, or to its callback on the dropping thread. Staged ops count as in flight.
///
/// ```
/// # use std::time::Duration;
/// # use pinlane::progress::{Context, Direction, Engine, Op, Step};
/// # struct Transfer;
/// # impl Op for Transfer { fn poll(&mut self, _: &mut Context<'_>) -> Step { Step::Done } }
/// let engine = Engine::spawn()?;
/// let (sends, receives) = (engine.lane(Direction::Send), engine.lane(Direction::Receive));
///
/// let mut batch = engine.batch();
/// let tickets = [batch.push(&sends, Transfer)?, batch.push(&receives, Transfer)?];
/// batch.commit()?;
/// for mut ticket in tickets {
///     ticket.wait(Duration::from_secs(10))??;
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[must_use = "dropping a batch cancels its ops"]
pub struct Batch<'a> {
    engine: &'a Handle,
    receives: Chain<Job>,
    sends: Chain<Job>,
}

impl<'a> Batch<'a> {
    #[inline]
    pub(super) fn new(engine: &'a Handle) -> Self {
        Self { engine, receives: Chain::new(), sends: Chain::new() }
    }

    /// Stages `op` for `lane`, with the guarantees of [`Lane::submit`].
    ///
    /// # Errors
    /// Hands the op back, and leaves the batch as it was, if the engine is full or the lane is
    /// another engine's.
    #[inline]
    pub fn push<O: Op>(&mut self, lane: &'a Lane, op: O) -> Result<Ticket<O>, Refused<O>> {
        self.push_with(lane, op, Options::new())
    }

    /// As [`push`](Self::push), with options.
    ///
    /// # Errors
    /// As for `push`, and if the op is held for a counter of another engine.
    #[inline]
    pub fn push_with<O: Op>(
        &mut self,
        lane: &'a Lane,
        op: O,
        options: Options<'_>,
    ) -> Result<Ticket<O>, Refused<O>> {
        let Some(chain) = self.chain_for(lane) else {
            return Err(Refused { reason: Refusal::ForeignLane, value: op });
        };
        let (mut job, ticket) = lane.stage(lane.reserve(options), op, options)?;
        job.set_batch_lane(lane);
        chain.push(job);
        Ok(ticket)
    }

    /// As [`push_with`](Self::push_with), with a callback as in [`Lane::submit_then`].
    ///
    /// # Errors
    /// As for `push_with`. The callback is handed back too, and is not called.
    #[inline]
    pub fn push_then<O: Op, F: FnOnce(Outcome<O>) + Send + 'static>(
        &mut self,
        lane: &'a Lane,
        op: O,
        options: Options<'_>,
        callback: F,
    ) -> Result<(), Refused<(O, F)>> {
        let Some(chain) = self.chain_for(lane) else {
            return Err(Refused { reason: Refusal::ForeignLane, value: (op, callback) });
        };
        let mut job = lane.stage_then(op, options, callback)?;
        job.set_batch_lane(lane);
        chain.push(job);
        Ok(())
    }

    /// Submits every op with one CAS. Lock-free; does not allocate.
    ///
    /// # Errors
    /// If the engine is shutting down or has stopped. The ops then come back as if the batch had
    /// been dropped.
    #[inline]
    pub fn commit(mut self) -> Result<(), Refusal> {
        let shared = self.engine.shared();
        if shared.is_inherited() {
            return Err(Refusal::Forked);
        }
        match shared.inbox.push_chain(self.take_jobs()) {
            Ok(wake) => {
                shared.wake_if(wake);
                Ok(())
            }
            Err(Closed(jobs)) => {
                self.sends = jobs;
                Err(shared.refusal())
            }
        }
    }

    #[inline]
    fn chain_for(&mut self, lane: &Lane) -> Option<&mut Chain<Job>> {
        (lane.engine() == self.engine).then_some(match lane.direction() {
            Direction::Receive => &mut self.receives,
            Direction::Send => &mut self.sends,
        })
    }

    #[inline]
    fn take_jobs(&mut self) -> Chain<Job> {
        let mut jobs = mem::take(&mut self.receives);
        jobs.append(mem::take(&mut self.sends));
        jobs
    }

    #[cold]
    fn cancel(&mut self) {
        if self.engine.shared().is_inherited() {
            return mem::forget(self.take_jobs());
        }
        for mut job in self.take_jobs() {
            // SAFETY: the push stored a reference that lives as long as the batch.
            unsafe { &*job.batch_lane() }.note_dropped_batch(job.route());
            drop(job.take_extras());
            job.resolve(Some(OpError::Cancelled));
        }
        // A thread that waits for one of these may be asleep in an inline engine.
        self.engine.shared().nudge();
    }
}

impl Drop for Batch<'_> {
    #[inline]
    fn drop(&mut self) {
        if !(self.receives.is_empty() && self.sends.is_empty()) {
            self.cancel();
        }
    }
}

impl fmt::Debug for Batch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batch").field("engine", self.engine).finish_non_exhaustive()
    }
}
