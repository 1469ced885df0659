//! Reads the records that a first contact, or the refresh of a region list, asks for.

use std::time::Duration;

use super::atlas::Place;
use super::discovery::{Discovery, Progress, Question};
use super::ledger::{self, Ledger, LineId};
use super::peers::{Claim, DynamicPeer, Peer};
use super::refresh::{Refresh, Verdict};
use super::scratch::Note;
use super::shared::Shared;
use super::{Destination, WindowError};
use crate::Rank;
use crate::progress::{Context, Custody, Op, SourceKey, Step};
use crate::transport::ReadOp;

pub(super) enum Topic {
    /// The claim is `None` once it has been published or given up.
    FirstContact(Discovery, Option<Claim>),
    RegionList(Refresh),
}

impl Topic {
    pub(super) fn region_list(rank: Rank, timeout: Duration) -> Self {
        Self::RegionList(Refresh::new(rank, timeout))
    }
}

/// A run of reads about one rank. It is part of the op that needs the answer.
pub(super) struct Inquiry {
    rank: Rank,
    topic: Topic,
    read: Option<(ReadOp<Note>, Destination)>,
}

impl Inquiry {
    /// Reuses a box if the ledger has one.
    pub(super) fn new(ledger: &mut Ledger, rank: Rank, topic: Topic) -> Box<Self> {
        let inquiry = Self { rank, topic, read: None };
        match ledger.spare.pop() {
            Some(mut spare) => {
                *spare = inquiry;
                spare
            }
            None => Box::new(inquiry),
        }
    }

    pub(super) fn is_first_contact(&self) -> bool {
        matches!(self.topic, Topic::FirstContact(..))
    }

    /// Goes as far as it can. `None` means that the inquiry is over.
    pub(super) fn poll(
        &mut self,
        key: SourceKey<Ledger>,
        line: LineId,
        cx: &mut Context<'_>,
    ) -> Result<Option<Step>, WindowError> {
        loop {
            let answer = match &mut self.read {
                None => ledger::with(key, cx, |ledger| self.ask(ledger, line))??,
                Some((read, destination)) => match read.poll(cx) {
                    Step::Done => self.read.take().map(|(read, _)| read.into_buffer()),
                    Step::Failed(error) => {
                        return Err(WindowError::on_the_way_to(*destination, error));
                    }
                    waiting => return Ok(Some(waiting)),
                },
            };
            let Some(bytes) = answer else { continue };
            match ledger::with(key, cx, |ledger| self.hear(ledger.shared()?, &bytes))?? {
                Verdict::Current => return Ok(None),
                Verdict::Torn => return Ok(Some(Step::Idle)),
                Verdict::AskAgain => {}
            }
        }
    }

    /// Gets the next record at once if it is on our node, and otherwise prepares to read it.
    fn ask(&mut self, ledger: &mut Ledger, line: LineId) -> Result<Option<Note>, WindowError> {
        let shared = ledger.shared()?;
        let (Question { place, len }, counter) = match &self.topic {
            Topic::FirstContact(discovery, _) => {
                (discovery.question, &shared.counters.set_up_reads)
            }
            Topic::RegionList(refresh) => {
                let question = refresh.question(&shared.atlas.plan, self.dynamic_peer(shared))?;
                (question, &shared.counters.region_list_reads)
            }
        };
        let mut note = shared.scratch.take(len)?;
        if let Place::Remote { host, endpoint, key } = &place {
            let destination = place.destination(self.rank);
            let read = shared.endpoints[endpoint.get()].read(*host, key, note);
            self.read = Some((read, destination));
            counter.bump();
            ledger.set_destination(line, destination);
            return Ok(None);
        }
        let (memory, offset) = shared.local(&place).ok_or_else(ledger::closed)?;
        memory.copy_out(offset, &mut note)?;
        Ok(Some(note))
    }

    fn hear(&mut self, shared: &Shared, bytes: &[u8]) -> Result<Verdict, WindowError> {
        let peer = shared.peers.dynamic(self.rank);
        match &mut self.topic {
            Topic::RegionList(refresh) => {
                refresh.answer(&shared.atlas.plan, peer.expect(SET_UP), bytes)
            }
            Topic::FirstContact(discovery, claim) => {
                match discovery.answer(&shared.atlas, bytes)? {
                    Progress::Ask(next) => {
                        *discovery = next;
                        Ok(Verdict::AskAgain)
                    }
                    Progress::Found(peer) => {
                        publish(shared, self.rank, claim.take().ok_or_else(ledger::closed)?, peer);
                        Ok(Verdict::Current)
                    }
                }
            }
        }
    }

    fn dynamic_peer<'a>(&self, shared: &'a Shared) -> &'a DynamicPeer {
        shared.peers.dynamic(self.rank).expect(SET_UP)
    }

    /// Lets another op try the first contact, and says whether this one still had the claim.
    pub(super) fn give_up_claim(&mut self) -> bool {
        match &mut self.topic {
            Topic::FirstContact(_, claim) => claim.take().is_some(),
            Topic::RegionList(_) => false,
        }
    }

    pub(super) fn stop(&mut self, cx: &mut Context<'_>) -> Custody {
        self.read.as_mut().map_or(Custody::Released, |(read, _)| read.stop(cx))
    }
}

const SET_UP: &str = "a list is refreshed only once its peer is set up";

pub(super) fn publish(shared: &Shared, rank: Rank, claim: Claim, peer: Peer) {
    if rank != shared.atlas.me {
        shared.counters.peers_set_up.bump();
    }
    claim.publish(peer);
}
