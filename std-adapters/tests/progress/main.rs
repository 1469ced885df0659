//! The progress engine, with ops and sources of the tests' own.

mod arrival;
mod batches;
mod completion;
mod dependence;
mod diagnosis;
mod failure;
mod fairness;
mod hooks;
mod idling;
mod limits;
mod ordering;
mod process;
mod races;
mod returning;
mod sources;
mod stopping;
mod support;
mod warm;
mod woken;
