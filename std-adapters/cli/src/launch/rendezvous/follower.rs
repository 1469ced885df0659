//! A rank of a rendezvous other than 0. It reports to the leader, and watches only the leader.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use nix::sys::signal::Signal;

use super::directory::{JobFile, Nonce, RankFile};
use super::{FAREWELL, LEADER, Member};
use crate::control::{Stopwatch, never_joined, unresponsive};
use crate::exit::Exit;
use crate::output;

pub(super) fn run(member: &Member<'_>) -> Result<Exit> {
    let mut follower = Follower {
        member,
        leader: None,
        leader_beats: 0,
        heard_at: Duration::ZERO,
        interrupted: None,
    };
    let (message, is_news) = match follower.follow()? {
        End::Verified => return Ok(Exit::Success),
        End::Told(message) => (message, false),
        End::Alone(message) => (message, true),
    };
    if is_news || !member.place.shares_stderr {
        output::complain(message);
    }
    Ok(follower.interrupted.map_or(Exit::Failure, |(signal, _)| Exit::Interrupted(signal)))
}

enum End {
    Verified,
    /// The job has failed, and the leader or the launcher has said why.
    Told(String),
    /// The leader is not there to say why the job has failed.
    Alone(String),
}

struct Follower<'a> {
    member: &'a Member<'a>,
    leader: Option<Nonce>,
    leader_beats: u64,
    heard_at: Duration,
    interrupted: Option<(Signal, Duration)>,
}

impl Follower<'_> {
    fn follow(&mut self) -> Result<End> {
        let Member { place, settings, directory, mailbox, nonce, flags, .. } = self.member;
        let mut stopwatch = Stopwatch::start(settings);
        loop {
            let now = stopwatch.read();
            if let Some(end) = self.read_leader(now).or_else(|| self.give_up(now)) {
                return Ok(end);
            }
            let status = mailbox.beat();
            let file =
                RankFile { nonce: *nonce, leader: self.leader, flags: flags.clone(), status };
            directory.write(place.rank, &file).with_context(|| format!("rank {}", place.rank))?;
            self.member.pause(&file.status);
        }
    }

    fn read_leader(&mut self, now: Duration) -> Option<End> {
        let job: JobFile = self.member.directory.read(LEADER)?;
        if self.leader.is_none() && job.greeted.contains(&self.member.nonce) {
            self.leader = Some(job.nonce);
        }
        if self.leader != Some(job.nonce) {
            return None;
        }
        if job.beats != self.leader_beats {
            (self.leader_beats, self.heard_at) = (job.beats, now);
        }
        if let Some(gathered) = &job.gathered {
            self.member.mailbox.deliver(gathered);
        }
        job.end.map(|end| end.map_or_else(End::Told, |()| End::Verified))
    }

    fn give_up(&mut self, now: Duration) -> Option<End> {
        let Member { place, settings, signals, mailbox, directory, .. } = self.member;
        if let Some(signal) = signals.take() {
            // Stay a moment, so that the leader can learn why this rank is leaving.
            mailbox.fail(&anyhow!("interrupted by {signal}"));
            self.interrupted.get_or_insert((signal, now));
        }
        if let Some((signal, at)) = self.interrupted {
            let message = format!("rank {}: interrupted by {signal}", place.rank);
            return (now - at >= FAREWELL).then_some(End::Told(message));
        }
        if now - self.heard_at < settings.timeout {
            return None;
        }
        let message = match self.leader {
            Some(_) => unresponsive(&[LEADER], settings.timeout),
            None => format!(
                "{}; every rank must see the same {}",
                never_joined(&[LEADER], settings.timeout),
                directory.path().display(),
            ),
        };
        // Rank 1 is the leader's deputy, so that a merged log gets this once.
        Some(if place.rank.get() == 1 { End::Alone(message) } else { End::Told(message) })
    }
}
