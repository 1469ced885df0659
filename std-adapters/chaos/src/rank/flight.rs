//! An op in flight, and the ways in which it is allowed to end.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, bail};
use fastrand::Rng;
use pinlane::progress::{Failure, Lane, Op, OpError, Options, Ticket};

#[derive(Clone, Copy, Debug)]
pub(crate) enum Patience {
    Endless,
    Deadline(Duration),
    CancelAt(Instant),
    Cancelled,
}

impl Patience {
    /// In an impatient stream, half of the ops get about as long as a transfer takes, or no time.
    pub(crate) fn choose(is_impatient: bool, rng: &mut Rng) -> Self {
        let time = Duration::from_micros(rng.u64(..3000) >> rng.u8(..12));
        match rng.u8(..4) {
            0 if is_impatient => Self::Deadline(time),
            1 if is_impatient => Self::CancelAt(Instant::now() + time),
            _ => Self::Endless,
        }
    }
}

pub(crate) enum Ending<O> {
    Done(O),
    /// It was cancelled or timed out, as asked. A device may still have it.
    Early(Option<O>),
    /// One of its two ranks has gone.
    Lost(Option<O>),
}

impl<O> Ending<O> {
    pub(crate) fn map<T>(self, change: impl FnOnce(O) -> T) -> Ending<T> {
        match self {
            Self::Done(op) => Ending::Done(change(op)),
            Self::Early(op) => Ending::Early(op.map(change)),
            Self::Lost(op) => Ending::Lost(op.map(change)),
        }
    }
}

pub(crate) struct Flight<O> {
    ticket: Ticket<O>,
    patience: Patience,
}

impl<O: Op> Flight<O> {
    pub(crate) fn submit(lane: &Lane, op: O, patience: Patience) -> Result<Self> {
        let options = match patience {
            Patience::Deadline(time) => Options::new().timeout(time),
            _ => Options::new(),
        };
        let ticket = lane.submit_with(op, options);
        Ok(Self { ticket: ticket.map_err(|refused| anyhow!("refused: {refused}"))?, patience })
    }

    /// For a window's op, which has no deadline of its own.
    pub(crate) fn adopt(ticket: Ticket<O>, patience: Patience) -> Self {
        match patience {
            Patience::Deadline(time) => {
                Self { ticket, patience: Patience::CancelAt(Instant::now() + time) }
            }
            _ => Self { ticket, patience },
        }
    }

    pub(crate) fn cancel(&mut self) {
        self.ticket.cancel();
        if !matches!(self.patience, Patience::Deadline(_)) {
            self.patience = Patience::Cancelled;
        }
    }

    pub(crate) fn cancel_if_due(&mut self) {
        if matches!(self.patience, Patience::CancelAt(time) if time <= Instant::now()) {
            self.cancel();
        }
    }

    /// How it ended, if it has. Unless it `may_fail`, an error that was not asked for is a fault.
    pub(crate) fn ending(&mut self, may_fail: bool) -> Result<Option<Ending<O>>> {
        if !self.ticket.is_resolved() {
            return Ok(None);
        }
        let Some(outcome) = self.ticket.try_wait() else { bail!("a resolved op has no outcome") };
        let Failure { error, op, .. } = match outcome {
            Ok(op) => return Ok(Some(Ending::Done(op))),
            Err(failure) => failure,
        };
        match (&error, self.patience) {
            (OpError::Cancelled, Patience::Cancelled | Patience::Deadline(_))
            | (OpError::TimedOut, Patience::Deadline(_)) => Ok(Some(Ending::Early(op))),
            (OpError::Failed(_) | OpError::Aborted, _) if may_fail => Ok(Some(Ending::Lost(op))),
            _ => bail!("an op ({:?}) failed: {error}", self.patience),
        }
    }
}
