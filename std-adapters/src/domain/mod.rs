//! Registration and keys.
