//! What can be asked of one submission.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Counter;
use super::clock::{Limit, Time};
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
    expiry: Option<Expiry>,
    group: Option<u64>,
    pub(super) hold: Option<(&'a Counter, usize)>,
    pub(super) patience: Duration,
    pub(super) is_dependent: bool,
    returns_retained: bool,
}

#[derive(Clone, Copy, Debug)]
enum Expiry {
    After(Duration),
    At(Instant),
}

/// What travels with the few ops that need more than a lane and a limit.
pub(crate) struct Extras {
    /// The counter to wait for, if any, to reach `count`.
    pub(super) counter: Option<Arc<CounterState>>,
    pub(super) count: usize,
    pub(super) group: u64,
    pub(super) has_group: bool,
    /// The whole count of resets, of which a route has room for little.
    pub(super) epoch: u32,
    pub(super) is_dependent: bool,
    pub(super) follows_dropped_batch: bool,
    pub(super) returns_retained: bool,
}

impl<'a> Options<'a> {
    /// The defaults.
    #[inline]
    pub const fn new() -> Self {
        Self {
            expiry: None,
            group: None,
            hold: None,
            patience: Duration::ZERO,
            is_dependent: false,
            returns_retained: false,
        }
    }

    /// Ends the op with [`OpError::TimedOut`](super::OpError::TimedOut) if it has not finished
    /// this long after the engine took it. Time spent queued or held counts.
    ///
    /// It is never early. The engine looks between passes, so it is late by as long as a pass takes,
    /// and a source that blocks in its poll, as a provider may, makes that unbounded.
    #[inline]
    pub const fn timeout(mut self, timeout: Duration) -> Self {
        self.expiry = Some(Expiry::After(timeout));
        self
    }

    /// As [`timeout`](Self::timeout), which it replaces, at a given moment.
    #[inline]
    pub const fn deadline(mut self, deadline: Instant) -> Self {
        self.expiry = Some(Expiry::At(deadline));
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

    /// Starts the op only once every earlier op of its lane has finished, and not merely been
    /// posted. So a send that says "it has landed" never follows a write that did not land.
    ///
    /// If any op submitted before it, and since the lane's last [reset](super::Lane::reset), ends
    /// in any way but success, this one ends with
    /// [`OpError::DependencyFailed`](super::OpError::DependencyFailed) and never starts. That holds
    /// on independent lanes too, for ops that never started, and for those of a batch that was
    /// dropped before this op was submitted or pushed. An op that was refused does not count.
    ///
    /// It never joins the [group](Self::group) ahead of it, and the ops behind it wait with it.
    #[inline]
    pub const fn depend_on_earlier(mut self) -> Self {
        self.is_dependent = true;
        self
    }

    /// If the op ends early and is [retained](super::Custody::Retained), gives its outcome only
    /// once the device has let go, with the op in [`Failure::op`](super::Failure::op).
    ///
    /// Its lane fails at once all the same. If the op is leaked instead, because the engine stops
    /// first or its `stop` panics, the outcome is given then, without the op.
    #[inline]
    pub const fn return_retained(mut self) -> Self {
        self.returns_retained = true;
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

    /// An engine with a thread takes the op at once, and its timeout can count from then without a
    /// look at the clock. An inline one may be left undriven for long.
    #[inline(always)]
    pub(super) fn limit(&self, is_inline: bool) -> Limit {
        match self.expiry {
            None => Limit::NONE,
            Some(Expiry::After(timeout)) if is_inline => Limit::at(Time::now().plus(timeout)),
            Some(Expiry::After(timeout)) => Limit::after(timeout),
            Some(Expiry::At(deadline)) => Limit::at(Time::of(deadline)),
        }
    }

    #[inline(always)]
    pub(super) fn extras(&self, epoch: u32, follows_dropped_batch: bool) -> Option<Extras> {
        let has_flags = self.is_dependent || self.returns_retained || epoch > u16::MAX.into();
        (has_flags || self.group.is_some() || self.hold.is_some()).then(|| Extras {
            counter: self.hold.map(|(counter, _)| Arc::clone(&counter.state)),
            count: self.hold.map_or(0, |(_, count)| count),
            group: self.group.unwrap_or(0),
            has_group: self.group.is_some(),
            epoch,
            is_dependent: self.is_dependent,
            follows_dropped_batch,
            returns_retained: self.returns_retained,
        })
    }
}
