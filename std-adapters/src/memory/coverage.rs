//! Counts, for each address, the ranges that cover it.

use std::collections::BTreeMap;
use std::ops::Range;

use super::{Span, page_size};

/// For what the system does once to a page that many ranges share, such as locking or pinning it.
#[derive(Debug, Default)]
pub(crate) struct Coverage {
    /// The count from each address up to the next. It starts at 0, and neighbours differ.
    counts: BTreeMap<usize, usize>,
}

impl Coverage {
    pub(crate) fn add(&mut self, range: Range<usize>) {
        self.change(range, |count| count + 1);
    }

    /// Undoes one [`add`](Self::add) of the same range.
    pub(crate) fn remove(&mut self, range: Range<usize>) {
        self.change(range, |count| count - 1);
    }

    /// The longest parts of `range` that nothing covers, in order.
    pub(crate) fn gaps(&self, range: Range<usize>) -> Vec<Range<usize>> {
        self.runs(range, |count| count == 0)
    }

    /// The longest parts of `range` that something covers, in order.
    pub(crate) fn covered(&self, range: Range<usize>) -> Vec<Range<usize>> {
        self.runs(range, |count| count > 0)
    }

    fn runs(&self, range: Range<usize>, is_wanted: impl Fn(usize) -> bool) -> Vec<Range<usize>> {
        let first = (&range.start, &self.count_at(range.start));
        let (mut runs, mut start) = (Vec::new(), None);
        for (&address, &count) in [first].into_iter().chain(self.counts.range(range.clone())) {
            if is_wanted(count) {
                start.get_or_insert(address);
            } else {
                runs.extend(start.take().map(|start| start..address));
            }
        }
        runs.extend(start.map(|start| start..range.end));
        runs
    }

    fn count_at(&self, address: usize) -> usize {
        self.counts.range(..=address).next_back().map_or(0, |(_, &count)| count)
    }

    fn change(&mut self, range: Range<usize>, change: impl Fn(usize) -> usize) {
        let edges = [range.start, range.end];
        for edge in edges {
            self.counts.insert(edge, self.count_at(edge));
        }
        self.counts.range_mut(range).for_each(|(_, count)| *count = change(*count));
        for edge in edges {
            if self.count_at(edge) == edge.checked_sub(1).map_or(0, |before| self.count_at(before))
            {
                self.counts.remove(&edge);
            }
        }
    }
}

impl Span {
    /// Its addresses, for a span that exists and so cannot wrap around.
    #[inline]
    pub(crate) fn addresses(self) -> Range<usize> {
        self.address().addr()..self.address().addr() + self.len()
    }

    /// The addresses of the pages that it touches.
    pub(crate) fn pages(self) -> Range<usize> {
        let (Range { start, end }, page) = (self.addresses(), page_size());
        start - start % page..end.next_multiple_of(page)
    }

    /// Other addresses of the same memory.
    pub(crate) fn with_addresses(self, range: Range<usize>) -> Self {
        Self::new(self.address().with_addr(range.start), range.len(), self.kind())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn gaps_are_exactly_the_addresses_that_nothing_covers() {
        let ranges: Vec<_> = (0..6).flat_map(|at| (at + 1..7).map(move |end| at..end)).collect();
        for others in ranges.iter().flat_map(|a| ranges.iter().map(|b| [a.clone(), b.clone()])) {
            let mut coverage = Coverage::default();
            others.iter().for_each(|other| coverage.add(other.clone()));
            for whole in &ranges {
                coverage.add(whole.clone());
                coverage.remove(whole.clone());
                let is_free = |at: &usize| !others.iter().any(|other| other.contains(at));
                let (gaps, covered) =
                    (coverage.gaps(whole.clone()), coverage.covered(whole.clone()));
                assert!(
                    gaps.windows(2).chain(covered.windows(2)).all(|two| two[0].end < two[1].start)
                );
                assert!(gaps.into_iter().flatten().eq(whole.clone().filter(is_free)));
                assert!(covered.into_iter().flatten().eq(whole.clone().filter(|at| !is_free(at))));
            }
            others.into_iter().for_each(|other| coverage.remove(other));
            assert!(coverage.counts.is_empty());
        }
    }
}
