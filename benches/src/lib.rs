//! pinlane, side by side with its peers. `docs/performance.md` gives the method and the figures.
//!
//! `harness` times and reports. `cases` says what is timed, one family to a file, on the loops of
//! `workloads`. `baselines` holds the structures that runtimes write for themselves.

mod baselines;
#[cfg(feature = "c-peers")]
mod c_peers;
mod cases;
mod harness;
#[cfg(feature = "ucx-cache")]
mod ucx_cache;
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

#[cfg(test)]
mod tests {
    use std::sync::{Mutex, OnceLock};

    use serde_json::Value;

    use super::*;
    use crate::harness::targets;

    fn run(line: &str) -> io::Result<String> {
        // The heap is the whole process's, so a footprint must not see another run's set-up.
        static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
        let _turn = ONE_AT_A_TIME.lock();
        let options = Options::parse(line.split_whitespace().map(String::from)).unwrap();
        let mut output = Vec::new();
        let mut suite = Suite::new(options, &mut output);
        cases::run_all(&mut suite);
        suite.finish()?;
        Ok(String::from_utf8(output).unwrap())
    }

    /// The targets, less those whose loops are in C and have not been compiled.
    fn built_targets() -> impl Iterator<Item = targets::Target> {
        targets::all().filter(|it| {
            let is_c = it.case == "pool/from-c"
                || ["DPDK", "UCX-inlined", "moodycamel"].contains(&it.peer);
            let is_ucx_cache = it.case.starts_with("regcache/") && it.peer == "UCX";
            (cfg!(feature = "c-peers") || !is_c) && (cfg!(feature = "ucx-cache") || !is_ucx_cache)
        })
    }

    #[test]
    fn every_target_names_a_case() {
        let cases = run("--list --all").unwrap();
        for target in built_targets() {
            assert!(cases.lines().any(|case| case == target.case), "{}", target.case);
        }
    }

    /// Not the ping-pong or paged writes, which need other programs, nor the C peers without their feature.
    #[test]
    fn every_target_in_one_process_gets_a_ratio() {
        for target in built_targets().filter(|it| !["fi_pingpong", "NIXL"].contains(&it.peer)) {
            let (case, peer) = (target.case, target.peer);
            let output = run(&format!("{case} --json --rounds 1 --only pinlane,{peer}")).unwrap();
            let mut lines = output.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
            let line = lines.find(|line| line["case"] == case && line["impl"] == peer);
            assert!(line.is_some_and(|line| line["ratio"].is_f64()), "{case}, {peer}: {output}");
        }
    }

    #[test]
    fn the_footprint_of_a_plain_array_is_its_size() {
        let output = run("footprint/peer-100-of-1000000 --json").unwrap();
        let line = output.lines().find(|line| line.contains("OnceLock")).unwrap();
        let measured = serde_json::from_str::<Value>(line).unwrap()["bytes"].as_f64().unwrap();
        let expected = (size_of::<OnceLock<[u64; 3]>>() * 1_000_000 / 100) as f64;
        assert!((measured / expected - 1.0).abs() < 0.05, "{measured} bytes, not {expected}");
    }

    #[test]
    fn a_filter_that_matches_nothing_is_an_error() {
        assert!(run("poool/").unwrap_err().to_string().contains("no case matches `poool/`"));
    }
}
