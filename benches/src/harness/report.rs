//! The table, and the JSON lines.

use std::io::{self, Write};

use serde_json::{Map, Value, json};

use super::probe::Mode;
use super::stats::{self, Row, Summary};
use super::targets;

/// The contender that every ratio is relative to.
pub(crate) const OURS: &str = "pinlane";

/// The rarer mode is shown too, if every contender has this many samples of it.
const FEWEST_SAMPLES: usize = 5;
/// A spread beyond this usually means that something else was using the CPUs.
const NOISY_SPREAD: f64 = 0.5;

pub(super) struct Report<'a> {
    output: &'a mut dyn Write,
    json: bool,
    met: usize,
    missed: Vec<String>,
}

/// One contender beside ours, within one mode.
struct Comparison {
    summary: Summary,
    /// Its time divided by ours.
    ratio: Option<f64>,
}

impl Comparison {
    fn new(row: &Row, rows: &[Row], mode: Option<Mode>) -> Self {
        let summary = row.summary(mode);
        let ours = rows.iter().find(|ours| ours.name == OURS && row.name != OURS);
        Self { ratio: ours.map(|ours| summary.ns / ours.summary(mode).ns), summary }
    }

    fn to_json(&self) -> Map<String, Value> {
        let Summary { ns, spread, samples, slowest_share } = self.summary;
        let mut fields = numbers([
            ("ns", Some(ns)),
            ("spread", Some(spread)),
            ("slowest_share", slowest_share),
            ("ratio", self.ratio),
        ]);
        fields.insert("samples".into(), samples.into());
        fields
    }
}

impl<'a> Report<'a> {
    pub(super) fn new(output: &'a mut dyn Write, json: bool) -> Self {
        Self { output, json, met: 0, missed: Vec::new() }
    }

    pub(super) fn name(&mut self, case: &str) -> io::Result<()> {
        writeln!(self.output, "{case}")
    }

    pub(super) fn timings(&mut self, case: &str, rows: &[Row]) -> io::Result<()> {
        let modes = modes_to_show(rows);
        if rows.iter().any(|row| row.summary(modes[0]).spread > NOISY_SPREAD) {
            eprintln!("warning: {case} varied by over half between samples; is the machine busy?");
        }
        if self.json {
            return rows.iter().try_for_each(|row| self.json_line(case, row, rows, &modes));
        }
        for (place, &mode) in modes.iter().enumerate().filter(|_| !rows.is_empty()) {
            let title = mode.map_or(case.into(), |mode| format!("{case} ({})", mode.name()));
            writeln!(
                self.output,
                "\n{title:<34}{:>10}{:>8}{:>9}{:>11}{:>9}{:>9}{:>8}",
                "ns/op", "spread", "samples", "p99.9 ns", "slowest", "ratio", "target"
            )?;
            for row in rows {
                self.table_line(case, row, &Comparison::new(row, rows, mode), place == 0)?;
            }
        }
        Ok(())
    }

    fn json_line(
        &mut self,
        case: &str,
        row: &Row,
        rows: &[Row],
        modes: &[Option<Mode>],
    ) -> io::Result<()> {
        let mut line = Comparison::new(row, rows, modes[0]).to_json();
        line.extend([("case".into(), case.into()), ("impl".into(), row.name.into())]);
        line.extend(numbers([
            ("p999_ns", row.p999_ns()),
            ("target", targets::find(case, row.name)),
        ]));
        if let Some(mode) = modes[0] {
            line.insert("mode".into(), mode.name().into());
        }
        for &mode in modes.iter().flatten() {
            line.insert(
                mode.name().into(),
                Comparison::new(row, rows, Some(mode)).to_json().into(),
            );
        }
        writeln!(self.output, "{}", Value::from(line))
    }

    /// Only the main mode of a case counts towards the tally.
    fn table_line(
        &mut self,
        case: &str,
        row: &Row,
        Comparison { summary, ratio }: &Comparison,
        main_mode: bool,
    ) -> io::Result<()> {
        let target = targets::find(case, row.name);
        // Rounded down, so that a miss never reads as its target.
        let ratio = ratio.map(|ratio| (ratio * 100.0).floor() / 100.0);
        let mut verdict = "";
        if let (Some(ratio), Some(target)) = (ratio, target) {
            verdict = if ratio >= target { "met" } else { "MISSED" };
            if main_mode && ratio >= target {
                self.met += 1;
            } else if main_mode {
                self.missed.push(format!("{case} against {}: {ratio:.2} of {target}", row.name));
            }
        }
        let cell = |value: Option<f64>, decimals: usize, unit: &str| {
            value.map_or(String::new(), |value| format!("{value:.decimals$}{unit}"))
        };
        let line = format!(
            "  {:<32}{:>10.2}{:>7.0}%{:>9}{:>11}{:>9}{:>9}{:>8}  {verdict}",
            row.name,
            summary.ns,
            summary.spread * 100.0,
            summary.samples,
            cell(row.p999_ns().filter(|_| main_mode), 0, ""),
            cell(summary.slowest_share.map(|share| share * 100.0), 0, "%"),
            cell(ratio, 2, "x"),
            cell(target, 2, "x"),
        );
        writeln!(self.output, "{}", line.trim_end())
    }

    pub(super) fn sizes(&mut self, case: &str, sizes: &[(&str, f64)]) -> io::Result<()> {
        if !self.json {
            writeln!(self.output, "\n{case:<34}{:>10}", "bytes")?;
        }
        sizes.iter().try_for_each(|&(name, bytes)| {
            if self.json {
                writeln!(
                    self.output,
                    "{}",
                    json!({"case": case, "impl": name, "bytes": round(bytes)})
                )
            } else {
                writeln!(self.output, "  {name:<32}{bytes:>10.2}")
            }
        })
    }

    pub(super) fn tally(&mut self) -> io::Result<()> {
        let targets = self.met + self.missed.len();
        if targets > 0 {
            writeln!(self.output, "\n{} of {targets} targets met", self.met)?;
        }
        self.missed.iter().try_for_each(|miss| writeln!(self.output, "  missed {miss}"))
    }
}

/// The main mode first. `None` stands for all samples, where no mode was seen by everybody.
fn modes_to_show(rows: &[Row]) -> Vec<Option<Mode>> {
    let (main, samples) = stats::commonest_mode(rows);
    if samples == 0 {
        return vec![None];
    }
    let shown = |&mode: &Mode| mode != main && stats::samples_of_all(rows, mode) >= FEWEST_SAMPLES;
    [main].into_iter().chain(Mode::ALL.into_iter().filter(shown)).map(Some).collect()
}

fn numbers<const N: usize>(fields: [(&str, Option<f64>); N]) -> Map<String, Value> {
    let present = |(name, value): (&str, Option<f64>)| Some((name.into(), round(value?).into()));
    fields.into_iter().filter_map(present).collect()
}

fn round(value: f64) -> f64 {
    (value * 1e4).round() / 1e4
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::harness::stats::tests::row;

    fn printed(json: bool) -> String {
        let rows = [
            row(OURS, &[2.0; 6], &[10.0; 5]),
            row("mimalloc", &[3.0; 6], &[40.0; 5]),
            row("mutex", &[100.0; 6], &[500.0; 5]),
        ];
        let mut output = Vec::new();
        let mut report = Report::new(&mut output, json);
        report.timings("pool/cross-thread", &rows).unwrap();
        report.tally().unwrap();
        String::from_utf8(output).unwrap()
    }

    #[test]
    fn json_has_one_line_per_contender_with_a_ratio_for_each_mode() {
        let lines: Vec<Value> =
            printed(true).lines().map(|line| serde_json::from_str(line).unwrap()).collect();
        let [_, mimalloc, _] = &lines[..] else { panic!("{lines:?}") };
        assert_eq!(mimalloc["case"], "pool/cross-thread");
        assert_eq!((&mimalloc["impl"], &mimalloc["ns"]), (&json!("mimalloc"), &json!(3.0)));
        assert_eq!((&mimalloc["ratio"], &mimalloc["far"]["ratio"]), (&json!(1.5), &json!(4.0)));
    }

    #[test]
    fn the_table_owns_up_to_a_missed_target() {
        let tally = "1 of 2 targets met\n  missed pool/cross-thread against mimalloc: 1.50 of 2\n";
        assert!(printed(false).ends_with(tally), "{}", printed(false));
    }
}
