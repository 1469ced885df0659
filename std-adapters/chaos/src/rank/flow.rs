//! One rank's end of a stream.

use anyhow::Result;
use fastrand::Rng;
use pinlane::buffer::{Block, Buffer, Exposed, Registered, Slice, Staging};
use pinlane::domain::RemoteKey;
use pinlane::transport::Endpoint;
use pinlane::window::Window;

use crate::pattern::Pattern;
use crate::plan::Stream;
use crate::protocol::Log;

/// How many of a flow's oldest ops are looked at, to see whether it is time to cancel them.
pub(super) const WATCHED: usize = 32;

pub(super) type Bytes = Slice<Block>;

/// What the flows of a rank work with.
pub(super) struct Tools {
    /// `None` once the rank has closed.
    pub(super) links: Option<Links>,
    pub(super) staging: Staging,
    /// What peers read and write, other than through the window.
    pub(super) exposed: Registered<Exposed>,
    pub(super) pattern: Pattern,
    pub(super) rng: Rng,
    /// Whether the second half of each stream may start.
    pub(super) resumed: bool,
}

pub(super) struct Links {
    pub(super) window: Option<Window>,
    pub(super) endpoint: Endpoint,
    /// To each rank's exposed memory.
    pub(super) keys: Vec<RemoteKey>,
}

impl Tools {
    pub(super) fn buffer(&self, len: usize) -> Result<Bytes> {
        Ok(self.staging.take(len.max(1))?.slice(..len)?)
    }

    /// How many of the stream's transfers may have started by now.
    pub(super) fn allowed(&self, stream: &Stream) -> u32 {
        if self.resumed { stream.count } else { stream.count / 2 }
    }
}

pub(super) trait Flow {
    fn stream(&self) -> &Stream;

    /// Checks the ops that have ended, starts more, and says whether there were any of either.
    fn step(&mut self, tools: &mut Tools) -> Result<bool>;

    /// Starts nothing more.
    fn halt(&mut self);

    fn cancel_all(&mut self);

    /// How many of the transfers that this end starts have ended.
    fn ended(&self) -> u32;

    fn is_done(&self) -> bool;

    fn waiting_for(&self) -> String;

    fn log(&self) -> Log;
}
