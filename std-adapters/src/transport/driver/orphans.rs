//! Tells an endpoint of the transfers whose ops were dropped in flight.
//!
//! The engine never does that, but a user's op that holds one of ours may. A destructor cannot reach
//! the endpoint, so it leaves the claim here. Otherwise a dropped receive would block its line.

use pinlane_core::sync::{AtomicU32, Ordering};

use super::slots::{Owner, SlotIndex, State};
use super::{Claim, Driver};
use crate::fork::PerProcess;

static ORPHANS: PerProcess<Vec<Claim>> = PerProcess::new();

/// How many there have ever been. It only says when to look, so every access is Relaxed.
static COUNT: AtomicU32 = AtomicU32::new(0);

/// Tells one driver's claims from another's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct DriverId(u32);

impl DriverId {
    pub(super) fn unique() -> Self {
        static MADE: AtomicU32 = AtomicU32::new(0);
        Self(MADE.fetch_add(1, Ordering::Relaxed))
    }
}

impl Claim {
    /// Gives up a claim whose buffer has been leaked.
    #[cold]
    pub(in crate::transport) fn orphan(self) {
        let mut orphans = ORPHANS.lock();
        orphans.push(self);
        COUNT.fetch_add(1, Ordering::Relaxed);
    }
}

impl Driver {
    #[inline]
    pub(super) fn look_for_orphans(&mut self) {
        let count = COUNT.load(Ordering::Relaxed);
        if count != self.orphans_seen {
            self.orphans_seen = count;
            self.adopt_orphans();
        }
    }

    #[cold]
    fn adopt_orphans(&mut self) {
        let ours: Vec<_> = ORPHANS.lock().extract_if(.., |claim| claim.driver == self.id).collect();
        ours.into_iter().for_each(|claim| self.adopt(claim.slot));
    }

    /// A transmit goes on. A receive is withdrawn, and a message that it has matched is lost with
    /// its buffer.
    pub(super) fn adopt(&mut self, index: SlotIndex) {
        let slot = &mut self.slots[index];
        slot.owner = Owner::DroppedOp;
        match (&slot.state, slot.awaited_tag()) {
            (State::Waiting | State::Posted(_) | State::Stuck(_), None) => {}
            (State::Posted(_) | State::Stuck(_), Some(_)) => {
                self.cancel(index);
                self.serve_line_of(index);
            }
            _ => self.discard(index),
        }
    }
}
