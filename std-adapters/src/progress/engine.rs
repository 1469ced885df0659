//! The owner of an engine.

use std::ops::Deref;
use std::thread::JoinHandle;
use std::time::Duration;

use super::{BuildError, EngineBuilder, Handle, Report};

/// Owns an engine, and stops it when dropped. All else is done through its [`Handle`].
///
/// Dropping it [aborts](Handle::abort), and waits for the [grace period](EngineBuilder::grace) at
/// most. A thread that is still blocked then is detached: it owns all that it touches, and finishes
/// the abort if it ever returns. Dropped by one of its own ops or callbacks, it never waits.
///
/// The [module](super) has an example.
#[derive(Debug)]
pub struct Engine {
    pub(super) handle: Handle,
    pub(super) thread: Option<JoinHandle<()>>,
    pub(super) has_waited: bool,
}

impl Engine {
    /// A builder, with the defaults of [`spawn`](Self::spawn).
    pub fn builder() -> EngineBuilder {
        EngineBuilder::default()
    }

    /// An engine on a thread of its own, which sleeps when idle. Blocking; allocates.
    ///
    /// # Errors
    /// If the system has no thread, descriptor or memory to give.
    pub fn spawn() -> Result<Self, BuildError> {
        Self::builder().build()
    }

    /// An engine with no thread: see [`EngineBuilder::inline`]. Blocking; allocates.
    ///
    /// # Errors
    /// If the system has no descriptor or memory to give.
    pub fn inline() -> Result<Self, BuildError> {
        Self::builder().inline().build()
    }

    /// The engine's handle, to clone for other threads.
    #[inline]
    pub fn handle(&self) -> &Handle {
        &self.handle
    }

    /// Refuses new ops, lets those in flight run for up to `timeout`, and then stops as a drop does.
    ///
    /// Blocks for at most `timeout` and the grace period.
    ///
    /// # Errors
    /// Lists the ops that had to be aborted, and says if any was leaked or the engine is blocked.
    pub fn shutdown(mut self, timeout: Duration) -> Result<(), Report> {
        self.handle.shared().close(None);
        self.handle.wait_until_empty(timeout);
        let report = self.stop();
        let is_clean = report.stuck.is_empty() && report.blocked_in.is_none() && report.leaked == 0;
        if is_clean && !report.forked { Ok(()) } else { Err(report) }
    }

    fn stop(&mut self) -> Report {
        self.has_waited = true;
        if self.handle.shared().is_inherited() {
            // The thread does not exist here, and the ops and sources must never be dropped.
            std::mem::forget((self.thread.take(), self.handle.clone()));
            return self.handle.blocked();
        }
        self.handle.abort();
        let shared = self.handle.shared();
        // Whether it timed out or was refused, the report is missing.
        let _ = self.handle.wait_for_answer(shared.settings.grace, &shared.last_report);
        let Some(report) = shared.last_report.get() else {
            let report = self.handle.blocked();
            if !self.handle.is_driven_by_caller() {
                tracing::warn!(engine = %shared.settings.name, %report, "detached a blocked engine");
            }
            return report;
        };
        if let Some(thread) = self.thread.take()
            && thread.thread().id() != std::thread::current().id()
        {
            // The thread contains every panic, and has nothing left to do but return.
            let _ = thread.join();
            crate::deferred::run();
        }
        report.clone()
    }
}

impl Deref for Engine {
    type Target = Handle;

    #[inline]
    fn deref(&self) -> &Handle {
        &self.handle
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        if !self.has_waited {
            self.stop();
        }
    }
}
