//! The record that tells a peer how to reach an endpoint.
//!
//! Version 1, little-endian: `PLAD`, the version (u32), the id of the endpoint's domain (u64), a
//! CRC-32 of its network's name (u32), the provider's own address, and a CRC-32 of all that.
//! Version 2, which only an open endpoint has, puts its incarnation (u64) before the provider's
//! address.

use super::{Transport, TransportError};
use crate::Rank;
use crate::domain::DomainId;
use crate::wire::{Reader, Writer};

const MAGIC: [u8; 4] = *b"PLAD";
const FIXED_VERSION: u32 = 1;
const OPEN_VERSION: u32 = 2;
const HEADER_LEN: usize = 20;

pub(super) const MAX_OPEN_LEN: usize = 112;

/// Tells an open endpoint from every other, even from one that had the same provider's address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Incarnation(pub(super) u64);

/// A rank that an endpoint can reach.
#[derive(Clone, Debug)]
pub(super) struct Contact {
    pub(super) domain: DomainId,
    pub(super) address: Box<[u8]>,
}

/// An open endpoint that is on our network.
#[derive(Clone, Debug)]
pub(super) struct OpenAddress {
    pub(super) contact: Contact,
    pub(super) incarnation: Incarnation,
    /// As it was given.
    pub(super) record: Box<[u8]>,
}

/// What an open endpoint knows of itself.
#[derive(Clone, Copy, Debug)]
pub(super) struct Identity {
    pub(super) incarnation: Incarnation,
    pub(super) network: u32,
}

struct Decoded {
    contact: Contact,
    network: u32,
    incarnation: Option<Incarnation>,
}

impl Identity {
    pub(super) fn read_address(&self, record: &[u8]) -> Result<OpenAddress, TransportError> {
        self.decode(record).map_err(TransportError::BadAddress)
    }

    pub(super) fn decode(&self, record: &[u8]) -> Result<OpenAddress, &'static str> {
        let Decoded { contact, network, incarnation } = decode(record)?;
        let incarnation = incarnation.ok_or("is that of a fixed job, not of an open endpoint")?;
        if network != self.network {
            return Err("is on another transport, provider or host");
        }
        if record.len() > MAX_OPEN_LEN {
            return Err("is too long");
        }
        Ok(OpenAddress { contact, incarnation, record: record.into() })
    }
}

impl Transport {
    /// What every other rank needs in order to reach this one: a versioned record to pass to
    /// [`Endpoint::with_addresses`](super::Endpoint::with_addresses). Allocates.
    pub fn address(&self) -> Vec<u8> {
        self.encode(FIXED_VERSION, &[])
    }

    /// A new identity, and the address of the open endpoint that has it.
    pub(super) fn open_address(&self) -> Result<(Identity, Vec<u8>), TransportError> {
        let incarnation = Incarnation(crate::wire::unique_id());
        let record = self.encode(OPEN_VERSION, &incarnation.0.to_le_bytes());
        if record.len() > MAX_OPEN_LEN {
            let (name, len) = (&self.name, self.address.len());
            let fault = format!("{name}'s address of {len} bytes is too long for an open endpoint");
            return Err(TransportError::Bootstrap(fault));
        }
        Ok((Identity { incarnation, network: crc32fast::hash(&self.network) }, record))
    }

    fn encode(&self, version: u32, incarnation: &[u8]) -> Vec<u8> {
        let mut record = vec![0; HEADER_LEN + incarnation.len() + self.address.len()];
        Writer::new(&mut record)
            .bytes(&MAGIC)
            .u32(version)
            .u64(self.domain.info().id.0)
            .u32(crc32fast::hash(&self.network))
            .bytes(incarnation)
            .bytes(&self.address);
        record.extend(crc32fast::hash(&record).to_le_bytes());
        record
    }

    /// Reads `rank`'s record. `None` if it is empty or names another network.
    pub(super) fn contact(
        &self,
        rank: Rank,
        record: &[u8],
    ) -> Result<Option<Contact>, TransportError> {
        if record.is_empty() {
            return Ok(None);
        }
        let refuse =
            |fault| TransportError::Bootstrap(format!("the address of rank {rank} {fault}"));
        let Decoded { contact, network, incarnation } = decode(record).map_err(refuse)?;
        if incarnation.is_some() {
            return Err(refuse("has the format version of an open endpoint, which is in no job"));
        }
        Ok((network == crc32fast::hash(&self.network)).then_some(contact))
    }
}

/// The error says what is wrong with the record.
fn decode(record: &[u8]) -> Result<Decoded, &'static str> {
    const SHORT: &str = "is truncated";
    let (fields, checksum) = record.split_last_chunk().ok_or(SHORT)?;
    let mut from = Reader::new(fields);
    if from.array().ok_or(SHORT)? != MAGIC {
        return Err("is not an endpoint's address");
    }
    let version = from.u32().ok_or(SHORT)?;
    if !matches!(version, FIXED_VERSION | OPEN_VERSION) {
        return Err("has a format version that this release cannot read");
    }
    if u32::from_le_bytes(*checksum) != crc32fast::hash(fields) {
        return Err("is corrupt or truncated");
    }
    let (domain, network) = (DomainId(from.u64().ok_or(SHORT)?), from.u32().ok_or(SHORT)?);
    let incarnation = (version == OPEN_VERSION).then(|| from.u64().map(Incarnation).ok_or(SHORT));
    let incarnation = incarnation.transpose()?;
    Ok(Decoded { contact: Contact { domain, address: from.rest().into() }, network, incarnation })
}
