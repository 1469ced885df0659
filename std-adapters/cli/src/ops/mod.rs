//! What the ranks do, and the loop that times and checks it.

mod alltoall;
mod collective;
mod paged;
mod pingpong;
mod relay;
mod ring;
mod rma;
mod series;
#[cfg(test)]
mod tests;
mod vector;

use std::time::{Duration, Instant};

use anyhow::{Context, Result};

pub(crate) use self::series::ELEMENT;
use self::series::Salt;
use crate::control::Measurement;
use crate::rank::Session;
use crate::settings::{Op, Settings};

/// The longest message of a pipeline.
const PIECE: usize = 256 << 10;

/// How many messages a pipeline keeps in flight on each link.
const DEPTH: usize = 4;

/// One rank's part in an op.
trait Exercise {
    /// Writes the inputs, and makes sure that no output holds the right answer already.
    fn fill(&mut self, session: &Session<'_>, salt: Salt) -> Result<()>;

    /// Moves the data. Only this is timed.
    fn exchange(&mut self, session: &Session<'_>) -> Result<()>;

    /// Checks every byte of this rank's result, if it has one, and gives its checksum.
    fn check(&mut self, session: &Session<'_>, salt: Salt) -> Result<Option<u64>>;

    /// Tears down what the ranks share, and has the last word on the measurement.
    fn finish(self, measurement: Measurement) -> Result<Measurement>
    where
        Self: Sized,
    {
        Ok(measurement)
    }
}

pub(crate) fn run(session: &Session<'_>) -> Result<Measurement> {
    use self::collective::Collective;
    match session.settings.op {
        Op::Allreduce => measure(session, Collective::ring_allreduce(session)?),
        Op::TreeAllreduce => measure(session, Collective::tree_allreduce(session)?),
        Op::Broadcast => measure(session, Collective::broadcast(session)?),
        Op::Reduce => measure(session, Collective::reduce(session)?),
        Op::Alltoall => measure(session, alltoall::Alltoall::new(session)?),
        Op::Pingpong => pingpong::measure(session),
        Op::Rma => measure(session, rma::Rma::allocated(session)?),
        Op::RmaDynamic => measure(session, rma::Rma::dynamic(session)?),
        Op::Paged => measure(session, paged::Paged::on_host(session)?),
    }
}

/// An upper estimate of the buffers of one rank, in bytes.
pub(crate) fn memory_per_rank(settings: &Settings) -> u128 {
    let copies = match settings.op {
        Op::Allreduce | Op::TreeAllreduce | Op::Broadcast | Op::Reduce => 1,
        Op::Pingpong => 2,
        Op::Alltoall => 2 * u128::from(settings.ranks),
        Op::Rma | Op::RmaDynamic => rma::COPIES,
        Op::Paged => return paged::memory_per_rank(settings),
    };
    let in_flight = settings.bytes.min(PIECE) * 8 * DEPTH;
    copies * settings.bytes as u128 + in_flight as u128
}

fn measure(session: &Session<'_>, mut exercise: impl Exercise) -> Result<Measurement> {
    let measurement = repeat(session, &mut exercise).inspect_err(|error| session.give_up(error))?;
    exercise.finish(measurement)
}

fn repeat(session: &Session<'_>, exercise: &mut impl Exercise) -> Result<Measurement> {
    let iters = session.settings.iters;
    // The first iteration makes the connections and faults in the pages, so it is not timed.
    iterate(session, exercise, Salt::new(iters)).context("while warming up")?;
    session.finish_connecting()?;

    let mut measurement = Measurement::default();
    for iteration in 1..=iters {
        let (time, checksum) = iterate(session, exercise, Salt::new(iters - iteration))
            .with_context(|| format!("in iteration {iteration}"))?;
        measurement.timed += time;
        measurement.checksum = checksum;
        session.mailbox.note_iteration();
    }
    Ok(measurement)
}

fn iterate(
    session: &Session<'_>,
    exercise: &mut impl Exercise,
    salt: Salt,
) -> Result<(Duration, Option<u64>)> {
    exercise.fill(session, salt)?;
    // The barriers keep the other ranks' filling and checking out of this rank's time.
    session.barrier()?;
    let start = Instant::now();
    exercise.exchange(session)?;
    let time = start.elapsed();
    session.barrier()?;
    Ok((time, exercise.check(session, salt)?))
}
