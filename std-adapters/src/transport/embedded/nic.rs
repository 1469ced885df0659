//! The embedded device: it cuts transfers into packets, and matches and serves those of its peers.

use std::collections::VecDeque;
use std::ptr::NonNull;
use std::sync::Arc;

use super::Faults;
use super::bytes::Bytes;
use super::domain::EmbeddedDomain;
use super::faults::Fault;
use super::packet::{Body, Contents, Mailbox, PAYLOAD, Packet, TransferId, answer};
use super::ports::Ports;
use crate::domain::Access;
use crate::transport::TransportError;
use crate::transport::backend::{
    Action, Backend, Completion, Liveness, PeerAddress, Posted, ProviderContext, Request, Rest,
    Starter,
};
use crate::transport::segments::{Segment, Segments};

/// The packets that one transfer has out at a time.
const WINDOW: usize = 8;
/// Packets made with the port. More are made when more are out at once, and kept.
const FIRST_PACKETS: usize = 32;
/// The transfers that fit before the lists grow.
const FIRST_TRANSFERS: usize = 256;
/// The early messages that a port copies. Beyond these, their senders wait for the receive.
const MAX_EARLY_COPIES: usize = 1024;

#[derive(Clone, Copy)]
struct Pattern {
    tag: u64,
    ignore: u64,
}

impl Pattern {
    fn matches(self, tag: u64) -> bool {
        tag | self.ignore == self.tag | self.ignore
    }
}

#[derive(Clone, Copy)]
enum Job {
    /// A send that waits for its first answer.
    Announce,
    Stream {
        receive: TransferId,
    },
    Receive(Pattern),
    /// A receive that has matched a message of this length.
    Gather {
        len: usize,
        tag: u64,
    },
    Write {
        key: u64,
        base: u64,
    },
    Read {
        key: u64,
        base: u64,
    },
}

struct Transfer {
    id: TransferId,
    context: NonNull<ProviderContext>,
    job: Job,
    peer: usize,
    bytes: Bytes,
    /// Which of them a read or write moves, if not all.
    segments: Option<Segments>,
    /// How many bytes have been put in packets, or in a receive taken out of them.
    handled: usize,
    packets_out: usize,
    corrupt: bool,
    error: Option<TransportError>,
}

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

    fn handle(&mut self, mut packet: Packet) {
        let contents = packet.get_mut();
        match contents.body.clone() {
            Body::Message { tag } | Body::Kept { tag } | Body::Offer { tag, .. } => {
                let place = self.receives.iter().position(|(wanted, _)| wanted.matches(tag));
                let id = place.and_then(|place| self.receives.remove(place));
                match id.and_then(|(_, id)| self.lift(id)) {
                    Some(receive) => self.matched(receive, tag, packet),
                    None => self.keep(tag, packet),
                }
            }
            Body::Piece { receive } => {
                if let Some(mut receive) = self.lift(receive) {
                    receive.bytes.write(contents.offset, contents.bytes());
                    receive.handled += contents.len;
                    match receive.job {
                        Job::Gather { len, .. } if len == receive.handled => {
                            self.complete(receive, Ok(len))
                        }
                        _ => self.store(receive),
                    }
                }
                answer(packet, Body::Answer(Ok(())));
            }
            Body::Abandon { receive } => {
                if let Some(receive) = self.lift(receive) {
                    self.complete(receive, Err(TransportError::PeerLost));
                }
            }
            Body::Write { key, address } => {
                let range = (key, address, contents.len);
                let copy = |target: &mut Bytes| target.write(0, contents.bytes());
                let served = self.domain.serve(range, Access::REMOTE_WRITE, copy);
                self.answer_or_retry(packet, served);
            }
            Body::Read { key, address } => {
                let range = (key, address, contents.len);
                let copy = |source: &mut Bytes| source.read(0, contents.bytes());
                let served = self.domain.serve(range, Access::REMOTE_READ, copy);
                self.answer_or_retry(packet, served);
            }
            Body::Accepted { .. } | Body::Answer(_) => self.answered(packet),
        }
    }

    fn answer_or_retry(&mut self, packet: Packet, served: Option<Result<(), TransportError>>) {
        let (packet, result) = match served {
            Some(result) => (packet, result),
            None => match self.mailbox.deliver(packet) {
                Ok(()) => return,
                Err(packet) => (packet, Err(TransportError::PeerLost)),
            },
        };
        answer(packet, Body::Answer(result));
    }

    /// Takes back one of our own packets.
    fn answered(&mut self, mut packet: Packet) {
        let contents = packet.get_mut();
        let Some(mut transfer) = self.lift(contents.transfer) else {
            return match std::mem::replace(&mut contents.body, Body::Answer(Ok(()))) {
                Body::Accepted { receive, by } => {
                    contents.body = Body::Abandon { receive };
                    drop(by.deliver(packet));
                }
                _ => self.spare.push(packet),
            };
        };
        transfer.packets_out -= 1;
        match (std::mem::replace(&mut contents.body, Body::Answer(Ok(()))), transfer.job) {
            (Body::Accepted { receive, .. }, _) => transfer.job = Job::Stream { receive },
            (Body::Answer(Err(error)), _) => transfer.error = Some(error),
            (_, Job::Read { .. }) => {
                transfer.maybe_corrupt(contents.bytes());
                transfer.bytes.write(contents.offset, contents.bytes());
            }
            _ => {}
        }
        self.spare.push(packet);
        self.settle(transfer);
    }

    /// Holds a message until its receive is posted.
    fn keep(&mut self, tag: u64, mut packet: Packet) {
        let original = packet.get_mut();
        if matches!(original.body, Body::Message { .. }) && self.early.len() < MAX_EARLY_COPIES {
            let mut copy = self.packet();
            let kept = copy.get_mut();
            (kept.body, kept.len) = (Body::Kept { tag }, original.len);
            kept.bytes().copy_from_slice(original.bytes());
            answer(std::mem::replace(&mut packet, copy), Body::Answer(Ok(())));
        }
        self.early.push_back((tag, packet));
    }

    fn matched(&mut self, mut receive: Transfer, tag: u64, mut packet: Packet) {
        let contents = packet.get_mut();
        let capacity = receive.bytes.len();
        receive.job = Job::Gather { len: contents.len, tag };
        let result = match contents.body {
            Body::Offer { len, .. } if len <= capacity => {
                receive.job = Job::Gather { len, tag };
                let by = Arc::clone(&self.mailbox);
                return match answer(packet, Body::Accepted { receive: receive.id, by }) {
                    true => self.store(receive),
                    false => self.complete(receive, Err(TransportError::PeerLost)),
                };
            }
            Body::Message { .. } | Body::Kept { .. } if contents.len <= capacity => {
                receive.bytes.write(0, contents.bytes());
                Ok(contents.len)
            }
            _ => Err(TransportError::Truncated { capacity }),
        };
        self.complete(receive, result);
        if matches!(contents.body, Body::Kept { .. }) {
            self.spare.push(packet);
        } else {
            answer(packet, Body::Answer(Ok(())));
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

impl Transfer {
    /// The next local bytes that are contiguous on both sides, and their remote offset.
    fn next_run(&self) -> Option<(Segment, usize)> {
        let (offset, len) = (self.handled, self.bytes.len() - self.handled.min(self.bytes.len()));
        match &self.segments {
            Some(segments) => segments.run_at(offset),
            None => (len > 0).then_some((Segment { offset, len }, offset)),
        }
    }

    fn maybe_corrupt(&mut self, bytes: &mut [u8]) {
        if let (true, Some(byte)) = (self.corrupt, bytes.last_mut()) {
            *byte ^= 1;
            self.corrupt = false;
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
