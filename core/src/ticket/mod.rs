//! Completion protocols.
