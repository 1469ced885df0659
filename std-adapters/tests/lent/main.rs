//! The application's own memory: views, loans and the registration cache. `transport/views.rs` has
//! them in ops.

mod cache;
mod devices;
mod loans;
mod races;
mod stale;
mod support;
mod views;
mod warm;
mod watcher;

#[global_allocator]
static ALLOCATOR: pinlane_test_support::Counting = pinlane_test_support::Counting;
