//! Time, read as seldom and as cheaply as will do.

use std::time::{Duration, Instant};

use once_cell::race::OnceBox;
use rustix::time::{ClockId, clock_gettime};

/// Nanoseconds on the monotonic clock. Sums saturate, so `Duration::MAX` means never.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Time(pub(super) u64);

impl Time {
    #[inline]
    pub(super) fn now() -> Self {
        Self::read(ClockId::Monotonic)
    }

    /// The time of the kernel's last tick: a few milliseconds early, and far cheaper to read.
    #[inline]
    pub(super) fn coarse() -> Self {
        Self::read(ClockId::MonotonicCoarse)
    }

    /// The same moment, or a few nanoseconds later. It reads no clock after its first call.
    #[inline]
    pub(super) fn of(instant: Instant) -> Self {
        // An `Instant` is on the same clock, but does not tell its value. The closest pair is kept,
        // in case the thread is preempted between two readings. A lock here could hang a forked child.
        static ANCHOR: OnceBox<(Instant, Time)> = OnceBox::new();
        let anchor = ANCHOR.get_or_init(|| {
            let pairs = [(); 3].map(|()| (Instant::now(), Time::now()));
            let (first, _) = pairs[0];
            let gap = |&(instant, time): &(Instant, Time)| time.since(Time(0)) - (instant - first);
            Box::new(pairs.into_iter().min_by_key(gap).expect("there are three"))
        });
        anchor.1.plus(instant.saturating_duration_since(anchor.0))
    }

    #[inline]
    fn read(clock: ClockId) -> Self {
        let time = clock_gettime(clock);
        Self(time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
    }

    #[inline]
    pub(super) fn plus(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(duration.as_nanos().try_into().unwrap_or(u64::MAX)))
    }

    pub(super) fn since(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

/// When an op times out, and one more bit, in a word of its descriptor.
///
/// ```text
/// | nanoseconds: 62 bits | they count from when the engine took the op | the op has `Extras` |
/// ```
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limit(u64);

impl Limit {
    pub(super) const NONE: Self = Self(!3);

    #[inline]
    pub(super) fn at(time: Time) -> Self {
        Self(time.0.min(u64::MAX >> 2) << 2)
    }

    #[inline]
    pub(super) fn after(timeout: Duration) -> Self {
        Self(Self::at(Time(0).plus(timeout)).0 | 2)
    }

    #[inline]
    pub(super) fn with_extras(self, has_extras: bool) -> Self {
        Self(self.0 | u64::from(has_extras))
    }

    #[inline]
    pub(super) fn has_extras(self) -> bool {
        self.0 & 1 != 0
    }

    #[inline]
    pub(super) fn is_some(self) -> bool {
        self.0 < Self::NONE.0
    }

    /// The deadline, given a time at which the engine had taken the op.
    pub(super) fn deadline(self, taken: Time) -> Time {
        Time((self.0 >> 2) + if self.0 & 2 == 0 { 0 } else { taken.0 })
    }
}

/// Rations the precise clock for a loop whose turns may take nanoseconds or seconds.
#[derive(Default)]
pub(crate) struct LazyClock {
    tick: Option<Time>,
    calls: u32,
}

impl LazyClock {
    const CALLS_PER_READING: u32 = 64;

    /// Gives the time at its first call, where the default does not.
    pub(super) const DUE: Self = Self { tick: None, calls: Self::CALLS_PER_READING };

    /// The time, every so many calls, and whenever the [coarse](Time::coarse) `tick` has changed.
    #[inline]
    pub(super) fn now(&mut self, tick: Time) -> Option<Time> {
        self.calls += 1;
        if tick == *self.tick.get_or_insert(tick) && self.calls < Self::CALLS_PER_READING {
            return None;
        }
        *self = Self { tick: Some(tick), calls: 0 };
        Some(Time::now())
    }
}
