//! How long transfers are cut up.

/// The longest message of a pipeline.
pub(super) const PIECE: usize = 256 << 10;

/// How many messages a pipeline keeps in flight on each link.
pub(super) const DEPTH: usize = 4;
