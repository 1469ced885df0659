//! Feeds an open endpoint membership records and addresses, whole and damaged, while its user
//! removes peers. It must not panic, a peer that no record names must go on being served, and in the
//! end it must be able to remove everyone.

use std::time::Duration;

use arbitrary::{Result, Unstructured};
use pinlane::Rank;
use pinlane::buffer::{Local, Registered};
use pinlane::progress::{Direction, Engine, Lane, Op};
use pinlane::transport::embedded::Network;
use pinlane::transport::{Endpoint, Tag, Tags, Transport, TransportError};

use crate::decoders::forge::{is_sealed, sealed};

/// Only a hang takes this long.
const PATIENCE: Duration = Duration::from_secs(60);

/// From rank 0 of a fixed job, this has the same bits as an open embedded endpoint's records.
const RECORD_TAG: Tag = Tag::new((1 << 25) - 1);
/// An embedded endpoint's aliases have 23 bits, of which the top one is set.
const ALIAS_TOP: u32 = 1 << 22;

/// Where an open endpoint's address has its incarnation.
const INCARNATION: std::ops::Range<usize> = 20..28;

/// Sends the records that `data` describes.
pub fn run(data: &[u8]) {
    let scene = Scene::new();
    let input = &mut Unstructured::new(data);
    while !input.is_empty() && scene.play(input).is_ok() {}
    scene.check_steady_peer();
    for peer in scene.target.peers() {
        scene.target.remove_peer(peer).expect("it is a peer");
    }
    scene.settle();
}

struct Scene {
    engine: Engine,
    lane: Lane,
    target: Endpoint,
    steady: Endpoint,
    /// The steady peer's rank at the target, and the target's there.
    ranks: (Rank, Rank),
    /// The endpoint that the records claim to be from. It answers whatever the target tells it.
    ghost: Endpoint,
    forger: Endpoint,
}

fn buffer(endpoint: &Endpoint, bytes: Vec<u8>) -> Registered<Local> {
    Registered::new(bytes.into(), &[endpoint.domain().clone()]).expect("host memory registers")
}

impl Scene {
    fn new() -> Self {
        let engine = Engine::builder().inline().max_in_flight(4).build().expect("an engine starts");
        let network = Network::new();
        let port = || Transport::from(network.open().expect("a port opens"));
        let [target, steady, ghost] = [(); 3].map(|()| Endpoint::open(&engine, port()).unwrap());
        let ranks = (target.add_peer(steady.address()), steady.add_peer(target.address()));

        // The target's address as version 1, which has no incarnation.
        let open = target.address();
        let fields = [&open[..4], &[1, 0, 0, 0], &open[8..20], &open[28..open.len() - 4]];
        let own = port();
        let addresses = [own.address(), sealed(fields.concat())];
        let forger = Endpoint::with_addresses(&engine, own, Rank::new(0), &addresses).unwrap();

        let lane = engine.independent_lane(Direction::Send);
        let ranks = (ranks.0.unwrap(), ranks.1.unwrap());
        Self { engine, lane, target, steady, ranks, ghost, forger }
    }

    fn finish<O: Op>(&self, op: O) -> O {
        let Ok(mut ticket) = self.lane.submit(op) else { panic!("the engine has stopped") };
        ticket.wait(PATIENCE).expect("it does not hang").unwrap_or_else(|error| panic!("{error}"))
    }

    fn settle(&self) {
        (0..16).for_each(|_| _ = self.engine.poll());
    }

    fn play(&self, input: &mut Unstructured<'_>) -> Result<()> {
        match input.int_in_range(0..=9)? {
            0 => self.settle(),
            1 => {
                let others = self.target.peers().into_iter().filter(|&peer| peer != self.ranks.0);
                others.for_each(|peer| self.target.remove_peer(peer).expect("it is a peer"));
            }
            2 => _ = self.target.add_peer(self.ghost.address()).expect("its address is sound"),
            3 => self.check_address(input)?,
            _ => self.send(self.record(input)?),
        }
        Ok(())
    }

    fn send(&self, record: Vec<u8>) {
        self.finish(self.forger.send(Rank::new(1), RECORD_TAG, buffer(&self.forger, record)));
    }

    /// Each field is usually one that the target might expect.
    fn record(&self, input: &mut Unstructured<'_>) -> Result<Vec<u8>> {
        let incarnation = |input: &mut Unstructured<'_>, of: &Endpoint| match input.ratio(7, 8)? {
            true => Ok(of.address()[INCARNATION].to_vec()),
            false => input.arbitrary::<[u8; 8]>().map(Vec::from),
        };
        let salt = u32::from_le_bytes(*self.target.address()[INCARNATION].first_chunk().unwrap());
        let alias = |input: &mut Unstructured<'_>| match input.int_in_range(0..=9)? {
            0 => Ok(0),
            9 => input.arbitrary(),
            rank => Ok((salt % ALIAS_TOP) ^ ALIAS_TOP ^ rank),
        };
        let kind: u16 = input.int_in_range(0..=7)?;
        let mut record = [&b"PLMB\x01\0"[..], &kind.to_le_bytes()].concat();
        record.extend(incarnation(input, &self.target)?);
        record.extend(incarnation(input, &self.ghost)?);
        record.extend([alias(input)?, alias(input)?].map(u32::to_le_bytes).as_flattened());
        record.extend(u64::from(input.arbitrary::<u8>()?).to_le_bytes());
        if matches!(kind, 1 | 2 | 4) {
            record.extend(self.ghost.address());
        }
        if input.ratio(7, 8)? {
            return Ok(sealed(record));
        }
        record.truncate(input.int_in_range(0..=record.len())?);
        let extra = input.int_in_range(0..=200)?.min(input.len());
        record.extend(input.bytes(extra)?);
        Ok(if input.arbitrary()? { sealed(record) } else { record })
    }

    /// The ghost is offered the target's address, edited.
    fn check_address(&self, input: &mut Unstructured<'_>) -> Result<()> {
        let real = self.target.address();
        let keep = input.int_in_range(0..=real.len())?;
        let extra = input.int_in_range(0..=100)?.min(input.len());
        let mut address = [&real[..keep], input.bytes(extra)?].concat();
        if input.arbitrary()? {
            address = sealed(address);
        }
        let is_sound = (32..=Endpoint::MAX_ADDRESS_LEN).contains(&address.len())
            && (&address[..8], &address[16..20]) == (&real[..8], &real[16..20])
            && is_sealed(&address);
        match self.ghost.add_peer(&address) {
            Ok(_) => assert!(is_sound, "{address:?}"),
            Err(error) => assert!(!is_sound && matches!(error, TransportError::BadAddress(_))),
        }
        Ok(())
    }

    fn check_steady_peer(&self) {
        self.settle();
        self.finish(self.steady.send(self.ranks.1, Tag::new(1), buffer(&self.steady, vec![7])));
        let receive = self.finish(self.target.recv_any(Tags::ANY, buffer(&self.target, vec![0])));
        assert_eq!((receive.source(), receive.buffer()[0]), (Some(self.ranks.0), 7));
        self.finish(self.target.flush(self.ranks.0));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Otherwise the target might be ignoring them all for some dull reason.
    #[test]
    fn a_forged_hello_is_taken_for_a_real_one_and_a_damaged_one_is_not() {
        let scene = Scene::new();
        let (to, from) = (scene.target.address(), scene.ghost.address());
        let fields: [&[u8]; 6] = [
            b"PLMB\x01\0\x01\0",
            &to[INCARNATION],
            &from[INCARNATION],
            &[9, 0, 0, 0],
            &[0; 12],
            from,
        ];
        let hello = sealed(fields.concat());
        scene.send([&hello[..30], &[1], &hello[31..]].concat());
        scene.settle();
        assert_eq!(scene.target.peers().len(), 1);
        scene.send(hello);
        scene.settle();
        assert_eq!(scene.target.peers().len(), 2);
    }
}
