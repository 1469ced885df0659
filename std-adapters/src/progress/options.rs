//! What can be asked of one submission.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Counter;
use super::clock::Time;
use super::counter::CounterState;

/// How an op is submitted. The default has no deadline, group or hold, and does not wait for room.
///
/// ```
/// use std::time::Duration;
/// use pinlane::progress::Options;
///
/// let options = Options::new().timeout(Duration::from_secs(5)).group(7);
/// ```
#[derive(Clone, Copy, Debug, Default)]
#[must_use]
pub struct Options<'a> {
    limit: Option<Limit>,
    group: Option<u64>,
    pub(super) hold: Option<(&'a Counter, usize)>,
    pub(super) patience: Duration,
}

#[derive(Clone, Copy, Debug)]
enum Limit {
    After(Duration),
    At(Instant),
}

/// The options that travel with an op.
pub(super) struct Extras {
    pub(super) deadline: Option<Time>,
    pub(super) group: Option<u64>,
    pub(super) hold: Option<(Arc<CounterState>, usize)>,
}

impl<'a> Options<'a> {
    /// The defaults.
    #[inline]
    pub const fn new() -> Self {
        Self { limit: None, group: None, hold: None, patience: Duration::ZERO }
    }

    /// Ends the op with [`OpError::TimedOut`](super::OpError::TimedOut) if it has not finished
    /// this long after the engine took it. Time spent queued or held counts.
    #[inline]
    pub const fn timeout(mut self, timeout: Duration) -> Self {
        self.limit = Some(Limit::After(timeout));
        self
    }

    /// As [`timeout`](Self::timeout), which it replaces, at a given moment.
    #[inline]
    pub const fn deadline(mut self, deadline: Instant) -> Self {
        self.limit = Some(Limit::At(deadline));
        self
    }

    /// Puts the op in one group with its neighbours on the lane that have the same number.
    ///
    /// The ops of a group run together, and the next group waits for all of them. Submit a group
    /// in a [`Batch`](super::Batch) if other threads use the lane.
    #[inline]
    pub const fn group(mut self, number: u64) -> Self {
        self.group = Some(number);
        self
    }

    /// Holds the op, and all behind it on its lane, until `counter` is released to `count`.
    #[inline]
    pub const fn hold(mut self, counter: &'a Counter, count: usize) -> Self {
        self.hold = Some((counter, count));
        self
    }

    /// If the engine is full, blocks for up to `timeout`, as in
    /// [`Handle::wait_until`](super::Handle::wait_until), before handing the op back. An op, source
    /// or callback of the engine is refused at once.
    #[inline]
    pub const fn wait_for_room(mut self, timeout: Duration) -> Self {
        self.patience = timeout;
        self
    }

    #[inline]
    pub(super) fn extras(&self) -> Option<Extras> {
        (self.limit.is_some() || self.group.is_some() || self.hold.is_some()).then(|| Extras {
            deadline: self.limit.map(|limit| {
                let left = match limit {
                    Limit::After(timeout) => timeout,
                    Limit::At(deadline) => deadline.saturating_duration_since(Instant::now()),
                };
                Time::now().plus(left)
            }),
            group: self.group,
            hold: self.hold.map(|(counter, count)| (Arc::clone(&counter.state), count)),
        })
    }
}
