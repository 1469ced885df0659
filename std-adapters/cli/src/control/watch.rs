//! The supervisor, joined to the clock and the terminal.

use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use pinlane::Rank;

use super::supervisor::Supervisor;
use super::{Gathered, Status, Verdict};
use crate::args;
use crate::settings::Settings;

/// Shorter runs would only make the bar flicker.
const BAR_DELAY: Duration = Duration::from_secs(1);

pub(crate) struct Watch<'a> {
    settings: &'a Settings,
    supervisor: Supervisor,
    stopwatch: Stopwatch,
    /// Draws only on a terminal, and is wiped when dropped.
    bar: Option<ProgressBar>,
}

impl<'a> Watch<'a> {
    pub(crate) fn new(settings: &'a Settings) -> Self {
        let supervisor = Supervisor::new(settings.ranks, settings.timeout);
        Self { settings, supervisor, stopwatch: Stopwatch::start(settings), bar: None }
    }

    pub(crate) fn hear(&mut self, rank: Rank, status: Status) {
        self.supervisor.hear(rank, status);
    }

    pub(crate) fn gather(&mut self) -> Option<Gathered> {
        self.supervisor.gather()
    }

    pub(crate) fn is_answer_awaited(&self) -> bool {
        self.supervisor.is_answer_awaited()
    }

    pub(crate) fn has_ended(&self, rank: Rank) -> bool {
        self.supervisor.has_ended(rank)
    }

    pub(crate) fn silent_for(&self, silence: Duration) -> Vec<Rank> {
        self.supervisor.silent_for(silence)
    }

    /// Whether this process has ever been stopped for so long that others may have timed out.
    pub(crate) fn has_overslept(&mut self) -> bool {
        self.stopwatch.read();
        self.stopwatch.uncounted >= self.settings.timeout / 2
    }

    /// The verdict, if there is one yet. Call it at least once a heartbeat.
    pub(crate) fn judge(&mut self) -> Option<Verdict> {
        let now = self.stopwatch.read();
        if now >= BAR_DELAY {
            let done = self.supervisor.iterations();
            self.bar.get_or_insert_with(|| bar(self.settings, done)).set_position(done);
        }
        self.supervisor.judge(now)
    }
}

fn bar(settings: &Settings, done: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} [{wide_bar}] {pos}/{len}, {eta} left")
        .unwrap_or_else(|_| ProgressStyle::default_bar());
    let bar = ProgressBar::new(settings.iters)
        .with_style(style.progress_chars("=> "))
        .with_message(args::word(settings.op))
        .with_position(done)
        .with_finish(ProgressFinish::AndClear);
    bar.reset_eta();
    bar
}

/// Counts only the time for which this process ran, so that a job that is suspended as a whole,
/// by Ctrl-Z or a scheduler, does not time out when it resumes.
pub(crate) struct Stopwatch {
    elapsed: Duration,
    uncounted: Duration,
    read_at: Instant,
    longest_gap: Duration,
}

impl Stopwatch {
    pub(crate) fn start(settings: &Settings) -> Self {
        let longest_gap = (settings.timeout / 4).max(settings.heartbeat());
        Self {
            elapsed: Duration::ZERO,
            uncounted: Duration::ZERO,
            read_at: Instant::now(),
            longest_gap,
        }
    }

    pub(crate) fn read(&mut self) -> Duration {
        let now = Instant::now();
        let gap = now - self.read_at;
        self.elapsed += gap.min(self.longest_gap);
        self.uncounted += gap.saturating_sub(self.longest_gap);
        self.read_at = now;
        self.elapsed
    }
}
