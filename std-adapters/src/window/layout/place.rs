//! Where a range of a window's bytes is, as seen from this rank.

use crate::Rank;
use crate::domain::{KeyError, RemoteKey};
use crate::window::{Destination, Shape, WindowError};

/// An index into the window's list of endpoints.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct EndpointIndex(pub(crate) u8);

impl EndpointIndex {
    pub(crate) fn get(self) -> usize {
        self.0.into()
    }
}

/// Where a range of bytes starts, and how to get there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    /// This far into our node's segment.
    Segment(u64),
    /// This far into the memory that we created the window over.
    Own(u64),
    /// Behind a key that `host` issued.
    Remote { host: Rank, endpoint: EndpointIndex, key: RemoteKey },
}

impl Place {
    /// The place of `len` bytes at `offset`. Local copies check their own bounds.
    #[inline]
    pub(crate) fn slice(&self, offset: u64, len: u64) -> Result<Self, KeyError> {
        Ok(match *self {
            Self::Segment(start) => Self::Segment(start.saturating_add(offset)),
            Self::Own(start) => Self::Own(start.saturating_add(offset)),
            Self::Remote { host, endpoint, ref key } => {
                Self::Remote { host, endpoint, key: key.slice(offset, len)? }
            }
        })
    }

    /// Who is at fault if this place, which is about `rank`, cannot be reached or is corrupt.
    #[inline]
    pub(crate) fn destination(&self, rank: Rank) -> Destination {
        match *self {
            Self::Remote { host, .. } => Destination::through(rank, host),
            Self::Segment(_) | Self::Own(_) => Destination::direct(rank),
        }
    }
}

impl Shape {
    /// The byte offset of `displacement` in `rank`'s part, if `len` bytes fit there.
    #[inline]
    pub(crate) fn offset(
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
}

/// An offset that is too big for this machine becomes one that every copy refuses.
#[inline]
pub(crate) fn local_offset(offset: u64) -> usize {
    usize::try_from(offset).unwrap_or(usize::MAX)
}
