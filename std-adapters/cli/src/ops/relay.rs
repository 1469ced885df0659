//! Streams a vector through one node of a pipeline or a tree: each piece is taken in from every
//! source and passed on to every target, while later pieces are already arriving.

use std::collections::VecDeque;

use anyhow::Result;
use pinlane::pattern::Plan;

use super::pipeline::DEPTH;
use super::series;
use super::vector::{Piece, Vector};
use crate::session::{Sending, Session};

/// What a rank does with a piece that arrives.
#[derive(Clone, Copy)]
pub(super) enum Arrival {
    Add,
    Replace,
}

pub(super) struct Relay {
    pub plan: Plan,
    pub arrival: Arrival,
}

/// A send, and the piece to which its buffer goes back unless it is a copy.
type Outgoing = (Sending<Piece>, Option<usize>);

impl Relay {
    /// How many spare buffers the vector needs.
    pub(super) fn spares(&self) -> usize {
        let terms = match self.arrival {
            Arrival::Add => self.plan.receives_from().len(),
            Arrival::Replace => 0,
        };
        DEPTH * (terms + self.plan.sends_to().len().saturating_sub(1))
    }

    pub(super) fn run(&self, session: &Session<'_>, vector: &mut Vector) -> Result<()> {
        let (sources, targets) = (self.plan.receives_from(), self.plan.sends_to());
        let steps = vector.steps(&self.plan)?;
        let mut unposted = 0..steps;
        let mut receives = VecDeque::with_capacity(DEPTH * sources.len());
        let mut sends = VecDeque::with_capacity(DEPTH * targets.len());

        for piece in 0..steps {
            for ahead in unposted.by_ref().take(if piece == 0 { DEPTH } else { 1 }) {
                for &source in sources {
                    let room = match self.arrival {
                        Arrival::Add => vector.take_spare(ahead)?,
                        Arrival::Replace => vector.take(ahead)?,
                    };
                    receives.push_back(session.receive(source, ahead, room)?);
                }
            }
            for receiving in receives.drain(..sources.len()) {
                self.absorb(vector, piece, session.received(receiving)?)?;
            }
            if piece >= DEPTH {
                sends.drain(..targets.len()).try_for_each(|send| retire(session, vector, send))?;
            }
            self.pass_on(session, vector, piece, &mut sends)?;
            session.mailbox.note_progress();
        }
        sends.into_iter().try_for_each(|send| retire(session, vector, send))
    }

    fn absorb(&self, vector: &mut Vector, piece: usize, received: Piece) -> Result<()> {
        match self.arrival {
            Arrival::Add => {
                series::add(vector.get_mut(piece)?, &received);
                vector.put_spare(received);
            }
            Arrival::Replace => vector.put(piece, received),
        }
        Ok(())
    }

    /// A buffer can be in only one op, so all targets but one get a copy.
    fn pass_on(
        &self,
        session: &Session<'_>,
        vector: &mut Vector,
        piece: usize,
        sends: &mut VecDeque<Outgoing>,
    ) -> Result<()> {
        let Some((&last, others)) = self.plan.sends_to().split_last() else { return Ok(()) };
        for &target in others {
            let mut copy = vector.take_spare(piece)?;
            copy.copy_from_slice(vector.get_mut(piece)?);
            sends.push_back((session.send(target, piece, copy)?, None));
        }
        sends.push_back((session.send(last, piece, vector.take(piece)?)?, Some(piece)));
        Ok(())
    }
}

fn retire(session: &Session<'_>, vector: &mut Vector, (sending, home): Outgoing) -> Result<()> {
    let buffer = session.sent(sending)?;
    match home {
        Some(piece) => vector.put(piece, buffer),
        None => vector.put_spare(buffer),
    }
    Ok(())
}
