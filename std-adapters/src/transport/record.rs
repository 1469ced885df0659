//! What open endpoints tell each other about their membership.
//!
//! Version 1, little-endian: `PLMB`, the version (u16), the [`Kind`] (u16), the incarnations of the
//! recipient and the sender (u64 each), the offer and the echo (u32 each), a serial number (u64),
//! for some kinds the sender's address, and a CRC-32 of all that.

use std::num::NonZeroU32;

use super::address::{Identity, Incarnation, MAX_OPEN_LEN, OpenAddress};
use crate::wire::{Reader, Writer};

const MAGIC: [u8; 4] = *b"PLMB";
const VERSION: u16 = 1;
const HEADER_LEN: usize = 40;

pub(super) const MAX_LEN: usize = HEADER_LEN + MAX_OPEN_LEN + size_of::<u32>();

/// What one endpoint has another put in its tags, as their source. It names one membership.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Alias(pub(super) NonZeroU32);

/// In the order in which they are sent if several are due.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// The sender has added the recipient.
    Hello = 1,
    Welcome,
    /// Answers the ping with the same serial number.
    Pong,
    Ping,
    /// The sender has ended this membership, or never had it. Nothing follows it but more of these.
    Bye,
    /// As `Bye`, from an endpoint that is closing. It gets no answer.
    Closed,
}

impl Kind {
    pub(super) const ALL: [Self; 6] =
        [Self::Hello, Self::Welcome, Self::Pong, Self::Ping, Self::Bye, Self::Closed];

    /// Whether it must be answered even by an endpoint that does not know the sender.
    pub(super) fn has_address(self) -> bool {
        matches!(self, Self::Hello | Self::Welcome | Self::Ping)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Record<'a> {
    pub(super) kind: Kind,
    pub(super) to: Incarnation,
    pub(super) from: Incarnation,
    /// The alias that the sender gives the recipient. Only a refusal has none.
    pub(super) offer: Option<Alias>,
    /// The alias that the recipient gave the sender, once the sender knows it.
    pub(super) echo: Option<Alias>,
    pub(super) serial: u64,
    /// Empty unless the kind [has one](Kind::has_address).
    pub(super) address: &'a [u8],
}

impl<'a> Record<'a> {
    /// The sender's address, if the kind has one.
    pub(super) fn sender(&self, us: &Identity) -> Result<Option<OpenAddress>, &'static str> {
        if !self.kind.has_address() {
            return Ok(None);
        }
        match us.decode(self.address) {
            Ok(address) if address.incarnation == self.from && self.from != us.incarnation => {
                Ok(Some(address))
            }
            Ok(_) => Err("does not have its sender's address"),
            Err(_) => Err("has a damaged or foreign address"),
        }
    }

    /// Writes it to the start of `room`, which has [`MAX_LEN`] bytes, and gives its length.
    pub(super) fn encode(&self, room: &mut [u8]) -> usize {
        let number = |alias: Option<Alias>| alias.map_or(0, |alias| alias.0.get());
        let (fields, rest) = room.split_at_mut(HEADER_LEN + self.address.len());
        Writer::new(fields)
            .bytes(&MAGIC)
            .u16(VERSION)
            .u16(self.kind as u16)
            .u64(self.to.0)
            .u64(self.from.0)
            .u32(number(self.offer))
            .u32(number(self.echo))
            .u64(self.serial)
            .bytes(self.address);
        Writer::new(rest).u32(crc32fast::hash(fields));
        fields.len() + size_of::<u32>()
    }

    /// Gives the record, or what is wrong with it.
    pub(super) fn decode(bytes: &'a [u8]) -> Result<Self, &'static str> {
        const SHORT: &str = "is truncated";
        let (fields, checksum) = bytes.split_last_chunk().ok_or(SHORT)?;
        let mut from = Reader::new(fields);
        if from.array().ok_or(SHORT)? != MAGIC {
            return Err("is not a membership record");
        }
        if from.u16().ok_or(SHORT)? != VERSION {
            return Err("has a format version that this release cannot read");
        }
        if u32::from_le_bytes(*checksum) != crc32fast::hash(fields) {
            return Err("is corrupt or truncated");
        }
        let number = from.u16().ok_or(SHORT)?;
        let kind = Kind::ALL.into_iter().find(|&kind| kind as u16 == number);
        let alias = |number: Option<u32>| number.map(|it| NonZeroU32::new(it).map(Alias));
        let record = Self {
            kind: kind.ok_or("is of an unknown kind")?,
            to: Incarnation(from.u64().ok_or(SHORT)?),
            from: Incarnation(from.u64().ok_or(SHORT)?),
            offer: alias(from.u32()).ok_or(SHORT)?,
            echo: alias(from.u32()).ok_or(SHORT)?,
            serial: from.u64().ok_or(SHORT)?,
            address: from.rest(),
        };
        let is_whole = record.kind.has_address() != record.address.is_empty()
            && record.address.len() <= MAX_OPEN_LEN
            && (record.offer.is_some() || record.kind == Kind::Bye);
        if is_whole { Ok(record) } else { Err("does not have the fields of its kind") }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PING: Record<'_> = Record {
        kind: Kind::Ping,
        to: Incarnation(1),
        from: Incarnation(2),
        offer: Some(Alias(NonZeroU32::MAX)),
        echo: None,
        serial: 3,
        address: b"here",
    };

    #[test]
    fn version_1_keeps_its_bytes() {
        let fields = b"PLMB\x01\0\x04\0\x01\0\0\0\0\0\0\0\x02\0\0\0\0\0\0\0\
            \xff\xff\xff\xff\0\0\0\0\x03\0\0\0\0\0\0\0here";
        let bytes = [&fields[..], &crc32fast::hash(fields).to_le_bytes()].concat();
        assert_eq!(Record::decode(&bytes), Ok(PING));
        let mut room = [0; MAX_LEN];
        let len = PING.encode(&mut room);
        assert_eq!(room[..len], bytes);
    }

    #[test]
    fn every_flipped_bit_and_every_truncation_is_refused() {
        let mut room = [0; MAX_LEN];
        let len = PING.encode(&mut room);
        for bit in 0..8 * len {
            let mut damaged = room;
            damaged[bit / 8] ^= 1 << (bit % 8);
            assert!(Record::decode(&damaged[..len]).is_err(), "bit {bit}");
            assert!(Record::decode(&room[..bit / 8]).is_err(), "{} bytes", bit / 8);
        }
    }
}
