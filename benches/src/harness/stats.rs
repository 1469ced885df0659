//! From samples to medians, within one mode.

use std::time::Duration;

use super::probe::Mode;

#[derive(Clone, Copy, Debug)]
pub(super) struct Sample {
    /// Wall time divided by the operations of all threads together.
    pub(super) ns: f64,
    /// The slowest thread's operations over an equal share: 1 is fair, 0 is starved.
    pub(super) slowest_share: Option<f64>,
    /// `None` if the case uses one CPU, or the mode changed during the sample.
    pub(super) mode: Option<Mode>,
}

impl Sample {
    pub(super) fn new(elapsed: Duration, ops_by_thread: &[u64]) -> Self {
        let total = ops_by_thread.iter().sum::<u64>() as f64;
        let slowest = ops_by_thread.iter().min().filter(|_| ops_by_thread.len() > 1);
        Self {
            ns: elapsed.as_nanos() as f64 / total,
            slowest_share: slowest.map(|&ops| ops as f64 * ops_by_thread.len() as f64 / total),
            mode: None,
        }
    }
}

/// Everything measured of one contender in one case.
pub(super) struct Row {
    pub(super) name: &'static str,
    pub(super) samples: Vec<Sample>,
    pub(super) latencies: Vec<Duration>,
}

pub(super) struct Summary {
    pub(super) ns: f64,
    /// The interquartile range over the median.
    pub(super) spread: f64,
    pub(super) samples: usize,
    pub(super) slowest_share: Option<f64>,
}

impl Row {
    pub(super) fn new(name: &'static str) -> Self {
        Self { name, samples: Vec::new(), latencies: Vec::new() }
    }

    /// The samples of `mode`, or all of them for `None`.
    fn samples_in(&self, mode: Option<Mode>) -> impl Iterator<Item = &Sample> {
        self.samples.iter().filter(move |sample| mode.is_none() || sample.mode == mode)
    }

    /// Summarises the samples of `mode`, of which there must be some.
    pub(super) fn summary(&self, mode: Option<Mode>) -> Summary {
        let times = sorted(self.samples_in(mode).map(|sample| sample.ns));
        let shares = sorted(self.samples_in(mode).filter_map(|sample| sample.slowest_share));
        let ns = quantile(&times, 0.5);
        Summary {
            ns,
            spread: (quantile(&times, 0.75) - quantile(&times, 0.25)) / ns,
            samples: times.len(),
            slowest_share: (!shares.is_empty()).then(|| quantile(&shares, 0.5)),
        }
    }

    /// The 99.9th percentile of single operations, if enough were timed to have one.
    pub(super) fn p999_ns(&self) -> Option<f64> {
        let times = sorted(self.latencies.iter().map(|latency| latency.as_nanos() as f64));
        (times.len() >= 1000).then(|| quantile(&times, 0.999))
    }
}

/// How many samples of `mode` every contender has.
pub(super) fn samples_of_all(rows: &[Row], mode: Mode) -> usize {
    rows.iter().map(|row| row.samples_in(Some(mode)).count()).min().unwrap_or(0)
}

/// The mode in which the contenders can best be compared, and `samples_of_all` for it.
pub(super) fn commonest_mode(rows: &[Row]) -> (Mode, usize) {
    let [near, far] = Mode::ALL.map(|mode| (mode, samples_of_all(rows, mode)));
    if near.1 >= far.1 { near } else { far }
}

fn sorted(values: impl Iterator<Item = f64>) -> Vec<f64> {
    let mut values: Vec<_> = values.collect();
    values.sort_unstable_by(f64::total_cmp);
    values
}

fn quantile(sorted: &[f64], fraction: f64) -> f64 {
    let position = fraction * (sorted.len() - 1) as f64;
    let (below, above) = (sorted[position.floor() as usize], sorted[position.ceil() as usize]);
    below + (above - below) * position.fract()
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub(crate) fn row(name: &'static str, near: &[f64], far: &[f64]) -> Row {
        let mut row = Row::new(name);
        for (mode, times) in Mode::ALL.into_iter().zip([near, far]) {
            let sample = |&ns| Sample { ns, slowest_share: None, mode: Some(mode) };
            row.samples.extend(times.iter().map(sample));
        }
        row
    }

    #[test]
    fn a_summary_takes_only_the_samples_of_its_mode() {
        let summary = row("a", &[5.0, 1.0, 4.0, 2.0, 3.0], &[90.0]).summary(Some(Mode::Near));
        assert_eq!((summary.ns, summary.spread, summary.samples), (3.0, 2.0 / 3.0, 5));
    }

    #[test]
    fn contenders_are_compared_in_a_mode_that_all_of_them_met() {
        let rows = [row("a", &[1.0; 9], &[9.0; 2]), row("b", &[1.0], &[9.0; 3])];
        assert_eq!(commonest_mode(&rows), (Mode::Far, 2));
    }

    #[test]
    fn a_thread_that_hogs_shows_in_the_slowest_share() {
        let sample = Sample::new(Duration::from_micros(2), &[900, 100]);
        assert_eq!((sample.ns, sample.slowest_share), (2.0, Some(0.2)));
    }

    #[test]
    fn the_tail_needs_a_thousand_timings() {
        let mut row = Row::new("a");
        row.latencies.extend((0..999).map(Duration::from_nanos));
        assert_eq!(row.p999_ns(), None);
        row.latencies.extend((999..=2000).map(Duration::from_nanos));
        assert_eq!(row.p999_ns().map(f64::round), Some(1998.0));
    }
}
