//! What a thread does while there is nothing to do.

use std::thread;
use std::time::Duration;

use super::builder::Settings;
use super::clock::Time;

/// What the progress thread, and any thread in a wait, does while nothing happens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Idle {
    /// Keep the core. The lowest latency, if every such thread has a core of its own.
    Spin,
    /// Offer the core to other threads after every fruitless look, but never sleep.
    Yield,
    /// Spin, offering the core now and then, and then sleep. The default spins for 500 µs.
    Sleep {
        /// For how long after the last progress to stay awake.
        spin: Duration,
    },
    /// Offer the core after every fruitless look, and then sleep. For more threads than cores.
    YieldThenSleep {
        /// For how long after the last progress to stay awake.
        awake: Duration,
    },
}

impl Default for Idle {
    fn default() -> Self {
        Self::Sleep { spin: Duration::from_micros(500) }
    }
}

/// Fruitless looks before the first system call: about a round trip over shared memory.
const LOOKS_BEFORE_YIELDING: u32 = 128;
const LOOKS_BETWEEN_YIELDS: u32 = 16;
/// The kernel's default timer slack, below which a sleep is no shorter.
const SHORTEST_NAP: Duration = Duration::from_micros(50);

/// One thread's place in its idle policy.
pub(crate) struct Pacer {
    idle: Idle,
    max_backoff: Duration,
    looks: u32,
    idle_since: Option<Time>,
    may_sleep: bool,
}

impl Pacer {
    #[inline]
    pub(super) fn new(&Settings { idle, max_backoff, .. }: &Settings) -> Self {
        Self { idle, max_backoff, looks: 0, idle_since: None, may_sleep: false }
    }

    #[inline]
    pub(super) fn restart(&mut self) {
        (self.looks, self.idle_since, self.may_sleep) = (0, None, false);
    }

    /// Follows a fruitless look: offers the core if that is due, or says that it is time to sleep.
    ///
    /// The answer is how long to sleep if nothing can wake the sleeper: an eighth of the time that
    /// has been idle already, so that back-off adds little to any wait, up to the cap.
    #[inline]
    pub(super) fn pause(&mut self) -> Option<Duration> {
        match self.idle {
            Idle::Spin => {}
            Idle::YieldThenSleep { awake } => return self.yield_or_nap(awake),
            Idle::Yield => thread::yield_now(),
            Idle::Sleep { spin } => {
                self.looks = self.looks.wrapping_add(1);
                let is_due = self.looks >= LOOKS_BEFORE_YIELDING
                    && self.looks.is_multiple_of(LOOKS_BETWEEN_YIELDS);
                if is_due || self.may_sleep || spin.is_zero() {
                    return self.yield_or_nap(spin);
                }
            }
        }
        None
    }

    #[cold]
    fn yield_or_nap(&mut self, spin: Duration) -> Option<Duration> {
        let now = Time::now();
        let idle_for = now.since(*self.idle_since.get_or_insert(now));
        self.may_sleep = idle_for >= spin;
        if !self.may_sleep {
            thread::yield_now();
        }
        self.may_sleep.then(|| (idle_for / 8).max(SHORTEST_NAP).min(self.max_backoff))
    }
}
