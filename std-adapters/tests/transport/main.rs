//! One suite, over the embedded transport and real libfabric providers on loopback.

#[macro_use]
mod job;

mod admission;
mod churn;
mod connect;
mod credits;
mod custody;
mod dead_peers;
mod deadlines;
mod dependence;
mod dropped_connections;
mod faults;
mod huge_pages;
mod late_news;
mod lingering;
mod lock_limit;
mod membership;
mod messages;
mod open;
mod paged;
mod paged_endings;
mod recv_any;
mod rendezvous;
mod rma;
mod siblings;
mod stopped_receives;
mod unpolled;
mod victim;
mod views;
mod visitor;
mod visits;
mod warm;
