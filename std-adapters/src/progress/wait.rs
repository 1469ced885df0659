//! Taking turns at driving an engine, and waiting for it.

use std::hint;
use std::task::Waker;
use std::thread::{self, Thread};
use std::time::Duration;

use pinlane_core::sync::Ordering;
use pinlane_core::ticket::Held;
use rustix::thread::futex;

use super::clock::{LazyClock, Time};
use super::driver::Driver;
use super::idle::Pacer;
use super::shared::{ANSWER, HAND_OVER, Shared};
use super::{Handle, WaitError, attempt};
use crate::this_thread;

/// Who waits for a ticket.
pub(crate) enum Waiter {
    Thread(Thread),
    Task(Waker),
    /// A thread that sleeps on the engine's events, as it also waits for a turn at driving.
    Listener,
}

impl Waiter {
    pub(super) fn wake(self, shared: &Shared) {
        match self {
            Self::Thread(thread) => thread.unpark(),
            Self::Task(waker) => waker.wake(),
            Self::Listener => shared.notify(ANSWER),
        }
    }
}

/// What wakes a thread that has gone to sleep in a wait.
#[derive(Clone, Copy)]
pub(crate) enum WokenBy<'a> {
    /// Nothing, so it naps. Its condition is the user's code, and never runs under the driver.
    Nothing,
    /// These events. It stays awake if the function says that the wait is about to end.
    Events(u8, &'a dyn Fn() -> bool),
    /// The ticket with which the function registers it, unless that says `false`.
    Ticket(&'a dyn Fn(Waiter) -> bool),
}

/// The calling thread's turn at driving an engine.
struct Driving<'a> {
    engine: &'a Handle,
    /// `None` only in the drop.
    driver: Option<Held<'a, Option<Box<Driver>>>>,
}

impl<'a> Driving<'a> {
    #[inline]
    fn new(engine: &'a Handle, driver: Held<'a, Option<Box<Driver>>>) -> Self {
        engine.shared().driving_thread.store(this_thread::id(), Ordering::Relaxed);
        Self { engine, driver: Some(driver) }
    }

    /// Runs `work` on the driver, and stops the engine if it is time to. `None` if it had stopped.
    #[inline]
    fn run(&mut self, work: impl FnOnce(&mut Driver, &Handle) -> bool) -> Option<bool> {
        let slot = &mut **self.driver.as_mut()?;
        let driver = slot.as_deref_mut()?;
        // The driver contains the panics of the user's code where it runs it. This is the net.
        let progressed = attempt(|| work(driver, self.engine)).unwrap_or_else(|panic| {
            driver.fail(panic, self.engine.shared());
            true
        });
        if driver.must_stop {
            slot.take()?.tear_down(self.engine);
        }
        Some(progressed)
    }
}

impl Drop for Driving<'_> {
    #[inline]
    fn drop(&mut self) {
        self.engine.shared().driving_thread.store(0, Ordering::Relaxed);
        if self.driver.take().is_some_and(Held::release) {
            self.engine.shared().notify(HAND_OVER);
            self.engine.finish_stopping();
        }
    }
}

impl Handle {
    /// Whether the caller is an op, a source or a callback of this engine.
    #[inline]
    pub(super) fn is_driven_by_caller(&self) -> bool {
        self.shared().driving_thread.load(Ordering::Relaxed) == this_thread::id()
    }

    /// Refuses a caller that would wait for itself, or for its parent's engine.
    #[inline]
    pub(crate) fn check_may_wait(&self) -> Result<(), WaitError> {
        if self.shared().is_inherited() {
            return Err(WaitError::Forked);
        }
        if self.is_driven_by_caller() { Err(WaitError::OnProgressThread) } else { Ok(()) }
    }

    #[inline]
    fn can_drive(&self) -> bool {
        self.is_inline() && self.shared().last_report.get().is_none()
    }

    #[inline]
    fn try_drive(&self) -> Option<Driving<'_>> {
        let driver = self.can_drive().then(|| self.shared().driver.try_take())??;
        Some(Driving::new(self, driver))
    }

    /// Makes one pass over an inline engine's ops and sources, and says whether anything happened.
    ///
    /// It does nothing if the engine has a thread, or another thread is driving it. It never waits,
    /// and does not allocate while ops succeed.
    #[inline]
    pub fn poll(&self) -> bool {
        let driving = (!self.shared().is_inherited()).then(|| self.try_drive()).flatten();
        driving.is_some_and(|mut driving| driving.run(Driver::pass) == Some(true))
    }

    /// Stops an inline engine that has been told to, or leaves that to the thread now driving it.
    #[cold]
    pub(super) fn finish_stopping(&self) {
        let shared = self.shared();
        let is_due = shared.stop_reason.get().is_some() && shared.inbox.is_closed();
        if let Some(driver) =
            (is_due && self.can_drive()).then(|| shared.driver.take_or_ask()).flatten()
        {
            Driving::new(self, driver).run(Driver::pass);
        }
    }

    /// The life of the progress thread.
    pub(super) fn run(&self) {
        let driver = self.shared().driver.try_take().expect("only its thread drives this engine");
        Driving::new(self, driver).run(|driver, engine| {
            let mut pacer = Pacer::new(&engine.shared().settings);
            while !driver.must_stop {
                if driver.pass(engine) {
                    pacer.restart();
                } else if let Some(nap) = pacer.pause() {
                    driver.sleep(nap, Duration::MAX, engine.shared());
                } else {
                    hint::spin_loop();
                }
            }
            true
        });
    }

    /// Blocks until `is_over`. On an inline engine the caller drives if it can, and keeps the driver
    /// for the whole wait, which serves every other waiter too.
    #[inline]
    pub(super) fn block(
        &self,
        timeout: Duration,
        woken_by: WokenBy<'_>,
        mut is_over: impl FnMut() -> bool,
    ) -> Result<(), WaitError> {
        self.check_may_wait()?;
        let mut pacer = Pacer::new(&self.shared().settings);
        // A short wait never reads the precise clock.
        let mut clock = if timeout.is_zero() { LazyClock::DUE } else { LazyClock::default() };
        let (mut deadline, mut driving) = (None, None);
        let mut left_at = |now: Time| deadline.get_or_insert_with(|| now.plus(timeout)).since(now);
        loop {
            if driving.is_none() {
                driving = self.try_drive();
            }
            let progressed = driving.as_mut().and_then(|driving| driving.run(Driver::pass));
            if progressed.is_none() || matches!(woken_by, WokenBy::Nothing) {
                driving = None;
            }
            if is_over() {
                return Ok(());
            }
            if clock.now(Time::coarse()).is_some_and(|now| left_at(now).is_zero()) {
                return Err(WaitError::TimedOut);
            }
            if progressed == Some(true) {
                pacer.restart();
            } else if let Some(nap) = pacer.pause() {
                clock = LazyClock::DUE;
                driving = self.sleep(driving, woken_by, nap, left_at(Time::now()));
            } else if driving.is_none() {
                // A driver does not pause: no other core wants the memory that it reads.
                hint::spin_loop();
            }
        }
    }

    /// Sleeps for `left` at most, or takes over the driver. Returns the driver if the caller has it.
    #[cold]
    fn sleep<'a>(
        &'a self,
        mut driving: Option<Driving<'a>>,
        woken_by: WokenBy<'_>,
        nap: Duration,
        mut left: Duration,
    ) -> Option<Driving<'a>> {
        let shared = self.shared();
        let events = if let WokenBy::Events(events, _) = woken_by { events } else { ANSWER };
        let key = match woken_by {
            WokenBy::Nothing => {
                (driving, left) = (self.try_drive(), nap.min(left));
                None
            }
            _ if driving.is_none() && self.can_drive() => {
                match shared.driver.take_or_listen(&shared.events, events | HAND_OVER) {
                    Ok(driver) => return Some(Driving::new(self, driver)),
                    Err(key) => Some(key),
                }
            }
            WokenBy::Ticket(_) => None,
            WokenBy::Events(..) => Some(shared.events.listen(events)),
        };
        let may_sleep = match woken_by {
            WokenBy::Events(_, is_nearly_over) => !is_nearly_over(),
            WokenBy::Ticket(register) if driving.is_none() => register(
                key.map_or_else(|| Waiter::Thread(thread::current()), |_| Waiter::Listener),
            ),
            _ => true,
        };
        match (&mut driving, key) {
            _ if !may_sleep => thread::yield_now(),
            (Some(driving), _) => _ = driving.run(|driver, _| driver.sleep(nap, left, shared)),
            (None, Some(key)) => {
                let left = left.try_into().ok();
                _ = futex::wait(shared.events.word(), futex::Flags::PRIVATE, key, left.as_ref());
            }
            (None, None) if matches!(woken_by, WokenBy::Nothing) => thread::sleep(left),
            (None, None) => thread::park_timeout(left),
        }
        driving
    }
}
