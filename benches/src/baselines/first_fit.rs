//! A first-fit allocator of offsets, which keeps its gaps in address order and merges them.

use std::ops::Range;

const GRANULE: usize = 64;

pub(crate) struct FirstFit {
    gaps: Vec<Range<usize>>,
}

impl FirstFit {
    pub(crate) fn new(bytes: usize) -> Self {
        Self { gaps: std::iter::once(0..bytes).collect() }
    }

    pub(crate) fn allocate(&mut self, bytes: usize) -> Option<Range<usize>> {
        let bytes = bytes.next_multiple_of(GRANULE);
        let index = self.gaps.iter().position(|gap| gap.end - gap.start >= bytes)?;
        let start = self.gaps[index].start;
        self.gaps[index].start += bytes;
        if self.gaps[index].is_empty() {
            self.gaps.remove(index);
        }
        Some(start..start + bytes)
    }

    pub(crate) fn free(&mut self, block: Range<usize>) {
        let next = self.gaps.partition_point(|gap| gap.start < block.start);
        let joins_previous = next > 0 && self.gaps[next - 1].end == block.start;
        let joins_next = self.gaps.get(next).is_some_and(|gap| gap.start == block.end);
        match (joins_previous, joins_next) {
            (true, true) => self.gaps[next - 1].end = self.gaps.remove(next).end,
            (true, false) => self.gaps[next - 1].end = block.end,
            (false, true) => self.gaps[next].start = block.start,
            (false, false) => self.gaps.insert(next, block),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn freed_neighbours_merge_in_any_order() {
        for order in [[0, 1, 2], [2, 1, 0], [0, 2, 1], [1, 0, 2]] {
            let mut heap = FirstFit::new(3 * GRANULE);
            let blocks = [(); 3].map(|()| heap.allocate(1).unwrap());
            assert_eq!(heap.allocate(1), None);
            order.into_iter().for_each(|index| heap.free(blocks[index].clone()));
            assert_eq!(heap.allocate(3 * GRANULE), Some(0..3 * GRANULE));
        }
    }
}
