//! What travels between ports.
//!
//! Ports never touch each other's buffers: data is copied through packets, and every packet goes
//! back to its owner as the answer. So a port can close at any moment.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use pinlane_core::queue::{Closed, Drain, Node, Queue, Wake};
use rustix::event::{EventfdFlags, eventfd};

use crate::fork::Origin;
use crate::transport::TransportError;

/// The most that one packet carries, and so the longest message that is delivered unasked.
pub(super) const PAYLOAD: usize = 16 << 10;

/// Names a transfer at its own port. The serial tells it from earlier users of the slot.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct TransferId {
    pub(super) slot: usize,
    pub(super) serial: u64,
}

#[derive(Clone)]
pub(super) enum Body {
    /// A whole message.
    Message {
        tag: u64,
    },
    /// A port's own copy of a message that came before its receive.
    Kept {
        tag: u64,
    },
    /// Announces a long message, and is answered once a receive matches.
    Offer {
        tag: u64,
        len: usize,
    },
    /// A piece of a long message.
    Piece {
        receive: TransferId,
    },
    /// The sender of a long message has closed, or has given it up. It is not answered.
    Abandon {
        receive: TransferId,
    },
    Write {
        key: u64,
        address: u64,
    },
    Read {
        key: u64,
        address: u64,
    },
    /// The answer to an offer: send the pieces.
    Accepted {
        receive: TransferId,
        by: Arc<Mailbox>,
    },
    /// The answer to anything else.
    Answer(Result<(), TransportError>),
}

pub(super) struct Contents {
    /// The owner's mailbox.
    pub(super) home: Arc<Mailbox>,
    pub(super) transfer: TransferId,
    pub(super) body: Body,
    /// Which bytes of the transfer these are.
    pub(super) offset: usize,
    pub(super) len: usize,
    payload: Box<[u8]>,
}

// SAFETY: every field is `Send`. The compiler cannot tell, because the mailbox holds packets.
unsafe impl Send for Contents {}

pub(super) type Packet = Box<Node<Contents>>;

impl Contents {
    pub(super) fn packet(home: &Arc<Mailbox>) -> Packet {
        Box::new(Node::new(Self {
            home: Arc::clone(home),
            transfer: TransferId::default(),
            body: Body::Answer(Ok(())),
            offset: 0,
            len: 0,
            payload: vec![0; PAYLOAD].into(),
        }))
    }

    pub(super) fn bytes(&mut self) -> &mut [u8] {
        &mut self.payload[..self.len]
    }
}

/// Sends a packet home with its answer, and says whether its owner is still there.
pub(super) fn answer(mut packet: Packet, body: Body) -> bool {
    packet.get_mut().body = body;
    Arc::clone(&packet.get_mut().home).deliver(packet).is_ok()
}

pub(super) struct Mailbox {
    queue: Queue<Packet>,
    bell: OwnedFd,
    /// A forked child has a copy of the queue, but the same bell.
    origin: Origin,
}

impl Mailbox {
    pub(super) fn new() -> rustix::io::Result<Self> {
        let bell = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self { queue: Queue::new(), bell, origin: Origin::current() })
    }

    /// Hands the packet back if the port has closed.
    pub(super) fn deliver(&self, packet: Packet) -> Result<(), Packet> {
        self.queue.push(packet).map(|wake| self.ring(wake)).map_err(|Closed(packet)| packet)
    }

    pub(super) fn nudge(&self) {
        self.ring(self.queue.nudge());
    }

    pub(super) fn close(&self) {
        self.ring(self.queue.close());
    }

    pub(super) fn is_closed(&self) -> bool {
        self.queue.is_closed()
    }

    fn ring(&self, wake: Wake) {
        if wake == Wake::Needed && !self.origin.is_inherited() {
            // It fails only if the counter is full, and then the bell is ringing already.
            let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
        }
    }

    pub(super) fn silence(&self) {
        // It fails only if the bell has not rung.
        let _ = rustix::io::read(&self.bell, &mut [0; 8]);
    }

    /// Takes what has arrived. Only the port's own backend calls this and `try_sleep`.
    pub(super) fn collect(&self) -> impl Iterator<Item = Packet> + use<> {
        let arrived: Option<Drain<Packet>> = self.queue.consumer().map(|mut only| only.drain());
        arrived.into_iter().flatten()
    }

    /// The descriptor to sleep on, unless something has arrived.
    pub(super) fn try_sleep(&self) -> Option<BorrowedFd<'_>> {
        self.queue.consumer()?.try_sleep().then(|| self.bell.as_fd())
    }
}
