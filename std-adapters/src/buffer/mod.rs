//! Registered buffers.
