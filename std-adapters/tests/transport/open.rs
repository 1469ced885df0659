//! Open endpoints, for tests.

use pinlane::Rank;
use pinlane::buffer::Registered;
use pinlane::progress::{Direction, Engine, Ticket};
use pinlane::transport::{Endpoint, PeerEvent, RecvAnyOp, RecvOp, SendOp, Tag, Tags, Transport};

use crate::job::{Fabric, Member, done, threaded};

/// Lengths that are injected, sent eagerly, sent in fragments, and fetched by their receiver.
pub(crate) const LENGTHS: [usize; 5] = [0, 40, 5000, 50_000, 300_000];

impl Fabric {
    /// Open endpoints with a progress thread each, which do not know each other.
    pub(crate) fn strangers<const N: usize>(self) -> [Member; N] {
        self.open().map(|transport| Member::open(transport, threaded()))
    }
}

impl Member {
    pub(crate) fn open(transport: impl Into<Transport>, engine: Engine) -> Self {
        let endpoint = Endpoint::open(&engine, transport).unwrap();
        let sends = engine.independent_lane(Direction::Send);
        let receives = engine.independent_lane(Direction::Receive);
        Self { endpoint, engine, sends, receives }
    }

    /// Another endpoint on this one's engine.
    pub(crate) fn beside(&self, transport: Transport) -> Self {
        let endpoint = Endpoint::open(&self.engine, transport).unwrap();
        let (sends, receives) = (self.sends.clone(), self.receives.clone());
        // It is there only to fill the field.
        let engine = Engine::builder().inline().max_in_flight(1).build().unwrap();
        Self { endpoint, engine, sends, receives }
    }

    pub(crate) fn event(&self) -> PeerEvent {
        done(self.receives.submit(self.endpoint.peer_event()).unwrap()).event().unwrap()
    }

    pub(crate) fn newcomer(&self) -> Rank {
        match self.event() {
            PeerEvent::Joined(rank) => rank,
            event => panic!("{event:?}"),
        }
    }

    /// Adds `other`, and gives its rank here and this one's there. Both events are taken.
    pub(crate) fn meet(&self, other: &Self) -> (Rank, Rank) {
        let rank = self.endpoint.add_peer(other.endpoint.address()).unwrap();
        assert_eq!(self.newcomer(), rank);
        (rank, other.newcomer())
    }

    pub(crate) fn send_to(
        &self,
        to: Rank,
        tag: Tag,
        bytes: impl Into<Vec<u8>>,
    ) -> Ticket<SendOp<Registered>> {
        self.sends.submit(self.endpoint.send(to, tag, self.buffer(bytes))).unwrap()
    }

    pub(crate) fn post(&self, from: Rank, tag: Tag, room: usize) -> Ticket<RecvOp<Registered>> {
        self.receives.submit(self.endpoint.recv(from, tag, self.buffer(vec![0xEE; room]))).unwrap()
    }

    pub(crate) fn receive_from(&self, from: Rank, tag: Tag, room: usize) -> Vec<u8> {
        let op = done(self.post(from, tag, room));
        op.buffer()[..op.received()].to_vec()
    }

    pub(crate) fn post_any(
        &self,
        tags: impl Into<Tags>,
        room: usize,
    ) -> Ticket<RecvAnyOp<Registered>> {
        self.receives.submit(self.endpoint.recv_any(tags, self.buffer(vec![0xEE; room]))).unwrap()
    }

    pub(crate) fn flush(&self, peer: Rank) {
        done(self.sends.submit(self.endpoint.flush(peer)).unwrap());
    }
}

/// The source, the tag's number and the bytes.
pub(crate) fn message(op: &RecvAnyOp<Registered>) -> (Rank, u32, Vec<u8>) {
    (op.source().unwrap(), op.tag().unwrap().get(), op.buffer()[..op.received()].to_vec())
}
