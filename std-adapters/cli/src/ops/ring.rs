//! The pipelined ring all-reduce.
//!
//! A round takes one piece for each rank. On the first lap each piece gathers every rank's term; on
//! the second, its sum is handed to every rank. A rank sends on at each hop what it received at the
//! hop before, so a round cannot overlap with itself, and several rounds run at once.

use std::collections::VecDeque;

use anyhow::Result;
use pinlane::pattern::Plan;

use super::pipeline::DEPTH;
use super::series;
use super::vector::{Piece, Vector};
use crate::session::{Receiving, Sending, Session};

/// How many spare buffers the vector needs.
pub(super) const SPARES: usize = DEPTH;

pub(super) fn allreduce(session: &Session<'_>, plan: &Plan, vector: &mut Vector) -> Result<()> {
    if plan.is_empty() {
        return Ok(());
    }
    let ranks = session.settings.ranks as usize;
    let steps = vector.steps(plan)?;
    let hops = steps.min(2 * (ranks - 1));
    let mut rounds = 0..steps / hops;
    let mut ring = Ring { session, plan, vector, ranks };

    let mut in_flight = VecDeque::with_capacity(DEPTH);
    for round in rounds.by_ref().take(DEPTH) {
        in_flight.push_back(ring.start(Step { round, hop: 0 })?);
    }
    while let Some(exchange) = in_flight.pop_front() {
        let Step { round, hop } = ring.finish(exchange)?;
        if hop + 1 < hops {
            in_flight.push_back(ring.start(Step { round, hop: hop + 1 })?);
        } else if let Some(round) = rounds.next() {
            in_flight.push_back(ring.start(Step { round, hop: 0 })?);
        }
    }
    Ok(())
}

#[derive(Clone, Copy)]
struct Step {
    round: usize,
    hop: usize,
}

struct Exchange {
    step: Step,
    receiving: Receiving<Piece>,
    sending: Sending<Piece>,
}

struct Ring<'a> {
    session: &'a Session<'a>,
    plan: &'a Plan,
    vector: &'a mut Vector,
    ranks: usize,
}

impl Ring<'_> {
    fn start(&mut self, step: Step) -> Result<Exchange> {
        let (outgoing, incoming) = self.pieces(step);
        let room = match self.is_first_lap(step) {
            true => self.vector.take_spare(incoming)?,
            false => self.vector.take(incoming)?,
        };
        let (previous, next) = (self.plan.receives_from()[0], self.plan.sends_to()[0]);
        // Messages in flight on one link differ in their round's place in the pipeline, or in hop.
        let label = step.hop * DEPTH + step.round % DEPTH;
        let receiving = self.session.receive(previous, label, room)?;
        let sending = self.session.send(next, label, self.vector.take(outgoing)?)?;
        Ok(Exchange { step, receiving, sending })
    }

    fn finish(&mut self, Exchange { step, receiving, sending }: Exchange) -> Result<Step> {
        let (outgoing, incoming) = self.pieces(step);
        let received = self.session.received(receiving)?;
        if self.is_first_lap(step) {
            series::add(self.vector.get_mut(incoming)?, &received);
            self.vector.put_spare(received);
        } else {
            self.vector.put(incoming, received);
        }
        self.vector.put(outgoing, self.session.sent(sending)?);
        self.session.mailbox.note_progress();
        Ok(step)
    }

    /// The pieces that this rank sends and receives. It starts with the one of its own number.
    fn pieces(&self, Step { round, hop }: Step) -> (usize, usize) {
        let behind = |hops| (self.session.rank().index() + 2 * self.ranks - hops) % self.ranks;
        (round * self.ranks + behind(hop), round * self.ranks + behind(hop + 1))
    }

    fn is_first_lap(&self, step: Step) -> bool {
        step.hop < self.ranks - 1
    }
}
