//! The embedded device: it cuts transfers into packets, and matches and serves those of its peers.

mod inbound;
mod transfer;

use std::collections::VecDeque;
use std::ptr::NonNull;
use std::sync::Arc;

use self::transfer::{Job, Pattern, Transfer};
use super::Faults;
use super::bytes::Bytes;
use super::domain::EmbeddedDomain;
use super::faults::Fault;
use super::packet::{Body, Contents, Mailbox, PAYLOAD, Packet, TransferId, answer};
use super::ports::Ports;
use crate::transport::TransportError;
use crate::transport::backend::{
    Action, Backend, Completion, Liveness, PeerAddress, Posted, ProviderContext, Request, Rest,
    Starter,
};
use crate::transport::segments::Segment;

/// The packets that one transfer has out at a time.
const WINDOW: usize = 8;
/// Packets made with the port. More are made when more are out at once, and kept.
const FIRST_PACKETS: usize = 32;
/// The transfers that fit before the lists grow.
const FIRST_TRANSFERS: usize = 256;

pub(super) struct Nic {
    ports: Arc<Ports>,
    number: u64,
    mailbox: Arc<Mailbox>,
    domain: Arc<EmbeddedDomain>,
    faults: Faults,
    /// `None` for a port that had gone when it was added, and in the places that are `vacant`.
    peers: Vec<Option<Arc<Mailbox>>>,
    vacant: Vec<usize>,
    /// By the slot of their context.
    transfers: Vec<Option<Transfer>>,
    serial: u64,
    /// Receives that have not matched, and messages that have not, each oldest first.
    receives: VecDeque<(Pattern, TransferId)>,
    early: VecDeque<(u64, Packet)>,
    spare: Vec<Packet>,
    completions: Vec<Completion>,
    may_have_slept: bool,
}

// SAFETY: the contexts are only handed back, and the bytes of a transfer are this device's alone.
unsafe impl Send for Nic {}

impl Nic {
    pub(super) fn new(
        (ports, number): (Arc<Ports>, u64),
        mailbox: Arc<Mailbox>,
        domain: Arc<EmbeddedDomain>,
        faults: Faults,
    ) -> Self {
        let mut spare = Vec::with_capacity(FIRST_TRANSFERS);
        spare.resize_with(FIRST_PACKETS, || Contents::packet(&mailbox));
        Self {
            ports,
            number,
            mailbox,
            domain,
            faults,
            peers: Vec::new(),
            vacant: Vec::new(),
            transfers: Vec::with_capacity(FIRST_TRANSFERS),
            serial: 0,
            receives: VecDeque::with_capacity(FIRST_TRANSFERS),
            early: VecDeque::with_capacity(FIRST_TRANSFERS),
            spare,
            completions: Vec::with_capacity(FIRST_TRANSFERS),
            may_have_slept: false,
        }
    }

    fn packet(&mut self) -> Packet {
        self.spare.pop().unwrap_or_else(|| Contents::packet(&self.mailbox))
    }

    /// Takes a transfer out of the table, to be given to `settle` or `complete`.
    fn lift(&mut self, id: TransferId) -> Option<Transfer> {
        self.transfers.get_mut(id.slot)?.take_if(|transfer| transfer.id == id)
    }

    fn store(&mut self, transfer: Transfer) {
        let slot = transfer.id.slot;
        if slot >= self.transfers.len() {
            self.transfers.resize_with(slot + 1, || None);
        }
        self.transfers[slot] = Some(transfer);
    }

    fn complete(&mut self, transfer: Transfer, result: Result<usize, TransportError>) {
        let tag = if let Job::Gather { tag, .. } = transfer.job { tag } else { 0 };
        self.completions.push(Completion { context: transfer.context, result, mark: None, tag });
    }

    /// Hands the packet back if the peer has closed.
    fn deliver(&self, peer: usize, packet: Packet) -> Result<(), Packet> {
        match &self.peers[peer] {
            Some(mailbox) => mailbox.deliver(packet),
            None => Err(packet),
        }
    }

    /// Ends a transfer at once. Its packets are copies, and their answers will find it gone.
    fn abandon(&mut self, transfer: Transfer, error: TransportError) {
        if let Job::Stream { receive } = transfer.job {
            let mut packet = self.packet();
            packet.get_mut().body = Body::Abandon { receive };
            // A peer that has closed too needs no notice.
            let _ = self.deliver(transfer.peer, packet);
        }
        self.complete(transfer, Err(error));
    }

    /// Sends what the window allows of an outgoing transfer, and completes it if nothing is out.
    fn settle(&mut self, mut transfer: Transfer) {
        while transfer.error.is_none()
            && transfer.packets_out < WINDOW
            && let Some((run, offset)) = transfer.next_run()
        {
            let offset = offset as u64;
            let body = match transfer.job {
                Job::Stream { receive } => Body::Piece { receive },
                Job::Write { key, base } => Body::Write { key, address: base + offset },
                Job::Read { key, base } => Body::Read { key, address: base + offset },
                Job::Announce | Job::Receive(_) | Job::Gather { .. } => break,
            };
            self.transmit(&mut transfer, body, run);
        }
        match transfer.packets_out {
            0 => {
                let result = transfer.error.take().map_or(Ok(0), Err);
                self.complete(transfer, result);
            }
            _ => self.store(transfer),
        }
    }

    /// Sends one packet, for the start of `run` unless it is an offer.
    fn transmit(&mut self, transfer: &mut Transfer, body: Body, run: Segment) {
        let mut packet = self.packet();
        let contents = packet.get_mut();
        (contents.transfer, contents.offset) = (transfer.id, run.offset);
        contents.len = match body {
            Body::Offer { .. } => 0,
            _ => PAYLOAD.min(run.len),
        };
        if !matches!(body, Body::Read { .. }) {
            transfer.bytes.read(contents.offset, contents.bytes());
            transfer.maybe_corrupt(contents.bytes());
        }
        transfer.handled += contents.len;
        contents.body = body;
        match self.deliver(transfer.peer, packet) {
            Ok(()) => transfer.packets_out += 1,
            Err(packet) => {
                self.spare.push(packet);
                transfer.error = Some(TransportError::PeerLost);
            }
        }
    }

    /// Closes the mailbox, tells the peers that wait for us, and ends every transfer.
    fn shut_down(&mut self) {
        self.mailbox.close();
        let early = std::mem::take(&mut self.early).into_iter().map(|(_, packet)| packet);
        for mut packet in early.chain(self.mailbox.collect()) {
            match packet.get_mut().body {
                Body::Accepted { receive, ref by } => {
                    let by = Arc::clone(by);
                    packet.get_mut().body = Body::Abandon { receive };
                    drop(by.deliver(packet));
                }
                Body::Kept { .. } | Body::Abandon { .. } | Body::Answer(_) => {}
                _ => drop(answer(packet, Body::Answer(Err(TransportError::PeerLost)))),
            }
        }
        self.receives.clear();
        for transfer in std::mem::take(&mut self.transfers).into_iter().flatten() {
            self.abandon(transfer, TransportError::Closed);
        }
    }
}

// SAFETY: a `Transfer` is the only way to a context and its bytes, and `complete` consumes it.
unsafe impl Backend for Nic {
    fn add_peer(&mut self, address: &[u8], _: Starter) -> Result<PeerAddress, TransportError> {
        let place = self.vacant.pop().unwrap_or_else(|| {
            self.peers.push(None);
            self.peers.len() - 1
        });
        // A port that has gone is no error here, so that a receive still finds its early message.
        self.peers[place] = self.ports.find(address);
        Ok(PeerAddress(place as u64))
    }

    fn abandon_transfers(&mut self, peer: PeerAddress) {
        for slot in 0..self.transfers.len() {
            let is_to_end = |transfer: &mut Transfer| {
                transfer.peer as u64 == peer.0 && !matches!(transfer.job, Job::Receive(_))
            };
            if let Some(transfer) = self.transfers[slot].take_if(is_to_end) {
                self.abandon(transfer, TransportError::PeerLost);
            }
        }
    }

    fn remove_peer(&mut self, peer: PeerAddress, _is_dead: bool) {
        self.peers[peer.0 as usize] = None;
        self.vacant.push(peer.0 as usize);
    }

    unsafe fn post(&mut self, request: &Request<'_>) -> Result<Posted, TransportError> {
        if self.mailbox.is_closed() {
            return Err(TransportError::Closed);
        }
        if self.faults.is_armed(Fault::Pause) || self.faults.strikes(Fault::Refusal) {
            return Ok(Posted::Again);
        }
        let job = match request.action {
            Action::Send { .. } => Job::Announce,
            Action::Receive { tag, ignore } => Job::Receive(Pattern { tag, ignore }),
            Action::Read(remote) => Job::Read { key: remote.key, base: remote.address },
            Action::Write(remote) => Job::Write { key: remote.key, base: remote.address },
        };
        // SAFETY: the caller keeps the context alive, and the bytes for us, until we complete.
        let (slot, bytes) = unsafe { ((*request.context.as_ptr()).slot, Bytes::posted(request)) };
        self.serial += 1;
        let len = bytes.len();
        let carries_data = len > 0 && !matches!(job, Job::Receive(_));
        let mut transfer = Transfer {
            id: TransferId { slot: slot as usize, serial: self.serial },
            context: request.context,
            job,
            peer: request.peer.0 as usize,
            bytes,
            // SAFETY: the request is being posted.
            segments: unsafe { request.segments() }.cloned(),
            handled: 0,
            packets_out: 0,
            corrupt: carries_data && self.faults.strikes(Fault::Corruption),
            error: None,
        };
        if self.faults.strikes(Fault::Transfer) {
            self.complete(transfer, Err(TransportError::Injected));
        } else if let Job::Receive(wanted) = job {
            let place = self.early.iter().position(|&(sent, _)| wanted.matches(sent));
            if let Some((tag, packet)) = place.and_then(|place| self.early.remove(place)) {
                self.matched(transfer, tag, packet);
            } else {
                self.receives.push_back((wanted, transfer.id));
                self.store(transfer);
            }
        } else {
            if let Action::Send { tag } = request.action {
                let first =
                    if len <= PAYLOAD { Body::Message { tag } } else { Body::Offer { tag, len } };
                self.transmit(&mut transfer, first, Segment { offset: 0, len });
            }
            self.settle(transfer);
        }
        Ok(Posted::Pending)
    }

    fn poll(&mut self, report: &mut dyn FnMut(Completion)) -> Result<bool, TransportError> {
        if std::mem::take(&mut self.may_have_slept) {
            self.mailbox.silence();
        }
        if self.faults.is_armed(Fault::Fatal) {
            return Err(TransportError::Injected);
        }
        let mut progressed = false;
        if self.mailbox.is_closed() {
            self.shut_down();
        } else if self.faults.is_armed(Fault::Pause) {
            return Ok(false);
        } else {
            for packet in self.mailbox.collect() {
                self.handle(packet);
                progressed = true;
            }
        }
        progressed |= !self.completions.is_empty();
        self.completions.drain(..).for_each(report);
        Ok(progressed)
    }

    fn cancel(&mut self, context: NonNull<ProviderContext>) {
        let is_it = |(_, id): &(Pattern, TransferId)| {
            self.transfers[id.slot].as_ref().is_some_and(|receive| receive.context == context)
        };
        let id = self.receives.iter().position(is_it).and_then(|place| self.receives.remove(place));
        if let Some(receive) = id.and_then(|(_, id)| self.lift(id)) {
            self.complete(receive, Err(TransportError::Cancelled));
        }
    }

    fn liveness(&mut self, peer: PeerAddress) -> Liveness {
        let is_open = self.peers[peer.0 as usize].as_ref().is_some_and(|port| !port.is_closed());
        if is_open { Liveness::Alive } else { Liveness::Dead }
    }

    fn prepare_sleep(&mut self) -> Rest<'_> {
        if self.faults.is_armed(Fault::Pause) || self.mailbox.is_closed() {
            return Rest::Briefly;
        }
        if !self.completions.is_empty() {
            return Rest::NotYet;
        }
        let bell = self.mailbox.try_sleep();
        self.may_have_slept = bell.is_some();
        // A fault that was set before the last drain has had its nudge already.
        let bell = bell.filter(|_| !self.faults.is_armed(Fault::Fatal));
        bell.map_or(Rest::NotYet, Rest::UntilReadable)
    }

    fn close(&mut self, _pending: bool) -> Result<(), TransportError> {
        self.shut_down();
        Ok(())
    }
}

impl Drop for Nic {
    fn drop(&mut self) {
        // A port that was never connected is never closed.
        self.shut_down();
        self.ports.forget(self.number);
    }
}
