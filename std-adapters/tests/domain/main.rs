//! The memory domains: one conformance suite for them all, and what is each one's own.

#![allow(clippy::cloned_ref_to_slice_refs, reason = "the clone is what coerces to `dyn Domain`")]

mod accelerator;
mod allocators;
mod conformance;
mod embedded;
mod failures;
mod forks;
mod host;
mod libfabric;
mod pins;
mod stand_ins;
mod support;
mod ugni;
mod user;
