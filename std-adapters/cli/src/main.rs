//! The `pinlane` binary: moves data between ranks over the library's public API, and checks every
//! byte.
//!
//! A job has three parts. Each [`rank`] runs one of the [`ops`]. A supervisor in [`control`]
//! answers their all-gathers and decides how the job has ended. A launcher in [`launch`] starts the
//! ranks and carries messages between them and the supervisor.

#![deny(unsafe_code)]

mod args;
mod capacity;
mod check;
mod control;
mod exit;
mod fabric;
mod info;
mod launch;
mod ops;
mod output;
mod rank;
mod report;
mod run;
mod session;
mod settings;
mod signals;
mod size;
mod tracing_errors;

use std::process::ExitCode;

use clap::Parser;

use crate::args::{Cli, Command};
use crate::exit::Exit;

fn main() -> ExitCode {
    let cli = Cli::parse();
    let exit = match cli.command.unwrap_or(Command::Run(cli.run)) {
        Command::Run(args) => run::run(args),
        Command::Info(args) => info::run(&args),
        Command::Check(args) => check::run(&args),
        Command::Rank { rank } => launch::child::run(rank.into()),
    };
    exit.unwrap_or_else(|error| Exit::explain(&error)).leave()
}
