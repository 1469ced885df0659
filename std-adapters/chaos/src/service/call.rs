//! The bytes of requests and replies.

use std::hash::{DefaultHasher, Hash, Hasher};

use anyhow::{Context, Result, ensure};
use fastrand::Rng;
use pinlane::buffer::{Block, Buffer, Staging};

use crate::pattern::{Item, Pattern, compare};

const HEADER_LEN: usize = 17;
/// The lengths at which providers change protocol.
const SIZES: [usize; 5] = [64, SHORT, 16 << 10, 128 << 10, LONGEST];
const SHORT: usize = 4 << 10;
pub(super) const LONGEST: usize = 512 << 10;

/// The start of a request, which its reply repeats.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Call {
    /// A hash of the caller's address.
    pub(super) caller: u64,
    /// It is the tag too.
    pub(super) number: u32,
    /// Which life of which client.
    pub(super) part: u32,
    pub(super) wish: Wish,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Wish {
    Reply,
    ShortReply,
    /// The server is to remove the caller.
    Removal,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Way {
    Request,
    Reply,
}

pub(super) fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

impl Call {
    fn body(self, way: Way, pattern: &Pattern) -> &[u8] {
        let mut rng = Rng::with_seed(hash((self.part, self.number, way)));
        let is_short = (way, self.wish) == (Way::Reply, Wish::ShortReply);
        let limit = if is_short { SHORT } else { SIZES[rng.usize(..SIZES.len())] };
        let len = rng.usize(..=limit - HEADER_LEN);
        pattern.part(Item::new(&mut rng, len))
    }

    pub(super) fn write(self, way: Way, pattern: &Pattern, staging: &Staging) -> Result<Block> {
        let body = self.body(way, pattern);
        let header: [&[u8]; 4] = [
            &self.caller.to_le_bytes(),
            &self.number.to_le_bytes(),
            &self.part.to_le_bytes(),
            &[self.wish as u8],
        ];
        let mut block = staging.take(HEADER_LEN + body.len())?;
        block.copy_in(0, &header.concat())?;
        block.copy_in(HEADER_LEN, body)?;
        Ok(block)
    }

    /// Checks every byte of a message.
    pub(super) fn read(message: &[u8], way: Way, pattern: &Pattern) -> Result<Self> {
        ensure!(message.len() >= HEADER_LEN, "a message has only {} bytes", message.len());
        let (header, body) = message.split_at(HEADER_LEN);
        let wishes = [Wish::Reply, Wish::ShortReply, Wish::Removal];
        let call = Self {
            caller: u64::from_le_bytes(header[..8].try_into()?),
            number: u32::from_le_bytes(header[8..12].try_into()?),
            part: u32::from_le_bytes(header[12..16].try_into()?),
            wish: *wishes.get(usize::from(header[16])).context("a damaged header")?,
        };
        compare(body, call.body(way, pattern)).with_context(|| format!("{call:?}"))?;
        Ok(call)
    }
}
