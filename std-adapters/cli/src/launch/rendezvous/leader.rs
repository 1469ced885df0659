//! Rank 0 of a rendezvous, which supervises the job.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use pinlane::Rank;

use super::directory::{JobFile, Nonce, RankFile};
use super::member::{DEPUTY, EAGER_POLL, FAREWELL, LEADER, Member};
use crate::control::{Verdict, Watch, all_ranks, names};
use crate::exit::Exit;
use crate::output;

/// Many heartbeats, yet less than the second that mpirun lets pass before it signals.
const SUSPICIOUS_SILENCE: Duration = Duration::from_millis(600);

pub(super) fn run(member: &Member<'_>, announce: impl FnOnce(&Verdict) -> Exit) -> Exit {
    let mut leader = Leader {
        member,
        job: JobFile { nonce: member.nonce, beats: 0, greeted: vec![], gathered: None, end: None },
        joined: vec![None; member.place.ranks as usize],
    };
    let mut watch = Watch::new(member.settings);
    let verdict = leader.supervise(&mut watch);
    let verdict = verdict.unwrap_or_else(|error| Verdict::Failed(output::describe(&error)));
    let silent = watch.silent_for(SUSPICIOUS_SILENCE);
    let is_known = member.place.is_managed && watch.has_overslept() && leader.has_deputy_left();
    drop(watch);

    let is_job_wide = member.place.is_managed && matches!(verdict, Verdict::Interrupted(_));
    let verdict = match verdict {
        // A launcher answers the death of one rank by signalling the rest.
        Verdict::Interrupted(signal) if is_job_wide && !silent.is_empty() => Verdict::Failed(
            format!("{} stopped responding, and the launcher sent {signal}", names(&silent)),
        ),
        verdict => verdict,
    };
    // Print first: once a follower exits with a failure, its launcher may kill this process.
    let exit = if is_known { Exit::Failure } else { announce(&verdict) };
    if is_job_wide {
        member.evacuate();
    } else {
        leader.dismiss(verdict);
    }
    exit
}

struct Leader<'a> {
    member: &'a Member<'a>,
    job: JobFile,
    /// The nonce of each follower that has answered its greeting.
    joined: Vec<Option<Nonce>>,
}

impl Leader<'_> {
    fn supervise(&mut self, watch: &mut Watch<'_>) -> Result<Verdict> {
        let Member { signals, mailbox, directory, .. } = self.member;
        loop {
            let status = mailbox.beat();
            watch.hear(LEADER, status.clone());
            self.read_followers(watch)?;
            if let Some(gathered) = watch.gather() {
                mailbox.deliver(&gathered);
                self.job.gathered = Some(gathered);
            } else if !watch.is_answer_awaited() {
                self.job.gathered = None;
            }
            if let Some(verdict) =
                signals.take().map(Verdict::Interrupted).or_else(|| watch.judge())
            {
                return Ok(verdict);
            }
            self.job.beats += 1;
            directory.write(LEADER, &self.job)?;
            self.member.pause(&status);
        }
    }

    fn read_followers(&mut self, watch: &mut Watch<'_>) -> Result<()> {
        self.job.greeted.clear();
        for rank in self.followers() {
            let Some(file) = self.member.directory.read::<RankFile>(rank) else { continue };
            if file.leader != Some(self.job.nonce) {
                self.job.greeted.push(file.nonce);
                continue;
            }
            ensure!(
                *self.joined[rank.index()].get_or_insert(file.nonce) == file.nonce,
                "two processes claim to be rank {rank} in {}; give each job its own directory",
                self.member.directory.path().display(),
            );
            ensure!(
                file.flags == self.member.flags,
                "the ranks disagree: rank {rank} has `{}`, but rank {LEADER} has `{}`",
                file.flags,
                self.member.flags,
            );
            watch.hear(rank, file.status);
        }
        Ok(())
    }

    /// Publishes the verdict until the followers have left, and tidies up after any that cannot.
    fn dismiss(&mut self, verdict: Verdict) {
        let (end, patience) = match verdict {
            Verdict::Verified(_) => (Ok(()), self.member.settings.timeout),
            Verdict::Failed(message) => (Err(message), FAREWELL),
            Verdict::Interrupted(signal) => {
                (Err(format!("rank {LEADER} was interrupted by {signal}")), FAREWELL)
            }
        };
        self.job.end = Some(end);
        let directory = &self.member.directory;
        let started = Instant::now();
        let mut staying: Vec<Rank> = self.followers().collect();
        let mut listening = directory.write(LEADER, &self.job).is_ok();
        while listening && !staying.is_empty() {
            thread::sleep(EAGER_POLL);
            staying.retain(|&rank| self.is_present(rank));
            listening = started.elapsed() < patience && self.member.signals.take().is_none();
        }
        staying.into_iter().for_each(|rank| directory.remove(rank));
    }

    /// If so, and this rank has been stopped, the deputy has given up on it and has said so.
    fn has_deputy_left(&self) -> bool {
        matches!(self.joined.get(DEPUTY.index()), Some(Some(_))) && !self.is_present(DEPUTY)
    }

    /// Whether the rank's file is still there, and is not already that of the next job.
    fn is_present(&self, rank: Rank) -> bool {
        self.member.directory.read::<RankFile>(rank).is_some_and(|file| {
            file.leader == Some(self.job.nonce) || self.job.greeted.contains(&file.nonce)
        })
    }

    fn followers(&self) -> impl Iterator<Item = Rank> + use<> {
        all_ranks(self.member.place.ranks).skip(1)
    }
}
