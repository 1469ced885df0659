//! Keeps an shm endpoint open while another endpoint of this process may still reach into it.
//!
//! Between processes, each side maps the other's queues for itself. Within one, the provider uses
//! the owner's mapping, which closing unmaps: the survivor's next call would fault. So endpoints
//! that have met hold each other until both have finished.

use std::collections::BTreeMap;
use std::ffi::CStr;
use std::process;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pinlane_libfabric_sys as sys;

use crate::domain::libfabric::{Object, is_shm_name_of};
use crate::transport::TransportError;

type Ep = Arc<Object<sys::fid_ep>>;

struct Resident {
    own: Ep,
    met: BTreeMap<Vec<u8>, Ep>,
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
}

impl Neighbours {
    pub(super) fn join(address: &[u8], own: &Ep) -> Self {
        residents()
            .insert(address.to_vec(), Resident { own: Arc::clone(own), met: BTreeMap::new() });
        Self { address: address.to_vec() }
    }

    /// Call this before `peer` enters the address vector.
    pub(super) fn meet(&self, peer: &[u8]) -> Result<(), TransportError> {
        let mut residents = residents();
        let Resident { own, met } = &residents[&self.address];
        if met.contains_key(peer) {
            return Ok(());
        }
        let ours = Arc::clone(own);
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
