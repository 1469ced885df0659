//! The three ways to start a job's ranks and connect them to its supervisor.

pub(crate) mod child;
mod lines;
pub(crate) mod processes;
pub(crate) mod rendezvous;
pub(crate) mod threads;
