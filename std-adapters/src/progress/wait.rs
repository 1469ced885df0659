//! Taking turns at driving an engine, and waiting for it.

use std::task::Waker;
use std::thread::{self, Thread};
use std::time::Duration;

use pinlane_core::sync::Ordering;
use pinlane_core::ticket::Held;

use super::clock::{Time, Watch};
use super::driver::Driver;
use super::idle::Pacer;
use super::shared::Shared;
use super::{WaitError, attempt};

/// Who waits for a ticket.
pub(super) enum Waiter {
    Thread(Thread),
    Task(Waker),
}

impl Waiter {
    pub(super) fn wake(self) {
        match self {
            Self::Thread(thread) => thread.unpark(),
            Self::Task(waker) => waker.wake(),
        }
    }
}

/// Arranges for this thread to be unparked, or says `false` if it should look again instead.
type Register<'a> = &'a dyn Fn() -> bool;

type Turn<'a> = Held<'a, Option<Box<Driver>>>;

/// A number that is not 0, and that no other living thread has.
#[inline]
fn thread_mark() -> usize {
    thread_local!(static MARK: u8 = const { 0 });
    MARK.with(|mark| std::ptr::from_ref(mark).addr())
}

impl Shared {
    /// Whether the caller is an op, a source or a callback of this engine.
    #[inline]
    pub(super) fn is_driven_by_caller(&self) -> bool {
        self.driving_thread.load(Ordering::Relaxed) == thread_mark()
    }

    /// Runs `work` on the driver, unless the engine has stopped, and stops it if it is time to.
    #[inline]
    fn drive(&self, mut turn: Turn<'_>, work: impl FnOnce(&mut Driver) -> bool) -> bool {
        let mut progressed = false;
        self.driving_thread.store(thread_mark(), Ordering::Relaxed);
        if let Some(driver) = turn.as_deref_mut() {
            // The driver contains the panics of ops, sources and callbacks. This is for the rest,
            // such as a panic in an error's `Drop` or in a tracing subscriber.
            match attempt(|| work(driver)) {
                Ok(did_work) => progressed = did_work,
                Err(panic) => driver.fail(panic),
            }
            if driver.must_stop() {
                Driver::tear_down(turn.take(), self);
                progressed = true;
            }
        }
        self.driving_thread.store(0, Ordering::Relaxed);
        if turn.release() {
            self.hand_over();
        }
        progressed
    }

    /// Serves those who asked for the driver while the caller had it.
    #[cold]
    fn hand_over(&self) {
        self.mailbox().standby.drain(..).for_each(|thread| thread.unpark());
        self.finish_stopping();
    }

    /// Stops an inline engine that has been told to, or leaves that to the thread now driving it.
    pub(super) fn finish_stopping(&self) {
        let is_due = self.stop_reason.get().is_some() && self.inbox.is_closed();
        if self.settings.is_inline
            && is_due
            && self.last_report.get().is_none()
            && let Some(turn) = self.driver.take_or_ask()
        {
            self.drive(turn, Driver::pass);
        }
    }

    /// Makes one pass if the engine is inline and free. Returns whether anything happened.
    #[inline]
    pub(super) fn poll(&self) -> bool {
        self.settings.is_inline && self.pass_if_free()
    }

    fn pass_if_free(&self) -> bool {
        self.driver.try_take().is_some_and(|turn| self.drive(turn, Driver::pass))
    }

    /// The life of the progress thread.
    pub(super) fn run(&self) {
        let turn = self.driver.try_take().expect("only its thread drives an engine that has one");
        self.drive(turn, |driver| {
            let mut pacer = Pacer::new(self.settings.idle, self.settings.max_backoff);
            while !driver.must_stop() {
                if driver.pass() {
                    pacer.restart();
                } else if let Some(nap) = pacer.pause() {
                    driver.sleep(nap, Duration::MAX);
                }
            }
            true
        });
    }

    /// Blocks until `is_ready`, driving the engine if it is inline.
    ///
    /// Without `register` nothing wakes the caller, so it naps. With it, `is_ready` must be ours
    /// and quick, because it is also asked while the caller holds the driver.
    #[inline]
    pub(super) fn wait(
        &self,
        timeout: Duration,
        mut is_ready: impl FnMut() -> bool,
        register: Option<Register<'_>>,
    ) -> Result<(), WaitError> {
        if self.is_driven_by_caller() {
            return Err(WaitError::OnProgressThread);
        }
        let mut pacer = Pacer::new(self.settings.idle, self.settings.max_backoff);
        let (mut watch, mut deadline) = (Watch::default(), None);
        loop {
            let progressed = self.poll();
            if is_ready() {
                return Ok(());
            }
            if let Some(now) = watch.glance()
                && now >= *deadline.get_or_insert_with(|| now.plus(timeout))
            {
                return Err(WaitError::TimedOut);
            }
            if progressed {
                pacer.restart();
            } else if let Some(nap) = pacer.pause() {
                let left = deadline.map_or(timeout, |deadline: Time| deadline.since(Time::now()));
                match register {
                    Some(register) => self.sleep_until_woken(nap, left, &mut is_ready, register),
                    None => self.nap(nap.min(left)),
                }
                watch = Watch::default();
            }
        }
    }

    #[cold]
    fn nap(&self, nap: Duration) {
        match self.settings.is_inline.then(|| self.driver.try_take()).flatten() {
            Some(turn) if turn.is_some() => _ = self.drive(turn, |driver| driver.sleep(nap, nap)),
            Some(stopped) => {
                self.drive(stopped, |_| false);
                thread::sleep(nap);
            }
            None => thread::sleep(nap),
        }
    }

    #[cold]
    fn sleep_until_woken(
        &self,
        nap: Duration,
        left: Duration,
        is_ready: &mut dyn FnMut() -> bool,
        register: Register<'_>,
    ) {
        if self.settings.is_inline
            && self.last_report.get().is_none()
            && let Some(turn) = self.driver.try_take().or_else(|| self.stand_by())
        {
            // Another thread may have driven the op to its end since we last looked.
            self.drive(turn, |driver| is_ready() || driver.sleep(nap, left));
        } else if register() {
            thread::park_timeout(left);
        } else {
            thread::yield_now();
        }
    }

    /// Takes the driver, or else has this thread unparked when its holder lets go.
    fn stand_by(&self) -> Option<Turn<'_>> {
        let me = thread::current();
        let mut mailbox = self.mailbox();
        if mailbox.standby.iter().all(|thread| thread.id() != me.id()) {
            mailbox.standby.push(me);
        }
        drop(mailbox);
        self.driver.take_or_ask()
    }
}
