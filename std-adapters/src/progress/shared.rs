//! The state that an engine's users and its driver have in common.

use std::convert::Infallible;
use std::sync::{Mutex, OnceLock};
use std::thread;

use crossbeam_utils::CachePadded;
use pinlane_core::lanes::OpId;
use pinlane_core::pool::{self, Index};
use pinlane_core::queue::{Node, Queue, Ring, Wake};
use pinlane_core::sync::AtomicUsize;
use pinlane_core::ticket::{EventCount, Signals, TryLock, Watchers};
use rustix::thread::futex;

use super::builder::Settings;
use super::descriptor::{Busy, Descriptor, Overflow};
use super::driver::Driver;
use super::sleep::Doorbell;
use super::source::Attached;
use super::{Handle, OpError, Refusal, Report};
use crate::fork::Origin;
use crate::lock::lock;

/// An event to sleep for: a descriptor is free.
pub(super) const ROOM: u8 = 1;
/// An event to sleep for: the engine has answered a request, resolved a ticket, or stopped.
pub(super) const ANSWER: u8 = 2;
/// An event to sleep for: the driver of an inline engine has let go.
pub(super) const HAND_OVER: u8 = 4;

/// It is the source of the descriptor pool, so it lives as long as any handle or op does.
pub(crate) struct Shared {
    /// `None` once the engine has stopped.
    pub(super) driver: CachePadded<TryLock<Option<Box<Driver>>>>,
    /// The thread that holds `driver`, or 0. A thread only ever compares it with itself.
    pub(super) driving_thread: AtomicUsize,
    pub(super) busy: CachePadded<Busy>,

    /// Submissions. Whoever writes to anything else that the driver reads then nudges this.
    pub(super) inbox: Ring,
    pub(super) signals: Signals,
    pub(super) requests: Queue<Box<Node<Request>>>,
    pub(super) new_sources: Queue<Box<Node<Attached>>>,
    pub(super) doorbell: Doorbell,
    pub(super) watchers: CachePadded<Watchers>,
    pub(super) events: EventCount,

    pub(super) overflow: Overflow,
    pub(super) lane_numbers: Numbers,
    pub(super) source_numbers: Numbers,
    pub(super) settings: Settings,
    pub(super) origin: Origin,
    /// Why the engine must stop. It is set before `inbox` is closed for that reason.
    pub(super) stop_reason: OnceLock<OpError>,
    /// What was left when it stopped.
    pub(super) last_report: OnceLock<Report>,
}

/// The driver runs it after it has admitted every op that was submitted before.
pub(super) type Request = Box<dyn FnOnce(&mut Driver, &Handle) + Send>;

/// Asks the driver to look at whichever op a descriptor holds by then.
pub(crate) enum Signal {
    Wake(OpId),
    /// It may have been cancelled, or its counter may have risen.
    Check(OpId),
}

impl Signal {
    pub(super) fn from_number(number: usize) -> Self {
        [Self::Wake, Self::Check][number % 2](OpId::new((number / 2) as u32))
    }
}

/// Small numbers, which users take and the driver gives back.
#[derive(Default)]
pub(crate) struct Numbers {
    returned: Queue<Box<Node<u32>>>,
    /// The free numbers, and how many there are in all. The driver never takes this lock.
    takers: Mutex<(Vec<u32>, u32)>,
}

impl Numbers {
    pub(super) fn take(&self) -> u32 {
        let (free, made) = &mut *lock(&self.takers);
        free.extend(take_all(&self.returned));
        free.pop().unwrap_or_else(|| std::mem::replace(made, *made + 1))
    }

    pub(super) fn give_back(&self, number: u32) {
        let _ = self.returned.push(Box::new(Node::new(number)));
    }
}

/// Empties a queue that no other thread is emptying.
pub(super) fn take_all<T: Send>(queue: &Queue<Box<Node<T>>>) -> impl Iterator<Item = T> + use<T> {
    queue.consumer().expect("there is one consumer").drain().map(|node| node.into_inner())
}

impl Shared {
    /// `None` if there is no memory.
    pub(super) fn new(settings: Settings, doorbell: Doorbell) -> Option<Self> {
        let limit = settings.max_in_flight;
        Some(Self {
            inbox: Ring::new(limit as u32).ok()?,
            driver: TryLock::new(Some(Box::new(Driver::new(limit).ok()?))).into(),
            signals: Signals::new(2 * limit).ok()?,
            overflow: Overflow::new(limit)?,
            driving_thread: AtomicUsize::new(0),
            busy: CachePadded::default(),
            requests: Queue::new(),
            new_sources: Queue::new(),
            doorbell,
            watchers: CachePadded::default(),
            events: EventCount::default(),
            lane_numbers: Numbers::default(),
            source_numbers: Numbers::default(),
            settings,
            origin: Origin::current(),
            stop_reason: OnceLock::new(),
            last_report: OnceLock::new(),
        })
    }

    /// Whether the caller is a forked child, which must leave the engine alone.
    #[inline]
    pub(super) fn is_inherited(&self) -> bool {
        self.origin.is_inherited()
    }

    #[inline]
    pub(super) fn wake_if(&self, wake: Wake) {
        if wake == Wake::Needed && !self.is_inherited() {
            self.doorbell.ring();
        }
    }

    pub(super) fn nudge(&self) {
        self.wake_if(self.inbox.nudge());
    }

    pub(super) fn signal(&self, signal: Signal) {
        let number = match signal {
            Signal::Wake(op) => 2 * op.index(),
            Signal::Check(op) => 2 * op.index() + 1,
        };
        self.wake_if(self.signals.send(number, &self.inbox));
    }

    /// Sends a request, which a stopped engine drops.
    pub(super) fn request(&self, request: impl FnOnce(&mut Driver, &Handle) + Send + 'static) {
        let _ = self.requests.push(Box::new(Node::new(Box::new(request))));
        self.nudge();
    }

    /// Wakes the threads that sleep for one of `events`.
    #[inline]
    pub(super) fn notify(&self, events: u8) {
        if self.events.notify(events) {
            self.wake_listeners();
        }
    }

    #[cold]
    fn wake_listeners(&self) {
        let _ = futex::wake(self.events.word(), futex::Flags::PRIVATE, i32::MAX as u32);
        if self.settings.is_inline {
            // One of them may be asleep as the driver.
            self.nudge();
        }
    }

    /// Refuses new ops. With a `reason`, the driver also ends every op, with the first one given.
    pub(super) fn close(&self, reason: Option<OpError>) {
        reason.map(|reason| self.stop_reason.set(reason));
        self.wake_if(self.inbox.close());
        self.notify(ROOM);
    }

    /// Why the caller may not submit.
    #[cold]
    pub(super) fn refusal(&self) -> Refusal {
        if self.is_inherited() {
            return Refusal::Forked;
        }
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

    fn item(&self, _: &mut (), _position: usize, _: Index) -> Result<Descriptor, Infallible> {
        Ok(Descriptor::new())
    }

    fn wait(&self, _attempt: u32) -> Result<(), Infallible> {
        thread::yield_now();
        Ok(())
    }
}
