//! Ranks as threads of this process, on the embedded transport.

use std::sync::Arc;
use std::thread;

use anyhow::Result;
use pinlane::transport::embedded::Port;

use crate::control::{Mailbox, Verdict, Watch, all_ranks};
use crate::rank::{self, Link};
use crate::settings::Settings;
use crate::signals::Signals;

pub(crate) fn run(settings: &Settings, ports: Vec<Port>, signals: &Signals) -> Result<Verdict> {
    let mut ranks = Ranks(Vec::new());
    for (rank, port) in all_ranks(settings.ranks).zip(ports) {
        let supervisor = thread::current();
        let mailbox = Mailbox::new(move || supervisor.unpark());
        rank::start(rank, settings, Link::Embedded(port), &mailbox)?;
        ranks.0.push(mailbox);
    }

    let mut watch = Watch::new(settings);
    loop {
        for (rank, mailbox) in all_ranks(settings.ranks).zip(&ranks.0) {
            watch.hear(rank, mailbox.beat());
        }
        if let Some(gathered) = watch.gather() {
            ranks.0.iter().for_each(|mailbox| mailbox.deliver(&gathered));
        }
        if let Some(verdict) = signals.take().map(Verdict::Interrupted).or_else(|| watch.judge()) {
            return Ok(verdict);
        }
        thread::park_timeout(settings.heartbeat());
    }
}

/// Threads cannot be killed, so they are asked to give up, and end with the process at the latest.
struct Ranks(Vec<Arc<Mailbox>>);

impl Drop for Ranks {
    fn drop(&mut self) {
        self.0.iter().for_each(|mailbox| mailbox.abandon());
    }
}
