//! One-sided transfers with the two ring neighbours.
//!
//! Each rank exposes three blocks: one that the previous rank puts into, one that the next rank
//! puts into, and one that it fills itself and that both neighbours get.

use std::collections::VecDeque;
use std::time::Duration;

use anyhow::{Context, Result};
use pinlane::Rank;
use pinlane::memory::Memory;
use pinlane::pattern::Ring;
use pinlane::window::{RmaOp, Window, WindowBuilder};

use super::exercise::Exercise;
use super::pipeline::{DEPTH, PIECE};
use super::series::{Salt, Series};
use super::vector::{Piece, Vector};
use crate::control::Measurement;
use crate::session::{Pending, Session};

const BLOCKS: usize = 3;

/// How many times `--size` a rank holds: its blocks, and a vector each way for each neighbour.
pub(super) const COPIES: u128 = BLOCKS as u128 + 4;

#[derive(Clone, Copy)]
enum Block {
    FromPrevious,
    FromNext,
    Own,
}

impl Block {
    /// What `writer` writes into a block of this kind.
    fn series(self, writer: Rank, salt: Salt) -> Series {
        Series::salted(BLOCKS as u64 * u64::from(writer.get()) + self as u64 + 1, salt)
    }
}

pub(super) struct Rma {
    exposed: Exposed,
    neighbours: [Neighbour; 2],
    /// Exposed memory gives no slices, so it is filled and checked through this.
    scratch: Vec<u8>,
}

struct Neighbour {
    rank: Rank,
    /// Its block that this rank puts into.
    there: Block,
    /// This rank's block that it puts into.
    here: Block,
    to_put: Vector,
    got: Vector,
}

struct Transfer {
    neighbour: usize,
    piece: usize,
    put: Pending<RmaOp<Piece>>,
    get: Pending<RmaOp<Piece>>,
}

impl Rma {
    pub(super) fn allocated(session: &Session<'_>) -> Result<Self> {
        let window = builder(session).allocate(exposed_bytes(session))?;
        Self::new(session, Exposed { window, is_dynamic: false, address: 0 })
    }

    pub(super) fn dynamic(session: &Session<'_>) -> Result<Self> {
        let window = builder(session).dynamic()?;
        window.attach(0, Memory::host(exposed_bytes(session).max(1))?)?;
        Self::new(session, Exposed { window, is_dynamic: true, address: 0 })
    }

    fn new(session: &Session<'_>, exposed: Exposed) -> Result<Self> {
        let ring = Ring::in_rank_order(session.rank(), session.settings.ranks)?;
        let neighbour = |rank, there, here| {
            let (to_put, got) = (Vector::new(session, 1, 0)?, Vector::new(session, 1, 0)?);
            anyhow::Ok(Neighbour { rank, there, here, to_put, got })
        };
        let neighbours = [
            neighbour(ring.previous(), Block::FromNext, Block::FromPrevious)?,
            neighbour(ring.next(), Block::FromPrevious, Block::FromNext)?,
        ];
        Ok(Self { exposed, neighbours, scratch: vec![0; session.settings.bytes.min(PIECE)] })
    }

    fn start(&mut self, session: &Session<'_>, neighbour: usize, piece: usize) -> Result<Transfer> {
        let Neighbour { rank, there, to_put, got, .. } = &mut self.neighbours[neighbour];
        let window = &self.exposed.window;
        let offset = to_put.offset(piece);
        let place = |block| self.exposed.displacement(session, block, offset);
        let put = window.put(*rank, place(*there), to_put.take(piece)?);
        let put = Pending::new("put to", *rank, put)?;
        let get = window.get(*rank, place(Block::Own), got.take(piece)?);
        let get = Pending::new("get from", *rank, get)?;
        Ok(Transfer { neighbour, piece, put, get })
    }

    fn complete(&mut self, session: &Session<'_>, transfer: Transfer) -> Result<()> {
        let Neighbour { to_put, got, .. } = &mut self.neighbours[transfer.neighbour];
        to_put.put(transfer.piece, session.wait(transfer.put)?.into_buffer());
        got.put(transfer.piece, session.wait(transfer.get)?.into_buffer());
        session.mailbox.note_progress();
        Ok(())
    }
}

impl Exercise for Rma {
    fn fill(&mut self, session: &Session<'_>, salt: Salt) -> Result<()> {
        if self.exposed.is_dynamic {
            self.exposed.move_region(salt)?;
        }
        let own = Block::Own.series(session.rank(), salt);
        for (offset, len) in pieces(session) {
            own.fill(offset, &mut self.scratch[..len]);
            let place = self.exposed.displacement(session, Block::Own, offset);
            self.exposed.window.copy_in(place, &self.scratch[..len])?;
            session.mailbox.note_progress();
        }
        self.neighbours.iter_mut().try_for_each(|Neighbour { there, to_put, .. }| {
            to_put.fill(session, Some(there.series(session.rank(), salt)))
        })
    }

    fn exchange(&mut self, session: &Session<'_>) -> Result<()> {
        let mut in_flight = VecDeque::with_capacity(2 * DEPTH);
        for piece in 0..self.neighbours[0].got.pieces() {
            if piece >= DEPTH {
                in_flight.drain(..2).try_for_each(|oldest| self.complete(session, oldest))?;
            }
            in_flight.extend([self.start(session, 0, piece)?, self.start(session, 1, piece)?]);
        }
        in_flight.into_iter().try_for_each(|transfer| self.complete(session, transfer))?;
        for &Neighbour { rank, .. } in &self.neighbours {
            session.wait(Pending::new("flush", rank, self.exposed.window.flush(rank))?)?;
        }
        Ok(())
    }

    fn check(&mut self, session: &Session<'_>, salt: Salt) -> Result<Option<u64>> {
        let mut checksum = 0u64;
        for Neighbour { rank, here, got, .. } in &self.neighbours {
            let share = got.check(session, Block::Own.series(*rank, salt));
            let share = share.with_context(|| format!("the get from rank {rank}"))?;
            checksum = checksum.wrapping_add(share);
            for (offset, len) in pieces(session) {
                let place = self.exposed.displacement(session, *here, offset);
                self.exposed.window.copy_out(place, &mut self.scratch[..len])?;
                let share = here.series(*rank, salt).check(offset, &self.scratch[..len]);
                let share = share.with_context(|| format!("the put by rank {rank}"))?;
                checksum = checksum.wrapping_add(share);
                session.mailbox.note_progress();
            }
        }
        Ok(Some(checksum))
    }

    fn finish(self, measurement: Measurement) -> Result<Measurement> {
        let peers_set_up = Some(self.exposed.window.stats().peers_set_up as u64);
        self.exposed.window.close()?;
        Ok(Measurement { peers_set_up, ..measurement })
    }
}

fn builder(session: &Session<'_>) -> WindowBuilder {
    // A collective call may wait for a rank that is busy, and the supervisor knows the difference.
    Window::builder(&session.endpoint)
        .ranks_per_node(session.settings.ranks_per_node)
        .timeout(Duration::MAX)
}

fn exposed_bytes(session: &Session<'_>) -> usize {
    session.settings.bytes.saturating_mul(BLOCKS)
}

/// The offset and length of each piece of a block.
fn pieces(session: &Session<'_>) -> impl Iterator<Item = (usize, usize)> + use<> {
    let bytes = session.settings.bytes;
    (0..bytes).step_by(PIECE).map(move |offset| (offset, PIECE.min(bytes - offset)))
}

/// The blocks, in the window's own memory or in a region of a dynamic window.
struct Exposed {
    window: Window,
    is_dynamic: bool,
    /// The displacement of the first block, which is the same on every rank.
    address: u64,
}

impl Exposed {
    fn displacement(&self, session: &Session<'_>, block: Block, offset: usize) -> u64 {
        self.address + (block as usize * session.settings.bytes + offset) as u64
    }

    /// Detaches a dynamic window's region and attaches it afresh, every other time at a new
    /// address, so that a peer that trusted its cached list would fail.
    fn move_region(&mut self, salt: Salt) -> Result<()> {
        let detached = self.window.detach(self.address)?;
        self.window.fence()?;
        let memory = detached.into_memory().ok().context("a fence did not release the region")?;
        self.address = (salt.iterations_left / 2 % 2) << 20;
        self.window.attach(self.address, memory)?;
        Ok(self.window.fence()?)
    }
}
