//! One rank of a job that something else has started. The ranks meet in a shared directory, and
//! rank 0, the leader, supervises.
//!
//! The control plane uses files alone. It therefore works between hosts and network namespaces,
//! and goes on working when the network under test does not.
//!
//! Files of an earlier job are harmless, because nobody believes a file until it quotes the
//! reader's own fresh nonce. A follower writes its nonce; the leader greets that nonce and gives
//! its own; the follower quotes the leader's from then on.

mod directory;
mod environment;
mod follower;
mod leader;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use std::{process, thread};

use anyhow::Result;
use pinlane::Rank;

use self::directory::{Directory, Nonce};
pub(crate) use self::environment::Place;
use crate::args::word;
use crate::control::{Mailbox, Status, Verdict, all_ranks};
use crate::exit::Exit;
use crate::fabric::Fabric;
use crate::rank::{self, Link};
use crate::settings::Settings;
use crate::signals::Signals;

const LEADER: Rank = Rank::new(0);

/// Speaks and tidies up for a leader that has died.
const DEPUTY: Rank = Rank::new(1);

/// How long a failed job's ranks wait to tell each other.
const FAREWELL: Duration = Duration::from_millis(500);

/// How often the files are read while a rank is waiting for something in them.
const EAGER_POLL: Duration = Duration::from_millis(5);

/// What the leader and a follower both have.
struct Member<'a> {
    place: Place,
    settings: &'a Settings,
    signals: &'a Signals,
    directory: Directory,
    nonce: Nonce,
    flags: String,
    mailbox: Arc<Mailbox>,
}

/// Runs this process's rank. On rank 0, `announce` prints the verdict.
pub(crate) fn run(
    path: &Path,
    place: Place,
    settings: &Settings,
    fabric: &Fabric,
    signals: &Signals,
    announce: impl FnOnce(&Verdict) -> Exit,
) -> Result<Exit> {
    let this_thread = thread::current();
    let member = Member {
        place,
        settings,
        signals,
        directory: Directory::open(path)?,
        nonce: Nonce::new(),
        flags: shared_flags(settings, fabric),
        mailbox: Mailbox::new(move || this_thread.unpark()),
    };
    rank::start(place.rank, settings, Link::Rendezvous(fabric.clone()), &member.mailbox)?;
    let exit = match place.rank {
        LEADER => Ok(leader::run(&member, announce)),
        _ => follower::run(&member),
    };
    member.directory.remove(place.rank);
    rank::remove_files_of(process::id());
    exit
}

impl Member<'_> {
    /// Removes this rank's file, and those of the dead if it is a rank that tidies up.
    fn remove_files(&self) {
        let tidied = match self.place.rank {
            LEADER => all_ranks(self.place.ranks).collect(),
            DEPUTY => vec![LEADER, DEPUTY],
            rank => vec![rank],
        };
        tidied.into_iter().for_each(|rank| self.directory.remove(rank));
    }

    /// Leaves a job that its launcher is ending. mpirun kills every rank as soon as one has exited,
    /// so each cleans up first, and then gives the others time to.
    fn evacuate(&self) {
        self.remove_files();
        rank::remove_files_of(process::id());
        thread::sleep(FAREWELL / 2);
    }

    /// Sleeps until it is worth looking at the files again.
    fn pause(&self, status: &Status) {
        let is_waiting = status.part.is_some() || matches!(status.end, Some(Ok(_)));
        let heartbeat = self.settings.heartbeat();
        thread::park_timeout(if is_waiting { EAGER_POLL.min(heartbeat) } else { heartbeat });
    }
}

fn shared_flags(settings: &Settings, fabric: &Fabric) -> String {
    let Settings { op, ranks, ranks_per_node, bytes, pages, iters, .. } = settings;
    let pages = if *pages > 0 { format!(" --pages {pages}") } else { String::new() };
    format!(
        "--op {} --ranks {ranks} --ranks-per-node {ranks_per_node} --size {bytes} --iters {iters} \
         --provider {}{pages}",
        word(*op),
        fabric.provider,
    )
}
