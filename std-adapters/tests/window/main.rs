//! One-sided windows, through the public API.

mod access;
mod support;
