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
mod member;

use std::path::Path;
use std::{process, thread};

use anyhow::Result;

use self::directory::{Directory, Nonce};
pub(crate) use self::environment::Place;
use self::member::{LEADER, Member};
use crate::args::word;
use crate::control::{Mailbox, Verdict};
use crate::exit::Exit;
use crate::fabric::{self, Fabric};
use crate::rank::{self, Link};
use crate::settings::Settings;
use crate::signals::Signals;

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
    fabric::remove_files_of(process::id());
    exit
}

fn shared_flags(settings: &Settings, fabric: &Fabric) -> String {
    let Settings { op, ranks, ranks_per_node, bytes, pages, iters, .. } = settings;
    let pages = if *pages > 0 { format!(" --pages {pages}") } else { String::new() };
    let memory = settings.memory.vendor().map(|_| format!(" --memory {}", word(settings.memory)));
    format!(
        "--op {} --ranks {ranks} --ranks-per-node {ranks_per_node} --size {bytes} --iters {iters} \
         --provider {}{pages}{}",
        word(*op),
        fabric.provider,
        memory.unwrap_or_default(),
    )
}
