//! The ops that run on the engine: put, get, contact and flush.
//!
//! A first put goes like this. [`rma::RmaOp`] polls its [`setup::TargetSetup`], which enters the op in
//! the [`tracker::OpTracker`] and finds that the target is not set up. So a [`reader::RecordReader`]
//! reads the target's directory entry and then its state, and publishes the peer. Then the op copies
//! or writes its bytes, and leaves the tracker, which wakes the flushes that waited for it.

pub(super) mod flush;
pub(super) mod reader;
pub(super) mod rma;
pub(super) mod setup;
pub(super) mod tracker;
