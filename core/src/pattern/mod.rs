//! Who sends to whom.
