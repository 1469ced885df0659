//! The names that `Lanes` deals in.

/// Which way a lane's data moves. Between lanes, receives are polled before sends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Direction {
    /// Data arrives.
    Receive,
    /// Data leaves, or the ops move none.
    Send,
}

/// The number of a lane. Lanes are stored densely, so keep the numbers small.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct LaneId(pub(super) u32);

impl LaneId {
    /// The lane with this number.
    #[inline]
    pub const fn new(number: u32) -> Self {
        Self(number)
    }

    /// The lane's number.
    #[inline]
    pub const fn get(self) -> u32 {
        self.0
    }
}

/// Names the slot of one op. It may name another op once that one has been removed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct OpId(pub(super) u32);

impl OpId {
    /// The slot with this number.
    #[inline]
    pub const fn new(number: u32) -> Self {
        Self(number)
    }

    /// The slot's number.
    #[inline]
    pub const fn get(self) -> u32 {
        self.0
    }

    /// The slot's number, as an index into a list with one item per slot.
    #[inline]
    pub const fn index(self) -> usize {
        self.0 as usize
    }
}

/// Wakes one parked op. A stale or foreign token does no more than cause a needless poll.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Token(pub(super) u64);

impl Token {
    /// The slot of the op that this token was made for.
    #[inline]
    pub const fn op(self) -> OpId {
        OpId(self.0 as u32)
    }

    /// The token as a number, to keep in a completion context or pass through C.
    #[inline]
    pub const fn to_bits(self) -> u64 {
        self.0
    }

    /// The inverse of [`to_bits`](Self::to_bits). Any number is safe to use.
    #[inline]
    pub const fn from_bits(bits: u64) -> Self {
        Self(bits)
    }
}

/// Where an op goes in its lane.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Placement {
    /// Consecutive ops of a lane with the same number form a group. `None` is a group of one.
    pub group: Option<u64>,
    /// The op, and all behind it, wait for `Lanes::release`.
    pub held: bool,
    /// The op begins a group, waits until every earlier op has left the lane, and is rejected if
    /// one of them did not succeed: see `Lanes::record_failure`.
    pub dependent: bool,
}

/// How far an op has got.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Phase {
    /// It waits for the ops ahead of it.
    Queued,
    /// It waits to be released, and so do the ops behind it.
    Held,
    /// Its turn has come, and it is polled in every round.
    Running,
    /// It has started, and waits to be woken.
    Parked,
    /// It has left its lane, but a device may still hold its buffers.
    Retained,
}

/// What the caller of `Lanes::next_turn` must do with an op.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Turn {
    /// Poll it.
    Poll,
    /// Remove it without starting it: its lane has failed, or an op that it depends on has.
    Reject,
    /// Ask whether it is still retained.
    Recheck,
}

/// What `Lanes::audit` found wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Corruption {
    /// A list loops, or its links disagree.
    #[error("a list of ops loops or is broken")]
    Looped,
    /// The ops that should be on a list are not the ops that are.
    #[error("{expected} ops should be listed, but {found} are")]
    Lost {
        /// How many ops are waiting or ready.
        expected: usize,
        /// How many the lists reach.
        found: usize,
    },
}
