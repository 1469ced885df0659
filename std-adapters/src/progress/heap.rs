//! Pairing heaps (Fredman, Sedgewick, Sleator and Tarjan, 1986) of ops, linked by index.
//!
//! Any number of heaps share one array of nodes, so none of them allocates: the engine has one
//! heap of deadlines, and one of held ops for each counter. Insertion is O(1), and removal is
//! amortised O(log n).

use std::collections::TryReserveError;

use pinlane_core::lanes::OpId;

const NONE: u32 = u32::MAX;

/// One heap: the index of its least node.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Root(pub(super) u32);

impl Root {
    pub(super) const EMPTY: Self = Self(NONE);
}

#[derive(Clone, Copy)]
struct Node {
    key: u64,
    child: u32,
    sibling: u32,
    /// The sibling before, or the parent of a first child.
    previous: u32,
}

/// The nodes, one per op. An op is in at most one of their heaps.
pub(super) struct Heaps(Vec<Node>);

impl Heaps {
    pub(super) fn new(capacity: usize) -> Result<Self, TryReserveError> {
        let mut nodes = Vec::new();
        nodes.try_reserve_exact(capacity)?;
        nodes.resize(capacity, Node { key: 0, child: NONE, sibling: NONE, previous: NONE });
        Ok(Self(nodes))
    }

    fn node(&mut self, index: u32) -> &mut Node {
        &mut self.0[index as usize]
    }

    #[inline]
    pub(super) fn least(&self, root: Root) -> Option<(OpId, u64)> {
        self.0.get(root.0 as usize).map(|node| (OpId::new(root.0), node.key))
    }

    #[must_use]
    pub(super) fn insert(&mut self, root: Root, op: OpId, key: u64) -> Root {
        *self.node(op.get()) = Node { key, child: NONE, sibling: NONE, previous: NONE };
        Root(self.meld(root.0, op.get()))
    }

    /// Removes `op`, which is in the heap at `root`.
    #[must_use]
    pub(super) fn remove(&mut self, root: Root, op: OpId) -> Root {
        let Node { child, sibling, previous, .. } = *self.node(op.get());
        let children = self.meld_siblings(child);
        if root.0 == op.get() {
            return Root(children);
        }
        let before = self.node(previous);
        *(if before.child == op.get() { &mut before.child } else { &mut before.sibling }) = sibling;
        if sibling != NONE {
            self.node(sibling).previous = previous;
        }
        Root(self.meld(root.0, children))
    }

    /// Joins two trees. The `sibling` and `previous` of a root mean nothing.
    fn meld(&mut self, a: u32, b: u32) -> u32 {
        if a == NONE || b == NONE {
            return a.min(b);
        }
        let (parent, child) = if self.node(a).key <= self.node(b).key { (a, b) } else { (b, a) };
        let sibling = std::mem::replace(&mut self.node(parent).child, child);
        self.node(child).sibling = sibling;
        self.node(child).previous = parent;
        if sibling != NONE {
            self.node(sibling).previous = child;
        }
        parent
    }

    /// Melds neighbours in pairs from the left, and then the pairs from the right.
    fn meld_siblings(&mut self, mut first: u32) -> u32 {
        let mut pairs = NONE;
        while first != NONE {
            let second = self.node(first).sibling;
            let rest = if second == NONE { NONE } else { self.node(second).sibling };
            let pair = self.meld(first, second);
            self.node(pair).sibling = pairs;
            (pairs, first) = (pair, rest);
        }
        let mut root = NONE;
        while pairs != NONE {
            let rest = self.node(pairs).sibling;
            root = self.meld(root, pairs);
            pairs = rest;
        }
        root
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(4), ..Default::default() })]

        #[test]
        fn heaps_that_share_nodes_each_give_their_least_key(
            steps in prop::collection::vec((0..32u32, 0..16u64), 0..200),
        ) {
            let mut heaps = Heaps::new(32).unwrap();
            let (mut roots, mut keys) = ([Root::EMPTY; 2], [None; 32]);
            for (op, key) in steps {
                let (op, heap) = (OpId::new(op), op as usize % 2);
                roots[heap] = match keys[op.index()].take() {
                    Some(_) => heaps.remove(roots[heap], op),
                    None => heaps.insert(roots[heap], op, *keys[op.index()].insert(key)),
                };
                let least = heaps.least(roots[heap]);
                let expected = keys.iter().skip(heap).step_by(2).flatten().min();
                prop_assert_eq!(least.map(|(_, key)| key), expected.copied());
                prop_assert!(least.is_none_or(|(op, key)| keys[op.index()] == Some(key)));
            }
        }
    }
}
