//! The records in a node's segment, which other ranks read by RMA.

use super::frame::{Decoder, Encoder, Kind, OVERHEAD, Owner, require};
use crate::Rank;
use crate::domain::RemoteKey;
use crate::window::{RecordError, Shape};

/// Where a rank's state is: one directory entry.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct DirectoryEntry {
    /// The leader of the rank's node.
    pub(crate) leader: Rank,
    /// The rank's number within its node, and so of its slot in the node's state table.
    pub(crate) local_rank: u32,
    /// The leader's keys for that table, one for each endpoint.
    pub(crate) keys: Vec<RemoteKey>,
}

impl DirectoryEntry {
    const KIND: Kind = *b"PLWD";

    pub(crate) const fn len(endpoints: usize) -> usize {
        OVERHEAD + 8 + endpoints * RemoteKey::PACKED_LEN
    }

    pub(crate) fn encode(&self, owner: Owner) -> Vec<u8> {
        let frame = Encoder::new(Self::KIND, owner);
        frame.u32(self.leader.get()).u32(self.local_rank).keys(&self.keys).finish()
    }

    pub(crate) fn decode(
        bytes: &[u8],
        owner: Owner,
        endpoints: usize,
    ) -> Result<Self, RecordError> {
        Decoder::read(bytes, Self::KIND, owner, |from| {
            let (leader, local_rank) = (from.rank()?, from.u32()?);
            // A node's ranks are numbered in order, from its leader.
            let fits = owner
                .rank
                .get()
                .checked_sub(leader.get())
                .is_some_and(|above| local_rank <= above && (local_rank == 0) == (above == 0));
            require(fits, "its leader and local rank do not fit its rank")?;
            Ok(Self { leader, local_rank, keys: from.keys(endpoints)? })
        })
    }
}

/// A rank's part of a window that is not dynamic.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct StateRecord {
    pub(crate) shape: Shape,
    /// In an allocated window, where the data starts in the node's segment. Otherwise 0.
    pub(crate) offset: u64,
    /// Keys for exactly the data: the leader's in an allocated window, otherwise the rank's own.
    pub(crate) keys: Vec<RemoteKey>,
}

impl StateRecord {
    const KIND: Kind = *b"PLWS";

    pub(crate) const fn len(endpoints: usize) -> usize {
        OVERHEAD + 20 + endpoints * RemoteKey::PACKED_LEN
    }

    pub(crate) fn encode(&self, owner: Owner) -> Vec<u8> {
        let frame = Encoder::new(Self::KIND, owner).shape(self.shape);
        frame.u64(self.offset).keys(&self.keys).finish()
    }

    pub(crate) fn decode(
        bytes: &[u8],
        owner: Owner,
        endpoints: usize,
    ) -> Result<Self, RecordError> {
        Decoder::read(bytes, Self::KIND, owner, |from| {
            let shape = from.shape()?;
            Ok(Self { shape, offset: from.u64()?, keys: covering(from, endpoints, shape.size)? })
        })
    }
}

/// Says which edition of a rank's region list is current. It is written after the list.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ListStamp {
    pub(crate) generation: u64,
    pub(crate) count: u32,
}

impl ListStamp {
    const KIND: Kind = *b"PLWG";
    pub(crate) const LEN: usize = OVERHEAD + 12;

    pub(crate) fn encode(self, owner: Owner) -> Vec<u8> {
        Encoder::new(Self::KIND, owner).u64(self.generation).u32(self.count).finish()
    }

    /// Allocates nothing, because every access to a dynamic window comes here.
    pub(crate) fn decode(bytes: &[u8], owner: Owner, max: u32) -> Result<Self, RecordError> {
        Decoder::read(bytes, Self::KIND, owner, |from| {
            let stamp = Self { generation: from.u64()?, count: from.u32()? };
            require(stamp.count <= max, "it counts more regions than the window allows")?;
            Ok(stamp)
        })
    }
}

/// The regions that a rank has attached to a dynamic window.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct RegionList {
    pub(crate) generation: u64,
    /// In order of address. None is empty, and none overlaps another.
    pub(crate) regions: Vec<ListedRegion>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct ListedRegion {
    pub(crate) address: u64,
    pub(crate) len: u64,
    /// The rank's own keys for exactly this region.
    pub(crate) keys: Vec<RemoteKey>,
}

impl RegionList {
    const KIND: Kind = *b"PLWR";

    pub(crate) const fn len(endpoints: usize, count: u32) -> usize {
        OVERHEAD + 12 + count as usize * (16 + endpoints * RemoteKey::PACKED_LEN)
    }

    pub(crate) fn stamp(&self) -> ListStamp {
        ListStamp { generation: self.generation, count: self.regions.len() as u32 }
    }

    pub(crate) fn encode(&self, owner: Owner) -> Vec<u8> {
        let frame = Encoder::new(Self::KIND, owner).u64(self.generation).u32(self.stamp().count);
        let add = |frame: Encoder, region: &ListedRegion| {
            frame.u64(region.address).u64(region.len).keys(&region.keys)
        };
        self.regions.iter().fold(frame, add).finish()
    }

    pub(crate) fn decode(
        bytes: &[u8],
        owner: Owner,
        endpoints: usize,
    ) -> Result<Self, RecordError> {
        Decoder::read(bytes, Self::KIND, owner, |from| {
            let generation = from.u64()?;
            let mut free_from = 0;
            let regions = from.list(|from| {
                let (address, len) = (from.u64()?, from.u64()?);
                require(address >= free_from, "its regions overlap or are out of order")?;
                let end = address.checked_add(len).filter(|_| len > 0);
                free_from = end.ok_or(RecordError::Field("a region is empty or wraps around"))?;
                Ok(ListedRegion { address, len, keys: covering(from, endpoints, len)? })
            })?;
            Ok(Self { generation, regions })
        })
    }

    /// The one region that holds all `len` bytes at `address`, and how far into it they start.
    pub(crate) fn find(&self, address: u64, len: u64) -> Option<(&ListedRegion, u64)> {
        let after = self.regions.partition_point(|region| region.address <= address);
        let region = &self.regions[after.checked_sub(1)?];
        let offset = address - region.address;
        (offset.checked_add(len)? <= region.len).then_some((region, offset))
    }
}

/// Reads keys that must each cover exactly `len` bytes.
fn covering(
    from: &mut Decoder<'_>,
    endpoints: usize,
    len: u64,
) -> Result<Vec<RemoteKey>, RecordError> {
    let keys = from.keys(endpoints)?;
    require(keys.iter().all(|key| key.len() == len), "a key and its range differ in length")?;
    Ok(keys)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::domain::{Access, DomainInfo, KeyFamily};

    const OWNER: Owner = Owner { window: 0x0807_0605_0403_0201, rank: Rank::new(9) };

    type Accepts = fn(&[u8]) -> bool;

    /// Each kind of record: as encoded, as the manual spells its fields, and its decoder.
    fn samples() -> [(Vec<u8>, Kind, Vec<u8>, Accepts); 4] {
        let mut nic = DomainInfo::new("nic");
        nic.key_family = Some(KeyFamily::new(*b"test"));
        let key = RemoteKey::new(&nic, &[1], 0, 0x100, Access::REMOTE).unwrap();
        let (keys, with_key) = (vec![key], |fields: &[u8]| [fields, &key.pack()].concat());
        let entry = DirectoryEntry { leader: Rank::new(4), local_rank: 2, keys: keys.clone() };
        let shape = Shape { size: 0x100, displacement_unit: 8 };
        let state = StateRecord { shape, offset: 0x40, keys: keys.clone() };
        let regions = vec![ListedRegion { address: 0x30, len: 0x100, keys }];
        let list = RegionList { generation: 5, regions };
        let stamp = b"\x05\0\0\0\0\0\0\0\x01\0\0\0";
        [
            (entry.encode(OWNER), *b"PLWD", with_key(b"\x04\0\0\0\x02\0\0\0"), |bytes| {
                DirectoryEntry::decode(bytes, OWNER, 1).is_ok()
            }),
            (
                state.encode(OWNER),
                *b"PLWS",
                with_key(b"\0\x01\0\0\0\0\0\0\x08\0\0\0\x40\0\0\0\0\0\0\0"),
                |bytes| StateRecord::decode(bytes, OWNER, 1).is_ok(),
            ),
            (list.stamp().encode(OWNER), *b"PLWG", stamp.into(), |bytes| {
                ListStamp::decode(bytes, OWNER, 1).is_ok()
            }),
            (
                list.encode(OWNER),
                *b"PLWR",
                [&stamp[..], &with_key(b"\x30\0\0\0\0\0\0\0\0\x01\0\0\0\0\0\0")].concat(),
                |bytes| RegionList::decode(bytes, OWNER, 1).is_ok(),
            ),
        ]
    }

    #[test]
    fn version_1_is_laid_out_as_the_manual_says() {
        for (encoded, kind, fields, accepts) in samples() {
            let header = b"\x01\0\0\0\x01\x02\x03\x04\x05\x06\x07\x08\x09\0\0\0";
            let mut expected = [&kind[..], header, &fields].concat();
            expected.extend(crc32fast::hash(&expected).to_le_bytes());
            assert!(encoded == expected && accepts(&expected), "{}", kind.escape_ascii());
        }
    }

    #[test]
    fn every_flipped_bit_and_every_truncation_is_refused() {
        for (encoded, _, _, accepts) in samples() {
            for bit in 0..8 * encoded.len() {
                let mut damaged = encoded.clone();
                damaged[bit / 8] ^= 1 << (bit % 8);
                assert!(!accepts(&damaged) && !accepts(&encoded[..bit / 8]));
            }
        }
    }
}
