//! Reads the records that a first contact, or the refresh of a region list, asks for.

use std::time::Duration;

use crate::Rank;
use crate::progress::{Context, Custody, Op, Step};
use crate::transport::ReadOp;
use crate::window::inner::WindowInner;
use crate::window::layout::place::Place;
use crate::window::peers::discovery::{Discovered, Discovery, ReadRequest};
use crate::window::peers::refresh::{ReadOutcome, Refresh};
use crate::window::peers::table::{Claim, DynamicPeer, Peer};
use crate::window::regions::scratch::ScratchBuffer;
use crate::window::{Destination, WindowError};

/// Why records are read. Each variant decides which record comes next.
pub(crate) enum Purpose {
    /// The claim is `None` once it has been published or given up.
    FirstContact(Discovery, Option<Claim>),
    RegionList(Refresh),
}

impl Purpose {
    pub(crate) fn region_list(rank: Rank, timeout: Duration) -> Self {
        Self::RegionList(Refresh::new(rank, timeout))
    }
}

/// How far the read of one record has come.
pub(crate) enum Fetch {
    /// A remote read from there is ready for its first poll.
    Prepared(Destination),
    /// The remote read is under way, and its op returns this step.
    Waiting(Step),
    Arrived(ScratchBuffer),
}

/// Reads one rank's records in turn. It runs within the op that needs them.
pub(crate) struct RecordReader {
    rank: Rank,
    purpose: Purpose,
    read: Option<(ReadOp<ScratchBuffer>, Destination)>,
}

impl RecordReader {
    /// Reuses `spare`, if there is one.
    pub(crate) fn new(spare: Option<Box<Self>>, rank: Rank, purpose: Purpose) -> Box<Self> {
        let reader = Self { rank, purpose, read: None };
        match spare {
            Some(mut spare) => {
                *spare = reader;
                spare
            }
            None => Box::new(reader),
        }
    }

    pub(crate) fn is_first_contact(&self) -> bool {
        matches!(self.purpose, Purpose::FirstContact(..))
    }

    /// Polls the remote read that is under way, if there is one.
    pub(crate) fn poll_read(&mut self, cx: &mut Context<'_>) -> Option<Result<Fetch, WindowError>> {
        let (read, destination) = self.read.as_mut()?;
        Some(match read.poll(cx) {
            Step::Done => Ok(Fetch::Arrived(self.read.take()?.0.into_buffer())),
            Step::Failed(error) => Err(WindowError::on_the_way_to(*destination, error)),
            waiting => Ok(Fetch::Waiting(waiting)),
        })
    }

    /// Copies the next record at once if it is on our node, and otherwise prepares to read it.
    pub(crate) fn start_read(&mut self, inner: &WindowInner) -> Result<Fetch, WindowError> {
        let (ReadRequest { place, len }, counter) = match &self.purpose {
            Purpose::FirstContact(discovery, _) => {
                (discovery.next_read, &inner.counters.set_up_reads)
            }
            Purpose::RegionList(refresh) => {
                let next_read =
                    refresh.next_read(&inner.topology.plan, self.dynamic_peer(inner))?;
                (next_read, &inner.counters.region_list_reads)
            }
        };
        let mut buffer = inner.scratch.take(len)?;
        if let Place::Remote { host, endpoint, key } = &place {
            let destination = place.destination(self.rank);
            let read = inner.endpoints[endpoint.get()].read(*host, key, buffer);
            self.read = Some((read, destination));
            counter.bump();
            return Ok(Fetch::Prepared(destination));
        }
        let (memory, offset) = inner.local(&place).ok_or_else(WindowError::closed)?;
        memory.copy_out(offset, &mut buffer)?;
        Ok(Fetch::Arrived(buffer))
    }

    /// Takes in the record that has arrived.
    pub(crate) fn on_record(
        &mut self,
        inner: &WindowInner,
        bytes: &[u8],
    ) -> Result<ReadOutcome, WindowError> {
        let peer = inner.peers.dynamic(self.rank);
        match &mut self.purpose {
            Purpose::RegionList(refresh) => {
                refresh.on_record(&inner.topology.plan, peer.expect(SET_UP), bytes)
            }
            Purpose::FirstContact(discovery, claim) => {
                match discovery.on_record(&inner.topology, bytes)? {
                    Discovered::Read(next) => {
                        *discovery = next;
                        Ok(ReadOutcome::ReadNext)
                    }
                    Discovered::Found(peer) => {
                        publish(
                            inner,
                            self.rank,
                            claim.take().ok_or_else(WindowError::closed)?,
                            peer,
                        );
                        Ok(ReadOutcome::Done)
                    }
                }
            }
        }
    }

    fn dynamic_peer<'a>(&self, inner: &'a WindowInner) -> &'a DynamicPeer {
        inner.peers.dynamic(self.rank).expect(SET_UP)
    }

    /// Lets another op try the first contact, and says whether this one still had the claim.
    pub(crate) fn give_up_claim(&mut self) -> bool {
        match &mut self.purpose {
            Purpose::FirstContact(_, claim) => claim.take().is_some(),
            Purpose::RegionList(_) => false,
        }
    }

    pub(crate) fn stop(&mut self, cx: &mut Context<'_>) -> Custody {
        self.read.as_mut().map_or(Custody::Released, |(read, _)| read.stop(cx))
    }
}

const SET_UP: &str = "a list is refreshed only once its peer is set up";

pub(crate) fn publish(inner: &WindowInner, rank: Rank, claim: Claim, peer: Peer) {
    if rank != inner.topology.me {
        inner.counters.peers_set_up.bump();
    }
    claim.publish(peer);
}
