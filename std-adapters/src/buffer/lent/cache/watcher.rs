//! The thread that invalidates entries when the kernel says that their memory has changed.
//!
//! A thread that unmaps watched memory sleeps until this one has read the event, and may hold the
//! allocator's locks meanwhile. So this one never allocates, frees or deregisters, and takes no lock
//! under which anybody does.
//!
//! A range can have only one userfaultfd, so every cache shares one. It is never closed: a forked
//! child's copy would keep it open with no reader, and the next unmapping would sleep for ever.

use std::sync::{Barrier, Mutex};
use std::time::{Duration, Instant};
use std::{mem, thread};

use pinlane_core::ranges::{Backlog, Index};
use rustix::io::Errno;

use super::entry::Entry;
use super::userfaultfd::Userfaultfd;
use super::watched::WatchedPages;
use crate::fork::PerProcess;
use crate::lock::lock;
use crate::signal_mask::BlockedSignals;

/// How long a lookup waits for a moment when no watched memory is being unmapped.
const MAX_WAIT: Duration = Duration::from_millis(10);

pub(super) struct Watcher {
    pages: WatchedPages,
    backlog: Backlog,
    /// Held while the backlog is open.
    indexes: Mutex<Vec<Index<Box<Entry>>>>,
    /// Held throughout a change to `indexes`, which must allocate outside that lock.
    subscribing: Mutex<()>,
    started: Barrier,
}

impl Watcher {
    /// Starts it if need be. The error says what failed.
    pub(super) fn of_this_process() -> Result<&'static Self, String> {
        static CURRENT: PerProcess<Option<(&Watcher, Started)>> = PerProcess::new();
        type Started = bool;

        let mut current = CURRENT.lock();
        let (watcher, is_started) = match &mut *current {
            Some(current) => current,
            none => none.insert((Box::leak(Box::new(Self::open()?)), false)),
        };
        let watcher: &'static Self = watcher;
        if !*is_started {
            let _mask = BlockedSignals::new();
            let thread = thread::Builder::new().name("pinlane-watcher".into());
            thread
                .spawn(|| watcher.run())
                .map_err(|error| format!("cannot start a thread: {error}"))?;
            // A thread allocates as it starts, so nothing may be watched before that is over.
            watcher.started.wait();
            *is_started = true;
        }
        Ok(watcher)
    }

    fn open() -> Result<Self, String> {
        Ok(Self {
            pages: WatchedPages::new(Userfaultfd::open()?),
            backlog: Backlog::default(),
            indexes: Mutex::default(),
            subscribing: Mutex::default(),
            started: Barrier::new(2),
        })
    }

    fn run(&self) {
        self.started.wait();
        loop {
            self.pages.events.wait();
            let indexes = lock(&self.indexes);
            self.backlog.open();
            match self.pages.events.read() {
                Ok(changed) => {
                    indexes.iter().for_each(|index| _ = index.invalidate(changed.clone()))
                }
                Err(Errno::AGAIN | Errno::INTR) => {}
                // The application has closed our descriptor. The backlog stays open, so that no
                // lookup trusts an entry again.
                Err(_) => return,
            }
            self.backlog.close();
        }
    }

    /// Has the entries of `index` invalidated from now on.
    pub(super) fn subscribe(&self, index: Index<Box<Entry>>) {
        let _turn = lock(&self.subscribing);
        let count = lock(&self.indexes).len();
        let mut roomier = Vec::with_capacity(count + 1);
        roomier.push(index);
        let mut indexes = lock(&self.indexes);
        roomier.append(&mut indexes);
        mem::swap(&mut *indexes, &mut roomier);
        // Before the old vector is freed.
        drop(indexes);
    }

    pub(super) fn unsubscribe(&self, index: &Index<Box<Entry>>) {
        let _turn = lock(&self.subscribing);
        // Our caller's handle keeps this from freeing the index.
        lock(&self.indexes).retain(|other| other != index);
    }

    pub(super) fn pages(&self) -> &WatchedPages {
        &self.pages
    }

    /// Returns `true` once every change that began before the call has been applied to the indexes,
    /// or `false` if other threads keep changes coming for too long to tell.
    #[inline]
    pub(super) fn catch_up(&self) -> bool {
        self.pages.events.is_quiet() && self.backlog.is_clear() || self.wait_until_quiet()
    }

    #[cold]
    fn wait_until_quiet(&self) -> bool {
        let deadline = Instant::now() + MAX_WAIT;
        while !self.pages.events.is_quiet() {
            if Instant::now() > deadline {
                return false;
            }
            thread::yield_now();
        }
        let _between_events = lock(&self.indexes);
        self.backlog.is_clear()
    }
}
