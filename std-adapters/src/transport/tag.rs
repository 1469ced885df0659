//! Tags, and how they share the provider's tag bits with the source rank.

use std::fmt;

use super::TransportError;
use super::backend::FragmentMark;
use crate::Rank;

/// Tells apart the messages between two ranks. A receive matches on source and tag.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Tag {
    number: u32,
    /// The library's own messages have a space that users cannot name.
    internal: bool,
}

impl Tag {
    /// The tag with this number, which must be at most [`max_tag`](super::Endpoint::max_tag).
    #[inline]
    pub const fn new(number: u32) -> Self {
        Self { number, internal: false }
    }

    pub(crate) const fn internal(number: u32) -> Self {
        Self { number, internal: true }
    }

    /// Marks the empty message that asks whether a peer can be reached. Windows take internal tags
    /// in fours and use three of each, so no receive has this one.
    pub(super) fn probe(layout: TagLayout) -> Self {
        Self::internal(layout.max())
    }

    /// Marks every fragment of a message but the first. These lie between the windows' tags and the
    /// probe's.
    pub(super) fn of_fragments(mark: FragmentMark) -> Self {
        Self::internal((1 << 30) + mark.message())
    }

    /// The tag's number.
    #[inline]
    pub const fn get(self) -> u32 {
        self.number
    }
}

impl From<u32> for Tag {
    fn from(number: u32) -> Self {
        Self::new(number)
    }
}

impl From<Tag> for u32 {
    fn from(tag: Tag) -> Self {
        tag.number
    }
}

impl fmt::Display for Tag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.number.fmt(f)
    }
}

/// The tags that a [receive from anyone](super::Endpoint::recv_any) matches. A [`Tag`] converts into
/// the set of itself alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Tags {
    number: u32,
    ignored: u32,
}

impl Tags {
    /// Every tag.
    pub const ANY: Self = Self::masked(Tag::new(0), u32::MAX);

    /// The tags that differ from `tag` only in the bits that are set in `ignored`.
    #[inline]
    pub const fn masked(tag: Tag, ignored: u32) -> Self {
        Self { number: tag.number & !ignored, ignored }
    }
}

impl From<Tag> for Tags {
    #[inline]
    fn from(tag: Tag) -> Self {
        Self::masked(tag, 0)
    }
}

/// Keeps the line of a receive that ignores some bits apart from that of any one source and tag. It
/// never reaches a provider.
pub(super) const WILDCARD: u64 = 1 << (u64::BITS - 1);

/// From the high bits down: source rank, "internal", tag number.
///
/// Matching on the source's address instead would fail for a message that arrives before its sender
/// has entered the address vector.
#[derive(Clone, Copy, Debug)]
pub(super) struct TagLayout {
    number_bits: u32,
    /// They stop short of [`WILDCARD`].
    source_bits: u32,
}

impl TagLayout {
    const MIN_NUMBER_BITS: u32 = 16;

    /// An open endpoint's ranks take the lower half of what these can count. That is 4 million
    /// joins before a rank comes round again.
    const OPEN_RANKS: u32 = 1 << 23;

    /// `None` if so many ranks leave too few bits for the number.
    pub(super) fn new(tag_bits: u32, ranks: u32) -> Option<Self> {
        let rank_bits = u32::BITS - ranks.saturating_sub(1).leading_zeros();
        let number_bits = tag_bits.min(u64::BITS).checked_sub(rank_bits + 1)?.min(u32::BITS);
        let source_bits = (tag_bits.min(u64::BITS - 1) - number_bits - 1).min(u32::BITS - 1);
        (number_bits >= Self::MIN_NUMBER_BITS).then_some(Self { number_bits, source_bits })
    }

    /// `None` if the provider has too few bits.
    pub(super) fn open(tag_bits: u32) -> Option<Self> {
        Self::new(tag_bits, Self::OPEN_RANKS)
    }

    pub(super) fn max_source(self) -> u32 {
        (1 << self.source_bits) - 1
    }

    pub(super) fn has_source(self, source: u32) -> bool {
        source <= self.max_source()
    }

    pub(super) fn internal_bit(self) -> u64 {
        1 << self.number_bits
    }

    /// `source`, in its place in a tag.
    #[inline]
    pub(super) fn source_bits(self, source: u32) -> u64 {
        u64::from(source) << (self.number_bits + 1)
    }

    /// The tag and the ignored bits that match `tags` from `source`, or from anyone. Both have
    /// [`WILDCARD`] set.
    #[inline]
    pub(super) fn pattern(
        self,
        source: Option<Rank>,
        tags: Tags,
    ) -> Result<(u64, u64), TransportError> {
        let any_source = self.source_bits(if source.is_none() { self.max_source() } else { 0 });
        let ignore = any_source | u64::from(tags.ignored & self.max());
        let tag = self.pack(source.unwrap_or_default(), Tag::new(tags.number))?;
        Ok((tag | ignore | WILDCARD, ignore | WILDCARD))
    }

    /// The source and the number in a user's tag.
    #[inline]
    pub(super) fn unpack(self, tag: u64) -> (Rank, Tag) {
        let source = (tag >> (self.number_bits + 1)) as u32 & self.max_source();
        (Rank::new(source), Tag::new(tag as u32 & self.max()))
    }

    pub(super) fn max(self) -> u32 {
        u32::MAX >> (u32::BITS - self.number_bits)
    }

    #[inline]
    pub(super) fn pack(self, source: Rank, tag: Tag) -> Result<u64, TransportError> {
        if tag.number > self.max() {
            return Err(TransportError::TagTooLarge { tag: tag.number, limit: self.max() });
        }
        let high = u64::from(source.get()) << 1 | u64::from(tag.internal);
        Ok(high << self.number_bits | u64::from(tag.number))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_take_bits_from_the_number_only_when_they_must() {
        let max = |bits, ranks| TagLayout::new(bits, ranks).map(TagLayout::max);
        assert_eq!(max(64, 1), Some(u32::MAX));
        assert_eq!(max(48, 1 << 15), Some(u32::MAX));
        assert_eq!(max(48, (1 << 15) + 1), Some(u32::MAX >> 1));
        assert_eq!(max(32, 1 << 16), None);
    }

    #[test]
    fn the_largest_rank_and_tag_fill_the_bits_exactly() {
        let layout = TagLayout::new(48, 1 << 20).unwrap();
        let last = Rank::new((1 << 20) - 1);
        assert_eq!(layout.pack(last, Tag::internal(layout.max())), Ok((1 << 48) - 1));
        assert_eq!(layout.pack(last, Tag::new(layout.max())), Ok((1 << 48) - 1 - (1 << 27)));
        assert!(layout.pack(last, Tag::new(layout.max() + 1)).is_err());
    }
}
