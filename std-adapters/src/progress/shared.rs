//! The state that an engine's users and its driver have in common.

use std::convert::Infallible;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread::{self, Thread};

use crossbeam_utils::CachePadded;
use pinlane_core::pool::{self, Index};
use pinlane_core::queue::{Closed, Queue, Wake};
use pinlane_core::sync::AtomicUsize;
use pinlane_core::ticket::Baton;

use super::builder::Settings;
use super::counter::Released;
use super::descriptor::{Descriptor, Job, Signalled};
use super::driver::Driver;
use super::erased::Busy;
use super::lane::Route;
use super::sleep::Doorbell;
use super::source::Attached;
use super::{LaneId, OpError, Refusal, Report};
use crate::fork::Origin;

/// It is the source of the descriptor pool, so it lives as long as any handle or op does.
pub(super) struct Shared {
    /// `None` once the engine has stopped. The driver borrows the queues below.
    pub(super) driver: Baton<Option<Box<Driver>>>,
    /// Marks the thread that holds `driver`, or is 0. Only that thread can see its own mark here.
    pub(super) driving_thread: AtomicUsize,
    pub(super) busy: CachePadded<Busy>,

    /// Submissions. Whoever writes to anything else that the driver reads then nudges this.
    pub(super) inbox: Queue<Job>,
    pub(super) signals: Queue<Signalled>,
    pub(super) releases: Queue<Released>,
    mailbox: Mutex<Mailbox>,
    pub(super) doorbell: Doorbell,

    pub(super) settings: Settings,
    pub(super) origin: Origin,
    /// Why the engine must stop. It is set before `inbox` is closed for that reason.
    pub(super) stop_reason: OnceLock<OpError>,
    /// What was left when it stopped.
    pub(super) last_report: OnceLock<Report>,
}

/// What is too rare to need a lock-free path. No code of the user's runs under its lock.
#[derive(Default)]
pub(super) struct Mailbox {
    pub(super) requests: Vec<Request>,
    pub(super) sources: Vec<Attached>,
    /// Threads that sleep until the driver of an inline engine lets go.
    pub(super) standby: Vec<Thread>,
    pub(super) free_lanes: Vec<LaneId>,
    lanes_made: u32,
    pub(super) is_closed: bool,
}

/// The driver takes up a request after every op that was submitted before it.
pub(super) enum Request {
    /// Reuse the lane's number once it is empty.
    Retire(LaneId),
    /// Set this once no op is left.
    Drain(Arc<OnceLock<()>>),
    Inspect(Box<dyn FnOnce(&Driver) + Send>),
}

impl Mailbox {
    pub(super) fn take_lane_id(&mut self) -> LaneId {
        self.free_lanes.pop().unwrap_or_else(|| {
            assert!(self.lanes_made < Route::MAX_LANES, "an engine has at most 2^30 lanes at once");
            self.lanes_made += 1;
            LaneId::new(self.lanes_made - 1)
        })
    }
}

impl Shared {
    pub(super) fn new(settings: Settings, doorbell: Doorbell) -> Self {
        Self {
            driver: Baton::new(None),
            driving_thread: AtomicUsize::new(0),
            busy: CachePadded::default(),
            inbox: Queue::new(),
            signals: Queue::new(),
            releases: Queue::new(),
            mailbox: Mutex::new(Mailbox { standby: Vec::with_capacity(64), ..Mailbox::default() }),
            doorbell,
            settings,
            origin: Origin::current(),
            stop_reason: OnceLock::new(),
            last_report: OnceLock::new(),
        }
    }

    /// Whether the caller is a forked child, which must leave the engine alone.
    #[inline]
    pub(super) fn is_inherited(&self) -> bool {
        self.origin.is_inherited()
    }

    pub(super) fn mailbox(&self) -> MutexGuard<'_, Mailbox> {
        self.mailbox.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[inline]
    pub(super) fn wake_if(&self, wake: Wake) {
        if wake == Wake::Needed && !self.is_inherited() {
            self.doorbell.ring();
        }
    }

    #[inline]
    pub(super) fn submit(&self, job: Job) -> Result<(), Closed<Job>> {
        self.inbox.push(job).map(|wake| self.wake_if(wake))
    }

    pub(super) fn nudge(&self) {
        self.wake_if(self.inbox.nudge());
    }

    /// Delivers a signal that the caller has raised, or with `None` found raised.
    pub(super) fn signal(&self, signalled: Option<Signalled>) {
        if let Some(signalled) = signalled {
            // A stopped engine refuses it, and has no op to look at.
            let _ = self.signals.push(signalled);
        }
        self.nudge();
    }

    /// Sends a request, which a stopped engine drops.
    pub(super) fn request(&self, request: Request) {
        if self.is_inherited() {
            return;
        }
        let mut mailbox = self.mailbox();
        if !mailbox.is_closed {
            mailbox.requests.push(request);
            drop(mailbox);
            self.nudge();
        }
    }

    /// Tells the driver to resolve everything with `reason`, unless it has a reason already.
    pub(super) fn stop(&self, reason: OpError) {
        let _ = self.stop_reason.set(reason);
        self.wake_if(self.inbox.close());
    }

    /// Why the inbox is closed.
    #[cold]
    pub(super) fn refusal(&self) -> Refusal {
        self.stop_reason.get().cloned().map_or(Refusal::ShuttingDown, Refusal::Stopped)
    }
}

impl pool::Source for Shared {
    type Item = Descriptor;
    type Chunk = ();
    type Error = Infallible;

    fn chunk(&self, _entries: usize) -> Result<(), Infallible> {
        Ok(())
    }

    fn item(&self, _: &mut (), _position: usize, index: Index) -> Result<Descriptor, Infallible> {
        Ok(Descriptor::new(index))
    }

    fn wait(&self, _attempt: u32) -> Result<(), Infallible> {
        thread::yield_now();
        Ok(())
    }
}
