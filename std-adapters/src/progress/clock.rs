//! Time, read as seldom and as cheaply as will do.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// Nanoseconds on the monotonic clock. Sums saturate, so `Duration::MAX` means never.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Time(pub(super) u64);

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

/// Rations the precise clock for a loop whose turns may take nanoseconds or seconds.
#[derive(Default)]
pub(super) struct Watch {
    tick: Option<Time>,
    glances: u32,
}

impl Watch {
    const GLANCES_PER_READING: u32 = 64;

    /// Gives the time at its first glance, where the default does not.
    pub(super) const DUE: Self = Self { tick: None, glances: Self::GLANCES_PER_READING };

    /// The time, every so many glances, and whenever the kernel has ticked since the last.
    #[inline]
    pub(super) fn glance(&mut self) -> Option<Time> {
        let tick = Time::coarse();
        self.glances += 1;
        if tick == *self.tick.get_or_insert(tick) && self.glances < Self::GLANCES_PER_READING {
            return None;
        }
        *self = Self { tick: Some(tick), glances: 0 };
        Some(Time::now())
    }
}
