//! Matches receives from anyone for a provider that can match only whole tags.
//!
//! Each of the user's messages is followed by an *announcement*, which holds its tag. Receives wait
//! here until an announcement matches, and only then go to the provider, with that whole tag. The
//! library's own messages are always received by a whole tag, so they pass straight through.

use std::cell::{Cell, UnsafeCell};
use std::collections::VecDeque;
use std::ptr::{self, NonNull};

use super::TransportError;
use super::backend::{
    Action, Backend, Completion, Liveness, Local, PeerAddress, Posted, ProviderContext, Request,
    Rest, Starter, Transport,
};
use super::tag::{TagLayout, WILDCARD};
use crate::memory::{MemoryKind, Span};

/// No message of an open endpoint has this bit.
const ANNOUNCEMENT: u64 = WILDCARD;

/// How many receives stand posted for announcements.
const INBOXES: usize = 32;

/// Peers can announce for ever, so one poll reads at most this many batches.
const MOST_BATCHES: usize = 64;

struct Inbox {
    context: ProviderContext,
    /// Little-endian. The providers that need this file need no registration.
    tag: UnsafeCell<[u8; 8]>,
}

struct Receive {
    tag: u64,
    ignore: u64,
    local: Local,
    context: NonNull<ProviderContext>,
}

struct Announcing {
    inner: Box<dyn Backend>,
    internal_bit: u64,
    /// Raw, because the provider writes to them. They are freed only once it has closed.
    inboxes: Vec<NonNull<Inbox>>,
    unposted: Vec<NonNull<Inbox>>,
    /// The announcements that the provider has refused. Each holds up its peer's later sends.
    owed: Vec<(PeerAddress, u64)>,
    /// Announcements that have no receive yet, and receives that have none, each oldest first.
    early: VecDeque<u64>,
    unmatched: VecDeque<Receive>,
    /// Those that have their tag, and that the provider has yet to take.
    matched: VecDeque<Receive>,
    ended: Vec<Completion>,
}

// SAFETY: the inboxes are ours, as boxes would be, and the other contexts are only handed on.
unsafe impl Send for Announcing {}

impl Transport {
    /// Gives a transport with 64 tag bits the wildcards that it lacks. Its peers must do the same.
    pub(super) fn with_announcements(mut self, tags: TagLayout) -> Self {
        let blank = |_| {
            let (scratch, capacity) = (UnsafeCell::new([ptr::null_mut(); 8]), Cell::new(0));
            let context = ProviderContext { scratch, slot: u32::MAX, capacity };
            NonNull::from(Box::leak(Box::new(Inbox { context, tag: UnsafeCell::default() })))
        };
        let inboxes: Vec<_> = (0..INBOXES).map(blank).collect();
        self.backend = Box::new(Announcing {
            inner: self.backend,
            internal_bit: tags.internal_bit(),
            unposted: inboxes.clone(),
            inboxes,
            owed: Vec::new(),
            early: VecDeque::new(),
            unmatched: VecDeque::new(),
            matched: VecDeque::new(),
            ended: Vec::new(),
        });
        self.limits.has_wildcards = true;
        self.limits.receive_queue = self.limits.receive_queue.saturating_sub(INBOXES);
        self.network.extend(b" with announcements");
        self
    }
}

fn context_of(inbox: NonNull<Inbox>) -> NonNull<ProviderContext> {
    // SAFETY: it points to an inbox, so this stays in bounds.
    unsafe { inbox.byte_add(std::mem::offset_of!(Inbox, context)).cast() }
}

/// Says whether the announcement is done with.
fn announce(backend: &mut dyn Backend, peer: PeerAddress, tag: u64) -> bool {
    let mut bytes = tag.to_le_bytes();
    let span = Span::new(bytes.as_mut_ptr(), bytes.len(), MemoryKind::Host);
    // SAFETY: the bytes are on our stack for the length of the call.
    !matches!(unsafe { backend.inject(peer, ANNOUNCEMENT, span) }, Ok(Posted::Again))
}

impl Announcing {
    fn send(
        &mut self,
        (peer, tag): (PeerAddress, u64),
        send: impl FnOnce(&mut dyn Backend) -> Result<Posted, TransportError>,
    ) -> Result<Posted, TransportError> {
        self.owed.retain(|&(to, tag)| to != peer || !announce(&mut *self.inner, to, tag));
        if self.owed.iter().any(|&(to, _)| to == peer) {
            return Ok(Posted::Again);
        }
        let posted = send(&mut *self.inner)?;
        let is_to_announce = posted != Posted::Again && tag & self.internal_bit == 0;
        if is_to_announce && !announce(&mut *self.inner, peer, tag) {
            self.owed.push((peer, tag));
        }
        Ok(posted)
    }

    fn post_inboxes(&mut self) -> Result<(), TransportError> {
        while let Some(&inbox) = self.unposted.last() {
            // SAFETY: the inbox is live, and the provider does not have it.
            let start = unsafe { inbox.as_ref() }.tag.get().cast();
            let bytes = Span::new(start, size_of::<u64>(), MemoryKind::Host);
            let request = Request {
                action: Action::Receive { tag: ANNOUNCEMENT, ignore: 0 },
                peer: PeerAddress::NONE,
                local: &Local { bytes, whole: bytes, ..Local::NONE },
                mark: None,
                context: context_of(inbox),
            };
            // SAFETY: the inbox stays until its completion, or until the backend has closed.
            match unsafe { self.inner.post(&request)? } {
                Posted::Again => break,
                _ => self.unposted.pop(),
            };
        }
        Ok(())
    }

    fn post_matched(&mut self) {
        while let Some(&Receive { tag, ref local, context, .. }) = self.matched.front() {
            let (action, peer) = (Action::Receive { tag, ignore: 0 }, PeerAddress::NONE);
            // SAFETY: whoever posted it to us keeps the bytes and the context until we report it.
            match unsafe { self.inner.post(&Request { action, peer, local, mark: None, context }) }
            {
                Ok(Posted::Again) => return,
                Ok(_) => {}
                Err(error) => self.end(context, error),
            }
            self.matched.pop_front();
        }
    }

    fn end(&mut self, context: NonNull<ProviderContext>, error: TransportError) {
        self.ended.push(Completion { context, result: Err(error), mark: None, tag: 0 });
    }

    fn read_batch(&mut self, report: &mut dyn FnMut(Completion)) -> Result<bool, TransportError> {
        self.inner.poll(&mut |completion| {
            let is_it = |inbox: &&NonNull<Inbox>| context_of(**inbox) == completion.context;
            let Some(&inbox) = self.inboxes.iter().find(is_it) else { return report(completion) };
            self.unposted.push(inbox);
            if completion.result != Ok(size_of::<u64>()) {
                return;
            }
            // SAFETY: the inbox is live, and the provider has finished with it.
            let tag = u64::from_le_bytes(unsafe { *inbox.as_ref().tag.get() });
            let place = self.unmatched.iter().position(|it| (it.tag ^ tag) & !it.ignore == 0);
            match place.and_then(|place| self.unmatched.remove(place)) {
                Some(receive) => self.matched.push_back(Receive { tag, ..receive }),
                None => self.early.push_back(tag),
            }
        })
    }
}

// SAFETY: a receive is in one of our queues or with the inner backend, and whichever has it last
// reports it. The inboxes' completions are never passed on.
unsafe impl Backend for Announcing {
    fn is_wanted_early(&self, address: &[u8]) -> bool {
        self.inner.is_wanted_early(address)
    }

    fn greet_early_peers(&mut self) {
        self.inner.greet_early_peers();
    }

    fn add_peer(
        &mut self,
        address: &[u8],
        starter: Starter,
    ) -> Result<PeerAddress, TransportError> {
        self.inner.add_peer(address, starter)
    }

    fn remove_peer(&mut self, peer: PeerAddress, is_dead: bool) {
        // A live one has had our last record, so what it is still owed is a later membership's.
        self.owed.retain(|&(to, _)| to != peer || !is_dead);
        self.inner.remove_peer(peer, is_dead);
    }

    fn outlive_close(&mut self) {
        self.inner.outlive_close();
    }

    unsafe fn post(&mut self, request: &Request<'_>) -> Result<Posted, TransportError> {
        match request.action {
            Action::Receive { tag, ignore } if tag & self.internal_bit == 0 => {
                let receive =
                    Receive { tag, ignore, local: *request.local, context: request.context };
                let place = self.early.iter().position(|sent| (sent ^ tag) & !ignore == 0);
                match place.and_then(|place| self.early.remove(place)) {
                    Some(tag) => self.matched.push_back(Receive { tag, ..receive }),
                    None => self.unmatched.push_back(receive),
                }
                Ok(Posted::Pending)
            }
            Action::Send { tag } => {
                // SAFETY: the same contract.
                self.send((request.peer, tag), |it| unsafe { it.post(request) })
            }
            // SAFETY: the same contract.
            _ => unsafe { self.inner.post(request) },
        }
    }

    unsafe fn inject(
        &mut self,
        peer: PeerAddress,
        tag: u64,
        bytes: Span,
    ) -> Result<Posted, TransportError> {
        // SAFETY: the same contract.
        self.send((peer, tag), |inner| unsafe { inner.inject(peer, tag, bytes) })
    }

    fn poll(&mut self, report: &mut dyn FnMut(Completion)) -> Result<bool, TransportError> {
        self.owed.retain(|&(peer, tag)| !announce(&mut *self.inner, peer, tag));
        let mut progressed = false;
        // To the end, so that a record is not reported long before the messages that preceded it.
        for _ in 0..MOST_BATCHES {
            self.post_matched();
            self.post_inboxes()?;
            if !self.read_batch(report)? {
                break;
            }
            progressed = true;
        }
        progressed |= !self.ended.is_empty();
        self.ended.drain(..).for_each(report);
        Ok(progressed)
    }

    fn cancel(&mut self, context: NonNull<ProviderContext>) {
        let place = self.unmatched.iter().position(|receive| receive.context == context);
        if place.and_then(|place| self.unmatched.remove(place)).is_some() {
            self.end(context, TransportError::Cancelled);
        } else if self.matched.iter().all(|receive| receive.context != context) {
            self.inner.cancel(context);
        }
    }

    fn liveness(&mut self, peer: PeerAddress) -> Liveness {
        self.inner.liveness(peer)
    }

    fn prepare_sleep(&mut self) -> Rest<'_> {
        let has_work = !self.ended.is_empty();
        let is_refused = !self.owed.is_empty() || !self.matched.is_empty();
        match self.inner.prepare_sleep() {
            _ if has_work => Rest::NotYet,
            Rest::UntilReadable(_) if is_refused => Rest::Briefly,
            rest => rest,
        }
    }

    fn close(&mut self, pending: bool) -> Result<(), TransportError> {
        // They need no cancelling: only our own polls write to them.
        self.inner.close(pending)?;
        for inbox in self.inboxes.drain(..) {
            // SAFETY: `with_announcements` leaked this box, and the backend has closed.
            drop(unsafe { Box::from_raw(inbox.as_ptr()) });
        }
        self.unposted.clear();
        Ok(())
    }
}
