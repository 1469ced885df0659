//! One suite, over the embedded transport and real libfabric providers on loopback.

#[macro_use]
mod job;

mod connect;
mod custody;
mod dependence;
mod faults;
mod huge_pages;
mod lingering;
mod lock_limit;
mod messages;
mod rma;
mod warm;
