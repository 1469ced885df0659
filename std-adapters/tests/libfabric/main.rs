//! What is particular to libfabric: real software providers, and a strict double for the modes
//! that only hardware uses. The shared domain and transport suites cover the rest.

mod borrowing;
mod closing;
mod dmabuf;
mod failures;
mod fork;
mod hardware;
mod job;
mod opening;
mod peer;
mod providers;
mod registration;
mod release;
mod shm_files;
mod support;
mod transfers;
