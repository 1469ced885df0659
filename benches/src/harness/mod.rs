//! Times the contenders of a case in turn, round after round, and reports their medians.

mod case;
pub(crate) mod cpus;
mod options;
mod probe;
mod report;
mod stats;
pub(crate) mod targets;
mod worker;

use std::io::{self, Write};

pub(crate) use case::{Case, Contender};
pub(crate) use options::{Options, USAGE};
use probe::Probe;
pub(crate) use report::OURS;
use report::Report;
pub(crate) use worker::Worker;

/// One run: the selected cases, each reported as soon as it is measured.
pub(crate) struct Suite<'a> {
    options: Options,
    probe: Option<Probe>,
    report: Report<'a>,
    selected: usize,
    status: io::Result<()>,
}

impl<'a> Suite<'a> {
    pub(crate) fn new(options: Options, output: &'a mut dyn Write) -> Self {
        let report = Report::new(output, options.json);
        Self { options, probe: Probe::start(), report, selected: 0, status: Ok(()) }
    }

    pub(crate) fn options(&self) -> &Options {
        &self.options
    }

    /// Measures the contenders that `enter` adds, if the case is selected.
    pub(crate) fn case(&mut self, name: &str, enter: impl FnOnce(&mut Case<'_>)) {
        if !self.select(name) {
            return;
        }
        let mut case = Case::new(&self.options);
        enter(&mut case);
        self.status = case
            .measure(self.probe.as_ref())
            .map_err(|error| io::Error::other(format!("{name}: {error}")))
            .and_then(|rows| self.report.timings(name, &rows));
    }

    /// Reports a size in bytes for each contender, if the case is selected.
    pub(crate) fn sizes(&mut self, name: &str, measure: impl FnOnce() -> Vec<(&'static str, f64)>) {
        if self.select(name) {
            self.status = self.report.sizes(name, &measure());
        }
    }

    /// Whether to measure this case now. In a listing, prints its name instead.
    fn select(&mut self, name: &str) -> bool {
        if self.status.is_err() || !self.options.selects(name) {
            return false;
        }
        self.selected += 1;
        if self.options.list {
            self.status = self.report.name(name);
        }
        !self.options.list
    }

    /// Prints the tally of targets, or returns what stopped the run.
    pub(crate) fn finish(mut self) -> io::Result<()> {
        self.status?;
        if self.selected == 0 {
            let filters = self.options.filters.join("` or `");
            return Err(io::Error::other(format!(
                "no case matches `{filters}`; `--list --all` names them"
            )));
        }
        self.report.tally()
    }
}
