//! The sender's half of our own rendezvous. The receiver's is in `driver/fetches.rs`.
//!
//! When `ofi_rxm` closes a connection it frees the endpoint, and then handles that connection's last
//! completions. Those of its own rendezvous post a read or an acknowledgement on the freed endpoint.
//! No order of calls avoids that, since one call can take in both a message and the connection's end.
//! Ours is made of short messages and plain reads, whose completions post nothing.
//!
//! A send registers its bytes, sends a [`ReadyToSend`], and ends when that comes back. A dead peer
//! never sends it back, so its sends are [recalled](Rendezvous::recall).

use std::ffi::{c_int, c_void};
use std::ptr::{self, NonNull};

use pinlane_libfabric_sys as sys;

use super::closing::Inbound;
use crate::domain::DomainId;
use crate::domain::libfabric::EndpointObjects;
use crate::transport::TransportError::{self, PeerLost};
use crate::transport::backend::{Completion, PeerAddress, ProviderContext, ReadyToSend, Request};

/// The most sends at once, however long the transmit queue is.
const MOST_SENDS: usize = 1 << 16;

/// How many numbers to try when other endpoints of the domain turn out to hold their keys.
const KEY_ATTEMPTS: usize = 256;

/// The context of one of this file's own posts. It is odd, which no real context is, and points to
/// nothing: rxm only hands it back.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct OwnContext(usize);

impl OwnContext {
    /// That of the receive for acknowledgements. The others are places in [`Rendezvous::sends`].
    const INBOX: Self = Self(MOST_SENDS);

    #[inline]
    pub(super) fn of(context: *mut c_void) -> Option<Self> {
        (context.addr() % 2 == 1).then_some(Self(context.addr() / 2))
    }

    fn as_ptr(self) -> *mut c_void {
        ptr::without_provenance_mut(self.0 * 2 + 1)
    }
}

type Region = NonNull<sys::fid_mr>;

struct PendingSend {
    context: NonNull<ProviderContext>,
    ready: ReadyToSend,
    peer: PeerAddress,
    /// `None` once it is recalled.
    region: Option<Region>,
    /// The provider reports these two in either order. After a recall, the first is about the fence.
    is_sent: bool,
    is_acknowledged: bool,
}

pub(super) struct Rendezvous {
    domain: DomainId,
    /// By number, modulo the length, which is a power of two.
    sends: Box<[Option<PendingSend>]>,
    pending: usize,
    last_number: u32,
    is_inbox_posted: bool,
}

// SAFETY: a region belongs to no thread, and the contexts are only handed back.
unsafe impl Send for Rendezvous {}

impl Rendezvous {
    pub(super) fn new(domain: DomainId, transmit_queue: usize) -> Self {
        let places = transmit_queue.min(MOST_SENDS).next_power_of_two();
        Self {
            domain,
            sends: (0..places).map(|_| None).collect(),
            pending: 0,
            // So that endpoints of one domain seldom want the same key.
            last_number: crate::wire::unique_id() as u32,
            is_inbox_posted: false,
        }
    }

    /// Gives the name and the code of the last call that it made.
    ///
    /// # Safety
    ///
    /// As for [`Backend::post`](crate::transport::backend::Backend::post), and it is the caller's
    /// turn.
    pub(super) unsafe fn send(
        &mut self,
        objects: &EndpointObjects,
        tag: u64,
        request: &Request<'_>,
    ) -> (&'static str, isize) {
        if self.pending == self.sends.len() {
            return ("fi_tsenddata", -(sys::FI_EAGAIN as isize));
        }
        // SAFETY: the caller keeps the bytes until we report the send, by when the region has closed.
        let (ready, region) = match unsafe { self.register(objects, request) } {
            Ok(registered) => registered,
            Err(code) => return ("fi_mr_regattr", code),
        };
        let (peer, place) = (request.peer, self.place_of(ready.number()));
        // SAFETY: the request's peer is in the address vector, and it is our turn.
        let code = unsafe { send_empty(objects, peer, (tag, ready), OwnContext(place)) };
        if code == 0 {
            let (context, is_sent, is_acknowledged) = (request.context, false, false);
            self.sends[place] =
                Some(PendingSend { context, ready, peer, region, is_sent, is_acknowledged });
            self.pending += 1;
        } else {
            // SAFETY: the region is open and ours alone, and it is our turn.
            unsafe { close(region) };
        }
        ("fi_tsenddata", code)
    }

    /// # Safety
    ///
    /// The request's bytes outlive the region, and it is the caller's turn.
    unsafe fn register(
        &mut self,
        objects: &EndpointObjects,
        request: &Request<'_>,
    ) -> Result<(ReadyToSend, Option<Region>), isize> {
        let bytes = request.local.bytes;
        let range = sys::iovec { iov_base: bytes.address().cast(), iov_len: bytes.len() };
        for _ in 0..KEY_ATTEMPTS {
            let ready = ReadyToSend::new(self.free_number(), bytes.len());
            let attr = sys::fi_mr_attr {
                mr_iov: &range,
                iov_count: 1,
                access: sys::FI_REMOTE_READ,
                requested_key: ready.key(self.domain),
                ..Default::default()
            };
            let mut region = ptr::null_mut();
            // SAFETY: the domain is open, the attributes outlive the call, and the caller keeps the
            // bytes.
            match unsafe { sys::fi_mr_regattr(objects.domain.as_ptr(), &attr, 0, &mut region) } {
                0 => return Ok((ready, NonNull::new(region))),
                code if code == -sys::FI_ENOKEY => {}
                code => return Err(code as isize),
            }
        }
        Err(-(sys::FI_EAGAIN as isize))
    }

    /// There must be a free place.
    fn free_number(&mut self) -> u32 {
        loop {
            self.last_number = self.last_number.wrapping_add(1);
            if self.sends[self.place_of(self.last_number)].is_none() {
                return self.last_number;
            }
        }
    }

    fn place_of(&self, number: u32) -> usize {
        number as usize & (self.sends.len() - 1)
    }

    #[inline]
    pub(super) fn wants_inbox(&self) -> bool {
        self.pending > 0 && !self.is_inbox_posted
    }

    /// Posts the receive for the next acknowledgement. If that is refused, it is still wanted.
    pub(super) fn post_inbox(&mut self, objects: &EndpointObjects, inbound: &mut Inbound) {
        let (ep, own) = (objects.ep.as_ptr(), OwnContext::INBOX.as_ptr());
        let (any, tag) = (sys::FI_ADDR_UNSPEC, ReadyToSend::ACKNOWLEDGEMENT_TAG);
        // SAFETY: the endpoint is enabled, and there are no bytes.
        let code = objects.ep.caller().in_turn(|| unsafe {
            sys::fi_trecv(ep, ptr::dangling_mut(), 0, ptr::null_mut(), any, tag, 0, own)
        });
        self.is_inbox_posted = code == 0;
        if self.is_inbox_posted {
            inbound.count_receive();
        }
    }

    /// Takes the result of an own post, with its completion data, and gives the send that it ends.
    pub(super) fn on_completion(
        &mut self,
        objects: &EndpointObjects,
        context: OwnContext,
        result: Result<u64, TransportError>,
    ) -> Option<Completion> {
        let (place, error) = if context == OwnContext::INBOX {
            self.is_inbox_posted = false;
            let ready = ReadyToSend(result.ok()?);
            let place = self.place_of(ready.number());
            self.sends[place].as_mut().filter(|send| send.ready == ready)?.is_acknowledged = true;
            (place, None)
        } else {
            let send = self.sends[context.0].as_mut()?;
            send.is_sent = true;
            (context.0, if send.region.is_some() { result.err() } else { Some(PeerLost) })
        };
        let send = self.sends[place]
            .take_if(|send| send.is_sent && (send.is_acknowledged || error.is_some()))?;
        self.pending -= 1;
        // Closing would not stop a read, but there is none: the receiver acknowledges after its read,
        // a `ReadyToSend` that failed never reached it whole, and a fence ends after any read.
        // SAFETY: the region is open, and was the send's alone.
        objects.ep.caller().in_turn(|| unsafe { close(send.region) });
        let result = error.filter(|_| !send.is_acknowledged).map_or(Ok(0), Err);
        Some(Completion { context: send.context, result, mark: None, tag: 0 })
    }

    /// Ends the sends that `is_lost` picks, whose peer is dead: now through `report`, or later.
    ///
    /// Closing a region stops new reads, but the provider may still be serving one. So an empty
    /// message follows as a fence. A connection is one stream, which ends that message only after the
    /// read, well or badly. If it is refused, rxm has closed the connection, and the read with it:
    /// rxm's queue cannot be full, since the send still has its entry and is not using it.
    pub(super) fn recall(
        &mut self,
        objects: &EndpointObjects,
        is_lost: &dyn Fn(NonNull<ProviderContext>) -> bool,
        report: &mut dyn FnMut(Completion),
    ) {
        // No send has this length, so a successor on the peer's port ignores it.
        let fence = (ReadyToSend::ACKNOWLEDGEMENT_TAG, ReadyToSend(0));
        for place in 0..self.sends.len() {
            let is_due = |send: &&mut PendingSend| {
                send.is_sent && send.region.is_some() && is_lost(send.context)
            };
            let Some(send) = self.sends[place].as_mut().filter(is_due) else { continue };
            // SAFETY: the region is open and the send's alone, a peer stays in the address vector while
            // it has a send, and it is our turn.
            let code = objects.ep.caller().in_turn(|| unsafe {
                close(send.region.take());
                send_empty(objects, send.peer, fence, OwnContext(place))
            });
            match -code as c_int {
                0 => send.is_sent = false,
                sys::FI_EAGAIN | sys::FI_ECONNREFUSED | sys::FI_ENOTCONN => {
                    let ended = self.on_completion(objects, OwnContext(place), Err(PeerLost));
                    ended.into_iter().for_each(&mut *report);
                }
                code => tracing::warn!(code, "a long send to a dead peer keeps its buffer"),
            }
        }
    }

    /// Withdraws the inbox and every key, as the endpoint is about to close.
    pub(super) fn close(self, objects: &EndpointObjects) {
        if objects.ep.caller().is_inherited() {
            return;
        }
        let _turn = objects.ep.caller().turn();
        if self.is_inbox_posted {
            // SAFETY: the endpoint is open, and the receive is pending on it.
            unsafe { sys::fi_cancel(objects.ep.as_ptr(), OwnContext::INBOX.as_ptr()) };
        }
        for send in self.sends.into_iter().flatten() {
            // SAFETY: the region is open and the send's alone, and it is our turn. A read that has
            // begun goes on without it, and the bytes stay until the endpoint has closed.
            unsafe { close(send.region) };
        }
    }
}

/// # Safety
///
/// The peer is in the address vector, and it is the caller's turn.
unsafe fn send_empty(
    objects: &EndpointObjects,
    peer: PeerAddress,
    (tag, ready): (u64, ReadyToSend),
    own: OwnContext,
) -> isize {
    let (ep, own) = (objects.ep.as_ptr(), own.as_ptr());
    // SAFETY: the caller's promise, the endpoint is enabled, and there are no bytes.
    unsafe { sys::fi_tsenddata(ep, ptr::dangling(), 0, ptr::null_mut(), ready.0, peer.0, tag, own) }
}

/// # Safety
///
/// The region is open and is not used again, and it is the caller's turn.
unsafe fn close(region: Option<Region>) {
    // SAFETY: the caller's promise.
    let code = region.map_or(0, |region| unsafe { sys::fi_close(region.as_ptr().cast()) });
    if code != 0 {
        tracing::error!(code, "cannot close the region of a long send");
    }
}
