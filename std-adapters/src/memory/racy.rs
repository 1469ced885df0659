//! Copies to and from host memory that others may be copying at the same time.
//!
//! Atomic accesses of different sizes must not race, so each byte is always reached the same way:
//! through its aligned word if all of that word lies in the span, and as a byte otherwise.

use pinlane_core::sync::{AtomicU8, AtomicUsize, Ordering};

use super::Span;

const WORD: usize = size_of::<usize>();

/// The atomics that hold the next bytes of a copy.
enum Unit<'a> {
    Byte(&'a AtomicU8),
    /// A word of which the copy covers only some bytes, starting at this one.
    PartOfWord(&'a AtomicUsize, usize),
    Words(&'a [AtomicUsize]),
}

/// Finds the unit at `offset`, and how many of the `wanted` bytes it holds.
///
/// # Safety
///
/// `wanted` is not 0, and the contract of [`load`] holds for those bytes during `'a`.
unsafe fn unit_at<'a>(span: Span, offset: usize, wanted: usize) -> (Unit<'a>, usize) {
    let byte = span.address().wrapping_add(offset);
    let skipped = byte.addr() % WORD;
    let word = byte.wrapping_sub(skipped).cast::<AtomicUsize>();
    if skipped > offset || offset - skipped + WORD > span.len() {
        // SAFETY: the caller vouches for this byte, and an atomic has its integer's layout.
        (Unit::Byte(unsafe { &*byte.cast() }), 1)
    } else if skipped > 0 || wanted < WORD {
        // SAFETY: the word is aligned, and the test above found all of it inside the span.
        (Unit::PartOfWord(unsafe { &*word }, skipped), wanted.min(WORD - skipped))
    } else {
        let count = wanted / WORD;
        // SAFETY: the words are aligned, and lie within the bytes that the caller vouches for.
        (Unit::Words(unsafe { std::slice::from_raw_parts(word, count) }), count * WORD)
    }
}

/// Fills `target` from `offset` in `span`.
///
/// # Safety
///
/// `span` is live, initialised host memory that holds the range, and the only accesses that this
/// process makes to it meanwhile are through this module, with the same `span`.
pub(crate) unsafe fn load(span: Span, mut offset: usize, mut target: &mut [u8]) {
    while !target.is_empty() {
        // SAFETY: what is left of the range is inside the range that the caller vouches for.
        let (unit, len) = unsafe { unit_at(span, offset, target.len()) };
        let (part, rest) = target.split_at_mut(len);
        match unit {
            Unit::Byte(byte) => part[0] = byte.load(Ordering::Relaxed),
            Unit::PartOfWord(word, from) => {
                part.copy_from_slice(&word.load(Ordering::Relaxed).to_ne_bytes()[from..][..len]);
            }
            Unit::Words(words) => {
                for (bytes, word) in part.as_chunks_mut().0.iter_mut().zip(words) {
                    *bytes = word.load(Ordering::Relaxed).to_ne_bytes();
                }
            }
        }
        (offset, target) = (offset + len, rest);
    }
}

/// Copies `source` to `offset` in `span`.
///
/// # Safety
///
/// As for [`load`].
pub(crate) unsafe fn store(span: Span, mut offset: usize, mut source: &[u8]) {
    while !source.is_empty() {
        // SAFETY: what is left of the range is inside the range that the caller vouches for.
        let (unit, len) = unsafe { unit_at(span, offset, source.len()) };
        let (part, rest) = source.split_at(len);
        match unit {
            Unit::Byte(byte) => byte.store(part[0], Ordering::Relaxed),
            Unit::PartOfWord(word, from) => merge(word, from, part),
            Unit::Words(words) => {
                for (bytes, word) in part.as_chunks().0.iter().zip(words) {
                    word.store(usize::from_ne_bytes(*bytes), Ordering::Relaxed);
                }
            }
        }
        (offset, source) = (offset + len, rest);
    }
}

/// Writes some bytes of a word, and keeps what a neighbour writes to the others.
fn merge(word: &AtomicUsize, from: usize, part: &[u8]) {
    let mut old = word.load(Ordering::Relaxed);
    loop {
        let mut new = old.to_ne_bytes();
        new[from..][..part.len()].copy_from_slice(part);
        let new = usize::from_ne_bytes(new);
        match word.compare_exchange_weak(old, new, Ordering::Relaxed, Ordering::Relaxed) {
            Ok(_) => return,
            Err(current) => old = current,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::MemoryKind;

    #[test]
    fn every_range_of_a_ragged_span_copies_exactly() {
        let source: Vec<u8> = (1..=27).collect();
        for start in 0..WORD {
            for offset in 0..=27 {
                for len in 0..=27 - offset {
                    let mut bytes = [0u8; 48];
                    let span = Span::new(bytes[start..].as_mut_ptr(), 27, MemoryKind::Host);
                    let mut back = vec![0; len];
                    // SAFETY: the range is inside the span, and the span inside `bytes`.
                    unsafe {
                        store(span, offset, &source[..len]);
                        load(span, offset, &mut back);
                    }
                    let mut expected = [0u8; 48];
                    expected[start + offset..][..len].copy_from_slice(&source[..len]);
                    assert_eq!((bytes, &back[..]), (expected, &source[..len]));
                }
            }
        }
    }
}
