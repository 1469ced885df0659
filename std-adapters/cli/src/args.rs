//! The command line, as typed.

use std::path::PathBuf;
use std::time::Duration;

use clap::builder::NonEmptyStringValueParser;
use clap::{Args, Parser, Subcommand, ValueEnum};

use crate::settings::{MAX_PAGES, MAX_RANKS, Memory, Op, Progress};
use crate::size;

/// Moves data between ranks over pinlane and checks every byte.
#[derive(Debug, Parser)]
#[command(name = "pinlane", version, args_conflicts_with_subcommands = true)]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub command: Option<Command>,
    #[command(flatten)]
    pub run: RunArgs,
}

#[derive(Debug, Subcommand)]
pub(crate) enum Command {
    /// Move data between ranks and check every byte (the default)
    Run(RunArgs),
    /// List the back ends, and why any of them cannot be used here
    Info(InfoArgs),
    /// Open one memory domain, grow a pool on it, move data if it can, and tear it down
    Check(CheckArgs),
    /// Be one rank of a job that `pinlane run` started
    #[command(hide = true)]
    Rank { rank: u32 },
}

#[derive(Debug, Args)]
#[command(args_override_self = true, allow_negative_numbers = true)]
pub(crate) struct RunArgs {
    /// What the ranks do
    #[arg(long, value_enum, default_value_t = Op::Allreduce)]
    pub op: Op,
    /// How many ranks to start [default: 2]
    #[arg(long, value_name = "N", value_parser = parse_ranks)]
    pub ranks: Option<u32>,
    /// Bytes to move, such as 4096, 4k or "4 MiB" [default: 4M; pingpong: 64; paged: 4k a page]
    #[arg(long, value_name = "BYTES", value_parser = size::parse)]
    pub size: Option<usize>,
    /// How many pages the paged op moves [default: 1024]
    #[arg(long, value_name = "N", value_parser = parse_pages)]
    pub pages: Option<u32>,
    /// Where pingpong and paged keep their vectors
    #[arg(long, value_enum, default_value_t = Memory::Host)]
    pub memory: Memory,
    /// Timed iterations, after one to warm up [default: 20; pingpong: 1000]
    #[arg(long, value_name = "N", value_parser = parse_iters)]
    pub iters: Option<u64>,
    /// What carries the data
    #[arg(long, value_enum, default_value_t = TransportChoice::Auto)]
    pub transport: TransportChoice,
    #[command(flatten)]
    pub fabric: FabricArgs,
    /// Who drives the transport
    #[arg(long, value_enum, default_value_t = Progress::Thread)]
    pub progress: Progress,
    /// The longest time without progress before the job fails
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = parse_timeout)]
    pub timeout: Duration,
    /// How many consecutive ranks share a node, in the rma ops
    #[arg(long, value_name = "N", default_value = "1", value_parser = parse_ranks)]
    pub ranks_per_node: u32,
    /// Be one rank of a job of mpirun, srun or torchrun, and meet the others in this directory
    #[arg(long, value_name = "DIR")]
    pub rendezvous: Option<PathBuf>,
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
}

#[derive(Debug, Args)]
pub(crate) struct FabricArgs {
    /// The libfabric provider [default: tcp;ofi_rxm]
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    pub provider: Option<String>,
    /// The network interface [default: loopback, or between hosts that of the default route]
    #[arg(long, value_name = "NAME", value_parser = NonEmptyStringValueParser::new())]
    pub iface: Option<String>,
}

impl FabricArgs {
    /// The first of these flags that was given.
    pub(crate) fn given(&self) -> Option<&'static str> {
        self.provider.as_ref().map(|_| "--provider").or(self.iface.as_ref().map(|_| "--iface"))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum TransportChoice {
    /// libfabric where it works, and otherwise embedded
    Auto,
    /// Ranks are threads of one process; needs nothing installed
    Embedded,
    /// Ranks are separate processes
    Libfabric,
}

#[derive(Debug, Args)]
pub(crate) struct InfoArgs {
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
}

#[derive(Debug, Args)]
pub(crate) struct CheckArgs {
    /// The memory domain to check
    #[arg(long, value_enum)]
    pub domain: DomainName,
    #[command(flatten)]
    pub fabric: FabricArgs,
    /// The longest time that one transfer may take
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = parse_timeout)]
    pub timeout: Duration,
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum DomainName {
    Embedded,
    Host,
    Libfabric,
    Ugni,
    Cuda,
    Hip,
}

/// The word that selects `value` on the command line.
pub(crate) fn word(value: impl ValueEnum) -> String {
    value.to_possible_value().map(|word| word.get_name().to_owned()).unwrap_or_default()
}

fn parse_ranks(text: &str) -> Result<u32, String> {
    let ranks = text.trim().parse().ok().filter(|ranks| (1..=MAX_RANKS).contains(ranks));
    ranks.ok_or_else(|| format!("the number of ranks must be from 1 to {MAX_RANKS}"))
}

fn parse_pages(text: &str) -> Result<u32, String> {
    let pages = text.trim().parse().ok().filter(|pages| (1..=MAX_PAGES).contains(pages));
    pages.ok_or_else(|| format!("the number of pages must be from 1 to {MAX_PAGES}"))
}

fn parse_iters(text: &str) -> Result<u64, &'static str> {
    let iters = text.trim().parse().ok().filter(|&iters| iters > 0);
    iters.ok_or("the number of iterations must be a whole number, at least 1 and below 2^64")
}

fn parse_timeout(text: &str) -> Result<Duration, &'static str> {
    let text = text.trim();
    match text.strip_suffix('s').unwrap_or(text).trim_end().parse::<f64>() {
        Ok(seconds) if seconds >= 0.001 => {
            Ok(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
        }
        _ => Err("the timeout must be a number of seconds, at least 0.001"),
    }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn the_flags_are_consistent() {
        Cli::command().debug_assert();
    }

    #[test]
    fn a_timeout_may_be_fractional_or_endless_but_not_empty() {
        assert_eq!(parse_timeout("0.25"), Ok(Duration::from_millis(250)));
        assert_eq!(parse_timeout("3s"), Ok(Duration::from_secs(3)));
        assert_eq!(parse_timeout("1e300"), Ok(Duration::MAX));
        for bad in ["0", "-1", "NaN", "", "soon", "5ms"] {
            assert!(parse_timeout(bad).is_err(), "{bad}");
        }
    }
}
