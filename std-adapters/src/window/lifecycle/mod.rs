//! Making a window, fencing it and closing it: the calls in which every rank takes part.

pub(super) mod builder;
mod creation;
mod fence;
pub(super) mod own_records;
