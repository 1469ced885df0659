//! What the leader and the followers of a rendezvous have in common.

use std::sync::Arc;
use std::time::Duration;
use std::{process, thread};

use pinlane::Rank;

use super::directory::{Directory, Nonce};
use super::environment::Place;
use crate::control::{Mailbox, Status, all_ranks};
use crate::fabric;
use crate::settings::Settings;
use crate::signals::Signals;

pub(super) const LEADER: Rank = Rank::new(0);

/// Speaks and tidies up for a leader that has died.
pub(super) const DEPUTY: Rank = Rank::new(1);

/// How long a failed job's ranks wait to tell each other.
pub(super) const FAREWELL: Duration = Duration::from_millis(500);

/// How often the files are read while a rank is waiting for something in them.
pub(super) const EAGER_POLL: Duration = Duration::from_millis(5);

pub(super) struct Member<'a> {
    pub(super) place: Place,
    pub(super) settings: &'a Settings,
    pub(super) signals: &'a Signals,
    pub(super) directory: Directory,
    pub(super) nonce: Nonce,
    pub(super) flags: String,
    pub(super) mailbox: Arc<Mailbox>,
}

impl Member<'_> {
    /// Removes this rank's file, and those of the dead if it is a rank that tidies up.
    pub(super) fn remove_files(&self) {
        let tidied = match self.place.rank {
            LEADER => all_ranks(self.place.ranks).collect(),
            DEPUTY => vec![LEADER, DEPUTY],
            rank => vec![rank],
        };
        tidied.into_iter().for_each(|rank| self.directory.remove(rank));
    }

    /// Leaves a job that its launcher is ending. mpirun kills every rank as soon as one has exited,
    /// so each cleans up first, and then gives the others time to.
    pub(super) fn evacuate(&self) {
        self.remove_files();
        fabric::remove_files_of(process::id());
        thread::sleep(FAREWELL / 2);
    }

    /// Sleeps until it is worth looking at the files again.
    pub(super) fn pause(&self, status: &Status) {
        let is_waiting = status.part.is_some() || matches!(status.end, Some(Ok(_)));
        let heartbeat = self.settings.heartbeat();
        thread::park_timeout(if is_waiting { EAGER_POLL.min(heartbeat) } else { heartbeat });
    }
}
