//! The memory domains: one conformance suite for them all, and what is each one's own.

mod accelerator;
mod allocators;
mod conformance;
mod embedded;
mod failures;
mod host;
mod libfabric;
mod stand_ins;
mod support;
mod ugni;
mod user;
