//! The progress engine, with ops and sources of the tests' own.

mod arrival;
mod batches;
mod completion;
mod diagnosis;
mod failure;
mod fairness;
mod hooks;
mod idling;
mod ordering;
mod races;
mod sources;
mod stopping;
mod support;
mod warm;
