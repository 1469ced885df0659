//! Reusing descriptors on one thread.

use std::fmt;
use std::time::Duration;

use super::descriptor::Vacant;
use super::{Handle, Lane, Op, Options, Outcome, Refusal, Refused, Ticket, WaitError};

/// The most descriptors that a submitter keeps.
const MOST_SPARES: usize = 32;

/// The fast path for a thread that submits and waits in a loop.
///
/// It keeps the descriptors of the ops that it has waited for, and uses them for the next, which
/// saves all but one of the atomic operations that an op costs its thread. Those that it keeps
/// count as in flight until it is dropped: at most 32, and a sixteenth of the engine's limit.
///
/// ```
/// # use std::time::Duration;
/// # use pinlane::progress::{Context, Direction, Engine, Op, Step};
/// # struct Transfer;
/// # impl Op for Transfer { fn poll(&mut self, _: &mut Context<'_>) -> Step { Step::Done } }
/// let engine = Engine::inline()?;
/// let (lane, mut submitter) = (engine.lane(Direction::Send), engine.submitter());
/// for _ in 0..100 {
///     let mut ticket = submitter.submit(&lane, Transfer)?;
///     submitter.wait(&mut ticket, Duration::from_secs(10))??;
/// }
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Submitter {
    engine: Handle,
    spares: Vec<Vacant>,
}

impl Submitter {
    pub(super) fn new(engine: Handle) -> Self {
        let spares =
            Vec::with_capacity(MOST_SPARES.min(engine.shared().settings.max_in_flight / 16));
        Self { engine, spares }
    }

    /// As [`Lane::submit`].
    ///
    /// # Errors
    /// As for `Lane::submit`, and if the lane is another engine's.
    #[inline]
    pub fn submit<O: Op>(&mut self, lane: &Lane, op: O) -> Result<Ticket<O>, Refused<O>> {
        self.submit_with(lane, op, Options::new())
    }

    /// As [`Lane::submit_with`].
    ///
    /// # Errors
    /// As for `Lane::submit_with`, and if the lane is another engine's.
    #[inline(always)]
    pub fn submit_with<O: Op>(
        &mut self,
        lane: &Lane,
        op: O,
        options: Options<'_>,
    ) -> Result<Ticket<O>, Refused<O>> {
        if *lane.engine() != self.engine {
            return Err(Refused { reason: Refusal::ForeignLane, value: op });
        }
        lane.submit_into(|| self.spares.pop(), op, options)
    }

    /// As [`Ticket::wait`]. Any ticket will do.
    ///
    /// # Errors
    /// As for `Ticket::wait`.
    #[inline(always)]
    pub fn wait<O>(
        &mut self,
        ticket: &mut Ticket<O>,
        timeout: Duration,
    ) -> Result<Outcome<O>, WaitError> {
        ticket.wait_with(Some(&self.engine), timeout, |vacant| {
            if self.spares.len() < self.spares.capacity() && vacant.is_of(self.engine.shared()) {
                self.spares.push(vacant);
            }
        })
    }
}

impl fmt::Debug for Submitter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Submitter").field("spares", &self.spares.len()).finish_non_exhaustive()
    }
}
