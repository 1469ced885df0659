//! Posts transfers on a libfabric endpoint, and reads their completions.

use std::ffi::{c_int, c_void};
use std::os::fd::BorrowedFd;
use std::ptr::NonNull;
use std::sync::Arc;

use pinlane_libfabric_sys as sys;

use super::address;
use super::address_vector::AddressVector;
use super::closing::{self, Inbound};
use super::events::Events;
use super::failure::Failure;
use super::headroom::Headroom;
use super::neighbours::Neighbours;
use super::rendezvous::{OwnContext, Rendezvous};
use super::scatter;
use super::served::Served;
use super::spill::Spill;
use crate::domain::libfabric::{Caller, EndpointObjects, Entry, is_of_this_process};
use crate::domain::{Domain, DomainError};
use crate::memory::{MemoryKind, Span};
use crate::transport::TransportError;
use crate::transport::backend::{
    Action, Backend, Completion, Liveness, Mark, PeerAddress, Posted, ProviderContext, Remote,
    Request, Rest, Starter,
};

/// How many completions one call reads.
const BATCH: usize = 32;

const AGAIN: isize = -(sys::FI_EAGAIN as isize);
const NO_MEMORY: isize = -(sys::FI_ENOMEM as isize);
const INTERRUPTED: isize = -(sys::FI_EINTR as isize);
const ERROR_AVAILABLE: isize = -(sys::FI_EAVAIL as isize);

// Both context modes find their scratch at the start of the context.
static_assertions::const_assert_eq!(std::mem::offset_of!(ProviderContext, scratch), 0);
static_assertions::const_assert!(size_of::<ProviderContext>() >= size_of::<sys::fi_context2>());

/// An endpoint until it is closed.
pub(super) struct LibfabricBackend(Option<Open>);

struct Open {
    peers: AddressVector,
    objects: EndpointObjects,
    /// For providers that cannot truncate.
    spill: Option<Spill>,
    /// Until the first bytes have moved.
    headroom: Option<Headroom>,
    events: Option<Events>,
    rendezvous: Option<Rendezvous>,
    served: Served,
    inbound: Inbound,
    entries: Box<Entries>,
}

/// Kept between polls, and so initialised: providers fill in only the fields that a completion has.
#[derive(Default)]
struct Entries([sys::fi_cq_tagged_entry; BATCH]);

// SAFETY: the pointers in them are used only in the poll that read them.
unsafe impl Send for Entries {}

impl LibfabricBackend {
    pub(super) fn new(
        objects: EndpointObjects,
        entry: Entry<'_>,
        address: &[u8],
        domain: &Arc<dyn Domain>,
    ) -> Result<Self, DomainError> {
        Ok(Self(Some(Open {
            headroom: Headroom::check(entry, domain)?,
            spill: Spill::for_endpoint(entry, domain)?,
            peers: AddressVector::new(&objects, entry, address),
            events: objects.events.clone().map(Events::new),
            rendezvous: entry
                .has_own_rendezvous()
                .then(|| Rendezvous::new(domain.info().id, entry.tx_attr().size)),
            served: Served::default(),
            inbound: Inbound::default(),
            entries: Box::default(),
            objects,
        })))
    }

    #[inline]
    fn neighbours(&mut self) -> Option<&mut Neighbours> {
        self.0.as_mut()?.peers.neighbours.as_mut()
    }

    /// Every call into libfabric starts here, which keeps a forked child out.
    #[inline]
    fn open(&mut self) -> Result<&mut Open, TransportError> {
        let Some(open) = &mut self.0 else { return Err(TransportError::Closed) };
        open.caller().check_process()?;
        Ok(open)
    }
}

// SAFETY: the provider gives each context back once, in a completion or an error entry, and `poll`
// passes on just those, and that of a rendezvous once its region has closed. `close` succeeds with
// transfers pending only if the endpoint really closed, and closing is known to stop them.
unsafe impl Backend for LibfabricBackend {
    fn is_wanted_early(&self, address: &[u8]) -> bool {
        self.0.as_ref().is_some_and(|open| {
            open.objects.behaviour.needs_peers_early || open.is_shm() && is_of_this_process(address)
        })
    }

    fn greet_early_peers(&mut self) {
        if let Some(neighbours) = self.neighbours() {
            neighbours.greet();
        }
    }

    fn add_peer(
        &mut self,
        address: &[u8],
        starter: Starter,
    ) -> Result<PeerAddress, TransportError> {
        self.open()?.peers.add(address, starter).map(PeerAddress)
    }

    fn remove_peer(&mut self, peer: PeerAddress, is_dead: bool) {
        if let Ok(open) = self.open() {
            open.peers.remove(peer.0, is_dead);
        }
    }

    fn become_open(&mut self, network: &mut Vec<u8>) {
        if let Some(open) = &mut self.0 {
            open.peers.become_open();
            if open.is_shm() {
                network.extend(address::process_namespace());
            }
        }
    }

    fn outlive_close(&mut self) {
        if let Ok(open) = self.open() {
            tracing::error!("a peer has yet to answer our handshake, so the endpoint stays open");
            std::mem::forget(Arc::clone(&open.objects.ep));
        }
    }

    unsafe fn post(&mut self, request: &Request<'_>) -> Result<Posted, TransportError> {
        let open = self.open()?;
        let is_receive = matches!(request.action, Action::Receive { .. });
        if !is_receive && open.must_wait_for(request.peer) {
            return Ok(Posted::Again);
        }
        let (call, code) = {
            let _gpu = match request.local.bytes.kind() {
                MemoryKind::Host => None,
                kind => open.caller().enter(kind)?,
            };
            // SAFETY: the same contract, and it is our turn.
            open.caller().in_turn(|| unsafe { open.post(request) })
        };
        match (code, request.action) {
            (0, Action::Read(_)) => open.inbound.count_read(),
            (0, Action::Receive { .. }) => open.inbound.count_receive(),
            (NO_MEMORY, Action::Receive { .. }) if open.objects.behaviour.full_queue_is_enomem => {
                return Ok(Posted::Again);
            }
            _ => {}
        }
        if !is_receive {
            open.note_transmit(code)?;
        }
        open.interpret(call, code, Posted::Pending)
    }

    unsafe fn post_rendezvous(&mut self, request: &Request<'_>) -> Result<Posted, TransportError> {
        let open = self.open()?;
        let (Some(rendezvous), Action::Send { tag }) = (&mut open.rendezvous, request.action)
        else {
            // SAFETY: the same contract.
            return unsafe { self.post(request) };
        };
        let objects = &open.objects;
        // SAFETY: the same contract, and it is our turn.
        let (call, code) =
            objects.ep.caller().in_turn(|| unsafe { rendezvous.send(objects, tag, request) });
        open.interpret(call, code, Posted::Pending)
    }

    fn recall_rendezvous(
        &mut self,
        is_lost: &dyn Fn(NonNull<ProviderContext>) -> bool,
        report: &mut dyn FnMut(Completion),
    ) {
        if let Ok(Open { rendezvous: Some(rendezvous), objects, .. }) = self.open() {
            rendezvous.recall(objects, is_lost, report);
        }
    }

    unsafe fn inject(
        &mut self,
        peer: PeerAddress,
        tag: u64,
        bytes: Span,
    ) -> Result<Posted, TransportError> {
        let open = self.open()?;
        if open.must_wait_for(peer) {
            return Ok(Posted::Again);
        }
        // SAFETY: the endpoint is enabled, the peer is in its address vector, and the caller keeps
        // the bytes for the call, in which the provider copies them.
        let code = open.caller().in_turn(|| unsafe {
            sys::fi_tinject(
                open.objects.ep.as_ptr(),
                bytes.address().cast(),
                bytes.len(),
                peer.0,
                tag,
            )
        });
        open.note_transmit(code)?;
        open.interpret("fi_tinject", code, Posted::Complete)
    }

    fn poll(&mut self, report: &mut dyn FnMut(Completion)) -> Result<bool, TransportError> {
        let open = self.open()?;
        if let Some(events) = &mut open.events {
            events.poll();
        }
        if let Some(rendezvous) = open.rendezvous.as_mut().filter(|it| it.wants_inbox()) {
            rendezvous.post_inbox(&open.objects, &mut open.inbound);
        }
        if let Some(neighbours) = &mut open.peers.neighbours {
            neighbours.admit();
        }
        let room = open.entries.0.as_mut_ptr().cast();
        // SAFETY: the queue is open, and there is room for a batch.
        let count = open
            .caller()
            .in_turn(|| unsafe { sys::fi_cq_read(open.objects.cq.as_ptr(), room, BATCH) });
        let Ok(count) = usize::try_from(count) else {
            return match count {
                AGAIN | INTERRUPTED => Ok(open.served.take_progress()),
                ERROR_AVAILABLE => open.report_failure(report),
                _ => Err(open.caller().error("fi_cq_read", count as c_int).into()),
            };
        };
        for entry in &open.entries.0[..count] {
            if let Some((own, rendezvous)) =
                OwnContext::of(entry.op_context).zip(open.rendezvous.as_mut())
            {
                open.inbound.count_ended(entry.flags);
                let ended = rendezvous.on_completion(&open.objects, own, Ok(entry.data));
                ended.into_iter().for_each(&mut *report);
            } else if let Some(context) = NonNull::new(entry.op_context.cast::<ProviderContext>()) {
                open.inbound.count_ended(entry.flags);
                open.headroom = None;
                // SAFETY: `post` was given this context, which is still pending.
                let capacity = unsafe { context.as_ref() }.capacity.get();
                let result = if entry.len <= capacity {
                    Ok(entry.len)
                } else {
                    open.spill.iter().for_each(Spill::empty);
                    Err(TransportError::Truncated { capacity })
                };
                let mark = mark_of(entry.flags, entry.data);
                report(Completion { context, result, mark, tag: entry.tag });
            }
        }
        Ok(count > 0)
    }

    fn cancel(&mut self, context: NonNull<ProviderContext>) {
        if let Ok(open) = self.open() {
            let _turn = open.caller().turn();
            // Whatever it answers, only a completion ends the transfer.
            // SAFETY: the endpoint is open, and the context is pending on it.
            unsafe { sys::fi_cancel(open.objects.ep.as_ptr(), context.as_ptr().cast()) };
        }
    }

    fn liveness(&mut self, peer: PeerAddress) -> Liveness {
        self.open().map_or(Liveness::Unknown, |open| open.peers.liveness(peer.0))
    }

    fn prepare_sleep(&mut self) -> Rest<'_> {
        let Ok(open) = self.open() else { return Rest::Briefly };
        if open.served.look(&open.objects) {
            return Rest::NotYet;
        }
        if open.rendezvous.as_ref().is_some_and(Rendezvous::wants_inbox) {
            return Rest::NotYet;
        }
        let Some(descriptor) = open.objects.wait_descriptor else { return Rest::Briefly };
        let _turn = open.caller().turn();
        // SAFETY: the queue is open, on this fabric, with a wait object.
        match -unsafe {
            sys::fi_trywait(open.objects.fabric.as_ptr(), &mut open.objects.cq.fid(), 1)
        } {
            // SAFETY: the queue keeps its descriptor open, and closing needs `self` back first.
            0 => Rest::UntilReadable(unsafe { BorrowedFd::borrow_raw(descriptor) }),
            sys::FI_EAGAIN => Rest::NotYet,
            // The descriptor cannot be trusted. If the queue is broken, `poll` will say so.
            _ => Rest::Briefly,
        }
    }

    fn close(&mut self, pending: bool) -> Result<(), TransportError> {
        let Some(Open { mut peers, objects, inbound, spill, rendezvous, .. }) = self.0.take()
        else {
            return Ok(());
        };
        if let Some(rendezvous) = rendezvous {
            rendezvous.close(&objects);
        }
        let closed = closing::close(objects, peers.neighbours.take(), inbound, pending);
        if closed.is_err() {
            // The receives that stay posted name it.
            std::mem::forget(spill);
        }
        Ok(closed?)
    }
}

impl Open {
    #[inline]
    fn caller(&self) -> &Caller {
        self.objects.ep.caller()
    }

    fn is_shm(&self) -> bool {
        self.peers.neighbours.is_some()
    }

    #[inline]
    fn must_wait_for(&mut self, peer: PeerAddress) -> bool {
        self.peers.neighbours.as_mut().is_some_and(|others| others.must_wait_for(peer.0))
    }

    #[inline]
    fn note_transmit(&mut self, code: isize) -> Result<(), DomainError> {
        match self.headroom {
            Some(_) => Headroom::note_transmit(&mut self.headroom, code),
            None => Ok(()),
        }
    }

    /// What a call's code means, where 0 means `success`.
    #[inline]
    fn interpret(
        &self,
        call: &'static str,
        code: isize,
        success: Posted,
    ) -> Result<Posted, TransportError> {
        match code {
            0 => Ok(success),
            AGAIN => Ok(Posted::Again),
            _ => Err(self.explain(Failure::of_post(call, code as c_int))),
        }
    }

    /// Gives the call's name and its code.
    ///
    /// # Safety
    ///
    /// As for [`Backend::post`], and it is the caller's turn.
    #[inline]
    unsafe fn post(&self, request: &Request<'_>) -> (&'static str, isize) {
        let (ep, peer) = (self.objects.ep.as_ptr(), request.peer.0);
        let (bytes, len) =
            (request.local.bytes.address().cast::<c_void>(), request.local.bytes.len());
        let (mut descriptor, context) = (request.local.descriptor, request.context.as_ptr().cast());
        let local = sys::iovec { iov_base: bytes, iov_len: len };
        let on_host = request.local.bytes.kind() == MemoryKind::Host;
        // Only a receive's completion has a length that means anything.
        let is_receive = matches!(request.action, Action::Receive { .. });
        // SAFETY: the context is live, and the provider touches only its scratch.
        unsafe { request.context.as_ref() }.capacity.set(if is_receive { len } else { usize::MAX });

        // SAFETY: the endpoint is enabled and the peer is in its address vector. The caller keeps
        // the bytes registered under this descriptor, and the context in place, until completion.
        // The provider copies the lists of ranges and descriptors before it returns.
        unsafe {
            match request.action {
                Action::Send { tag } => match request.mark.map(Mark::data) {
                    None => {
                        ("fi_tsend", sys::fi_tsend(ep, bytes, len, descriptor, peer, tag, context))
                    }
                    Some(data) => (
                        "fi_tsenddata",
                        sys::fi_tsenddata(ep, bytes, len, descriptor, data, peer, tag, context),
                    ),
                },
                Action::Receive { tag, ignore } => {
                    let any = sys::FI_ADDR_UNSPEC;
                    let code = if let Some(spill) = self.spill.as_ref().filter(|_| on_host) {
                        let (ranges, mut descs, count) = spill.after(local, descriptor);
                        let (ranges, descs) = (ranges.as_ptr(), descs.as_mut_ptr());
                        sys::fi_trecvv(ep, ranges, descs, count, any, tag, ignore, context)
                    } else {
                        sys::fi_trecv(ep, bytes, len, descriptor, any, tag, ignore, context)
                    };
                    ("fi_trecv", code)
                }
                Action::Read(Remote { segments: Some(_), .. })
                | Action::Write(Remote { segments: Some(_), .. }) => scatter::post(ep, request),
                Action::Read(remote) => {
                    let (at, key) = (remote.address, remote.key);
                    ("fi_read", sys::fi_read(ep, bytes, len, descriptor, peer, at, key, context))
                }
                Action::Write(remote) => {
                    let target = sys::fi_rma_iov { addr: remote.address, len, key: remote.key };
                    let message = sys::fi_msg_rma {
                        msg_iov: &local,
                        desc: &mut descriptor,
                        iov_count: 1,
                        addr: peer,
                        rma_iov: &target,
                        rma_iov_count: 1,
                        context,
                        data: 0,
                    };
                    let flags = sys::FI_COMPLETION | sys::FI_DELIVERY_COMPLETE;
                    ("fi_writemsg", sys::fi_writemsg(ep, &message, flags))
                }
            }
        }
    }

    /// Reads the error entry at the head of the queue.
    #[cold]
    fn report_failure(
        &mut self,
        report: &mut dyn FnMut(Completion),
    ) -> Result<bool, TransportError> {
        let mut entry = sys::fi_cq_err_entry::default();
        let count = {
            let _turn = self.caller().turn();
            // SAFETY: the queue is open, and the entry is zeroed, with room for later releases.
            unsafe { sys::fi_cq_readerr(self.objects.cq.as_ptr(), &mut entry, 0) }
        };
        match count {
            1 => {}
            0 | AGAIN => return Ok(false),
            _ => return Err(self.caller().error("fi_cq_readerr", count as c_int).into()),
        }
        let failure @ Failure { call, code, device_code } = Failure::of_completion(&entry);
        tracing::debug!(call, code, provider_code = device_code, "a transfer failed");
        if code == sys::FI_EOVERRUN {
            return Err(self.caller().error("fi_cq_read", code).into());
        }
        if code == sys::FI_ETRUNC {
            self.spill.iter().for_each(Spill::empty);
        }
        let error = self.explain(failure);
        if let Some((own, rendezvous)) =
            OwnContext::of(entry.op_context).zip(self.rendezvous.as_mut())
        {
            self.inbound.count_ended(entry.flags);
            rendezvous.on_completion(&self.objects, own, Err(error)).into_iter().for_each(report);
            return Ok(true);
        }
        // An inject reports with no context, or with the endpoint's, which we left null.
        match NonNull::new(entry.op_context.cast()) {
            Some(context) => {
                self.inbound.count_ended(entry.flags);
                let mark = mark_of(entry.flags, entry.data);
                report(Completion { context, result: Err(error), mark, tag: entry.tag });
            }
            None => tracing::warn!(%error, "a short message was lost after its send completed"),
        }
        Ok(true)
    }

    #[cold]
    fn explain(&self, failure: Failure) -> TransportError {
        failure.into_error(self.caller(), self.objects.behaviour)
    }
}

/// `None` unless the completion that has these flags and data is that of a marked message.
#[inline]
fn mark_of(flags: u64, data: u64) -> Option<Mark> {
    const RECEIVED_DATA: u64 = sys::FI_RECV | sys::FI_REMOTE_CQ_DATA;
    (flags & RECEIVED_DATA == RECEIVED_DATA).then(|| Mark::from_data(data))
}
