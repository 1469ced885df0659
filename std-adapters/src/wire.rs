//! Little-endian fields, for the records that ranks exchange.

use std::hash::{BuildHasher, RandomState};

/// Reads fields in turn. Each read gives `None` if the bytes run out.
pub(crate) struct Reader<'a>(&'a [u8]);

/// Writes fields in turn, into room that the caller sized for its record.
pub(crate) struct Writer<'a>(&'a mut [u8]);

impl<'a> Reader<'a> {
    pub(crate) fn new(bytes: &'a [u8]) -> Self {
        Self(bytes)
    }

    pub(crate) fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (field, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(*field)
    }

    pub(crate) fn rest(self) -> &'a [u8] {
        self.0
    }
}

impl<'a> Writer<'a> {
    pub(crate) fn new(room: &'a mut [u8]) -> Self {
        Self(room)
    }

    pub(crate) fn bytes(self, field: &[u8]) -> Self {
        let (room, rest) = self.0.split_at_mut(field.len());
        room.copy_from_slice(field);
        Self(rest)
    }
}

macro_rules! integer_fields {
    ($($integer:ident)*) => {$(
        impl Reader<'_> {
            pub(crate) fn $integer(&mut self) -> Option<$integer> {
                self.array().map($integer::from_le_bytes)
            }
        }

        impl Writer<'_> {
            pub(crate) fn $integer(self, field: $integer) -> Self {
                self.bytes(&field.to_le_bytes())
            }
        }
    )*};
}

integer_fields!(u8 u16 u32 u64);

/// A number that no other call, in any process of the job, is likely to give.
pub(crate) fn unique_id() -> u64 {
    // The process id tells apart forked children, which inherit the hasher's seed.
    RandomState::new().hash_one(std::process::id())
}
