//! Submitting several ops in one step.

use std::{fmt, mem};

use pinlane_core::queue;

use super::descriptor::{Job, Vtable};
use super::{Handle, Lane, Op, OpError, Options, Outcome, Refusal, Refused, Ticket};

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
    staged: queue::Batch,
}

impl<'a> Batch<'a> {
    #[inline]
    pub(super) fn new(engine: &'a Handle) -> Self {
        Self { engine, staged: queue::Batch::default() }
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
        if lane.engine() != self.engine {
            return Err(Refused { reason: Refusal::ForeignLane, value: op });
        }
        // SAFETY: the vtable is for an `O`, and this is the job's only claim.
        let (claim, job) = unsafe {
            let job = lane.stage(|| None, Vtable::of::<O>(), op, options)?;
            (job.claim(self.engine.shared()), job)
        };
        self.add(lane, job);
        Ok(Ticket::new(claim))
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
        if lane.engine() != self.engine {
            return Err(Refused { reason: Refusal::ForeignLane, value: (op, callback) });
        }
        lane.stage_then(op, options, callback).map(|job| self.add(lane, job))
    }

    #[inline]
    fn add(&mut self, lane: &'a Lane, mut job: Job) {
        *job.batch_lane() = lane;
        self.engine.shared().inbox.stage(&mut self.staged, job.id().get());
    }

    /// Submits every op with one CAS. Lock-free; does not allocate.
    ///
    /// # Errors
    /// If the engine is shutting down or has stopped. The ops then come back as if the batch had
    /// been dropped.
    #[inline]
    pub fn commit(self) -> Result<(), Refusal> {
        let shared = self.engine.shared();
        let pushed = (!shared.is_inherited()).then(|| shared.inbox.push_batch(self.staged).ok());
        shared.wake_if(pushed.flatten().ok_or_else(|| shared.refusal())?);
        mem::forget(self);
        Ok(())
    }
}

impl Drop for Batch<'_> {
    fn drop(&mut self) {
        let shared = self.engine.shared();
        if shared.is_inherited() {
            return;
        }
        // SAFETY: `add` gave up each of these jobs, which nobody has resolved, and stored in each a
        // reference that lives as long as the batch.
        shared.inbox.unstage(self.staged, |index| unsafe {
            let mut job = Job::receive(&self.engine.descriptors, index);
            let epoch = job.take_extras().map_or(job.route().epoch.into(), |extras| extras.epoch);
            (**job.batch_lane()).note_dropped_batch(epoch);
            job.resolve(Some(OpError::Cancelled), shared);
            // A thread that waits for it may be asleep as the driver of an inline engine.
            shared.nudge();
        });
    }
}

impl fmt::Debug for Batch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Batch").field("engine", self.engine).finish_non_exhaustive()
    }
}
