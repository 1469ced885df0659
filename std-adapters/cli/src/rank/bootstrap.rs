//! All-gathers and barriers through the supervisor, which need no transport.

use std::time::Duration;

use anyhow::Result;
use pinlane::progress::Handle;

use crate::control::Mailbox;

/// How long an inline engine is left unpolled while nothing is happening.
const INLINE_NAP: Duration = Duration::from_millis(1);

#[derive(Clone, Copy)]
pub(super) struct Bootstrap<'a> {
    mailbox: &'a Mailbox,
    engine: &'a Handle,
}

impl<'a> Bootstrap<'a> {
    pub(super) fn new(mailbox: &'a Mailbox, engine: &'a Handle) -> Self {
        Self { mailbox, engine }
    }

    /// Every rank's `part`, in rank order. It drives an inline engine meanwhile, because a rank
    /// that has not arrived may be unable to until this one has made progress.
    pub(super) fn all_gather(self, part: &[u8]) -> Result<Vec<Vec<u8>>> {
        self.mailbox.offer(part);
        loop {
            let patience = match self.engine.is_inline() {
                true if self.engine.poll() => Duration::ZERO,
                true => INLINE_NAP,
                false => Duration::from_secs(1),
            };
            if let Some(parts) = self.mailbox.answer(patience)? {
                return Ok(parts);
            }
        }
    }

    pub(super) fn barrier(self) -> Result<()> {
        self.all_gather(&[]).map(drop)
    }
}
