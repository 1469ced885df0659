//! The record that tells a peer how to reach an endpoint.
//!
//! Version 1, little-endian: `PLAD`, the version (u32), the id of the endpoint's domain (u64), a
//! CRC-32 of its network's name (u32), the provider's own address, and a CRC-32 of all that.

use super::{Transport, TransportError};
use crate::Rank;
use crate::domain::DomainId;
use crate::wire::{Reader, Writer};

const MAGIC: [u8; 4] = *b"PLAD";
const VERSION: u32 = 1;
const HEADER_LEN: usize = 20;

/// A rank that an endpoint can reach.
#[derive(Debug)]
pub(super) struct Contact {
    pub(super) domain: DomainId,
    pub(super) address: Box<[u8]>,
}

impl Transport {
    /// What every other rank needs in order to reach this one: a versioned record to pass to
    /// [`Endpoint::with_addresses`](super::Endpoint::with_addresses). Allocates.
    pub fn address(&self) -> Vec<u8> {
        let mut record = vec![0; HEADER_LEN + self.address.len()];
        Writer::new(&mut record)
            .bytes(&MAGIC)
            .u32(VERSION)
            .u64(self.domain.info().id.0)
            .u32(crc32fast::hash(&self.network))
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
        let (contact, network) = decode(record).map_err(|fault| {
            TransportError::Bootstrap(format!("the address of rank {rank} {fault}"))
        })?;
        Ok((network == crc32fast::hash(&self.network)).then_some(contact))
    }
}

/// Gives the contact and its network, or what is wrong with the record.
pub(super) fn decode(record: &[u8]) -> Result<(Contact, u32), &'static str> {
    const SHORT: &str = "is truncated";
    let (fields, checksum) = record.split_last_chunk().ok_or(SHORT)?;
    let mut from = Reader::new(fields);
    if from.array().ok_or(SHORT)? != MAGIC {
        return Err("is not an endpoint's address");
    }
    if from.u32().ok_or(SHORT)? != VERSION {
        return Err("has a format version that this release cannot read");
    }
    if u32::from_le_bytes(*checksum) != crc32fast::hash(fields) {
        return Err("is corrupt or truncated");
    }
    let (domain, network) = (DomainId(from.u64().ok_or(SHORT)?), from.u32().ok_or(SHORT)?);
    Ok((Contact { domain, address: from.rest().into() }, network))
}
