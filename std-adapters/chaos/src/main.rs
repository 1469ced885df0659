//! Runs jobs on real libfabric while their ranks are stopped, killed and closed. See `scripts/chaos`.
//!
//! Each round is a job of three or four processes, and one seed decides its [`plan`]. The
//! [`supervisor`] starts the [`rank`]s, injects the fault, and has their logs checked by [`audit`].
//! Then the same seed has a round of [`service`], in which peers come and go.
//! A seed repeats a round's traffic and fault, but not its timing.

mod audit;
mod children;
mod pattern;
mod plan;
mod protocol;
mod rank;
mod service;
mod supervisor;

use std::env;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, bail};
use pinlane::Rank;
use pinlane::domain::{Libfabric, LibfabricOptions};

fn main() -> ExitCode {
    let arguments: Vec<_> = env::args().skip(1).collect();
    match run(&arguments.iter().map(String::as_str).collect::<Vec<_>>()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("chaos: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(arguments: &[&str]) -> Result<()> {
    match *arguments {
        ["run", seconds, seed, first, second] => {
            supervisor::run(Duration::from_secs(seconds.parse()?), seed.parse()?, [first, second])
        }
        // The supervisor starts these. It loads no libfabric itself, as its rounds use two.
        ["rank", seed, rank] => rank::run(seed.parse()?, Rank::new(rank.parse()?)),
        ["service", seed, part] => {
            let (seed, version) = (seed.parse()?, Libfabric::version(&LibfabricOptions::new())?);
            service::play(&service::Setting::new(seed, version), part.parse()?)
        }
        ["version"] => {
            println!("{}", serde_json::to_string(&Libfabric::version(&LibfabricOptions::new())?)?);
            Ok(())
        }
        _ => bail!("usage: pinlane-chaos run SECONDS SEED LIBFABRIC OTHER_LIBFABRIC"),
    }
}
