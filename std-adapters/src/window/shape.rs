//! How big a rank's part of a window is, and how displacements count within it.

use std::fmt;

use super::frame::{Decoder, Encoder, require};
use super::{RecordError, WindowError};
use crate::Rank;

/// The size of one rank's part of a window, and the unit in which peers count their way into it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Shape {
    /// In bytes.
    pub size: u64,
    /// The bytes in one step of a displacement. It is never 0.
    pub displacement_unit: u32,
}

impl Shape {
    /// The byte offset of `displacement` in `rank`'s part, if `len` bytes fit there.
    #[inline]
    pub(super) fn offset(
        self,
        rank: Rank,
        displacement: u64,
        len: u64,
    ) -> Result<u64, WindowError> {
        let fits = |offset: &u64| offset.checked_add(len).is_some_and(|end| end <= self.size);
        match displacement.checked_mul(self.displacement_unit.into()).filter(fits) {
            Some(offset) => Ok(offset),
            None => Err(WindowError::OutOfRange { rank, displacement, len, shape: self }),
        }
    }

    pub(super) fn encode(self, frame: Encoder) -> Encoder {
        frame.u64(self.size).u32(self.displacement_unit)
    }

    pub(super) fn decode(from: &mut Decoder<'_>) -> Result<Self, RecordError> {
        let shape = Self { size: from.u64()?, displacement_unit: from.u32()? };
        require(shape.displacement_unit > 0, "its displacement unit is 0")?;
        Ok(shape)
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes (displacement unit {})", self.size, self.displacement_unit)
    }
}
