//! Enters peers in an endpoint's address vector, and takes them out again.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use pinlane_libfabric_sys as sys;

use super::address::{Form, insert};
use super::liveness::{Whereabouts, is_mappable};
use super::neighbours::Neighbours;
use crate::domain::libfabric::{
    EndpointObjects, Entry, Object, ProviderBehaviour, is_of_this_process,
};
use crate::transport::TransportError;
use crate::transport::backend::{Liveness, Starter};

/// How many unused entries are kept for peers that may be alive. The oldest goes first.
const MOST_UNUSED: usize = 4096;

pub(super) struct AddressVector {
    av: Arc<Object<sys::fid_av>>,
    form: Form,
    behaviour: &'static ProviderBehaviour,
    /// Whether peers come and go.
    is_open: bool,
    by_address: BTreeMap<Arc<[u8]>, sys::fi_addr_t>,
    peers: BTreeMap<sys::fi_addr_t, Peer>,
    /// Those that have no users, oldest first.
    unused: VecDeque<sys::fi_addr_t>,
    /// For shm only.
    pub(super) neighbours: Option<Neighbours>,
}

struct Peer {
    address: Arc<[u8]>,
    users: usize,
    whereabouts: Option<Whereabouts>,
}

impl AddressVector {
    /// `address` is the endpoint's own.
    pub(super) fn new(objects: &EndpointObjects, entry: Entry<'_>, address: &[u8]) -> Self {
        Self {
            av: Arc::clone(&objects.av),
            form: Form::like(address, entry),
            behaviour: objects.behaviour,
            is_open: false,
            by_address: BTreeMap::new(),
            peers: BTreeMap::new(),
            unused: VecDeque::new(),
            neighbours: entry.is_shm().then(|| Neighbours::join(address, objects)),
        }
    }

    pub(super) fn become_open(&mut self) {
        self.is_open = true;
    }

    pub(super) fn add(
        &mut self,
        address: &[u8],
        starter: Starter,
    ) -> Result<sys::fi_addr_t, TransportError> {
        if let Some(&entry) = self.by_address.get(address) {
            self.unused.retain(|&other| other != entry);
            self.peers.entry(entry).and_modify(|peer| peer.users += 1);
            return Ok(entry);
        }
        self.remove_the_dead();
        let entry = self.enter(address, starter)?;
        let whereabouts = Whereabouts::of(address, self.behaviour.sign_of_life, self.is_open);
        let address = Arc::<[u8]>::from(address);
        self.by_address.insert(Arc::clone(&address), entry);
        self.peers.insert(entry, Peer { address, users: 1, whereabouts });
        Ok(entry)
    }

    fn enter(
        &mut self,
        address: &[u8],
        starter: Starter,
    ) -> Result<sys::fi_addr_t, TransportError> {
        let refused = || {
            let provider = self.av.caller().name();
            TransportError::Bootstrap(format!("a peer's address means nothing to {provider}"))
        };
        let padded = self.form.check(address).ok_or_else(refused)?;
        match &mut self.neighbours {
            Some(neighbours) if self.is_open && neighbours.is_another(address) => {
                neighbours.introduce(address)
            }
            Some(neighbours) if is_of_this_process(address) => {
                neighbours.meet(address)?;
                let entry = neighbours.insert(&padded, None)?;
                neighbours.entered(address, entry);
                Ok(entry)
            }
            // shm would take it, and then fail to remove what it has never mapped.
            Some(_) if self.is_open && !is_mappable(address) => Err(TransportError::PeerLost),
            Some(neighbours) => neighbours.insert(&padded, self.is_open.then_some(starter)),
            None => Ok(insert(&self.av, &padded)?),
        }
    }

    /// Undoes one [`add`](Self::add).
    pub(super) fn remove(&mut self, entry: sys::fi_addr_t, is_dead: bool) {
        let Some(peer) = self.peers.get_mut(&entry) else { return };
        peer.users -= 1;
        if peer.users > 0 {
            return;
        }
        // An shm peer that has said its last may still have its queues mapped to ours.
        if !self.behaviour.remembers_peers || is_dead && self.neighbours.is_none() {
            return self.take_out(entry);
        }
        self.unused.push_back(entry);
        if self.unused.len() > MOST_UNUSED {
            self.unused.pop_front().into_iter().for_each(|oldest| self.take_out(oldest));
        }
        self.remove_the_dead();
    }

    fn remove_the_dead(&mut self) {
        for entry in std::mem::take(&mut self.unused) {
            match self.liveness(entry) {
                Liveness::Dead => self.take_out(entry),
                _ => self.unused.push_back(entry),
            }
        }
    }

    fn take_out(&mut self, mut entry: sys::fi_addr_t) {
        let Some(peer) = self.peers.remove(&entry) else { return };
        self.by_address.remove(&peer.address);
        // SAFETY: the address vector is open, and no transfer that names the entry is pending.
        let removed = self
            .av
            .caller()
            .call("fi_av_remove", || unsafe { sys::fi_av_remove(self.av.as_ptr(), &mut entry, 1) });
        match (removed, &self.neighbours) {
            (Ok(_), Some(neighbours)) => neighbours.forget(&peer.address),
            (Ok(_), None) => {}
            (Err(error), _) => tracing::warn!(%error, "a peer stays in the address vector"),
        }
    }

    pub(super) fn liveness(&mut self, entry: sys::fi_addr_t) -> Liveness {
        let Some(peer) = self.peers.get_mut(&entry) else { return Liveness::Unknown };
        // Its file stays for as long as we hold it open.
        if self.is_open && self.neighbours.as_ref().is_some_and(|it| it.has_closed(&peer.address)) {
            return Liveness::Dead;
        }
        peer.whereabouts.as_mut().map_or(Liveness::Unknown, Whereabouts::look)
    }
}
