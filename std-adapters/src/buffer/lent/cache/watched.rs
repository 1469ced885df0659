//! Which pages are registered with the process's userfaultfd.

use std::ops::Range;
use std::sync::Mutex;

use super::userfaultfd::Userfaultfd;
use crate::fork::Origin;
use crate::lock::lock;
use crate::memory::{Coverage, Span};

pub(super) struct WatchedPages {
    pub(super) events: Userfaultfd,
    /// How many entries have asked for each page.
    counts: Mutex<Coverage>,
    origin: Origin,
}

/// Keeps some pages watched.
pub(super) struct Watch {
    all: &'static WatchedPages,
    pages: Range<usize>,
}

impl WatchedPages {
    pub(super) fn new(events: Userfaultfd) -> Self {
        Self { events, counts: Mutex::default(), origin: Origin::current() }
    }

    /// Watches the pages of `span`, unless they can change without an event.
    pub(super) fn watch(&'static self, span: Span) -> Option<Watch> {
        let pages = span.pages();
        let mut counts = lock(&self.counts);
        // Register them even if they are counted already: they may have been mapped anew since.
        let is_reliable = self.events.register(&pages).ok()?;
        counts.add(pages.clone());
        drop(counts);
        Some(Watch { all: self, pages }).filter(|_| is_reliable)
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        // A forked child's copy of the descriptor would act on its parent's memory.
        if !self.all.origin.is_inherited() {
            let mut counts = lock(&self.all.counts);
            counts.remove(self.pages.clone());
            counts.gaps(self.pages.clone()).iter().for_each(|gap| self.all.events.unregister(gap));
        }
    }
}
