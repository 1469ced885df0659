//! Decides from the ranks' statuses how a job has ended, and who is at fault. It does no I/O and
//! reads no clock.

use std::time::Duration;

use pinlane::Rank;

use super::{Gathered, Status, Verdict};

/// The longest that a rank's error is held back in case a peer's death turns out to have caused it.
const INQUEST: Duration = Duration::from_secs(2);

/// How many ranks a message names before it says "and more".
const NAMED: usize = 6;

pub(super) struct Supervisor {
    timeout: Duration,
    now: Duration,
    progressed_at: Duration,
    ranks: Vec<Watched>,
    answered_round: u64,
    /// The first error that a rank reported, and when.
    error: Option<(String, Duration)>,
}

#[derive(Clone, Default)]
struct Watched {
    status: Status,
    heard_at: Duration,
    beats_since_error: u32,
}

impl Watched {
    fn has_joined(&self) -> bool {
        self.status.beats > 0
    }

    fn is_running(&self) -> bool {
        self.status.end.is_none()
    }

    /// One heartbeat could have been on its way when the error happened, so it takes two.
    fn outlived_error(&self) -> bool {
        self.beats_since_error >= 2
    }
}

impl Supervisor {
    pub(super) fn new(ranks: u32, timeout: Duration) -> Self {
        Self {
            timeout,
            now: Duration::ZERO,
            progressed_at: Duration::ZERO,
            ranks: vec![Watched::default(); ranks as usize],
            answered_round: 0,
            error: None,
        }
    }

    pub(super) fn hear(&mut self, rank: Rank, status: Status) {
        let watched = &mut self.ranks[rank.index()];
        if status.beats <= watched.status.beats {
            return;
        }
        if !watched.has_joined() || status.progress != watched.status.progress {
            self.progressed_at = self.now;
        }
        if self.error.is_some() {
            watched.beats_since_error = watched.beats_since_error.saturating_add(1);
        } else if let Some(Err(error)) = &status.end {
            self.error = Some((format!("rank {rank}: {error}"), self.now));
        }
        watched.heard_at = self.now;
        watched.status = status;
    }

    /// The answer to the current all-gather, once, as soon as every rank has entered it.
    pub(super) fn gather(&mut self) -> Option<Gathered> {
        let round = self.answered_round + 1;
        if self.ranks.iter().any(|rank| rank.status.round != round) {
            return None;
        }
        let parts =
            self.ranks.iter().map(|rank| rank.status.part.clone()).collect::<Option<_>>()?;
        self.answered_round = round;
        Some(Gathered { round, parts })
    }

    /// Whether some rank has yet to show that it has the answer to the latest all-gather.
    pub(super) fn is_answer_awaited(&self) -> bool {
        let awaits = |status: &Status| status.round == self.answered_round && status.part.is_some();
        self.ranks.iter().any(|rank| awaits(&rank.status))
    }

    pub(super) fn has_ended(&self, rank: Rank) -> bool {
        !self.ranks[rank.index()].is_running()
    }

    /// How many iterations every rank has finished.
    pub(super) fn iterations(&self) -> u64 {
        self.ranks.iter().map(|rank| rank.status.iterations).min().unwrap_or(0)
    }

    /// The ranks that have joined, but have not been heard for `silence`.
    pub(super) fn silent_for(&self, silence: Duration) -> Vec<Rank> {
        let is_silent = |rank: &Watched| rank.has_joined() && self.now - rank.heard_at >= silence;
        self.running().filter(|(_, watched)| is_silent(watched)).map(|(rank, _)| rank).collect()
    }

    /// The verdict at time `now`, if there is one yet.
    pub(super) fn judge(&mut self, now: Duration) -> Option<Verdict> {
        self.now = now;
        if let Some((error, at)) = &self.error {
            return self.judge_error(error, now - *at).map(Verdict::Failed);
        }
        let ends = self.ranks.iter().map(|rank| rank.status.end.clone()?.ok());
        match ends.collect() {
            Some(measurements) => Some(Verdict::Verified(measurements)),
            None => self.judge_silence().map(Verdict::Failed),
        }
    }

    /// A dead rank's peers fail too, and may say so first.
    fn judge_error(&self, error: &str, age: Duration) -> Option<String> {
        let mut unproven = self.running().filter(|(_, rank)| !rank.outlived_error()).peekable();
        if unproven.peek().is_some() && age < INQUEST.min(self.timeout) {
            return None;
        }
        let silent: Vec<Rank> =
            unproven.filter(|(_, rank)| rank.has_joined()).map(|(rank, _)| rank).collect();
        Some(match silent[..] {
            [] => error.to_owned(),
            _ => format!("{} stopped responding ({error})", names(&silent)),
        })
    }

    fn judge_silence(&self) -> Option<String> {
        let stalled = self.now - self.progressed_at >= self.timeout;
        // A rank that stalls the job may fall silent a little after the last progress.
        let limit = if stalled { self.timeout / 2 } else { self.timeout };
        let silent = self.silent_for(limit);
        let absent = self.running().filter(|(_, watched)| !watched.has_joined());
        let absent: Vec<Rank> = absent.map(|(rank, _)| rank).collect();
        if !silent.is_empty() {
            Some(unresponsive(&silent, self.timeout))
        } else if !stalled {
            None
        } else if !absent.is_empty() {
            Some(never_joined(&absent, self.timeout))
        } else {
            Some(self.describe_stall())
        }
    }

    fn describe_stall(&self) -> String {
        let waits = self.running().filter_map(|(rank, watched)| {
            Some(format!("rank {rank} waits for rank {}", watched.status.waits_for?))
        });
        let mut waits: Vec<String> = waits.collect();
        if waits.is_empty() {
            let busy = self.running().filter(|(_, watched)| watched.status.part.is_none());
            let busy: Vec<Rank> = busy.map(|(rank, _)| rank).collect();
            waits.push(format!("{} got no further", names(&busy)));
        }
        format!(
            "timed out after {:?} without progress, with every rank still running: {}; check the \
             network between them, or raise --timeout",
            self.timeout,
            list(&waits),
        )
    }

    fn running(&self) -> impl Iterator<Item = (Rank, &Watched)> {
        (0..).map(Rank::new).zip(&self.ranks).filter(|(_, watched)| watched.is_running())
    }
}

pub(crate) fn unresponsive(ranks: &[Rank], timeout: Duration) -> String {
    format!("{} stopped responding: timed out after {timeout:?} without progress", names(ranks))
}

pub(crate) fn never_joined(ranks: &[Rank], timeout: Duration) -> String {
    format!("{} did not join the job: timed out after {timeout:?}", names(ranks))
}

pub(crate) fn names(ranks: &[Rank]) -> String {
    list(&ranks.iter().map(|rank| format!("rank {rank}")).collect::<Vec<_>>())
}

fn list(items: &[String]) -> String {
    match items {
        _ if items.len() > NAMED => {
            format!("{} and {} more", items[..NAMED].join(", "), items.len() - NAMED)
        }
        [] => "the job".to_owned(),
        [only] => only.clone(),
        [first @ .., last] => format!("{} and {last}", first.join(", ")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TICK: Duration = Duration::from_millis(100);

    /// Runs three ranks with a timeout of 50 ticks. `script` edits each rank's status at each
    /// tick, and says whether it is heard. Gives the tick and the message of the failure.
    fn failure(script: impl Fn(u32, u32, &mut Status) -> bool) -> Option<(u32, String)> {
        let mut supervisor = Supervisor::new(3, TICK * 50);
        (1..1000).find_map(|tick| {
            if let Some(Verdict::Failed(message)) = supervisor.judge(TICK * tick) {
                return Some((tick, message));
            }
            for rank in 0..3 {
                let mut status = Status { beats: tick.into(), ..Status::default() };
                if script(tick, rank, &mut status) {
                    supervisor.hear(Rank::new(rank), status);
                }
            }
            None
        })
    }

    #[test]
    fn one_busy_rank_keeps_the_others_from_timing_out() {
        let outcome = failure(|tick, rank, status| {
            status.progress = if rank == 1 { tick.into() } else { 0 };
            true
        });
        assert_eq!(outcome, None);
    }

    #[test]
    fn a_silent_rank_is_blamed_even_while_the_others_make_progress() {
        let outcome = failure(|tick, rank, status| {
            status.progress = tick.into();
            rank != 2 || tick <= 10
        });
        assert_eq!(outcome, Some((60, unresponsive(&[Rank::new(2)], TICK * 50))));
    }

    #[test]
    fn a_stall_is_blamed_on_the_silent_rank_and_not_on_those_that_wait() {
        let outcome = failure(|tick, rank, status| {
            status.waits_for = Some((rank + 2) % 3);
            rank != 1 || tick <= 3
        });
        assert_eq!(outcome, Some((51, unresponsive(&[Rank::new(1)], TICK * 50))));
    }

    #[test]
    fn a_stall_of_live_ranks_says_who_waits_for_whom() {
        let (_, message) = failure(|_, rank, status| {
            status.waits_for = (rank != 2).then_some(2);
            true
        })
        .unwrap();
        assert!(
            message.contains("rank 0 waits for rank 2 and rank 1 waits for rank 2"),
            "{message}"
        );
    }

    #[test]
    fn a_rank_that_never_speaks_did_not_join() {
        let outcome = failure(|_, rank, _| rank != 2);
        assert_eq!(outcome, Some((51, never_joined(&[Rank::new(2)], TICK * 50))));
    }

    #[test]
    fn an_error_stands_once_the_other_ranks_have_shown_that_they_live() {
        let outcome = failure(|tick, rank, status| {
            status.end = (rank == 0 && tick >= 5).then(|| Err("no memory".to_owned()));
            true
        });
        assert_eq!(outcome, Some((7, "rank 0: no memory".to_owned())));
    }

    #[test]
    fn an_error_beside_a_silent_rank_is_blamed_on_the_silent_rank() {
        let outcome = failure(|tick, rank, status| {
            status.end = (rank == 0 && tick >= 5).then(|| Err("reset".to_owned()));
            rank != 2 || tick <= 5
        });
        assert_eq!(outcome, Some((25, "rank 2 stopped responding (rank 0: reset)".to_owned())));
    }

    #[test]
    fn an_all_gather_is_answered_once_when_the_last_rank_enters() {
        let mut supervisor = Supervisor::new(2, TICK);
        let entered = |part| Status { beats: 1, round: 1, part: Some(part), ..Status::default() };
        supervisor.hear(Rank::new(1), entered(vec![7]));
        assert!(supervisor.gather().is_none());
        supervisor.hear(Rank::new(0), entered(vec![]));
        assert_eq!(supervisor.gather().unwrap().parts, [vec![], vec![7]]);
        assert!(supervisor.gather().is_none());
    }
}
