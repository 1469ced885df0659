//! The bytes that ranks read from each other's segments, and the frame around every record and message.

pub(super) mod frame;
pub(super) mod record;
