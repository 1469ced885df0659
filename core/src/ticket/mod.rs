//! The protocols between an engine and the threads that use it.
//!
//! | Type | Lets another thread |
//! |---|---|
//! | [`Completion`] | wait for an op, cancel it, or walk away from it |
//! | [`Counter`] | release held ops |
//! | [`Signal`] | ask, any number of times, for one look at something |
//! | [`Baton`] | take a turn at driving an engine that has no thread |
//!
//! None of them allocates or waits. The engine's own sleep is part of its [queue](crate::queue).

mod baton;
mod completion;
mod signal;

pub use baton::{Baton, Held};
pub use completion::{Completion, Departure, WakerSlot};
pub use signal::{Counter, Signal};
