//! The options of a window.

use std::time::Duration;

use crate::Rank;
use crate::transport::Endpoint;
use crate::window::layout::node::{MAX_NODE_RANKS, Node};
use crate::window::layout::plan::{MAX_ENDPOINTS, MAX_REGIONS};
use crate::window::{Window, WindowError};

/// The options of a [`Window`], starting from [`Window::builder`].
///
/// [`allocate`](Self::allocate), [`create`](Self::create) and [`dynamic`](Self::dynamic) are
/// collective: every rank of the endpoint calls the same one, and all make their windows in the
/// same order. Each blocks for two rounds of messages, and each round for at most the
/// [`timeout`](Self::timeout). If one rank has a bad option or no memory, all of them learn why.
#[derive(Clone, Debug)]
#[must_use]
pub struct WindowBuilder {
    pub(crate) endpoints: Vec<Endpoint>,
    placement: Placement,
    pub(crate) displacement_unit: u32,
    pub(crate) max_regions: u32,
    pub(crate) timeout: Duration,
}

#[derive(Clone, Debug)]
enum Placement {
    With(Vec<Rank>),
    Blocks(u32),
}

impl Window {
    /// Starts on a window between all the ranks of `endpoint`, whose engine will run its ops.
    pub fn builder(endpoint: &Endpoint) -> WindowBuilder {
        WindowBuilder {
            endpoints: vec![endpoint.clone()],
            placement: Placement::With(Vec::new()),
            displacement_unit: 1,
            max_regions: 64,
            timeout: Duration::from_secs(60),
        }
    }
}

impl WindowBuilder {
    /// Adds an endpoint for the ranks that those before it do not reach, up to four in all.
    ///
    /// They must run on one engine, and every rank must list the same ones in the same order.
    pub fn fallback(mut self, endpoint: &Endpoint) -> Self {
        self.endpoints.push(endpoint.clone());
        self
    }

    /// The ranks that share this rank's node, in any order, with or without this one. The lowest is
    /// the node's leader. By default a rank is alone on its node.
    ///
    /// They must run on one host, as one user and in one PID and IPC namespace. There can be 65,536.
    pub fn node(mut self, ranks: impl IntoIterator<Item = Rank>) -> Self {
        self.placement = Placement::With(ranks.into_iter().take(MAX_NODE_RANKS + 1).collect());
        self
    }

    /// Puts each run of `count` ranks on one [`node`](Self::node). The last may have fewer.
    pub fn ranks_per_node(mut self, count: u32) -> Self {
        self.placement = Placement::Blocks(count);
        self
    }

    /// The bytes in one step of a displacement into this rank's part. By default 1, which a dynamic
    /// window requires. Ranks may differ.
    pub fn displacement_unit(mut self, bytes: u32) -> Self {
        self.displacement_unit = bytes;
        self
    }

    /// How many regions a rank of a dynamic window can have, from 1 to 4,096. By default 64. Ranks
    /// must agree.
    pub fn max_regions(mut self, count: u32) -> Self {
        self.max_regions = count;
        self
    }

    /// How long each op, and each round of a collective, may take. By default 60 seconds.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout;
        self
    }

    /// Checks the options, and works out this rank's node.
    pub(crate) fn check(&self, is_dynamic: bool) -> Result<Node, WindowError> {
        let first = &self.endpoints[0];
        let (me, ranks) = (first.rank(), first.ranks());
        let alike = |other: &Endpoint| {
            (other.rank(), other.ranks()) == (me, ranks) && other.engine() == first.engine()
        };
        let faults = [
            (self.endpoints.len() > MAX_ENDPOINTS, "a window can have at most 4 endpoints"),
            (
                !self.endpoints.iter().all(alike),
                "a window's endpoints must have the same engine, rank and number of ranks",
            ),
            (self.displacement_unit == 0, "`displacement_unit` must be at least 1"),
            (
                is_dynamic && self.displacement_unit != 1,
                "a dynamic window counts in bytes, so `displacement_unit` must be 1",
            ),
            (
                !(1..=MAX_REGIONS).contains(&self.max_regions),
                "`max_regions` must be from 1 to 4096",
            ),
            (matches!(self.placement, Placement::Blocks(0)), "`ranks_per_node` must be at least 1"),
        ];
        if let Some((_, fault)) = faults.into_iter().find(|&(found, _)| found) {
            return Err(WindowError::invalid(fault));
        }
        match self.placement {
            Placement::With(ref others) => Node::new(me, others, ranks),
            Placement::Blocks(count) => {
                let block = me.get() / count * count..ranks;
                let block = block.take((count as usize).min(MAX_NODE_RANKS + 1));
                Node::new(me, &block.map(Rank::new).collect::<Vec<_>>(), ranks)
            }
        }
    }
}
