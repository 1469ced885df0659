//! The order in which ops run.
//!
//! A *lane* is a first-in, first-out line of ops. It runs one *group* at a time, and a lone op is
//! a group of one. The next group starts when each op of this one has finished or is *posted*.
//! A *dependent* op waits for all before it to finish, and never starts if one of them fails.
//! No lane waits for another, and one with nothing to do is never visited.
//!
//! ```text
//!            release                 turn            park
//!     Held ----------> Queued ---------------> Running <------> Parked
//!                                                 |      wake      |
//!                                                 +--> Retained <--+
//! ```
//!
//! The ops whose turn has come are polled in *rounds*. `Lanes` needs the `alloc` feature.

#[cfg(feature = "alloc")]
mod list;
#[cfg(feature = "alloc")]
mod schedule;
mod types;
#[cfg(feature = "alloc")]
mod wheel;

#[cfg(feature = "alloc")]
pub use schedule::Lanes;
pub use types::{Corruption, Direction, LaneId, OpId, Phase, Placement, Token, Turn};
#[cfg(feature = "alloc")]
#[doc(hidden)]
pub use wheel::{Wheel, WheelNodes};
