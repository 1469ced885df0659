//! The bytes that are moved. Each transfer is its own part of one random table, so that making and
//! checking it is a plain copy or comparison.

use anyhow::{Result, bail};
use fastrand::Rng;

/// The longest transfer.
pub(crate) const MAX_LEN: usize = 12 << 20;
/// How many places a transfer can start at.
const STARTS: usize = 1 << 20;
pub(crate) const TABLE_LEN: usize = MAX_LEN + STARTS;

pub(crate) struct Pattern(Vec<u8>);

impl Pattern {
    pub(crate) fn new(seed: u64) -> Self {
        // An odd period, so that bytes that are misplaced by whole segments or pages differ.
        let mut period = vec![0; STARTS + 7];
        Rng::with_seed(seed).fill(&mut period);
        let mut table = period.repeat(TABLE_LEN.div_ceil(period.len()));
        table.truncate(TABLE_LEN);
        Self(table)
    }

    pub(crate) fn table(&self) -> &[u8] {
        &self.0
    }

    pub(crate) fn part(&self, item: Item) -> &[u8] {
        &self.0[item.start..][..item.len]
    }
}

/// Which bytes of the table one transfer moves.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Item {
    pub(crate) start: usize,
    pub(crate) len: usize,
}

impl Item {
    pub(crate) fn new(rng: &mut Rng, len: usize) -> Self {
        Self { start: rng.usize(..STARTS), len }
    }
}

pub(crate) fn compare(found: &[u8], expected: &[u8]) -> Result<()> {
    if found == expected {
        return Ok(());
    }
    if found.len() != expected.len() {
        bail!("it has {} bytes, and should have {}", found.len(), expected.len());
    }
    let wrong: Vec<_> = (0..found.len()).filter(|&at| found[at] != expected[at]).collect();
    let (count, first, last) = (wrong.len(), wrong[0], wrong[wrong.len() - 1]);
    bail!("{count} of its {} bytes are wrong, from offset {first} to {last}", found.len())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_wrong_byte_or_length_is_found() {
        assert!(compare(b"abc", b"abc").is_ok());
        assert!(compare(b"abd", b"abc").unwrap_err().to_string().contains("offset 2"));
        assert!(compare(b"ab", b"abc").is_err());
    }
}
