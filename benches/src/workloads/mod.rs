//! The loops that several families or peers share, so that all of them do the same work.

pub(crate) mod c_loops;
pub(crate) mod device;
pub(crate) mod entries;
pub(crate) mod messages;
pub(crate) mod ranges;
mod trays;
