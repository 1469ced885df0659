//! The messages that ranks exchange, and the reduction over a tree that creation, fence and close use.

pub(super) mod communicator;
pub(super) mod message;
