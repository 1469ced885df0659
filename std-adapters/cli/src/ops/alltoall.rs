//! Every rank sends a block to every rank. The blocks are in ordinary memory, and pass through the
//! shared slot buffers, so that the registered memory does not grow with the number of peers.

use std::collections::VecDeque;
use std::num::NonZeroU64;
use std::ops::Range;

use anyhow::{Context, Result};
use pinlane::Rank;
use pinlane::buffer::{SharedBuffers, SlotRun};
use pinlane::memory::Memory;
use pinlane::pattern::Plan;
use pinlane::progress::Direction;

use super::exercise::Exercise;
use super::pipeline::{DEPTH, PIECE};
use super::series::{Salt, Series};
use crate::control::all_ranks;
use crate::session::{Receiving, Sending, Session};

const CHANNELS: usize = 2;
const SLOTS_PER_PIECE: usize = 8;

pub(super) struct Alltoall {
    outgoing: Blocks,
    incoming: Blocks,
    shared: SharedBuffers,
}

struct Exchange {
    source: Rank,
    part: Range<usize>,
    receiving: Receiving<SlotRun>,
    sending: Sending<SlotRun>,
}

impl Alltoall {
    pub(super) fn new(session: &Session<'_>) -> Result<Self> {
        // With room for as many whole pieces as are ever in flight, a take is never refused.
        let shared = SharedBuffers::builder()
            .channels(CHANNELS)
            .slots(DEPTH * SLOTS_PER_PIECE)
            .slot_size(PIECE / SLOTS_PER_PIECE)
            .domain(session.domain())
            .build()?;
        Ok(Self { outgoing: Blocks::new(session)?, incoming: Blocks::new(session)?, shared })
    }

    fn start(
        &mut self,
        session: &Session<'_>,
        plan: &Plan,
        channel: usize,
        step: usize,
    ) -> Result<Exchange> {
        let (source, target) = (plan.receives_from()[0], plan.sends_to()[0]);
        let part = step * PIECE..session.settings.bytes.min((step + 1) * PIECE);
        let room = self.shared.take(channel, Direction::Receive, part.len())?;
        let receiving = session.receive(source, step, room)?;
        let mut message = self.shared.take(channel, Direction::Send, part.len())?;
        message.copy_from_slice(&self.outgoing.block(target)?[part.clone()]);
        let sending = session.send(target, step, message)?;
        Ok(Exchange { source, part, receiving, sending })
    }

    fn complete(&mut self, session: &Session<'_>, exchange: Exchange) -> Result<()> {
        let message = session.received(exchange.receiving)?;
        self.incoming.block(exchange.source)?[exchange.part].copy_from_slice(&message);
        session.sent(exchange.sending)?;
        session.mailbox.note_progress();
        Ok(())
    }

    fn copy_own_block(&mut self, session: &Session<'_>) -> Result<()> {
        let from = self.outgoing.block(session.rank())?.chunks(PIECE);
        for (from, to) in from.zip(self.incoming.block(session.rank())?.chunks_mut(PIECE)) {
            to.copy_from_slice(from);
            session.mailbox.note_progress();
        }
        Ok(())
    }
}

impl Exercise for Alltoall {
    fn fill(&mut self, session: &Session<'_>, salt: Salt) -> Result<()> {
        for target in all_ranks(session.settings.ranks) {
            let series = series_of(session, session.rank(), target, salt);
            series.fill_whole(session.mailbox, self.outgoing.block(target)?);
        }
        Ok(())
    }

    fn exchange(&mut self, session: &Session<'_>) -> Result<()> {
        let (ranks, bytes) = (session.settings.ranks, session.settings.bytes as u64);
        let mut in_flight = VecDeque::with_capacity(DEPTH);
        for distance in 0..ranks {
            let plan = Plan::point_to_point(session.rank(), ranks, distance)?;
            if plan.is_empty() {
                self.copy_own_block(session)?;
            }
            for step in 0..plan.steps(bytes, NonZeroU64::try_from(PIECE as u64)?)?.try_into()? {
                if in_flight.len() == DEPTH {
                    in_flight.drain(..1).try_for_each(|oldest| self.complete(session, oldest))?;
                }
                let channel = distance as usize % CHANNELS;
                in_flight.push_back(self.start(session, &plan, channel, step)?);
            }
        }
        in_flight.into_iter().try_for_each(|exchange| self.complete(session, exchange))
    }

    fn check(&mut self, session: &Session<'_>, salt: Salt) -> Result<Option<u64>> {
        let mut checksum = 0u64;
        for source in all_ranks(session.settings.ranks) {
            let share = series_of(session, source, session.rank(), salt)
                .check_whole(session.mailbox, self.incoming.block(source)?)
                .with_context(|| format!("the block from rank {source}"))?;
            checksum = checksum.wrapping_add(share);
        }
        Ok(Some(checksum))
    }
}

fn series_of(session: &Session<'_>, source: Rank, target: Rank, salt: Salt) -> Series {
    let pair =
        u64::from(source.get()) * u64::from(session.settings.ranks) + u64::from(target.get());
    Series::salted(pair + 1, salt)
}

/// One block for each rank.
struct Blocks {
    memory: Memory,
    block_bytes: usize,
}

impl Blocks {
    fn new(session: &Session<'_>) -> Result<Self> {
        let block_bytes = session.settings.bytes;
        let bytes = block_bytes.saturating_mul(session.settings.ranks as usize);
        Ok(Self { memory: Memory::host(bytes.max(1))?, block_bytes })
    }

    fn block(&mut self, rank: Rank) -> Result<&mut [u8]> {
        let all = self.memory.as_mut_slice().context("the blocks are not in private memory")?;
        Ok(&mut all[rank.index() * self.block_bytes..][..self.block_bytes])
    }
}
