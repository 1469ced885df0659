//! All-gathers and barriers through the supervisor, which need no transport.

use std::time::Duration;

use anyhow::Result;
use pinlane::progress::Handle;

use super::Mailbox;

/// An inline engine with nothing to do is polled at intervals that double between these.
const SHORTEST_NAP: Duration = Duration::from_micros(100);
const LONGEST_NAP: Duration = Duration::from_millis(20);

#[derive(Clone, Copy)]
pub(crate) struct Bootstrap<'a> {
    mailbox: &'a Mailbox,
    engine: Option<&'a Handle>,
}

impl<'a> Bootstrap<'a> {
    pub(crate) fn new(mailbox: &'a Mailbox) -> Self {
        Self { mailbox, engine: None }
    }

    /// Polls `engine` while waiting, if it is inline: a rank that has not arrived may be unable to
    /// until this one has made progress.
    pub(crate) fn driving(self, engine: &'a Handle) -> Self {
        Self { engine: Some(engine), ..self }
    }

    /// Every rank's `part`, in rank order.
    pub(crate) fn all_gather(self, part: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.mailbox.offer(part);
        let mut nap = Duration::ZERO;
        loop {
            nap = match self.engine.filter(|engine| engine.is_inline()) {
                Some(engine) if engine.poll() => Duration::ZERO,
                Some(_) => (nap * 2).clamp(SHORTEST_NAP, LONGEST_NAP),
                None => Duration::MAX,
            };
            if let Some(parts) = self.mailbox.answer(nap)? {
                return Ok(parts);
            }
        }
    }

    pub(crate) fn barrier(self) -> Result<()> {
        self.all_gather(&[]).map(drop)
    }
}
