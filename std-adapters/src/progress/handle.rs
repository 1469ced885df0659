//! What any thread can do with an engine.

use std::any::TypeId;
use std::fmt;
use std::marker::PhantomData;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use pinlane_core::pool::Pool;
use pinlane_core::queue::{Closed, Node};
use pinlane_core::sync::{AtomicU64, Ordering};

use super::descriptor::Descriptor;
use super::driver::Driver;
use super::shared::{ANSWER, Shared, Signal};
use super::source::{Attached, NUMBER_BITS};
use super::wait::WokenBy;
use super::{
    AuditError, Batch, Counter, DescriptorCounts, Direction, Lane, OpError, Refused, Report,
    Snapshot, Source, SourceKey, Submitter, Token, WaitError,
};

/// The use of an [`Engine`](super::Engine), for any thread. It does not keep the engine running.
///
/// Handles are equal if they are of the same engine. See the [module](super) for an example.
#[derive(Clone)]
pub struct Handle {
    pub(super) descriptors: Pool<Shared>,
}

impl Handle {
    #[inline]
    pub(super) fn shared(&self) -> &Shared {
        self.descriptors.source()
    }

    /// Whether the engine has no thread, and so moves only when it is polled or waited for.
    #[inline]
    pub fn is_inline(&self) -> bool {
        self.shared().settings.is_inline
    }

    /// A new lane. It allocates, as does dropping the lane, and takes a lock that the engine never does.
    ///
    /// # Panics
    /// If the engine has 2<sup>30</sup> lanes already.
    pub fn lane(&self, direction: Direction) -> Lane {
        Lane::new(self.clone(), direction, false)
    }

    /// As [`lane`](Self::lane), but it never fails: an op's error is that op's alone.
    ///
    /// It suits ops that start in order but do not build on each other, such as puts to many peers.
    pub fn independent_lane(&self, direction: Direction) -> Lane {
        Lane::new(self.clone(), direction, true)
    }

    /// A new counter, at 0, to hold ops for. Allocates.
    pub fn counter(&self) -> Counter {
        Counter::new(self.clone())
    }

    /// An empty batch. Wait-free; does not allocate.
    #[inline]
    pub fn batch(&self) -> Batch<'_> {
        Batch::new(self)
    }

    /// A submitter for one busy thread. Allocates.
    pub fn submitter(&self) -> Submitter {
        Submitter::new(self.clone())
    }

    /// Gives the engine a source to poll until it finishes or the engine stops.
    ///
    /// Every op submitted afterwards finds it. Allocates, and locks as [`lane`](Self::lane) does.
    ///
    /// # Errors
    /// Hands the source back if the engine is shutting down or has stopped.
    ///
    /// # Panics
    /// If the engine has 2<sup>20</sup> sources already.
    pub fn attach<S: Source>(&self, source: S) -> Result<SourceKey<S>, Refused<S>> {
        static ATTACHED: AtomicU64 = AtomicU64::new(0);
        let shared = self.shared();
        if shared.is_inherited() || shared.inbox.is_closed() {
            return Err(Refused { reason: shared.refusal(), value: source });
        }
        let number = u64::from(shared.source_numbers.take());
        assert!(number >> NUMBER_BITS == 0, "an engine has at most 2^20 sources at once");
        let id = ATTACHED.fetch_add(1, Ordering::Relaxed) << NUMBER_BITS | number;
        let attached = Attached { id, type_id: TypeId::of::<S>(), source: Box::new(source) };
        if let Err(Closed(node)) = shared.new_sources.push(Box::new(Node::new(attached))) {
            // SAFETY: this is the box that we have just made of an `S`.
            let source = unsafe { Box::from_raw(Box::into_raw(node.into_inner().source).cast()) };
            return Err(Refused { reason: shared.refusal(), value: *source });
        }
        shared.nudge();
        Ok(SourceKey { id, source: PhantomData })
    }

    /// Blocks until `condition` holds, and drives an inline engine meanwhile. Does not allocate.
    ///
    /// Use it for anything that a peer's progress may depend on, such as a bootstrap barrier. It
    /// follows the [`Idle`](super::Idle) policy, and sleeps for at most the
    /// [back-off cap](super::EngineBuilder::max_backoff) between two looks.
    ///
    /// # Errors
    /// If `timeout` passes, or the wait would block the engine's own thread.
    pub fn wait_until(
        &self,
        timeout: Duration,
        mut condition: impl FnMut() -> bool,
    ) -> Result<(), WaitError> {
        if condition() { Ok(()) } else { self.block(timeout, WokenBy::Nothing, condition) }
    }

    /// Has the parked op behind `token` polled again. It sees all that the caller wrote before.
    ///
    /// Lock-free; does not allocate.
    pub fn wake(&self, token: Token) {
        if token.op().index() < self.shared().settings.max_in_flight {
            self.shared().signal(Signal::Wake(token.op()));
        }
    }

    /// Has a sleeping engine poll its sources.
    pub(crate) fn nudge(&self) {
        self.shared().nudge();
    }

    /// Stops the engine for good: it refuses new ops, ends every op with [`OpError::Aborted`], and
    /// closes its sources.
    ///
    /// It does not wait for the progress thread. On an inline engine that nobody is driving, the
    /// caller does that work itself.
    pub fn abort(&self) {
        if !self.shared().is_inherited() {
            self.shared().close(Some(OpError::Aborted));
            self.finish_stopping();
        }
    }

    /// Blocks until an engine that has been told to stop has made its last call of an op, a callback
    /// or a source. Dropping the [`Engine`](super::Engine) gives up on that after the grace period.
    ///
    /// # Errors
    /// If `timeout` passes, or the caller is one of those calls.
    pub fn wait_until_stopped(&self, timeout: Duration) -> Result<(), WaitError> {
        self.wait_for_answer(timeout, &self.shared().last_report)
    }

    /// Blocks until the engine has no op left, retained ones included. It stays open. Allocates.
    ///
    /// # Errors
    /// Lists what is stuck if `timeout` passes. If the engine itself is blocked, finding that out
    /// takes the [grace period](super::EngineBuilder::grace) more.
    pub fn drain(&self, timeout: Duration) -> Result<(), Report> {
        if self.wait_until_empty(timeout) {
            return Ok(());
        }
        match self.snapshot(self.shared().settings.grace) {
            Ok(snapshot) if snapshot.ops().next().is_none() => Ok(()),
            Ok(snapshot) => {
                let stuck = snapshot.ops().copied().collect();
                Err(Report { stuck, leaked: snapshot.leaked, ..Report::default() })
            }
            Err(_) => Err(self.blocked()),
        }
    }

    pub(super) fn wait_until_empty(&self, timeout: Duration) -> bool {
        let done = Arc::new(OnceLock::new());
        let reply = Arc::clone(&done);
        self.shared().request(|driver, _| driver.answer_when_empty(reply));
        self.wait_for_answer(timeout, &done).is_ok()
    }

    /// Blocks until the engine has set `answer`, or has stopped.
    pub(super) fn wait_for_answer<T>(
        &self,
        timeout: Duration,
        answer: &OnceLock<T>,
    ) -> Result<(), WaitError> {
        let is_over = || answer.get().is_some() || self.shared().last_report.get().is_some();
        if is_over() {
            Ok(())
        } else {
            self.block(timeout, WokenBy::Events(ANSWER, &is_over), is_over)
        }
    }

    /// The report on an engine that does not answer.
    pub(super) fn blocked(&self) -> Report {
        let forked = self.shared().is_inherited();
        Report {
            blocked_in: (!forked).then(|| self.shared().busy.name()),
            forked,
            ..Report::default()
        }
    }

    /// Describes every lane, group and op, those just submitted included. Blocks, and allocates.
    ///
    /// # Errors
    /// If the engine does not answer within `timeout`, or the caller is on its thread.
    pub fn snapshot(&self, timeout: Duration) -> Result<Snapshot, WaitError> {
        self.inspect(timeout, |engine, driver| match driver {
            Some(driver) => driver.snapshot(engine.count_descriptors(Some(driver))),
            None => Snapshot {
                lanes: Vec::new(),
                retained: Vec::new(),
                leaked: engine.shared().last_report.get().map_or(0, |report| report.leaked),
                descriptors: engine.count_descriptors(None),
                stopped: engine.shared().stop_reason.get().cloned(),
            },
        })
    }

    /// Checks that every descriptor is where it should be, and that no list loops.
    ///
    /// The engine may have ops, but must be quiet: while another thread submits, or takes an
    /// outcome, the counts can disagree for no fault. Blocks, and allocates.
    ///
    /// # Errors
    /// Says what is wrong, or that the engine did not answer within `timeout`.
    pub fn audit(&self, timeout: Duration) -> Result<DescriptorCounts, AuditError> {
        self.inspect(timeout, |engine, driver| {
            let active = driver.map_or(Ok(0), Driver::audit)?;
            let counts = engine.count_descriptors(driver);
            let free = engine.descriptors.available();
            let places =
                [("on lanes", counts.active, active), ("in the pool", counts.available, free)];
            match places.into_iter().find(|(_, expected, found)| expected != found) {
                Some((place, expected, found)) => {
                    Err(AuditError::Miscounted { place, expected, found })
                }
                None => Ok(counts),
            }
        })?
    }

    fn count_descriptors(&self, driver: Option<&Driver>) -> DescriptorCounts {
        Descriptor::count(&self.descriptors, |op| driver.is_some_and(|driver| driver.has(op)))
    }

    /// Runs `look` between two of the driver's rounds, or without a driver once it has stopped.
    fn inspect<T: Clone + Send + Sync + 'static>(
        &self,
        timeout: Duration,
        look: fn(&Self, Option<&Driver>) -> T,
    ) -> Result<T, WaitError> {
        let answer = Arc::new(OnceLock::new());
        let reply = Arc::clone(&answer);
        self.shared().request(move |driver, engine| {
            _ = reply.set(look(engine, Some(driver)));
            engine.shared().notify(ANSWER);
        });
        self.wait_for_answer(timeout, &answer)?;
        Ok(answer.get().cloned().unwrap_or_else(|| look(self, None)))
    }
}

impl PartialEq for Handle {
    #[inline]
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self.shared(), other.shared())
    }
}

impl Eq for Handle {}

impl fmt::Debug for Handle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut handle = f.debug_struct("Handle");
        handle.field("name", &self.shared().settings.name).field("is_inline", &self.is_inline());
        handle.finish_non_exhaustive()
    }
}
