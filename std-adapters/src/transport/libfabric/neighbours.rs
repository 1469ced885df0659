//! Keeps an shm endpoint open while another endpoint of this process may still reach into it.
//!
//! Between processes, each side maps the other's queues for itself. Within one, the provider uses
//! the owner's mapping, which closing unmaps: the survivor's next call would fault. So endpoints
//! that have met hold each other until both have finished.
//!
//! Also within one process, the shm of 2.6 learns where a peer's queues are only by answering that
//! peer's handshake, and faults on a long message that comes sooner. Having answered, it starts no
//! handshake of its own. So an endpoint starts all of its handshakes before anyone polls it, and
//! neither of a pair transmits until both have been answered. An open endpoint cannot wait for the
//! other to add it, so it asks the other to do all that in its next poll.
//!
//! That shm also deadlocks if one thread enters an address while another polls the endpoint. So only an
//! endpoint's own thread enters one, and with the table locked, as it is whenever a neighbour polls.

use std::collections::BTreeMap;
use std::ptr;
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use pinlane_core::sync::{AtomicBool, Ordering};
use pinlane_libfabric_sys as sys;

use super::address::{Form, Padded, insert};
use crate::domain::libfabric::{EndpointObjects, Object, Setup, is_of_this_process};
use crate::fork::Origin;
use crate::lock::lock;
use crate::transport::TransportError;
use crate::transport::backend::Starter;

type Ep = Arc<Object<sys::fid_ep>>;

/// Set once both handshakes of a pair have been answered.
type Answered = Arc<OnceLock<()>>;

/// No job has enough ranks to make this tag.
const UNUSED_TAG: u64 = u64::MAX;

/// shm deals out 256 places to peers in turn, and does not clear one that it uses again. A handshake
/// from the peer does, but our own is never sent, and the provider faults. This leaves a margin for
/// the peers that have a place and that we have yet to hear of.
const FRESH_PLACES: usize = 240;

struct Resident {
    own: Ep,
    cq: Arc<Object<sys::fid_cq>>,
    av: Arc<Object<sys::fid_av>>,
    met: BTreeMap<Vec<u8>, Ep>,
    /// Where the open endpoints that it has met are in its address vector.
    entries: BTreeMap<Vec<u8>, sys::fi_addr_t>,
    /// How many peers it has ever had, if it is an open endpoint.
    peers: usize,
    /// Those that it has greeted, and that have yet to greet it.
    awaited: BTreeMap<Vec<u8>, Answered>,
    /// Whether an open endpoint awaits it. It only says when to lock the table, so it is Relaxed.
    is_awaited: Arc<AtomicBool>,
}

impl Resident {
    fn check_fresh_place(&self) -> Result<(), TransportError> {
        let request = || {
            format!(
                "adding a peer, or being added from this process, once an endpoint has had \
                 {FRESH_PLACES} peers; have the other process add this endpoint instead"
            )
        };
        match self.peers {
            ..FRESH_PLACES => Ok(()),
            _ => Err(self.own.caller().unsupported(request()).into()),
        }
    }

    /// The first post only sends the handshake, and answers `FI_EAGAIN`.
    fn start_handshake(&self, entry: sys::fi_addr_t) {
        // SAFETY: the endpoint is enabled, the peer is in its address vector, and there are no bytes.
        let _ = self.own.caller().call("fi_tinject", || unsafe {
            sys::fi_tinject(self.own.as_ptr(), ptr::dangling(), 0, entry, UNUSED_TAG) as _
        });
    }

    fn stop_awaiting(&mut self, peer: &[u8]) {
        if let Some(answered) = self.awaited.remove(peer) {
            answered.get_or_init(|| ());
        }
    }

    fn answer_handshakes(&self) {
        // SAFETY: the queue is open, and a count of 0 only makes progress.
        let _ = self.cq.caller().call("fi_cq_read", || unsafe {
            sys::fi_cq_read(self.cq.as_ptr(), ptr::null_mut(), 0) as _
        });
    }
}

type Residents = BTreeMap<Vec<u8>, Resident>;

/// The shm endpoints of this process that are still in use, by address.
///
/// Lock it only during a [`Setup`], which is what keeps a forked child from a lock that nobody will
/// release. The child's copy also has its parent's endpoints, which it never looks up.
fn residents() -> MutexGuard<'static, Residents> {
    static RESIDENTS: Mutex<Residents> = Mutex::new(BTreeMap::new());
    lock(&RESIDENTS)
}

/// One endpoint's place among them. Dropping it lets go of those that it met.
#[derive(Debug)]
pub(super) struct Neighbours {
    address: Vec<u8>,
    origin: Origin,
    /// Those that are in the address vector, and have yet to be greeted.
    ungreeted: Vec<(Vec<u8>, sys::fi_addr_t)>,
    unanswered: Vec<(sys::fi_addr_t, Answered)>,
    is_awaited: Arc<AtomicBool>,
}

impl Neighbours {
    /// Call this during a [`Setup`].
    pub(super) fn join(address: &[u8], objects: &EndpointObjects) -> Self {
        let (own, cq) = (Arc::clone(&objects.ep), Arc::clone(&objects.cq));
        let (met, entries, awaited) = Default::default();
        let (av, is_awaited) = (Arc::clone(&objects.av), Arc::default());
        let resident = Resident { own, cq, av, met, entries, peers: 0, awaited, is_awaited };
        let is_awaited = Arc::clone(&resident.is_awaited);
        residents().insert(address.to_vec(), resident);
        let (address, origin) = (address.to_vec(), Origin::current());
        Self { address, origin, ungreeted: Vec::new(), unanswered: Vec::new(), is_awaited }
    }

    /// Notes that a neighbour is `entry` in the address vector.
    pub(super) fn entered(&mut self, peer: &[u8], entry: sys::fi_addr_t) {
        self.ungreeted.push((peer.to_vec(), entry));
    }

    /// Starts the handshake with every neighbour that has been entered.
    pub(super) fn greet(&mut self) {
        let (false, Ok(_setup)) = (self.origin.is_inherited(), Setup::begin()) else { return };
        let (mut residents, peers) = (residents(), std::mem::take(&mut self.ungreeted));
        peers.iter().for_each(|&(_, entry)| residents[&self.address].start_handshake(entry));
        for (peer, entry) in peers {
            if peer != self.address {
                self.answer_or_await(&mut residents, &peer, entry);
            }
        }
    }

    /// The second of a pair to get here answers for both.
    fn answer_or_await(&mut self, residents: &mut Residents, peer: &[u8], entry: sys::fi_addr_t) {
        match residents.get_mut(peer).and_then(|other| other.awaited.remove(&self.address)) {
            Some(answered) => {
                residents[&self.address].answer_handshakes();
                residents[peer].answer_handshakes();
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

    /// Whether `peer` is an endpoint of this process, other than this one.
    pub(super) fn is_another(&self, peer: &[u8]) -> bool {
        is_of_this_process(peer) && peer != self.address
    }

    pub(super) fn has_closed(&self, peer: &[u8]) -> bool {
        self.is_another(peer) && Setup::begin().is_ok_and(|_setup| !residents().contains_key(peer))
    }

    /// Gives our entry for an open endpoint of this process, which is asked to enter us in turn.
    pub(super) fn introduce(&mut self, peer: &[u8]) -> Result<sys::fi_addr_t, TransportError> {
        let _setup = Setup::begin()?;
        let mut residents = residents();
        if let Some(&entry) = residents[&self.address].entries.get(peer) {
            return Ok(entry);
        }
        residents.get(peer).ok_or(TransportError::PeerLost)?.check_fresh_place()?;
        residents[&self.address].check_fresh_place()?;
        self.enter_neighbour(&mut residents, peer)
    }

    /// Enters the open endpoints that have entered this one. Call it before each poll.
    #[inline]
    pub(super) fn admit(&mut self) {
        if self.is_awaited.load(Ordering::Relaxed) {
            self.admit_all();
        }
    }

    #[cold]
    fn admit_all(&mut self) {
        let Ok(_setup) = Setup::begin() else { return };
        let mut residents = residents();
        self.is_awaited.store(false, Ordering::Relaxed);
        let waiting = residents.iter().filter(|(_, it)| it.awaited.contains_key(&self.address));
        for peer in waiting.map(|(peer, _)| peer.clone()).collect::<Vec<_>>() {
            if let Err(error) = self.enter_neighbour(&mut residents, &peer) {
                tracing::warn!(%error, "cannot answer an endpoint of this process");
            }
        }
    }

    /// The second of a pair of open endpoints to get here shakes hands for both.
    fn enter_neighbour(
        &mut self,
        residents: &mut Residents,
        peer: &[u8],
    ) -> Result<sys::fi_addr_t, TransportError> {
        let padded = Form::Text.check(peer).ok_or(TransportError::PeerLost)?;
        let Resident { own: held, entries, is_awaited, .. } = &residents[peer];
        let (held, is_awaited) = (Arc::clone(held), Arc::clone(is_awaited));
        let theirs = entries.get(&self.address).copied();
        let us = residents.get_mut(&self.address).expect("we leave only when dropped");
        let ours = insert(&us.av, &padded)?;
        us.peers += 1;
        us.met.insert(peer.into(), held);
        us.entries.insert(peer.into(), ours);
        let Some(theirs) = theirs else {
            self.unanswered.push((ours, Arc::clone(us.awaited.entry(peer.into()).or_default())));
            is_awaited.store(true, Ordering::Relaxed);
            return Ok(ours);
        };
        // The other may be polled at any moment, so its handshake goes first: nobody else answers it.
        residents[peer].start_handshake(theirs);
        residents[&self.address].start_handshake(ours);
        residents[&self.address].answer_handshakes();
        residents[peer].answer_handshakes();
        residents.get_mut(peer).into_iter().for_each(|other| other.stop_awaiting(&self.address));
        Ok(ours)
    }

    /// Enters any other peer. An open endpoint says which of the two has added the other.
    pub(super) fn insert(
        &self,
        peer: &Padded,
        starter: Option<Starter>,
    ) -> Result<sys::fi_addr_t, TransportError> {
        let _setup = Setup::begin()?;
        let mut residents = residents();
        let us = residents.get_mut(&self.address).expect("we leave only when dropped");
        if starter == Some(Starter::Us) {
            us.check_fresh_place()?;
        }
        us.peers += usize::from(starter.is_some());
        Ok(insert(&us.av, peer)?)
    }

    /// Lets go of a peer that has left the address vector.
    pub(super) fn forget(&self, peer: &[u8]) {
        let Ok(_setup) = Setup::begin() else { return };
        // Bound to a name, so that the endpoint closes after the table is unlocked.
        let _held = residents().get_mut(&self.address).and_then(|us| {
            us.entries.remove(peer);
            us.stop_awaiting(peer);
            us.met.remove(peer)
        });
    }

    /// Call this before `peer` enters the address vector.
    pub(super) fn meet(&self, peer: &[u8]) -> Result<(), TransportError> {
        if !is_of_this_process(peer) {
            return Ok(());
        }
        let _setup = Setup::begin()?;
        let mut residents = residents();
        let ours = Arc::clone(&residents[&self.address].own);
        let other = residents.get_mut(peer).ok_or(TransportError::PeerLost)?;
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
        let (false, Ok(_setup)) = (self.origin.is_inherited(), Setup::begin()) else { return };
        // Bound to a name, so that endpoints close after the table is unlocked.
        let _resident = residents().remove(&self.address);
    }
}
