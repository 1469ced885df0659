//! What is particular to libfabric: real software providers, and a strict double for the modes
//! that only hardware uses. The shared domain and transport suites cover the rest.

mod borrowing;
mod failures;
mod job;
mod opening;
mod providers;
mod registration;
mod support;
mod transfers;
