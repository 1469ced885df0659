//! The registered memory of a window.

pub(super) mod attachments;
pub(super) mod keep_alive;
pub(super) mod keyed;
pub(super) mod scratch;
