//! The data that ranks exchange, and the check of every byte of it.

use std::{error, fmt};

use super::pipeline::PIECE;
use crate::control::Mailbox;

/// The bytes of one element: a little-endian `u64`.
pub(crate) const ELEMENT: usize = size_of::<u64>();

/// What a buffer holds until it is received into, so that a transfer that writes nothing shows.
pub(super) const POISON: u8 = 0xA5;

/// Makes each iteration's data unlike the last's, so that stale data shows. The
/// last iteration has none, which keeps the checksum independent of their number.
#[derive(Clone, Copy)]
pub(super) struct Salt {
    pub iterations_left: u64,
}

impl Salt {
    pub(super) fn new(iterations_left: u64) -> Self {
        Self { iterations_left }
    }
}

/// The endless vector whose element `i` is `factor * (i + 1)`, wrapping.
#[derive(Clone, Copy, Debug)]
pub(super) struct Series {
    factor: u64,
}

impl Series {
    pub(super) fn new(factor: u64) -> Self {
        Self { factor }
    }

    pub(super) fn salted(factor: u64, salt: Salt) -> Self {
        const GOLDEN_RATIO: u64 = 0x9E37_79B9_7F4A_7C15;
        Self::new(factor.wrapping_add(salt.iterations_left.wrapping_mul(GOLDEN_RATIO)))
    }

    /// Writes the part of the vector that starts `offset` bytes in, which is whole elements.
    pub(super) fn fill(self, offset: usize, bytes: &mut [u8]) {
        let (elements, tail) = bytes.as_chunks_mut::<ELEMENT>();
        let mut value = self.factor.wrapping_mul((offset / ELEMENT) as u64 + 1);
        for element in elements {
            *element = value.to_le_bytes();
            value = value.wrapping_add(self.factor);
        }
        tail.copy_from_slice(&value.to_le_bytes()[..tail.len()]);
    }

    /// Compares `bytes` with that same part. Gives their share of the checksum, which is the
    /// wrapping sum of `(i + 1) * element[i]`; a last, partial element is padded with zeros.
    pub(super) fn check(self, offset: usize, bytes: &[u8]) -> Result<u64, Mismatch> {
        let (elements, tail) = bytes.as_chunks::<ELEMENT>();
        let mut weight = (offset / ELEMENT) as u64;
        let mut checksum = 0u64;
        let mut next = |found: u64, mask: u64| {
            weight += 1;
            let expected = self.factor.wrapping_mul(weight) & mask;
            checksum = checksum.wrapping_add(weight.wrapping_mul(found));
            if found == expected {
                Ok(())
            } else {
                Err(Mismatch { index: weight - 1, found, expected })
            }
        };
        for element in elements {
            next(u64::from_le_bytes(*element), u64::MAX)?;
        }
        let mut padded = [0; ELEMENT];
        padded[..tail.len()].copy_from_slice(tail);
        next(u64::from_le_bytes(padded), (1 << (8 * tail.len())) - 1)?;
        Ok(checksum)
    }

    /// Fills a whole vector. A large one takes long, so each piece counts as progress.
    pub(super) fn fill_whole(self, mailbox: &Mailbox, vector: &mut [u8]) {
        for (index, piece) in vector.chunks_mut(PIECE).enumerate() {
            self.fill(index * PIECE, piece);
            mailbox.note_progress();
        }
    }

    /// Checks a whole vector, likewise.
    pub(super) fn check_whole(self, mailbox: &Mailbox, vector: &[u8]) -> Result<u64, Mismatch> {
        vector.chunks(PIECE).enumerate().try_fold(0u64, |checksum, (index, piece)| {
            mailbox.note_progress();
            Ok(checksum.wrapping_add(self.check(index * PIECE, piece)?))
        })
    }
}

/// Adds `terms` to `sums`, element by element.
pub(super) fn add(sums: &mut [u8], terms: &[u8]) {
    let (sums, terms) = (sums.as_chunks_mut::<ELEMENT>().0, terms.as_chunks::<ELEMENT>().0);
    for (sum, term) in sums.iter_mut().zip(terms) {
        *sum = u64::from_le_bytes(*sum).wrapping_add(u64::from_le_bytes(*term)).to_le_bytes();
    }
}

/// The first wrong element.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Mismatch {
    index: u64,
    found: u64,
    expected: u64,
}

impl fmt::Display for Mismatch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { index, found, expected } = self;
        write!(f, "verification failed: element {index} is {found:#x}, but should be {expected:#x}")
    }
}

impl error::Error for Mismatch {}

#[cfg(test)]
mod tests {
    use super::*;

    fn filled(series: Series, offset: usize, len: usize) -> Vec<u8> {
        let mut bytes = vec![POISON; len];
        series.fill(offset, &mut bytes);
        bytes
    }

    #[test]
    fn the_checksum_weighs_each_element_by_its_place() {
        let bytes = filled(Series::new(3), 16, 17);
        assert_eq!(bytes, [9, 0, 0, 0, 0, 0, 0, 0, 12, 0, 0, 0, 0, 0, 0, 0, 15]);
        assert_eq!(Series::new(3).check(16, &bytes), Ok(3 * 9 + 4 * 12 + 5 * 15));
    }

    #[test]
    fn every_flipped_bit_is_found_in_its_element() {
        let series = Series::salted(7, Salt::new(3));
        for len in 0..=27 {
            let good = filled(series, 80, len);
            assert!(series.check(80, &good).is_ok());
            for bit in 0..8 * len {
                let mut bad = good.clone();
                bad[bit / 8] ^= 1 << (bit % 8);
                assert_eq!(series.check(80, &bad).unwrap_err().index, 10 + bit as u64 / 64);
            }
        }
    }

    #[test]
    fn misplaced_stale_and_unwritten_data_are_found() {
        let series = Series::salted(1, Salt::new(0));
        assert!(series.check(0, &filled(series, 8, 64)).is_err());
        assert!(series.check(0, &filled(Series::salted(1, Salt::new(1)), 0, 1)).is_err());
        assert!(series.check(0, &[POISON; 8]).is_err());
        assert!(series.check(0, &[0; 8]).is_err());
    }

    #[test]
    fn adding_two_series_adds_their_factors_and_wraps() {
        let mut sums = filled(Series::new(u64::MAX), 0, 64);
        add(&mut sums, &filled(Series::new(5), 0, 64));
        assert_eq!(sums, filled(Series::new(4), 0, 64));
    }
}
