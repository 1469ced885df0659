//! The progress engine.
