//! The accounts. They are Relaxed, so that they order nothing which the library should.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use pinlane::progress::{OpError, Outcome};

macro_rules! events {
    ($($event:ident),* $(,)?) => {
        #[derive(Clone, Copy, Debug)]
        pub(crate) enum Event { $($event),* }
        const EVENTS: &[Event] = &[$(Event::$event),*];
    };
}

events![
    Made,
    Dropped,
    Accepted,
    Refused,
    Resolved,
    WalkedAway,
    Done,
    Failed,
    Panicked,
    Cancelled,
    TimedOut,
    LaneFailed,
    Aborted,
    Retained,
    Message,
    Rma,
    Parcel,
    Exhausted,
    FailedGrowth,
];

pub(crate) struct Ledger([AtomicU64; EVENTS.len()]);

pub(crate) static LEDGER: Ledger = Ledger([const { AtomicU64::new(0) }; EVENTS.len()]);

impl Event {
    pub(crate) fn note(self) {
        LEDGER.0[self as usize].fetch_add(1, Relaxed);
    }

    fn count(self) -> u64 {
        LEDGER.0[self as usize].load(Relaxed)
    }
}

pub(crate) fn note_outcome<O>(outcome: &Outcome<O>) {
    Event::Resolved.note();
    let Err(failure) = outcome else { return Event::Done.note() };
    if failure.op.is_none() {
        Event::Retained.note();
    }
    let event = match failure.error {
        OpError::Panicked(_) => Event::Panicked,
        OpError::Cancelled => Event::Cancelled,
        OpError::TimedOut => Event::TimedOut,
        OpError::LaneFailed(_) => Event::LaneFailed,
        OpError::Aborted | OpError::Fatal(_) => Event::Aborted,
        _ => Event::Failed,
    };
    event.note();
}

/// Counts its owner as made, and then as dropped.
pub(crate) struct Receipt(());

impl Receipt {
    pub(crate) fn new() -> Self {
        Event::Made.note();
        Self(())
    }
}

impl Drop for Receipt {
    fn drop(&mut self) {
        Event::Dropped.note();
    }
}

impl Ledger {
    pub(crate) fn assert_balanced(&self) {
        assert_eq!(Event::Made.count(), Event::Dropped.count());
        assert_eq!(Event::Accepted.count(), Event::Resolved.count() + Event::WalkedAway.count());
    }

    /// A run that never meets some failure says nothing about it.
    pub(crate) fn assert_everything_happened(&self) {
        EVENTS.iter().for_each(|event| assert!(event.count() > 0, "no {event:?} in this run"));
    }
}

impl fmt::Display for Ledger {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(EVENTS.iter().map(|event| (event, event.count()))).finish()
    }
}
