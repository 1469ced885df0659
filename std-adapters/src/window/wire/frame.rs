//! What every record and message of a window has in common. `docs/windows.md` has the formats.

use crate::Rank;
use crate::domain::RemoteKey;
use crate::window::{RecordError, Shape};
use crate::wire::Reader;

const VERSION: u32 = 1;
const HEADER_LEN: usize = 20;
const CHECKSUM_LEN: usize = 4;

/// The bytes that a frame adds to its fields.
pub(crate) const OVERHEAD: usize = HEADER_LEN + CHECKSUM_LEN;

/// Room for a report of failure, and for every frame that has no list in it.
pub(crate) const SHORT_LEN: usize = 512;

/// The first four bytes of a frame.
pub(crate) type Kind = [u8; 4];

/// Whose frame it is. A reader that was sent to the wrong place finds the wrong owner.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Owner {
    pub(crate) window: u64,
    pub(crate) rank: Rank,
}

/// A frame that is being written.
pub(crate) struct Encoder(Vec<u8>);

impl Encoder {
    pub(crate) fn new(kind: Kind, owner: Owner) -> Self {
        Self(Vec::new()).bytes(&kind).u32(VERSION).u64(owner.window).u32(owner.rank.get())
    }

    pub(crate) fn bytes(mut self, field: &[u8]) -> Self {
        self.0.extend_from_slice(field);
        self
    }

    pub(crate) fn u32(self, field: u32) -> Self {
        self.bytes(&field.to_le_bytes())
    }

    pub(crate) fn u64(self, field: u64) -> Self {
        self.bytes(&field.to_le_bytes())
    }

    pub(crate) fn keys(self, keys: &[RemoteKey]) -> Self {
        keys.iter().fold(self, |frame, key| frame.bytes(&key.pack()))
    }

    pub(crate) fn shape(self, shape: Shape) -> Self {
        self.u64(shape.size).u32(shape.displacement_unit)
    }

    pub(crate) fn finish(self) -> Vec<u8> {
        let checksum = crc32fast::hash(&self.0);
        self.u32(checksum).0
    }
}

/// The fields of a frame whose header and checksum are right.
pub(crate) struct Decoder<'a>(Reader<'a>);

impl<'a> Decoder<'a> {
    /// Checks the frame in `bytes`, has `fields` read it, and checks that nothing is left over.
    pub(crate) fn read<T>(
        bytes: &'a [u8],
        kind: Kind,
        owner: Owner,
        fields: impl FnOnce(&mut Self) -> Result<T, RecordError>,
    ) -> Result<T, RecordError> {
        let (checked, checksum) = bytes.split_last_chunk().ok_or(RecordError::WrongLength)?;
        let mut frame = Self(Reader::new(checked));
        if frame.array()? != kind {
            return Err(RecordError::WrongKind);
        }
        match frame.u32()? {
            VERSION => {}
            other => return Err(RecordError::UnknownVersion(other)),
        }
        if u32::from_le_bytes(*checksum) != crc32fast::hash(checked) {
            return Err(RecordError::Checksum);
        }
        if (Owner { window: frame.u64()?, rank: frame.rank()? }) != owner {
            return Err(RecordError::Misplaced);
        }
        let value = fields(&mut frame)?;
        frame.0.rest().is_empty().then_some(value).ok_or(RecordError::WrongLength)
    }

    pub(crate) fn array<const N: usize>(&mut self) -> Result<[u8; N], RecordError> {
        self.0.array().ok_or(RecordError::WrongLength)
    }

    pub(crate) fn u32(&mut self) -> Result<u32, RecordError> {
        self.array().map(u32::from_le_bytes)
    }

    pub(crate) fn u64(&mut self) -> Result<u64, RecordError> {
        self.array().map(u64::from_le_bytes)
    }

    pub(crate) fn rank(&mut self) -> Result<Rank, RecordError> {
        self.u32().map(Rank::new)
    }

    pub(crate) fn shape(&mut self) -> Result<Shape, RecordError> {
        let shape = Shape { size: self.u64()?, displacement_unit: self.u32()? };
        require(shape.displacement_unit > 0, "its displacement unit is 0")?;
        Ok(shape)
    }

    /// One key for each of the window's `endpoints`.
    pub(crate) fn keys(&mut self, endpoints: usize) -> Result<Vec<RemoteKey>, RecordError> {
        let key = |_| Ok(RemoteKey::unpack(&self.array::<{ RemoteKey::PACKED_LEN }>()?)?);
        (0..endpoints).map(key).collect()
    }

    /// A count, then that many items. The vector grows only as items are really found.
    pub(crate) fn list<T>(
        &mut self,
        mut item: impl FnMut(&mut Self) -> Result<T, RecordError>,
    ) -> Result<Vec<T>, RecordError> {
        (0..self.u32()?).map(|_| item(self)).collect()
    }
}

/// Refuses a record unless `holds`.
pub(crate) fn require(holds: bool, complaint: &'static str) -> Result<(), RecordError> {
    holds.then_some(()).ok_or(RecordError::Field(complaint))
}
