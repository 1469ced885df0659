//! Taking turns at driving an engine, and waiting for it.

use std::hint;
use std::task::Waker;
use std::thread::{self, Thread};
use std::time::Duration;

use pinlane_core::sync::Ordering;
use pinlane_core::ticket::{Completion, Held};

use super::clock::{Time, Watch};
use super::driver::Driver;
use super::idle::Pacer;
use super::shared::Shared;
use super::{WaitError, attempt};

/// How many pauses a waiter makes before it looks again. Each look takes the op's cache line,
/// and those of the ops after it, from the thread that is about to resolve them.
#[derive(Clone, Copy)]
pub(super) enum HeadStart {
    /// About as long as an op's trip to the progress thread and back.
    Brief = 16,
    /// For a caller with many ops in flight: long enough for dozens of them to resolve.
    Long = 48,
}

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

/// One wait's idle policy and deadline. A short wait never reads the precise clock.
struct Vigil {
    pacer: Pacer,
    watch: Watch,
    timeout: Duration,
    deadline: Option<Time>,
}

enum Next {
    Look,
    /// Sleep for `left` if something will wake the sleeper, and for `nap` if not.
    Sleep {
        nap: Duration,
        left: Duration,
    },
    GiveUp,
}

impl Vigil {
    #[inline]
    fn new(shared: &Shared, timeout: Duration) -> Self {
        let pacer = Pacer::new(shared.settings.idle, shared.settings.max_backoff);
        let watch = if timeout.is_zero() { Watch::DUE } else { Watch::default() };
        Self { pacer, watch, timeout, deadline: None }
    }

    #[inline]
    fn left_at(&mut self, now: Time) -> Duration {
        self.deadline.get_or_insert_with(|| now.plus(self.timeout)).since(now)
    }

    /// What to do after a look that did not end the wait.
    #[inline]
    fn next(&mut self, progressed: bool) -> Next {
        if self.watch.glance().is_some_and(|now| self.left_at(now).is_zero()) {
            return Next::GiveUp;
        }
        if progressed {
            self.pacer.restart();
        } else if let Some(nap) = self.pacer.pause() {
            self.watch = Watch::DUE;
            let left = self.left_at(Time::now());
            return Next::Sleep { nap: nap.min(left), left };
        }
        Next::Look
    }
}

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

    #[inline]
    pub(super) fn check_may_wait(&self) -> Result<(), WaitError> {
        if self.is_inherited() {
            return Err(WaitError::Forked);
        }
        if self.is_driven_by_caller() { Err(WaitError::OnProgressThread) } else { Ok(()) }
    }

    /// Runs `work` on the driver, unless the engine has stopped, and stops it if it is time to.
    #[inline]
    fn drive(&self, mut turn: Turn<'_>, work: impl FnOnce(&mut Driver) -> bool) -> bool {
        let mut progressed = false;
        self.driving_thread.store(thread_mark(), Ordering::Relaxed);
        if let Some(driver) = turn.as_deref_mut() {
            // The driver contains the panics of the user's code where it runs it. This is the net.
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
        self.settings.is_inline && !self.is_inherited() && self.pass_if_free()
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
                } else {
                    hint::spin_loop();
                }
            }
            true
        });
    }

    /// Blocks until `condition` holds. Nothing wakes the caller when it does, so it naps.
    ///
    /// The condition is the user's code, so it never runs while the caller holds the driver.
    pub(super) fn wait_until(
        &self,
        timeout: Duration,
        mut condition: impl FnMut() -> bool,
    ) -> Result<(), WaitError> {
        self.check_may_wait()?;
        let mut vigil = Vigil::new(self, timeout);
        loop {
            let progressed = self.poll();
            if condition() {
                return Ok(());
            }
            match vigil.next(progressed) {
                Next::Look => hint::spin_loop(),
                Next::Sleep { nap, .. } => self.nap(nap),
                Next::GiveUp => return Err(WaitError::TimedOut),
            }
        }
    }

    #[cold]
    fn nap(&self, nap: Duration) {
        match self.can_drive().then(|| self.driver.try_take()).flatten() {
            Some(turn) => _ = self.drive(turn, |driver| driver.sleep(nap, nap)),
            None => thread::sleep(nap),
        }
    }

    #[inline]
    fn can_drive(&self) -> bool {
        self.settings.is_inline && self.last_report.get().is_none()
    }

    /// Blocks until an op is resolved. On an inline engine the caller drives if it can, and keeps
    /// the driver for the whole wait, which serves every other waiter too.
    pub(super) fn wait_for(
        &self,
        completion: &Completion,
        timeout: Duration,
        head_start: HeadStart,
        register: Register<'_>,
    ) -> Result<(), WaitError> {
        self.check_may_wait()?;
        if !self.settings.is_inline {
            (0..head_start as u32).for_each(|_| hint::spin_loop());
        }
        let (mut vigil, mut turn, mut has_given_up) = (Vigil::new(self, timeout), None, false);
        while !completion.is_resolved() {
            if has_given_up {
                return Err(WaitError::TimedOut);
            }
            if self.can_drive() {
                turn = self.driver.try_take();
            }
            if turn.is_none() {
                match vigil.next(false) {
                    Next::Look => hint::spin_loop(),
                    Next::Sleep { left, .. } => turn = self.sleep_or_take_over(left, register),
                    Next::GiveUp => has_given_up = true,
                }
            }
            if let Some(turn) = turn.take() {
                self.drive(turn, |driver| {
                    has_given_up = !drive_until(driver, completion, &mut vigil);
                    true
                });
            }
        }
        Ok(())
    }

    #[cold]
    fn sleep_or_take_over(&self, left: Duration, register: Register<'_>) -> Option<Turn<'_>> {
        if let turn @ Some(_) = self.can_drive().then(|| self.stand_by()).flatten() {
            return turn;
        }
        if register() {
            thread::park_timeout(left)
        } else {
            thread::yield_now()
        }
        None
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

/// Returns `false` if the wait timed out. It does not pause between passes, which would only delay
/// the completion: no other core wants the memory that they read.
#[inline]
fn drive_until(driver: &mut Driver, completion: &Completion, vigil: &mut Vigil) -> bool {
    loop {
        let progressed = driver.pass();
        if completion.is_resolved() || driver.must_stop() {
            return true;
        }
        match vigil.next(progressed) {
            Next::Look => {}
            Next::Sleep { nap, left } => _ = driver.sleep(nap, left),
            Next::GiveUp => return false,
        }
    }
}
