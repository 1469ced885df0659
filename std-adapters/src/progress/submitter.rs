//! Reusing descriptors on one thread.

use std::fmt;
use std::time::Duration;

use pinlane_core::lanes::OpId;
use pinlane_core::pool::Entry;

use super::descriptor::Owner;
use super::shared::Shared;
use super::wait::HeadStart;
use super::{Handle, Lane, Op, Options, Outcome, Refusal, Refused, Ticket, WaitError};

/// The most descriptors that a submitter keeps.
const MOST_SPARES: usize = 32;
/// With this many ops in flight, a submitter is taken to want throughput.
const DEEP: usize = 64;

/// The fast path for a thread that submits and waits in a loop.
///
/// It keeps the descriptors of the ops that it has waited for, and uses them for the next, which
/// saves two of the three atomic operations that an op costs its thread. Those that it keeps
/// count as in flight until it is dropped: at most 32, and a sixteenth of the engine's limit.
///
/// With more than 64 ops in flight, a wait that finds its op unresolved spins for about a
/// microsecond before it looks again, so as not to slow the progress thread.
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
    spares: Vec<Entry<Shared>>,
    most_spares: usize,
    /// Submits less waits. Tickets can be taken elsewhere, so a wait for `newest` clears it.
    backlog: usize,
    newest: Option<OpId>,
}

impl Submitter {
    pub(super) fn new(engine: Handle) -> Self {
        let most_spares = MOST_SPARES.min(engine.shared().settings.max_in_flight / 16);
        Self {
            engine,
            spares: Vec::with_capacity(most_spares),
            most_spares,
            backlog: 0,
            newest: None,
        }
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
    #[inline]
    pub fn submit_with<O: Op>(
        &mut self,
        lane: &Lane,
        op: O,
        options: Options<'_>,
    ) -> Result<Ticket<O>, Refused<O>> {
        if *lane.engine() != self.engine {
            return Err(Refused { reason: Refusal::ForeignLane, value: op });
        }
        let descriptor = lane.reserve_from(options, || self.spares.pop());
        if let Ok(entry) = &descriptor {
            self.backlog = self.backlog.saturating_add(1);
            self.newest = Some(OpId::new(Entry::index(entry).get()));
        }
        lane.submit_into(descriptor, op, options)
    }

    /// As [`Ticket::wait`]. Any ticket will do.
    ///
    /// # Errors
    /// As for `Ticket::wait`.
    #[inline]
    pub fn wait<O>(
        &mut self,
        ticket: &mut Ticket<O>,
        timeout: Duration,
    ) -> Result<Outcome<O>, WaitError> {
        self.backlog = if ticket.id() == self.newest { 0 } else { self.backlog.saturating_sub(1) };
        let head_start = if self.backlog < DEEP { HeadStart::Brief } else { HeadStart::Long };
        ticket.wait_and_recycle(timeout, head_start, |entry| {
            if self.spares.len() < self.most_spares && self.engine.descriptors.owns(&entry) {
                entry.pass_to(Owner::Submitter);
                self.spares.push(entry);
            }
        })
    }
}

impl Drop for Submitter {
    fn drop(&mut self) {
        self.spares.iter().for_each(|entry| entry.pass_to(Owner::Pool));
    }
}

impl fmt::Debug for Submitter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Submitter").field("spares", &self.spares.len()).finish_non_exhaustive()
    }
}
