//! pinlane, side by side with its peers. `docs/performance.md` gives the method and the figures.
//!
//! `harness` times and reports. `cases` says what is timed, one family to a file, on the loops of
//! `workloads`. `baselines` holds the structures that runtimes write for themselves.

mod baselines;
#[cfg(feature = "c-peers")]
mod c_peers;
mod cases;
mod harness;
mod workloads;

use std::io::{self, ErrorKind};
use std::process::ExitCode;

use harness::{Options, Suite, USAGE};

/// Runs the cases that the command line selects.
pub fn main() -> ExitCode {
    let options = match Options::parse(std::env::args().skip(1)) {
        Ok(options) => options,
        Err(cause) => {
            eprintln!("error: {cause}\n\n{USAGE}");
            return ExitCode::from(2);
        }
    };
    if options.help {
        println!("{USAGE}");
        return ExitCode::SUCCESS;
    }
    if cfg!(debug_assertions) {
        eprintln!("warning: this is a debug build, so its timings mean nothing; use `cargo bench`");
    }
    let mut output = io::stdout();
    let mut suite = Suite::new(options, &mut output);
    cases::run_all(&mut suite);
    match suite.finish() {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if error.kind() == ErrorKind::BrokenPipe => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        }
    }
}
