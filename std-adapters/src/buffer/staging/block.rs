use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;

use pinlane_core::bins::Item;

use super::heap::Piece;
use crate::buffer::views::views;
use crate::buffer::{Buffer, Exposure, Local, Region};

/// A [`Buffer`] from a [`Staging`](super::Staging) allocator, of the length that was asked for.
///
/// Dropping it, on any thread, frees it; that is lock-free and does not allocate. A block may
/// outlive its allocator. It then keeps only its own segment, which the last such block releases.
///
/// A block that peers can write gives no slice:
///
/// ```compile_fail,E0608
/// # use pinlane::buffer::{Block, Exposed};
/// fn first_byte(block: &Block<Exposed>) -> u8 {
///     block[0]
/// }
/// ```
///
/// And a slice cannot outlive its block:
///
/// ```compile_fail,E0505
/// # fn misuse(block: pinlane::buffer::Block) -> u8 {
/// let bytes = &block[..];
/// drop(block);
/// bytes[0]
/// # }
/// ```
pub struct Block<E: Exposure = Local> {
    /// Its weight is the block's length, so the allocator can add up the live bytes.
    piece: Item<Piece>,
    exposure: PhantomData<E>,
}

static_assertions::assert_eq_size!(Option<Block>, usize);
static_assertions::assert_impl_all!(Block: Send, Sync);

impl<E: Exposure> Block<E> {
    /// # Safety
    ///
    /// The piece has at least `len` bytes, of a region that was registered for `E`.
    #[inline]
    pub(super) unsafe fn new(piece: Item<Piece>, len: usize) -> Self {
        debug_assert!(len <= piece.size);
        piece.set_weight(len);
        Self { piece, exposure: PhantomData }
    }
}

// SAFETY: the heap cuts no two pieces from the same bytes, and an item has one owner. The piece
// keeps its region alive, and bytes are lent only through borrows of the block.
unsafe impl<E: Exposure> Buffer for Block<E> {
    #[inline]
    fn region(&self) -> &Region {
        &self.piece.region
    }

    #[inline]
    fn range(&self) -> Range<usize> {
        self.piece.offset..self.piece.offset + self.piece.weight()
    }

    #[inline]
    fn len(&self) -> usize {
        self.piece.weight()
    }
}

views!(Block);

impl<E: Exposure> fmt::Debug for Block<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Block").field("address", &self.address()).field("len", &self.len()).finish()
    }
}
