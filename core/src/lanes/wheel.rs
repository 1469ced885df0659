//! Hierarchical timer wheels (Varghese and Lauck, 1987), with one bit to a level.

use alloc::collections::TryReserveError;
use alloc::vec::Vec;
use core::mem;

use super::OpId;
use super::list::{List, Node};

/// Ops that wait for a number that only rises, such as the time or a count, to reach their keys.
///
/// Inserting and removing are O(1). An op moves down a level at most once for each bit of its key.
#[derive(Debug)]
pub struct Wheel {
    now: u64,
    len: usize,
    /// Level 0 is due. The keys in level `n` first differ from `now` in bit `n - 1`.
    levels: [List; 65],
}

/// A key and links for each op, which any number of wheels can share. An op is in one at most.
#[derive(Debug)]
pub struct WheelNodes(Vec<Node<u64>>);

impl WheelNodes {
    /// For ops in slots `0..capacity`.
    ///
    /// # Errors
    /// If there is no memory.
    pub fn new(capacity: usize) -> Result<Self, TryReserveError> {
        crate::try_vec(capacity, Node::default).map(Self)
    }
}

impl Wheel {
    /// An empty wheel, at 0.
    pub const EMPTY: Self = Self { now: 0, len: 0, levels: [List::EMPTY; 65] };

    fn level_of(&self, key: u64) -> usize {
        if key <= self.now { 0 } else { (key ^ self.now).ilog2() as usize + 1 }
    }

    /// Whether it has no op.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Adds an op that is in no wheel.
    pub fn insert(&mut self, nodes: &mut WheelNodes, op: OpId, key: u64) {
        nodes.0[op.index()].value = key;
        self.levels[self.level_of(key)].push_back(&mut nodes.0, op.0);
        self.len += 1;
    }

    /// Removes an op that is in this wheel.
    pub fn remove(&mut self, nodes: &mut WheelNodes, op: OpId) {
        self.levels[self.level_of(nodes.0[op.index()].value)].remove(&mut nodes.0, op.0);
        self.len -= 1;
    }

    /// Moves on to `now`, unless it is further already, and removes an op whose key that reaches.
    pub fn pop_due(&mut self, nodes: &mut WheelNodes, now: u64) -> Option<OpId> {
        let passed = self.level_of(now);
        self.now = self.now.max(now);
        for level in 1..=passed {
            let mut list = mem::replace(&mut self.levels[level], List::EMPTY);
            while let Some((op, &mut key)) = list.pop_front(&mut nodes.0) {
                self.levels[self.level_of(key)].push_back(&mut nodes.0, op);
            }
        }
        self.levels[0].pop_front(&mut nodes.0).inspect(|_| self.len -= 1).map(|(op, _)| OpId(op))
    }

    /// One of the ops that are due soonest, and a number before which none is due.
    pub fn soonest(&self) -> Option<(OpId, u64)> {
        let (op, level) =
            self.levels.iter().zip(0u32..).find_map(|(list, n)| list.front().zip(Some(n)))?;
        Some((OpId(op), level.checked_sub(1).map_or(self.now, |bit| (self.now >> bit | 1) << bit)))
    }
}
