//! Failures on request.

use std::fmt;
use std::sync::Arc;

use pinlane_core::sync::{AtomicU32, Ordering};

use super::packet::Mailbox;

#[derive(Clone, Copy)]
pub(super) enum Fault {
    Pause,
    Fatal,
    Transfer,
    Refusal,
    Corruption,
    Registration,
    Deregistration,
}

/// Makes one [`Port`](super::Port) misbehave, from any thread and at any time. Each count replaces
/// the one before it. Every call is lock-free and allocates nothing.
///
/// ```
/// use pinlane::buffer::{Pool, TakeError};
/// use pinlane::transport::embedded::Network;
///
/// let port = Network::new().open()?;
/// let pool = Pool::builder(4096).domain(port.domain().clone()).build()?;
/// port.faults().fail_registrations(1);
/// assert!(matches!(pool.take(), Err(TakeError::Registration { .. })));
/// assert!(pool.take().is_ok());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Faults {
    /// How many more times each [`Fault`] strikes.
    counts: Arc<[AtomicU32; Fault::Deregistration as usize + 1]>,
    mailbox: Arc<Mailbox>,
}

impl Faults {
    pub(super) fn new(mailbox: Arc<Mailbox>) -> Self {
        Self { counts: Arc::default(), mailbox }
    }

    /// Stops the port as `SIGSTOP` stops a process: it posts, completes and answers nothing.
    pub fn pause(&self) {
        self.set(Fault::Pause, 1);
    }

    /// Undoes [`pause`](Self::pause).
    pub fn resume(&self) {
        self.set(Fault::Pause, 0);
    }

    /// Ends the port as if its process had died. Transfers to it fail with
    /// [`PeerLost`](crate::transport::TransportError::PeerLost), and after that so do receives
    /// from it, which until then just wait.
    pub fn kill(&self) {
        self.mailbox.close();
    }

    /// Fails the port's next poll, which stops its engine.
    pub fn fail_fatally(&self) {
        self.set(Fault::Fatal, 1);
    }

    /// Completes the next `count` transfers that this port posts with an error, moving no data.
    pub fn fail_transfers(&self, count: u32) {
        self.set(Fault::Transfer, count);
    }

    /// Answers the next `count` posts with "try again", as a provider with full queues does.
    pub fn refuse_posts(&self, count: u32) {
        self.set(Fault::Refusal, count);
    }

    /// Flips a bit in each of the next `count` sends, writes and reads of this port that carry data.
    pub fn corrupt_transfers(&self, count: u32) {
        self.set(Fault::Corruption, count);
    }

    /// Fails the next `count` registrations with the port's domain.
    pub fn fail_registrations(&self, count: u32) {
        self.set(Fault::Registration, count);
    }

    /// Fails the next `count` deregistrations from the port's domain.
    pub fn fail_deregistrations(&self, count: u32) {
        self.set(Fault::Deregistration, count);
    }

    fn set(&self, fault: Fault, count: u32) {
        self.counts[fault as usize].store(count, Ordering::Relaxed);
        self.mailbox.nudge();
    }

    pub(super) fn is_armed(&self, fault: Fault) -> bool {
        self.counts[fault as usize].load(Ordering::Relaxed) > 0
    }

    /// Uses up one strike, if there is one.
    pub(super) fn strikes(&self, fault: Fault) -> bool {
        let count = &self.counts[fault as usize];
        let mut left = count.load(Ordering::Relaxed);
        while left > 0 {
            match count.compare_exchange(left, left - 1, Ordering::Relaxed, Ordering::Relaxed) {
                Ok(_) => return true,
                Err(current) => left = current,
            }
        }
        false
    }
}

impl fmt::Debug for Faults {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Faults").finish_non_exhaustive()
    }
}
