//! Seeing what an engine is doing.

use std::fmt;
use std::time::Duration;

use pinlane_core::lanes::Corruption;

use super::{Direction, LaneId, OpError, Phase, WaitError};

/// What an engine held at one moment. Its `Display` is meant for a log.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Snapshot {
    /// The lanes that have ops or have failed.
    pub lanes: Vec<LaneSnapshot>,
    /// The ops that are resolved, but whose buffers a device may still hold.
    pub retained: Vec<OpSnapshot>,
    /// How many ops have been leaked, because they could not be shown to be released.
    pub leaked: usize,
    /// The state of the descriptor pool.
    pub descriptors: DescriptorCounts,
    /// Why the engine has stopped, if it has.
    pub stopped: Option<OpError>,
}

impl Snapshot {
    /// Every op: those on lanes, in order, and then the retained.
    pub fn ops(&self) -> impl Iterator<Item = &OpSnapshot> {
        self.lanes.iter().flat_map(|lane| lane.groups.iter().flatten()).chain(&self.retained)
    }

    /// The op that the engine has had for longest.
    pub fn oldest(&self) -> Option<&OpSnapshot> {
        self.ops().min_by_key(|op| std::cmp::Reverse(op.age))
    }
}

/// One lane of a [`Snapshot`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LaneSnapshot {
    /// Its [number](super::Lane::id).
    pub id: LaneId,
    /// Which way its data moves.
    pub direction: Direction,
    /// What failed it. The engine learns of a reset with the next op.
    pub failure: Option<OpError>,
    /// Its groups, in the order in which they run.
    pub groups: Vec<Vec<OpSnapshot>>,
}

/// One op of a [`Snapshot`] or a [`Report`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct OpSnapshot {
    /// The name of its type.
    pub kind: &'static str,
    /// The lane that it was submitted to.
    pub lane: LaneId,
    /// How far it has got.
    pub phase: Phase,
    /// How long ago the engine first saw it, to within a tick of the kernel's clock.
    pub age: Duration,
}

/// Where an engine's descriptors are. The counts add up only while no thread submits or waits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DescriptorCounts {
    /// How many there may be: the engine's [`max_in_flight`](super::EngineBuilder::max_in_flight).
    pub limit: usize,
    /// How many have been made.
    pub capacity: usize,
    /// In the pool.
    pub available: usize,
    /// In a batch, kept by a submitter, or on their way to the engine.
    pub staged: usize,
    /// With the engine.
    pub active: usize,
    /// Resolved, and waiting for their tickets to take the outcome.
    pub unclaimed: usize,
}

/// What kept a drain or a shutdown from finishing cleanly.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Report {
    /// The ops that had not ended, or were retained, at the deadline.
    pub stuck: Vec<OpSnapshot>,
    /// Set if the engine did not answer within its grace period, so that `stuck` is not known.
    /// It names the type of the op that, or whose callback, has not returned, or is "a source".
    pub blocked_in: Option<&'static str>,
    /// How many ops have been leaked, because they could not be shown to be released.
    pub leaked: usize,
    /// Set if nothing was done, because the caller is a forked child of the engine's process.
    pub forked: bool,
}

impl std::error::Error for Report {}

/// What an [audit](super::Handle::audit) found.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum AuditError {
    /// The engine did not answer.
    #[error("cannot audit the engine: {0}")]
    Unanswered(#[from] WaitError),
    /// The lists of ops are damaged.
    #[error(transparent)]
    Lanes(#[from] Corruption),
    /// Descriptors are missing from a list, or are on it twice.
    #[error("{expected} descriptors should be {place}, but {found} are")]
    Miscounted {
        /// Where they were looked for.
        place: &'static str,
        /// How many say that they are there.
        expected: usize,
        /// How many were found.
        found: usize,
    },
}

/// How many ops a message lists.
const LISTED: usize = 8;

fn list<'a>(f: &mut fmt::Formatter<'_>, ops: impl Iterator<Item = &'a OpSnapshot>) -> fmt::Result {
    let mut ops = ops.enumerate();
    for (index, op) in ops.by_ref().take(LISTED) {
        write!(f, "{} {op}", if index == 0 { ":" } else { ";" })?;
    }
    match ops.count() {
        0 => Ok(()),
        more => write!(f, "; and {more} more"),
    }
}

impl fmt::Display for OpSnapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { kind, lane, phase, age } = self;
        write!(f, "{kind} on lane {} ({phase:?}, {age:.1?} old)", lane.get())
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.blocked_in {
            _ if self.forked => f.write_str(super::error::FORKED)?,
            Some(kind) => write!(f, "the engine is blocked in {kind}")?,
            None => write!(f, "{} op(s) stuck", self.stuck.len())?,
        }
        list(f, self.stuck.iter())?;
        match self.leaked {
            0 => Ok(()),
            leaked => write!(f, "; {leaked} op(s) leaked, as a device may hold their buffers"),
        }
    }
}

impl fmt::Display for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let DescriptorCounts { limit, available, staged, active, unclaimed, .. } = self.descriptors;
        write!(f, "{active} active, {staged} staged, {unclaimed} unclaimed, {available} free")?;
        write!(f, " of at most {limit}; {} leaked", self.leaked)?;
        if let Some(reason) = &self.stopped {
            write!(f, "\n{reason}")?;
        }
        for LaneSnapshot { id, direction, failure, groups } in &self.lanes {
            write!(f, "\nlane {} ({direction:?}), {} group(s)", id.get(), groups.len())?;
            if let Some(failure) = failure {
                write!(f, ", failed ({failure})")?;
            }
            list(f, groups.iter().flatten())?;
        }
        if !self.retained.is_empty() {
            write!(f, "\nretained")?;
        }
        list(f, self.retained.iter())
    }
}
