//! A rank of a rendezvous other than 0. It reports to the leader, and watches only the leader.

use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use nix::sys::signal::Signal;

use super::directory::{JobFile, Nonce, RankFile};
use super::environment::Place;
use super::member::{DEPUTY, FAREWELL, LEADER, Member};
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
    let Place { rank, is_managed, .. } = member.place;
    match follower.follow()? {
        End::Verified => return Ok(Exit::Success),
        End::Evacuate => member.evacuate(),
        End::Failed(_) if is_managed => {}
        End::Failed(message) => output::complain(message),
        End::Leaderless(message) => {
            if rank == DEPUTY || !is_managed {
                output::complain(message);
            }
            if follower.leader.is_some() {
                member.remove_files();
            }
            if rank != DEPUTY && is_managed {
                // Exiting first could get the deputy killed before it has spoken.
                thread::sleep(FAREWELL);
            }
        }
    }
    Ok(follower.interrupted.map_or(Exit::Failure, |(signal, _)| Exit::Interrupted(signal)))
}

enum End {
    Verified,
    /// The launcher is ending the job.
    Evacuate,
    /// The leader knows why, and prints it too.
    Failed(String),
    /// The leader is not there to say why the job has failed.
    Leaderless(String),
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
        job.end.map(|end| end.map_or_else(End::Failed, |()| End::Verified))
    }

    fn give_up(&mut self, now: Duration) -> Option<End> {
        let Member { place, settings, signals, mailbox, directory, .. } = self.member;
        if let Some(signal) = signals.take() {
            self.interrupted.get_or_insert((signal, now));
            if place.is_managed {
                return Some(End::Evacuate);
            }
            // Stay a moment, so that the leader can learn why this rank is leaving.
            mailbox.fail(&anyhow!("interrupted by {signal}"));
        }
        if let Some((signal, at)) = self.interrupted {
            let message = format!("rank {}: interrupted by {signal}", place.rank);
            return (now - at >= FAREWELL).then_some(End::Failed(message));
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
        Some(End::Leaderless(message))
    }
}
