//! What a job does, once the command line has been checked. Every rank has the same settings.

use std::time::Duration;

use clap::ValueEnum;
use pinlane::memory::Vendor;
use serde::{Deserialize, Serialize};

use crate::output::counted;
use crate::size::Bytes;

/// The most ranks in a job. Rank 0 of a rendezvous reads a file from each, several times a second.
pub(crate) const MAX_RANKS: u32 = 4096;

/// The most ranks that the binary starts itself, on one machine.
pub(crate) const MAX_LOCAL_RANKS: u32 = 256;

/// The most pages of one `paged` transfer. Each rank keeps lists of them.
pub(crate) const MAX_PAGES: u32 = 1 << 24;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Settings {
    pub op: Op,
    pub ranks: u32,
    pub ranks_per_node: u32,
    /// For `paged`, of one page.
    pub bytes: usize,
    /// 0 unless the op is `paged`.
    #[serde(default)]
    pub pages: u32,
    #[serde(default)]
    pub memory: Memory,
    pub iters: u64,
    pub progress: Progress,
    pub timeout: Duration,
}

impl Settings {
    /// What the op moves, in words.
    pub(crate) fn size(&self) -> String {
        let bytes = Bytes(self.bytes as u128);
        match self.op {
            Op::Paged => format!("{} of {bytes}", counted(self.pages, "page")),
            _ => bytes.to_string(),
        }
    }

    /// How often a rank shows that it is alive: several times within any timeout.
    pub(crate) fn heartbeat(&self) -> Duration {
        (self.timeout / 20).clamp(Duration::from_millis(1), Duration::from_millis(50))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Op {
    /// Sum a vector onto every rank, around a pipelined ring
    Allreduce,
    /// Sum a vector onto every rank, up and down a binary tree
    TreeAllreduce,
    /// Copy rank 0's vector to every rank, along a pipeline
    Broadcast,
    /// Sum a vector onto rank 0, along a pipeline
    Reduce,
    /// Exchange a block between every pair of ranks, through shared slot buffers
    Alltoall,
    /// Time round trips between pairs of ranks
    Pingpong,
    /// Put to and get from the two ring neighbours, through a window
    Rma,
    /// The same, through a dynamic window whose regions come and go
    RmaDynamic,
    /// Write --pages pages of --size bytes to shuffled places in the next rank, in one op
    Paged,
}

impl Op {
    /// Whether the op adds 64-bit elements, rather than only moving bytes.
    pub(crate) fn adds(self) -> bool {
        matches!(self, Self::Allreduce | Self::TreeAllreduce | Self::Reduce)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Progress {
    /// A progress thread for each rank
    Thread,
    /// The rank itself, while it waits
    Inline,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Memory {
    /// Ordinary memory
    #[default]
    Host,
    /// The memory of CUDA device 0
    Cuda,
    /// The memory of HIP device 0
    Hip,
}

impl Memory {
    pub(crate) fn vendor(self) -> Option<Vendor> {
        match self {
            Self::Host => None,
            Self::Cuda => Some(Vendor::Cuda),
            Self::Hip => Some(Vendor::Hip),
        }
    }
}
