//! A vector in pieces. Each piece is an entry of a registered pool, so that it can move into an op
//! by itself, with no copy.

use std::num::NonZeroU64;

use anyhow::{Context, Result};
use pinlane::buffer::{Buffer, Entry, Pool, Slice};
use pinlane::pattern::Plan;

use super::pipeline::PIECE;
use super::series::{ELEMENT, POISON, Series};
use crate::session::Session;

pub(super) type Piece = Slice<Entry>;

const IN_FLIGHT: &str = "a piece of the vector is still in flight";

pub(super) struct Vector {
    bytes: usize,
    piece_bytes: usize,
    /// `None` while an op has the piece. The last few may be short or empty.
    pieces: Vec<Option<Piece>>,
    /// Room for pieces that are to be added, and for copies.
    spares: Vec<Entry>,
}

impl Vector {
    /// The job's size in equal pieces, as many as some multiple of `multiple`.
    pub(super) fn new(session: &Session<'_>, multiple: usize, spares: usize) -> Result<Self> {
        let bytes = session.settings.bytes;
        let count = bytes.div_ceil(PIECE).max(1).next_multiple_of(multiple);
        let piece_bytes = bytes.div_ceil(count).max(1).next_multiple_of(ELEMENT);
        let pool = Pool::builder(piece_bytes)
            .name("vector")
            .initial(count + spares)
            .max_entries(count + spares)
            .domain(session.domain())
            .build()?;
        let len = |piece: usize| bytes.saturating_sub(piece * piece_bytes).min(piece_bytes);
        let pieces = (0..count).map(|piece| Ok(Some(pool.take()?.slice(..len(piece))?)));
        let pieces = pieces.collect::<Result<_>>()?;
        let spares = (0..spares).map(|_| pool.take()).collect::<Result<_, _>>()?;
        Ok(Self { bytes, piece_bytes, pieces, spares })
    }

    pub(super) fn pieces(&self) -> usize {
        self.pieces.len()
    }

    /// How many bytes into the vector a piece starts.
    pub(super) fn offset(&self, piece: usize) -> usize {
        (piece * self.piece_bytes).min(self.bytes)
    }

    /// How many messages cross each link of `plan` to move this vector.
    pub(super) fn steps(&self, plan: &Plan) -> Result<usize> {
        let step_bytes = NonZeroU64::try_from(self.piece_bytes as u64)?;
        Ok(plan.steps(self.bytes as u64, step_bytes)?.try_into()?)
    }

    pub(super) fn get_mut(&mut self, piece: usize) -> Result<&mut Piece> {
        self.pieces[piece].as_mut().context(IN_FLIGHT)
    }

    pub(super) fn take(&mut self, piece: usize) -> Result<Piece> {
        self.pieces[piece].take().context(IN_FLIGHT)
    }

    pub(super) fn put(&mut self, piece: usize, buffer: Piece) {
        self.pieces[piece] = Some(buffer);
    }

    /// A spare buffer as long as `piece`.
    pub(super) fn take_spare(&mut self, piece: usize) -> Result<Piece> {
        let spare = self.spares.pop().context("every spare buffer is in flight")?;
        Ok(spare.slice(..self.offset(piece + 1) - self.offset(piece))?)
    }

    pub(super) fn put_spare(&mut self, spare: Piece) {
        self.spares.push(spare.into_inner());
    }

    /// Writes `series` into the vector, or poison if there is none. Spares are always poisoned.
    pub(super) fn fill(&mut self, session: &Session<'_>, series: Option<Series>) -> Result<()> {
        for piece in 0..self.pieces() {
            let offset = self.offset(piece);
            match series {
                Some(series) => series.fill(offset, self.get_mut(piece)?),
                None => self.get_mut(piece)?.fill(POISON),
            }
            session.mailbox.note_progress();
        }
        self.spares.iter_mut().for_each(|spare| spare.fill(POISON));
        Ok(())
    }

    /// Checks every byte against `series`, and gives the checksum.
    pub(super) fn check(&self, session: &Session<'_>, series: Series) -> Result<u64> {
        self.pieces.iter().enumerate().try_fold(0u64, |checksum, (piece, buffer)| {
            let share = series.check(self.offset(piece), buffer.as_ref().context(IN_FLIGHT)?)?;
            session.mailbox.note_progress();
            Ok(checksum.wrapping_add(share))
        })
    }
}
