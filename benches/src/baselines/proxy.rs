//! A proxy thread as runtimes write it: a list of ops under a mutex, a condition variable to wake
//! the thread, and a pool of op descriptors under a second mutex.

use std::cell::Cell;
use std::mem;
use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};

use crossbeam_utils::Backoff;

use super::{Condvar, Mutex};

#[repr(align(64))]
struct Descriptor {
    next: Cell<Link>,
    run: Cell<fn(u64) -> u64>,
    word: Cell<u64>,
    done: AtomicBool,
}

/// The submitter owns a descriptor's cells from the pool to the list and again once `done` is set.
/// In between they belong to whoever holds the list's lock, and then to the proxy thread.
type Link = Option<NonNull<Descriptor>>;

struct Posted {
    head: Link,
    tail: Link,
    asleep: bool,
    stop: bool,
}

struct Shared {
    descriptors: Box<[Descriptor]>,
    pool: Mutex<Link>,
    posted: Mutex<Posted>,
    wake: Condvar,
}

// SAFETY: the links point into `descriptors`, whose cells have one owner at a time: see `Link`.
unsafe impl Send for Shared {}
// SAFETY: as for `Send`.
unsafe impl Sync for Shared {}

impl Shared {
    fn follow(&self, link: Link) -> Option<&Descriptor> {
        // SAFETY: every link was made from an element of `descriptors`, which `self` keeps.
        link.map(|descriptor| unsafe { descriptor.as_ref() })
    }

    fn serve(&self) {
        loop {
            let mut posted = self.posted.lock();
            while posted.head.is_none() {
                if posted.stop {
                    return;
                }
                posted.asleep = true;
                // SAFETY: this is the only wait, so the mutex is always `posted`.
                unsafe { self.wake.wait(&mut posted) };
            }
            posted.tail = None;
            let mut next = posted.head.take();
            drop(posted);
            while let Some(op) = self.follow(next) {
                next = op.next.get();
                op.word.set(op.run.get()(op.word.get()));
                // Ordering: Release gives the cells back; pairs with the load in `Ticket::wait`.
                op.done.store(true, Ordering::Release);
            }
        }
    }
}

pub(crate) struct Proxy {
    shared: Arc<Shared>,
    thread: Option<JoinHandle<()>>,
}

pub(crate) struct Ticket<'a> {
    shared: &'a Shared,
    op: &'a Descriptor,
}

impl Proxy {
    /// Starts the thread, which calls `on_start` first.
    pub(crate) fn start(descriptors: usize, on_start: impl FnOnce() + Send + 'static) -> Self {
        let descriptor = |_| Descriptor {
            next: Cell::new(None),
            run: Cell::new(|word| word),
            word: Cell::new(0),
            done: AtomicBool::new(false),
        };
        let shared = Arc::new(Shared {
            descriptors: (0..descriptors).map(descriptor).collect(),
            pool: Mutex::new(None),
            posted: Mutex::new(Posted { head: None, tail: None, asleep: false, stop: false }),
            wake: Condvar::new(),
        });
        for op in &shared.descriptors {
            op.next.set(shared.pool.lock().replace(op.into()));
        }
        let served = Arc::clone(&shared);
        let thread = thread::spawn(move || {
            on_start();
            served.serve();
        });
        Self { shared, thread: Some(thread) }
    }

    /// Has the thread call `run(word)`. Returns `None` if every descriptor is in use.
    #[inline]
    pub(crate) fn submit(&self, run: fn(u64) -> u64, word: u64) -> Option<Ticket<'_>> {
        let shared = &*self.shared;
        let mut pool = shared.pool.lock();
        let op = shared.follow(*pool)?;
        *pool = op.next.take();
        drop(pool);

        op.run.set(run);
        op.word.set(word);
        op.done.store(false, Ordering::Relaxed);

        let mut posted = shared.posted.lock();
        match shared.follow(posted.tail.replace(op.into())) {
            Some(last) => last.next.set(Some(op.into())),
            None => posted.head = Some(op.into()),
        }
        let asleep = mem::take(&mut posted.asleep);
        drop(posted);
        if asleep {
            shared.wake.signal();
        }
        Some(Ticket { shared, op })
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        self.shared.posted.lock().stop = true;
        self.shared.wake.signal();
        self.thread.take().map(JoinHandle::join);
    }
}

impl Ticket<'_> {
    /// Polls until the op has run, and returns its result.
    #[inline]
    pub(crate) fn wait(self) -> u64 {
        let backoff = Backoff::new();
        // Ordering: Acquire pairs with the Release store in `Shared::serve`.
        while !self.op.done.load(Ordering::Acquire) {
            backoff.snooze();
        }
        let result = self.op.word.get();
        let mut pool = self.shared.pool.lock();
        self.op.next.set(pool.replace(self.op.into()));
        result
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_op_runs_and_its_descriptor_is_reused() {
        let proxy = Proxy::start(2, || {});
        for word in 0..50 {
            let tickets = [word, word + 1].map(|word| proxy.submit(|word| word * 2, word).unwrap());
            assert!(proxy.submit(|word| word, 0).is_none());
            assert_eq!(tickets.map(Ticket::wait), [word * 2, word * 2 + 2]);
        }
    }
}
