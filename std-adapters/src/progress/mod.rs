//! The progress engine.

mod error;
mod op;
mod source;

pub use error::OpError;
pub use op::{Context, Custody, MAX_OP_ALIGN, MAX_OP_SIZE, Op, Step};
pub use pinlane_core::lanes::{Direction, Token};
pub use source::{Activity, Sleep, Source, SourceKey, Wakeups};
