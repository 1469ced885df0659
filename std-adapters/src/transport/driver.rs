//! The half of an endpoint that lives in the engine: it checks and posts transfers, and collects
//! their completions.

use std::ops::Range;
use std::sync::{Arc, Weak};

use super::address::Contact;
use super::backend::{Action, Backend, Limits, PeerAddress, Posted, Request, Rest};
use super::slots::{SlotId, Slots};
use super::tag::TagLayout;
use super::{Tag, TransportError};
use crate::Rank;
use crate::buffer::Region;
use crate::domain::{Access, Domain, RemoteKey};
use crate::memory::Span;
use crate::progress::{Activity, OpError, Sleep, Source, Token, Wakeups};

/// Peers can keep an endpoint busy for ever, so a closing one stops listening after this many polls.
const MAX_CLOSING_POLLS: usize = 4096;

/// What an endpoint knows about its job. It never changes.
#[derive(Debug)]
pub(super) struct Roster {
    pub(super) name: String,
    pub(super) rank: Rank,
    pub(super) domain: Arc<dyn Domain>,
    pub(super) limits: Limits,
    pub(super) tags: TagLayout,
    /// One for each rank; `None` where it is unreachable.
    pub(super) contacts: Box<[Option<Contact>]>,
}

impl Roster {
    #[inline]
    pub(super) fn contact(&self, rank: Rank) -> Result<&Contact, TransportError> {
        match self.contacts.get(rank.index()) {
            Some(Some(contact)) => Ok(contact),
            Some(None) => Err(TransportError::Unreachable(rank)),
            None => Err(TransportError::NoSuchRank { rank, ranks: self.contacts.len() as u32 }),
        }
    }
}

/// What an op wants done with its buffer.
#[derive(Clone, Copy, Debug)]
pub(super) enum Intent<'a> {
    Send(Tag),
    Receive(Tag),
    Read(&'a RemoteKey),
    Write(&'a RemoteKey),
}

/// How far a transfer has got, after an attempt to post its next piece.
pub(super) enum Attempt {
    /// The device has this many more bytes.
    Pending(SlotId, usize),
    /// This many more bytes are done.
    Complete(usize),
    Again,
}

pub(super) struct Driver {
    /// `None` once closed.
    backend: Option<Box<dyn Backend>>,
    pub(super) slots: Slots,
    roster: Arc<Roster>,
    /// Filled on first use of each rank.
    peers: Box<[Option<PeerAddress>]>,
    /// Dangles once every `Endpoint` handle has gone.
    handles: Weak<()>,
    /// Met while stopping an op, and kept for the engine's next poll.
    fatal: Option<TransportError>,
}

impl Driver {
    pub(super) fn new(
        mut backend: Box<dyn Backend>,
        roster: Arc<Roster>,
        handles: Weak<()>,
    ) -> Self {
        // An error here comes again on first use, where there is an op to fail.
        let enter_early = |contact: &Option<Contact>| {
            let address = &contact.as_ref()?.address;
            backend.is_wanted_early(address).then(|| backend.add_peer(address).ok())?
        };
        let peers = roster.contacts.iter().map(enter_early).collect();
        backend.greet_early_peers();
        Self { backend: Some(backend), slots: Slots::new(), roster, peers, handles, fatal: None }
    }

    pub(super) fn is_closed(&self) -> bool {
        self.backend.is_none()
    }

    /// Checks a transfer of `range`, and posts the piece that starts `done` bytes into it.
    ///
    /// # Safety
    ///
    /// The caller owns `range` of `region`. On `Pending` it leaves those bytes alive and untouched
    /// until it has collected the slot.
    #[inline(always)]
    pub(super) unsafe fn post(
        &mut self,
        intent: Intent<'_>,
        peer: Rank,
        (region, range): (&Region, Range<usize>),
        done: usize,
        token: Token,
    ) -> Result<Attempt, TransportError> {
        let roster = &*self.roster;
        let backend = self.backend.as_deref_mut().ok_or(TransportError::Closed)?;
        let contact = roster.contact(peer)?;
        let descriptor = check_local(region, &*roster.domain, intent)?;
        let mut len = range.len();
        let piece;
        match intent {
            Intent::Send(_) if len > roster.limits.max_message => {
                return Err(TransportError::MessageTooLong {
                    len,
                    limit: roster.limits.max_message,
                });
            }
            Intent::Send(_) | Intent::Receive(_) => len = len.min(roster.limits.max_message),
            Intent::Read(key) | Intent::Write(key) => {
                check_remote(key, contact, peer, intent, len)?;
                len = (len - done).min(roster.limits.max_rma);
                if len == 0 {
                    return Ok(Attempt::Complete(0));
                }
            }
        }
        // A receive enters its source too: some providers deliver only from known addresses.
        let address = match self.peers[peer.index()] {
            Some(address) => address,
            None => *self.peers[peer.index()].insert(backend.add_peer(&contact.address)?),
        };
        let action = match intent {
            Intent::Send(tag) => {
                Action::Send { to: address, tag: roster.tags.pack(roster.rank, tag)? }
            }
            Intent::Receive(tag) => Action::Receive { tag: roster.tags.pack(peer, tag)? },
            Intent::Read(key) => {
                piece = key.slice(done as u64, len as u64)?;
                Action::Read { from: address, remote: &piece }
            }
            Intent::Write(key) => {
                piece = key.slice(done as u64, len as u64)?;
                Action::Write { to: address, remote: &piece }
            }
        };
        let local =
            Span::new(region.address().wrapping_add(range.start + done), len, region.kind());
        let slot = self.slots.claim(token);
        let request =
            Request { action, local, region, descriptor, context: self.slots.context(&slot) };
        // SAFETY: the caller keeps the bytes, and the slot keeps the context, until it is collected.
        let attempt = match unsafe { backend.post(&request) } {
            Ok(Posted::Pending) => return Ok(Attempt::Pending(slot, len)),
            Ok(Posted::Complete) => Ok(Attempt::Complete(len)),
            Ok(Posted::Again) => Ok(Attempt::Again),
            Err(error) => Err(error),
        };
        self.slots.release(slot);
        attempt
    }

    /// Asks the provider to drop a transfer, and looks for the answer at once, so that a cancelled
    /// receive usually has its buffer back in its outcome.
    pub(super) fn cancel(&mut self, slot: &SlotId) {
        if let Some(backend) = &mut self.backend {
            backend.cancel(self.slots.context(slot));
            self.read_completions();
        }
    }

    /// Says whether anything happened.
    #[inline]
    fn read_completions(&mut self) -> bool {
        let (Some(backend), None) = (&mut self.backend, &self.fatal) else { return false };
        // SAFETY: a backend reports only the contexts that `post` gave it, which are `slots`' own.
        let polled = backend.poll(&mut |completion| unsafe { self.slots.complete(completion) });
        polled.unwrap_or_else(|error| {
            self.fatal = Some(error);
            true
        })
    }
}

#[inline]
fn check_local(
    region: &Region,
    domain: &dyn Domain,
    intent: Intent<'_>,
) -> Result<*mut std::ffi::c_void, TransportError> {
    let registration = region.registration(domain).ok_or(TransportError::NotRegistered)?;
    let needed = match intent {
        Intent::Send(_) | Intent::Write(_) => Access::LOCAL_READ,
        Intent::Receive(_) | Intent::Read(_) => Access::LOCAL_WRITE,
    };
    if !region.access().contains(needed) {
        return Err(TransportError::AccessDenied(needed));
    }
    Ok(registration.descriptor())
}

/// Providers report a bad key late, or not at all, so the initiator checks it.
#[inline]
fn check_remote(
    key: &RemoteKey,
    contact: &Contact,
    peer: Rank,
    intent: Intent<'_>,
    len: usize,
) -> Result<(), TransportError> {
    if key.issuer() != contact.domain {
        return Err(TransportError::WrongKey(peer));
    }
    let needed = match intent {
        Intent::Write(_) => Access::REMOTE_WRITE,
        _ => Access::REMOTE_READ,
    };
    if !key.access().contains(needed) {
        return Err(TransportError::AccessDenied(needed));
    }
    key.slice(0, len as u64)?;
    Ok(())
}

impl Source for Driver {
    fn poll(&mut self, wakeups: &mut Wakeups<'_>) -> Activity {
        if self.handles.strong_count() == 0 {
            self.close();
        }
        let progressed = self.read_completions() || !self.slots.completed.is_empty();
        self.slots.completed.drain(..).for_each(|token| wakeups.wake(token));
        match &self.fatal {
            Some(error) => Activity::Fatal(OpError::new(error.clone())),
            None if progressed => Activity::Progressed,
            // An op that cannot find its endpoint has to assume that its buffer is still in use.
            None if self.is_closed() && !self.slots.has_results() => Activity::Finished,
            None => Activity::Idle,
        }
    }

    fn prepare_sleep(&mut self) -> Sleep<'_> {
        if self.fatal.is_some() || !self.slots.completed.is_empty() {
            return Sleep::Busy;
        }
        match self.backend.as_mut().map(|backend| backend.prepare_sleep()) {
            Some(Rest::NotYet) => Sleep::Busy,
            Some(Rest::UntilReadable(descriptor)) => Sleep::Until(descriptor),
            Some(Rest::Briefly) => Sleep::Backoff,
            None => Sleep::Indefinitely,
        }
    }

    fn close(&mut self) {
        let Some(backend) = &mut self.backend else { return };
        // Some providers cannot close over a pending transfer, so first withdraw all that will go.
        self.slots.pending_contexts().for_each(|context| backend.cancel(context));
        for _ in 0..MAX_CLOSING_POLLS {
            if !self.read_completions() {
                break;
            }
        }
        let Some(mut backend) = self.backend.take() else { return };
        let pending = self.slots.pending_contexts().count();
        match backend.close(pending > 0) {
            Ok(()) => self.slots.complete_all(),
            Err(error) => {
                self.slots.wake_pending();
                tracing::error!(%error, pending, "cannot close the endpoint; its buffers are leaked");
            }
        }
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.close();
    }
}
