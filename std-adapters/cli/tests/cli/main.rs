//! The binary, run as users run it. Traffic stays on loopback, or in namespaces that a test makes.

mod checksums;
mod domains;
mod endings;
mod gpus;
mod inspection;
mod namespaces;
mod ops;
mod output;
mod paged;
mod refusals;
mod rendezvous;
mod support;
mod verbs;
