//! Copies, streams and device buffers in transfers, on the CUDA and HIP stand-ins.

#![allow(clippy::cloned_ref_to_slice_refs, reason = "the clone is what coerces to `dyn Domain`")]

mod captures;
mod copies;
mod direct;
mod early_reuse;
mod failures;
mod progress_thread;
mod release;
mod staged;
mod stopped_receives;
mod support;
mod windows;

#[global_allocator]
static ALLOCATOR: pinlane_test_support::Counting = pinlane_test_support::Counting;
