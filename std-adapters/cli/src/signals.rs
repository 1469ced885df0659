//! The signals that ask a job to end, taken as data so that it can clean up first.

use std::fs;

use anyhow::{Context, Result};
use nix::sys::signal::Signal;
use nix::sys::signalfd::{SfdFlags, SignalFd};

pub(crate) struct Signals(SignalFd);

impl Signals {
    /// Blocks the signals, here and in every thread and child started later. No handler can then
    /// run, not even those that some libfabric providers install.
    pub(crate) fn intercept() -> Result<Self> {
        let mut set = Signal::SIGINT | Signal::SIGTERM;
        if !is_ignored(Signal::SIGHUP) {
            set.add(Signal::SIGHUP);
        }
        set.thread_block()
            .and_then(|()| {
                SignalFd::with_flags(&set, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)
            })
            .map(Self)
            .context("cannot watch for signals")
    }

    /// A signal that has arrived since the last call.
    pub(crate) fn take(&self) -> Option<Signal> {
        let arrived = self.0.read_signal().ok()??;
        Signal::try_from(arrived.ssi_signo as i32).ok()
    }
}

/// A blocked signal is queued even when it is ignored, which would defeat `nohup`.
fn is_ignored(signal: Signal) -> bool {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let mask = mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok());
    mask.is_some_and(|mask| mask & (1 << (signal as u32 - 1)) != 0)
}
