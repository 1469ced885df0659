//! One rank in a process of its own, started by [`processes`](super::processes).

use std::io::{self, BufReader};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::{process, thread};

use anyhow::Result;
use nix::sys::prctl;
use nix::sys::signal::Signal;
use pinlane::Rank;

use super::lines;
use crate::control::Mailbox;
use crate::exit::{Exit, ensure_usage};
use crate::fabric::{self, Fabric};
use crate::rank::{self, Link};
use crate::settings::Settings;
use crate::signals::Signals;

/// Runs the rank on a thread, and speaks for it until it ends or the launcher does. The launcher
/// prints the job's one message, so this prints none.
pub(crate) fn run(rank: Rank) -> Result<Exit> {
    let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    ensure_usage!(socket.peer_addr().is_ok(), "only `pinlane run` can start `pinlane rank`");
    // A rank that is stopped when the launcher dies has to wake up to notice.
    prctl::set_pdeathsig(Signal::SIGCONT)?;
    let signals = Signals::intercept()?;

    let mut answers = BufReader::new(socket.try_clone()?);
    let Some((settings, fabric)) = lines::receive::<(Settings, Fabric)>(&mut answers) else {
        return Ok(Exit::Failure);
    };
    let this_thread = thread::current();
    let mailbox = Mailbox::new(move || this_thread.unpark());
    let listener = thread::Builder::new().name("hear launcher".to_owned()).spawn({
        let mailbox = mailbox.clone();
        move || {
            while let Some(gathered) = lines::receive(&mut answers) {
                mailbox.deliver(&gathered);
            }
        }
    });
    let started = (listener.map_err(Into::into))
        .and_then(|_| rank::start(rank, &settings, Link::Libfabric(fabric), &mailbox));
    if let Err(error) = started {
        mailbox.fail(&error);
    }

    let exit = loop {
        let status = mailbox.beat();
        if let Some(signal) = signals.take() {
            break Exit::Interrupted(signal);
        } else if lines::send(&socket, &status).is_err() {
            break Exit::Failure;
        } else if let Some(Ok(_)) = status.end {
            break Exit::Success;
        }
        thread::park_timeout(settings.heartbeat());
    };
    fabric::remove_files_of(process::id());
    Ok(exit)
}
