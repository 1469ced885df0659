//! pinlane for C and C++. `include/pinlane.h` is generated from these files, so their doc comments
//! are written for C programmers, and the order of the modules is the order of the header.
//!
//! One safety contract covers every function: the rules at the top of the header, which live in
//! `cbindgen.toml`. A `SAFETY` comment that says "the caller" rests on them. Arguments are
//! `Option<&T>` wherever those rules make that true, so that most functions need no `unsafe`.

#![allow(non_camel_case_types, reason = "these are the names that C sees")]
#![allow(missing_debug_implementations, reason = "no Rust code can link to this crate")]
#![allow(clippy::missing_safety_doc, reason = "the header's rules are the contract")]

mod arguments;
mod carriers;
mod errno;
mod owner;
mod resident;

pub mod error;

pub mod domain;

pub mod borrowed;

pub mod custom;

pub mod memory;

pub mod buffer;

pub mod key;

pub mod stream;

pub mod pool_options;

pub mod pool;

pub mod cache;

pub mod slots;

pub mod staging;

pub mod loan;

pub mod regcache;

pub mod ids;

pub mod engine;

pub mod source;

pub mod lane;

pub mod op;

pub mod submit;

pub mod ticket;
