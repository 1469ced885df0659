//! The loop that times and checks an op.

use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::series::Salt;
use crate::control::Measurement;
use crate::session::Session;

/// One rank's part in an op.
pub(super) trait Exercise {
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

pub(super) fn measure(session: &Session<'_>, mut exercise: impl Exercise) -> Result<Measurement> {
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
