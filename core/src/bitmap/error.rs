use super::MAX_SLOTS;

/// Why a bitmap or an id pool could not be made.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum CapacityError {
    /// The capacity is above [`MAX_SLOTS`].
    #[error("a capacity of {capacity} is above the limit of {MAX_SLOTS}")]
    TooLarge {
        /// What was asked for.
        capacity: usize,
    },
    /// The allocator refused.
    #[error("out of memory for a bitmap of {capacity} slots")]
    OutOfMemory {
        /// What was asked for.
        capacity: usize,
    },
}

/// Why no run was taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum TakeError {
    /// No aligned run of that length is free now.
    #[error("no aligned run of that length is free")]
    Full,
    /// The run is longer than the whole map, so trying again cannot help.
    #[error("a run of {len} slots cannot fit in a map of {capacity}")]
    TooLong {
        /// The length asked for.
        len: usize,
        /// The slots in the map.
        capacity: usize,
    },
    /// The length is not a power of two. Zero is not one.
    #[error("the length of a run must be a power of two, not {len}")]
    NotPowerOfTwo {
        /// The length asked for.
        len: usize,
    },
}

/// Why a free by index was refused. A refused free changes nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum FreeError {
    /// There is no such slot or id.
    #[error("index {index} is out of range: the capacity is {capacity}")]
    OutOfRange {
        /// The index given.
        index: usize,
        /// The number of slots or ids.
        capacity: usize,
    },
    /// It is free already: a double free, or it was never taken.
    #[error("index {index} is already free")]
    AlreadyFree {
        /// The index given.
        index: usize,
    },
    /// The slot is part of a run that starts before it.
    #[error("index {index} is inside a run, not at its start")]
    InsideRun {
        /// The index given.
        index: usize,
    },
    /// A run of another length starts there.
    #[error("the run at index {index} has {actual} slots, not {given}")]
    WrongLength {
        /// The index given.
        index: usize,
        /// The length given.
        given: usize,
        /// The length of the run.
        actual: usize,
    },
    /// An owning handle has it, and only dropping that handle frees it.
    #[error("index {index} belongs to a handle: drop the handle to free it")]
    HeldByHandle {
        /// The index given.
        index: usize,
    },
}
