//! The peers written in C and C++. Their timed loops are in `c/`, where they inline as they would
//! in their users' code.

mod pool;
mod queue;

pub(crate) use pool::{freelists, from_c, pools};
pub(crate) use queue::queues;
