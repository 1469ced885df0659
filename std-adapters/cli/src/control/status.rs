//! What ranks and their supervisor tell each other.

use std::time::Duration;

use nix::sys::signal::Signal;
use pinlane::Rank;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Status {
    /// Rises for as long as the rank's process runs, even when the rank is stuck.
    pub beats: u64,
    /// Rises whenever the rank gets something done.
    pub progress: u64,
    pub iterations: u64,
    /// The peer that the rank has been waiting for since its last progress.
    pub waits_for: Option<u32>,
    /// How many all-gathers the rank has entered.
    pub round: u64,
    /// Its part of the latest, until the answer arrives.
    pub part: Option<Vec<u8>>,
    pub end: Option<Result<Measurement, String>>,
}

/// The answer to an all-gather.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Gathered {
    pub round: u64,
    pub parts: Vec<Vec<u8>>,
}

/// What a rank has to say once it has checked every iteration.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Measurement {
    pub timed: Duration,
    /// Of the last iteration's result, on ranks that have one.
    pub checksum: Option<u64>,
    pub peers_set_up: Option<u64>,
    pub provider: Option<String>,
    pub network: Option<String>,
    #[serde(default)]
    pub gpu: Option<GpuUse>,
}

/// The GPU that had a rank's vectors, and how they reached the network.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct GpuUse {
    pub name: String,
    pub is_staged: bool,
}

/// How a job has ended.
#[derive(Debug, PartialEq)]
pub(crate) enum Verdict {
    /// In rank order.
    Verified(Vec<Measurement>),
    Failed(String),
    Interrupted(Signal),
}

pub(crate) fn all_ranks(ranks: u32) -> impl Iterator<Item = Rank> {
    (0..ranks).map(Rank::new)
}
