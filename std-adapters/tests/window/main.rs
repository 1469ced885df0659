//! One-sided windows, through the public API.

mod access;
mod collectives;
mod dynamic;
mod endpoints;
mod failures;
mod first_contact;
mod lost_ranks;
mod processes;
mod segments;
mod support;
mod warm;
