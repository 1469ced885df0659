//! The protocols between an engine and the threads that use it.
//!
//! | Type | Lets another thread |
//! |---|---|
//! | [`Completion`], [`Watchers`] | wait for an op, cancel it, or walk away from it |
//! | [`Counter`] | release held ops |
//! | `Signals` | ask, any number of times, for one look at an op |
//! | [`EventCount`] | sleep until a condition may have changed |
//! | [`TryLock`] | take a turn at driving an engine that has no thread |
//!
//! None of them waits. The engine's own sleep is part of its [queue](crate::queue).

mod completion;
mod event_count;
mod signal;
mod try_lock;

pub use completion::{Completion, Departure, WakerSlot, Watchers};
pub use event_count::EventCount;
#[cfg(all(feature = "alloc", target_has_atomic = "64"))]
pub use signal::Signals;
#[allow(deprecated)]
pub use signal::{Counter, Signal};
pub use try_lock::{Held, TryLock};

/// The same as [`TryLock`].
#[deprecated = "use `TryLock`"]
pub type Baton<T> = TryLock<T>;
