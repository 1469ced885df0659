//! The command line.

use std::path::PathBuf;

pub(crate) const USAGE: &str = "\
usage: cargo bench -p pinlane-benches [--features c-peers] -- [FILTER]... [OPTION]...

Runs each case whose name contains a FILTER, such as `pool/`. The `pingpong/`, `paged/` and
`footprint/` cases run only when a FILTER names their family, or with --all.

  --json          print one JSON object per case and contender
  --all           include the `pingpong/`, `paged/` and `footprint/` cases
  --list          name the selected cases and run nothing
  --only A,B      run only these contenders, such as `pinlane,mimalloc`
  --rounds N      samples to take of each contender (15)
  --binary PATH   the `pinlane` binary for `pingpong/` and `paged/` (by default cargo builds it)";

/// Families that need other programs, or that report something other than a time.
const ON_REQUEST: [&str; 3] = ["pingpong", "paged", "footprint"];

#[derive(Debug, Default)]
pub(crate) struct Options {
    pub(crate) filters: Vec<String>,
    pub(crate) only: Vec<String>,
    pub(crate) rounds: usize,
    pub(crate) binary: Option<PathBuf>,
    pub(crate) all: bool,
    pub(crate) help: bool,
    pub(crate) json: bool,
    pub(crate) list: bool,
}

impl Options {
    pub(crate) fn parse(mut arguments: impl Iterator<Item = String>) -> Result<Self, String> {
        let mut options = Self { rounds: 15, ..Self::default() };
        while let Some(argument) = arguments.next() {
            // `cargo bench` appends `--bench`, which must not pass for a missing value.
            let mut value = || {
                let value = arguments.next().filter(|value| !value.starts_with("--"));
                value.ok_or_else(|| format!("{argument} needs a value"))
            };
            match argument.as_str() {
                "--bench" => {}
                "--all" => options.all = true,
                "--help" | "-h" => options.help = true,
                "--json" => options.json = true,
                "--list" => options.list = true,
                "--binary" => options.binary = Some(value()?.into()),
                "--only" => options.only = value()?.split(',').map(String::from).collect(),
                "--rounds" => {
                    let text = value()?;
                    let rounds = text.parse().ok().filter(|rounds| (1..=10_000).contains(rounds));
                    options.rounds =
                        rounds.ok_or_else(|| format!("--rounds takes 1 to 10000, not `{text}`"))?;
                }
                flag if flag.starts_with('-') => return Err(format!("unknown option {flag}")),
                _ => options.filters.push(argument),
            }
        }
        Ok(options)
    }

    pub(crate) fn selects(&self, case: &str) -> bool {
        let needed = ON_REQUEST.into_iter().find(|family| !self.all && case.starts_with(family));
        if self.filters.is_empty() {
            return needed.is_none();
        }
        self.filters.iter().any(|filter| {
            case.contains(filter) && needed.is_none_or(|family| filter.starts_with(family))
        })
    }

    pub(crate) fn admits(&self, contender: &str) -> bool {
        self.only.is_empty() || self.only.iter().any(|name| name == contender)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Result<Options, String> {
        Options::parse(line.split_whitespace().map(String::from))
    }

    #[test]
    fn a_filter_selects_by_substring() {
        let options = parse("pool/ 2-threads --json --bench").unwrap();
        assert!(options.selects("pool/bulk-64") && options.selects("staging/2-threads"));
        assert!(!options.selects("table/hit"));
    }

    #[test]
    fn families_that_need_more_run_only_on_request() {
        for (line, selected) in [("", false), ("tcp", false), ("pingpong/", true), ("--all", true)]
        {
            assert_eq!(parse(line).unwrap().selects("pingpong/tcp-64B"), selected, "{line}");
        }
    }

    #[test]
    fn bad_usage_names_the_cause() {
        assert_eq!(parse("--jsno").unwrap_err(), "unknown option --jsno");
        assert_eq!(parse("--only --bench").unwrap_err(), "--only needs a value");
        assert!(parse("--rounds 0").unwrap_err().contains("not `0`"));
    }
}
