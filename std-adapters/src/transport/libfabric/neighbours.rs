//! Keeps an shm endpoint open while another endpoint of this process may still reach into it.
//!
//! Between processes, each side maps the other's queues for itself. Within one, the provider uses
//! the owner's mapping, which closing unmaps: the survivor's next call would fault. So endpoints
//! that have met hold each other until both have finished.
//!
//! Also within one process, the shm of 2.6 learns where a peer's queues are only by answering that
//! peer's handshake, and faults on a long message that comes sooner. Having answered, it starts no
//! handshake of its own. So an endpoint starts all of its handshakes before anyone polls it, and
//! neither of a pair transmits until both have been answered.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::{process, ptr};

use pinlane_libfabric_sys as sys;

use crate::domain::libfabric::{EndpointObjects, Object, is_shm_name_of};
use crate::transport::TransportError;

type Ep = Arc<Object<sys::fid_ep>>;

/// Set once both handshakes of a pair have been answered.
type Answered = Arc<OnceLock<()>>;

/// No job has enough ranks to make this tag.
const UNUSED_TAG: u64 = u64::MAX;

struct Resident {
    own: Ep,
    cq: Arc<Object<sys::fid_cq>>,
    met: BTreeMap<Vec<u8>, Ep>,
    /// Those that it has greeted, and that have yet to greet it.
    awaited: BTreeMap<Vec<u8>, Answered>,
}

/// The shm endpoints of this process that are still in use, by address.
fn residents() -> MutexGuard<'static, BTreeMap<Vec<u8>, Resident>> {
    static RESIDENTS: Mutex<BTreeMap<Vec<u8>, Resident>> = Mutex::new(BTreeMap::new());
    RESIDENTS.lock().unwrap_or_else(PoisonError::into_inner)
}

/// One endpoint's place among them. Dropping it lets go of those that it met.
#[derive(Debug)]
pub(super) struct Neighbours {
    address: Vec<u8>,
    /// Those that are in the address vector, and have yet to be greeted.
    ungreeted: Vec<(Vec<u8>, sys::fi_addr_t)>,
    unanswered: Vec<(sys::fi_addr_t, Answered)>,
}

impl Neighbours {
    pub(super) fn join(address: &[u8], objects: &EndpointObjects) -> Self {
        let (own, cq) = (Arc::clone(&objects.ep), Arc::clone(&objects.cq));
        let resident = Resident { own, cq, met: BTreeMap::new(), awaited: BTreeMap::new() };
        residents().insert(address.to_vec(), resident);
        Self { address: address.to_vec(), ungreeted: Vec::new(), unanswered: Vec::new() }
    }

    /// Notes that a neighbour is `entry` in the address vector.
    pub(super) fn entered(&mut self, peer: &[u8], entry: sys::fi_addr_t) {
        self.ungreeted.push((peer.to_vec(), entry));
    }

    /// Starts the handshake with every neighbour that has been entered.
    pub(super) fn greet(&mut self) {
        let (mut residents, peers) = (residents(), std::mem::take(&mut self.ungreeted));
        let own = &residents[&self.address].own;
        for &(_, entry) in &peers {
            // The first post only sends the handshake, and answers `FI_EAGAIN`.
            // SAFETY: the endpoint is enabled, the peer is in its address vector, and there are no
            // bytes.
            let _ = own.caller().call("fi_tinject", || unsafe {
                sys::fi_tinject(own.as_ptr(), ptr::dangling(), 0, entry, UNUSED_TAG) as _
            });
        }
        for (peer, entry) in peers {
            if peer != self.address {
                self.answer_or_await(&mut residents, &peer, entry);
            }
        }
    }

    /// The second of a pair to get here answers for both.
    fn answer_or_await(
        &mut self,
        residents: &mut BTreeMap<Vec<u8>, Resident>,
        peer: &[u8],
        entry: sys::fi_addr_t,
    ) {
        match residents.get_mut(peer).and_then(|other| other.awaited.remove(&self.address)) {
            Some(answered) => {
                for cq in [&residents[&self.address].cq, &residents[peer].cq] {
                    // SAFETY: the queue is open, and a count of 0 only makes progress.
                    let _ = cq.caller().call("fi_cq_read", || unsafe {
                        sys::fi_cq_read(cq.as_ptr(), ptr::null_mut(), 0) as _
                    });
                }
                answered.get_or_init(|| ());
            }
            None => {
                let answered = Answered::default();
                self.unanswered.push((entry, Arc::clone(&answered)));
                let us = residents.get_mut(&self.address).expect("we leave only when dropped");
                us.awaited.insert(peer.to_vec(), answered);
            }
        }
    }

    /// Whether transmitting to this entry of the address vector has to wait.
    #[inline]
    pub(super) fn must_wait_for(&mut self, peer: sys::fi_addr_t) -> bool {
        if !self.ungreeted.is_empty() {
            self.greet();
        }
        self.unanswered.retain(|(_, answered)| answered.get().is_none());
        self.unanswered.iter().any(|(entry, _)| *entry == peer)
    }

    /// Call this before `peer` enters the address vector.
    pub(super) fn meet(&self, peer: &[u8]) -> Result<(), TransportError> {
        let mut residents = residents();
        let ours = Arc::clone(&residents[&self.address].own);
        let Some(other) = residents.get_mut(peer) else {
            return if is_of_this_process(peer) { Err(TransportError::PeerLost) } else { Ok(()) };
        };
        // The first message makes the receiver look into the sender, so this goes both ways.
        other.met.insert(self.address.clone(), ours);
        let theirs = Arc::clone(&other.own);
        residents
            .entry(self.address.clone())
            .and_modify(|us| _ = us.met.insert(peer.into(), theirs));
        Ok(())
    }
}

impl Drop for Neighbours {
    fn drop(&mut self) {
        // Bound to a name, so that endpoints close after the table is unlocked.
        let _resident = residents().remove(&self.address);
    }
}

pub(super) fn is_of_this_process(address: &[u8]) -> bool {
    let text = CStr::from_bytes_until_nul(address).ok().and_then(|text| text.to_str().ok());
    text.and_then(|text| text.rsplit('/').next())
        .is_some_and(|name| is_shm_name_of(process::id(), name))
}
