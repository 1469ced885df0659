//! Configuring and starting an engine.

use std::sync::mpsc;
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use pinlane_core::pool::{Config, Pool};
use rustix::thread::{CpuSet, sched_setaffinity};

use super::clock::Time;
use super::shared::Shared;
use super::sleep::Doorbell;
use super::{BuildError, Engine, Handle, Idle};
use crate::signal_mask::BlockedSignals;

/// The most that [`EngineBuilder::max_in_flight`] may be.
pub const MAX_IN_FLIGHT: usize = 1 << 24;

/// How many descriptors an engine starts with, and adds at a time.
pub(super) const GROWTH_STEP: usize = 256;

/// Configures an [`Engine`].
///
/// ```
/// use pinlane::progress::{Engine, Idle};
///
/// let engine = Engine::builder().name("rx").idle(Idle::Yield).max_in_flight(64).build()?;
/// # Ok::<(), pinlane::progress::BuildError>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct EngineBuilder {
    settings: Settings,
    cpus: Vec<usize>,
}

#[derive(Clone, Debug)]
pub(crate) struct Settings {
    pub(super) name: String,
    pub(super) is_inline: bool,
    pub(super) idle: Idle,
    pub(super) max_backoff: Duration,
    pub(super) max_in_flight: usize,
    pub(super) grace: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            name: "pinlane".into(),
            is_inline: false,
            idle: Idle::default(),
            max_backoff: Duration::from_millis(4),
            max_in_flight: 4096,
            grace: Duration::from_secs(5),
        }
    }
}

impl EngineBuilder {
    /// Starts no thread. The engine moves only while some thread polls it or waits for it, and
    /// that thread runs the ops and callbacks. Several threads may do so; they take turns.
    pub fn inline(mut self) -> Self {
        self.settings.is_inline = true;
        self
    }

    /// Names the thread, of which Linux keeps 15 bytes, and the engine's `tracing` events.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.settings.name = name.into();
        self
    }

    /// Pins the thread to this CPU. Call it again to allow more.
    pub fn cpu(mut self, cpu: usize) -> Self {
        self.cpus.push(cpu);
        self
    }

    /// What the thread, and any thread that waits, does while nothing happens.
    pub fn idle(mut self, idle: Idle) -> Self {
        self.settings.idle = idle;
        self
    }

    /// The longest sleep while something must be polled: an idle op, or a source with no
    /// descriptor. The default is 4 ms, which is reached after 32 ms with no progress.
    pub fn max_backoff(mut self, cap: Duration) -> Self {
        self.settings.max_backoff = cap;
        self
    }

    /// How many ops may be in flight: 4,096 by default, and from 1 to [`MAX_IN_FLIGHT`].
    ///
    /// An op counts from when it is submitted or staged until its outcome has been taken or
    /// dropped, and for as long as it is retained. The engine takes about 170 bytes for each op
    /// allowed, and 128 for each of the most that were ever in flight, or 448 if some of those were
    /// larger than 24 bytes.
    pub fn max_in_flight(mut self, ops: usize) -> Self {
        self.settings.max_in_flight = ops;
        self
    }

    /// How long a drop, shutdown or drain waits for an engine that is blocked. The default is 5 s.
    pub fn grace(mut self, grace: Duration) -> Self {
        self.settings.grace = grace;
        self
    }

    /// Builds the engine, and starts its thread unless it is inline. Blocks, and allocates.
    ///
    /// # Errors
    /// Names the setting that is out of range, or what the system refused.
    pub fn build(self) -> Result<Engine, BuildError> {
        self.check()?;
        let limit = self.settings.max_in_flight;
        let doorbell = Doorbell::new()
            .map_err(|cause| BuildError::System { attempt: "create an eventfd".into(), cause })?;
        let step = GROWTH_STEP.min(limit);
        let shared = Shared::new(self.settings, doorbell).ok_or(BuildError::OutOfMemory(limit))?;
        let descriptors = Pool::new(shared, Config::new(step, Some(limit)))
            .map_err(|error| invalid("max_in_flight", error.to_string()))?;
        descriptors.grow(step).map_err(|_| BuildError::OutOfMemory(step))?;

        // The clock's anchor is allocated on first use, which must not be in a warm submit.
        Time::of(Instant::now());

        let handle = Handle { descriptors };
        let thread = (!handle.is_inline()).then(|| spawn(&handle, self.cpus)).transpose()?;
        Ok(Engine { handle, thread, has_waited: false })
    }

    fn check(&self) -> Result<(), BuildError> {
        let Settings { name, is_inline, max_backoff, max_in_flight, .. } = &self.settings;
        if !(1..=MAX_IN_FLIGHT).contains(max_in_flight) {
            let problem = format!("is {max_in_flight}, but must be from 1 to {MAX_IN_FLIGHT}");
            return Err(invalid("max_in_flight", problem));
        }
        if max_backoff.is_zero() {
            return Err(invalid("max_backoff", "is zero; to never sleep, choose `Idle::Yield`"));
        }
        if name.contains('\0') {
            return Err(invalid("name", "contains a zero byte"));
        }
        if *is_inline && !self.cpus.is_empty() {
            return Err(invalid("cpu", "is set, but an inline engine has no thread to pin"));
        }
        match self.cpus.iter().find(|&&cpu| cpu >= CpuSet::MAX_CPU) {
            Some(cpu) => {
                Err(invalid("cpu", format!("is {cpu}, but must be below {}", CpuSet::MAX_CPU)))
            }
            None => Ok(()),
        }
    }
}

fn invalid(field: &'static str, problem: impl Into<String>) -> BuildError {
    BuildError::Invalid { field, problem: problem.into() }
}

/// Starts the progress thread, and waits to hear that it is where it was asked to be.
fn spawn(engine: &Handle, cpus: Vec<usize>) -> Result<JoinHandle<()>, BuildError> {
    // The main thread's handle is allocated on first use, which must not be in a warm wait.
    drop(thread::current());
    let (engine, (report, pinned)) = (engine.clone(), mpsc::channel());
    let attempt = format!("pin the progress thread to CPUs {cpus:?}");
    // A thread inherits its spawner's mask, so no signal can reach it before it has one.
    let mask = BlockedSignals::new();
    let thread =
        thread::Builder::new().name(engine.shared().settings.name.clone()).spawn(move || {
            let mut set = CpuSet::new();
            cpus.iter().for_each(|&cpu| set.set(cpu));
            let result = if cpus.is_empty() { Ok(()) } else { sched_setaffinity(None, &set) };
            if report.send(result).is_ok() && result.is_ok() {
                crate::deferred::become_progress_thread();
                engine.run();
            }
        });
    drop(mask);
    let thread = thread.map_err(|cause| BuildError::System {
        attempt: "start the progress thread".into(),
        cause,
    })?;
    if let Ok(Err(errno)) = pinned.recv() {
        let _ = thread.join();
        return Err(BuildError::System { attempt, cause: errno.into() });
    }
    Ok(thread)
}
