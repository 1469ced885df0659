//! Disjoint pieces of one buffer.

use std::fmt;
use std::ops::{Deref, DerefMut, Range};

use super::part::Part;
use super::range::within;
use super::{Buffer, RangeError, Region};
use crate::domain::{Domain, KeyError, RemoteKey};

/// A part of a buffer that no other piece overlaps, and so a [`Buffer`] itself. The buffer is
/// dropped with its last piece.
///
/// Only [`new`](Self::new) allocates. Splitting and joining are wait-free.
///
/// ```
/// use pinlane::buffer::{Local, Piece, Registered};
///
/// let mut header = Piece::new(Registered::<Local>::new(vec![0; 8].into(), &[])?);
/// let mut body = header.split_off(2)?; // each can go to an op, or a thread, of its own
/// header.fill(1);
/// body.fill(2);
///
/// header.join(body)?;
/// assert_eq!(header.into_inner().unwrap()[..4], [1, 1, 2, 2]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// No byte is in two pieces:
///
/// ```compile_fail,E0599
/// # use pinlane::buffer::{Piece, Registered};
/// fn twice(piece: Piece<Registered>) -> [Piece<Registered>; 2] {
///     [piece.clone(), piece]
/// }
/// ```
///
/// And a piece gives slices only if its buffer does:
///
/// ```compile_fail,E0608
/// # use pinlane::buffer::{Exposed, Piece, Registered};
/// fn first_byte(piece: &Piece<Registered<Exposed>>) -> u8 {
///     piece[0]
/// }
/// ```
pub struct Piece<B>(Part<B>);

impl<B: Buffer> Piece<B> {
    /// One piece, with all of `buffer`.
    pub fn new(buffer: B) -> Self {
        Self(Part::new(buffer))
    }

    /// Splits off the bytes from `at` on, and keeps those before.
    #[inline]
    pub fn split_off(&mut self, at: usize) -> Result<Self, RangeError> {
        let head = within(..at, self.len())?;
        let tail = self.0.share(head.end..self.len());
        self.0.range.end = tail.range.start;
        Ok(Self(tail))
    }

    /// Splits off the bytes before `at`, and keeps the rest.
    #[inline]
    pub fn split_to(&mut self, at: usize) -> Result<Self, RangeError> {
        let head = self.0.share(within(..at, self.len())?);
        self.0.range.start = head.range.end;
        Ok(Self(head))
    }

    /// Takes in `other`, which lies just before or just after this piece in the same buffer.
    #[inline]
    pub fn join(&mut self, other: Self) -> Result<(), JoinError<B>> {
        let (ours, theirs) = (self.range(), other.range());
        if !self.0.is_of_same_buffer(&other.0) {
            return Err(JoinError { piece: other, reason: "they are of different buffers" });
        }
        if ours.end != theirs.start && theirs.end != ours.start {
            return Err(JoinError { piece: other, reason: "they are not next to each other" });
        }
        self.0.range = ours.start.min(theirs.start)..ours.end.max(theirs.end);
        Ok(())
    }

    /// Gives back the whole buffer, or this piece if another has been neither joined nor dropped.
    pub fn into_inner(self) -> Result<B, Self> {
        self.0.into_whole().map_err(Self)
    }

    /// The key with which peers reach these bytes through `domain`. Wait-free; does not allocate.
    ///
    /// # Errors
    ///
    /// The buffer is not [exposed](super::Exposed), or not registered with `domain`.
    pub fn remote_key(&self, domain: &dyn Domain) -> Result<RemoteKey, KeyError> {
        self.region().remote_key(domain, self.range())
    }
}

// SAFETY: the pieces keep the buffer, which nobody borrows meanwhile, and it upholds the rest for
// its range. A split leaves two disjoint ranges, and a join consumes the one that it takes in.
unsafe impl<B: Buffer> Buffer for Piece<B> {
    #[inline]
    fn region(&self) -> &Region {
        self.0.region()
    }

    #[inline]
    fn range(&self) -> Range<usize> {
        self.0.range.clone()
    }
}

impl<B: Deref<Target = [u8]>> Deref for Piece<B> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: no other piece has these bytes, and an op would have to own us to use them.
        unsafe { &*self.0.private_bytes() }
    }
}

impl<B: DerefMut<Target = [u8]>> DerefMut for Piece<B> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and we are borrowed exclusively.
        unsafe { &mut *self.0.private_bytes() }
    }
}

impl<B> fmt::Debug for Piece<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Piece").field(&self.0).finish()
    }
}

/// Two pieces that do not make one. The second is handed back.
#[derive(thiserror::Error)]
#[error("cannot join two pieces: {reason}")]
pub struct JoinError<B> {
    piece: Piece<B>,
    reason: &'static str,
}

impl<B> JoinError<B> {
    /// Gives back the piece that was passed.
    pub fn into_piece(self) -> Piece<B> {
        self.piece
    }
}

impl<B> fmt::Debug for JoinError<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { piece, reason } = self;
        f.debug_struct("JoinError").field("piece", piece).field("reason", reason).finish()
    }
}
