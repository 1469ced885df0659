//! Walks two checked lists side by side, and cuts them into posts.

use super::PageList;
use crate::transport::segments::{Segment, SegmentLimits, SegmentList, Segments};

/// A post ends after this many steps, however tiny its pages are, which bounds the time to cut it.
const MOST_STEPS_PER_POST: usize = 4096;

/// How far both lists have been cut.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Walk {
    local: Cursor,
    remote: Cursor,
}

#[derive(Clone, Copy, Debug, Default)]
struct Cursor {
    /// The position of the next entry.
    next: usize,
    /// What is left of the entry before it.
    rest: Segment,
}

impl Cursor {
    /// Moves to the next entry if this one is used up. `false` at the end of the list.
    #[inline]
    fn refill(&mut self, list: &PageList) -> bool {
        if self.rest.len == 0 {
            let Some(segment) = list.segment(self.next) else { return false };
            (self.next, self.rest) = (self.next + 1, segment);
        }
        true
    }

    /// Whether its next bytes continue the last of `segments`, or there is room for another.
    #[inline]
    fn fits(&self, segments: &SegmentList, limit: usize) -> bool {
        segments.len() < limit || segments.last().is_some_and(|last| self.continues(last))
    }

    #[inline]
    fn continues(&self, segment: &Segment) -> bool {
        segment.offset + segment.len == self.rest.offset
    }

    /// Moves `len` bytes, which fit, into `segments`.
    #[inline]
    fn take(&mut self, len: usize, segments: &mut SegmentList) {
        match segments.last_mut() {
            Some(last) if self.continues(last) => last.len += len,
            _ => segments.push(Segment { len, ..self.rest }).expect("the caller made sure of room"),
        }
        self.rest = Segment { offset: self.rest.offset + len, len: self.rest.len - len };
    }
}

impl Walk {
    /// Whether the next cut is sure to find bytes.
    pub(super) fn has_bytes_at_hand(&self) -> bool {
        self.local.rest.len > 0 && self.remote.rest.len > 0
    }

    /// Fills `post` with the next bytes, up to `most_bytes`, and says how many. That can be 0 before
    /// the end, after a long row of empty ranges.
    pub(super) fn cut(
        &mut self,
        [local, remote]: &[PageList; 2],
        limits: SegmentLimits,
        most_bytes: usize,
        post: &mut Segments,
    ) -> usize {
        post.local.clear();
        post.remote.clear();
        let mut bytes = 0;
        for _ in 0..MOST_STEPS_PER_POST {
            if bytes == most_bytes || !self.local.refill(local) || !self.remote.refill(remote) {
                break;
            }
            let len = self.local.rest.len.min(self.remote.rest.len).min(most_bytes - bytes);
            if len == 0 {
                continue;
            }
            if !self.local.fits(&post.local, limits.local)
                || !self.remote.fits(&post.remote, limits.remote)
            {
                break;
            }
            self.local.take(len, &mut post.local);
            self.remote.take(len, &mut post.remote);
            bytes += len;
        }
        bytes
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn total(list: &PageList) -> usize {
        (0..list.len()).map(|position| list.get(position).unwrap().len()).sum()
    }

    fn posts(lists: &[PageList; 2], limits: SegmentLimits, most_bytes: usize) -> Vec<Segments> {
        let (mut walk, mut left, mut posts) = (Walk::default(), total(&lists[0]), Vec::new());
        while left > 0 {
            let mut post = Segments::default();
            left -= walk.cut(lists, limits, most_bytes, &mut post);
            posts.push(post);
        }
        posts
    }

    fn count(local: Vec<u32>, remote: Vec<u32>, limits: (usize, usize)) -> usize {
        let lists = [local, remote].map(|numbers| PageList::numbered(numbers, 100));
        posts(&lists, SegmentLimits::new(limits.0, limits.1), usize::MAX).len()
    }

    #[test]
    fn neighbours_merge_on_each_side_and_the_rest_go_as_many_to_a_post_as_allowed() {
        let (row, gaps) = (|| (0..64).collect(), || (0..64).map(|n| 2 * n).collect());
        assert_eq!(count(row(), row(), (1, 1)), 1);
        assert_eq!(count(gaps(), gaps(), (4, 4)), 16);
        assert_eq!(count(gaps(), row(), (4, 1)), 16);
        assert_eq!(count(row(), gaps(), (4, 1)), 64);
        assert_eq!(count(row(), (0..64).map(|n| n + n / 8).collect(), (1, 4)), 2);
    }

    #[test]
    fn a_long_row_of_empty_ranges_takes_several_calls_and_loses_nothing() {
        let mut ranges = vec![5..5; 2 * MOST_STEPS_PER_POST];
        ranges.push(7..9);
        let lists = [PageList::ranges(ranges), PageList::contiguous(0..2)];
        let posts = posts(&lists, SegmentLimits::new(1, 1), 100);
        assert_eq!(posts.iter().map(|post| post.local.len()).collect::<Vec<_>>(), [0, 0, 1]);
        assert_eq!(posts[2].run_at(0), Some((Segment { offset: 7, len: 2 }, 0)));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(16), ..Default::default() })]

        #[test]
        fn posts_pair_up_the_bytes_of_both_lists_in_order_and_keep_to_the_limits(
            sides in [vec((0..12_usize, 0..5_usize), 0..40), vec((0..12_usize, 0..5_usize), 0..40)],
            limits in (1..=4_usize, 1..=4_usize),
            most_bytes in 1..30_usize,
        ) {
            let mut sides = sides.map(|side| side.iter().map(|&(at, len)| at..at + len).collect::<Vec<_>>());
            let lens = sides.each_ref().map(|side| side.iter().map(|range| range.len()).sum::<usize>());
            sides[usize::from(lens[0] > lens[1])].push(0..lens[0].abs_diff(lens[1]));
            let [local, remote] = sides.clone().map(|side| side.into_iter().flatten());
            let expected: Vec<_> = local.zip(remote).collect();

            let (lists, mut pairs) = (sides.map(PageList::ranges), Vec::new());
            for post in posts(&lists, SegmentLimits::new(limits.0, limits.1), most_bytes) {
                prop_assert!(post.local.len() <= limits.0 && post.remote.len() <= limits.1);
                let mut done = 0;
                while let Some((Segment { offset, len }, remote)) = post.run_at(done) {
                    pairs.extend((offset..offset + len).zip(remote..));
                    done += len;
                }
                prop_assert!(0 < done && done <= most_bytes);
                for side in [&post.local, &post.remote] {
                    prop_assert_eq!(side.iter().map(|segment| segment.len).sum::<usize>(), done);
                }
            }
            prop_assert_eq!(pairs, expected);
        }
    }
}
