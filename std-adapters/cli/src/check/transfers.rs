//! Messages, a write and a read, from one endpoint to itself.
//!
//! One endpoint, because a second would lock as much memory again as a rank does, and fail under
//! limits that a job fits in.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use pinlane::Rank;
use pinlane::buffer::{Buffer, Exposed, Exposure, Local, Registered};
use pinlane::memory::Memory;
use pinlane::progress::{Direction, Engine, Lane, Op, Ticket, WaitError};
use pinlane::transport::{Endpoint, Tag, Transport};

use super::step::Step;

pub(super) const RANK: Rank = Rank::new(0);
pub(super) const TAG: Tag = Tag::new(1);

/// Providers copy a short message, and move a long one with a handshake.
pub(super) const SHORT: usize = 61;
const LONG: usize = 300_007;

/// Runs each transfer within `timeout`, and closes the transport.
pub(super) fn run(transport: Transport, timeout: Duration) -> Result<Vec<Step>> {
    let loopback = Loopback::connect(transport, timeout)?;
    let long = LONG.min(loopback.endpoint.max_message_len());
    let steps = vec![
        step("short message", SHORT, |len| loopback.message(len))?,
        step("long message", long, |len| loopback.message(len))?,
        step("write", LONG, |len| loopback.write(len))?,
        step("read", LONG, |len| loopback.read(len))?,
    ];
    loopback.engine.shutdown(timeout).map_err(|report| anyhow!("cannot shut down: {report}"))?;
    Ok(steps)
}

fn step(step: &'static str, len: usize, transfer: impl Fn(usize) -> Result<()>) -> Result<Step> {
    transfer(len).with_context(|| format!("the {step} failed"))?;
    Ok(Step { step, result: format!("{len} bytes moved and compared") })
}

pub(super) struct Loopback {
    pub(super) endpoint: Endpoint,
    /// It has its own thread, so that a provider that never returns cannot outlast the timeout.
    pub(super) engine: Engine,
    pub(super) sends: Lane,
    pub(super) receives: Lane,
    timeout: Duration,
}

impl Loopback {
    pub(super) fn connect(transport: Transport, timeout: Duration) -> Result<Self> {
        let (engine, addresses) = (Engine::spawn()?, [transport.address()]);
        let endpoint = Endpoint::with_addresses(&engine, transport, RANK, &addresses)?;
        let (sends, receives) = (engine.lane(Direction::Send), engine.lane(Direction::Receive));
        Ok(Self { endpoint, engine, sends, receives, timeout })
    }

    pub(super) fn message(&self, len: usize) -> Result<()> {
        let (source, target) = (self.source::<Local>(len)?, self.zeros::<Local>(len)?);
        let receiving = submit(&self.receives, self.endpoint.recv(RANK, TAG, target))?;
        self.wait(submit(&self.sends, self.endpoint.send(RANK, TAG, source))?)?;
        let op = self.wait(receiving)?;
        ensure!(op.received() == len, "{} bytes arrived in place of {len}", op.received());
        compare(op.buffer())
    }

    fn write(&self, len: usize) -> Result<()> {
        let (source, target) = (self.source::<Local>(len)?, self.zeros::<Exposed>(len)?);
        let key = target.remote_key(&**self.endpoint.domain())?;
        self.wait(submit(&self.sends, self.endpoint.write(RANK, &key, source))?)?;
        // A NIC may report a write before it is visible, but not deliver a later message before.
        self.message(SHORT)?;
        compare(&target)
    }

    fn read(&self, len: usize) -> Result<()> {
        let (source, target) = (self.source::<Exposed>(len)?, self.zeros::<Local>(len)?);
        let key = source.remote_key(&**self.endpoint.domain())?;
        let op = self.wait(submit(&self.receives, self.endpoint.read(RANK, &key, target))?)?;
        compare(op.buffer())
    }

    pub(super) fn zeros<E: Exposure>(&self, len: usize) -> Result<Registered<E>> {
        Ok(Registered::new(Memory::host(len)?, &[self.endpoint.domain().clone()])?)
    }

    pub(super) fn source<E: Exposure>(&self, len: usize) -> Result<Registered<E>> {
        let mut buffer = self.zeros(len)?;
        buffer.copy_in(0, &(0..len).map(byte_at).collect::<Vec<_>>())?;
        Ok(buffer)
    }

    pub(super) fn wait<O: Op>(&self, mut ticket: Ticket<O>) -> Result<O> {
        match ticket.wait(self.timeout) {
            Ok(outcome) => outcome.map_err(|failure| failure.error.into()),
            Err(WaitError::TimedOut) => bail!(
                "timed out after {:?}; run with FI_LOG_LEVEL=warn for the provider's own account",
                self.timeout
            ),
            Err(error) => Err(error.into()),
        }
    }
}

pub(super) fn submit<O: Op>(lane: &Lane, op: O) -> Result<Ticket<O>> {
    lane.submit(op).map_err(|refused| anyhow!(refused.to_string()))
}

/// Never zero, and with no power-of-two period.
pub(super) fn byte_at(offset: usize) -> u8 {
    (offset % 251 + 1) as u8
}

pub(super) fn compare(buffer: &impl Buffer) -> Result<()> {
    let mut bytes = vec![0; buffer.len()];
    buffer.copy_out(0, &mut bytes)?;
    let period: Vec<_> = (0..251).map(byte_at).collect();
    let right =
        bytes.chunks(period.len()).take_while(|&chunk| chunk == period).count() * period.len();
    for (offset, found) in bytes.into_iter().enumerate().skip(right) {
        let expected = byte_at(offset);
        ensure!(found == expected, "byte {offset} is {found:#04x}, but should be {expected:#04x}");
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use pinlane::transport::embedded::{Faults, Network};

    use super::*;
    use crate::output::describe;

    /// What each kind of transfer says after `fault`.
    fn errors(timeout: Duration, fault: impl Fn(&Faults)) -> [String; 3] {
        [Loopback::message, Loopback::write, Loopback::read].map(|transfer| {
            let port = Network::new().open().unwrap();
            fault(&port.faults());
            let loopback = Loopback::connect(port.into(), timeout).unwrap();
            describe(&transfer(&loopback, LONG).unwrap_err())
        })
    }

    #[test]
    fn one_wrong_bit_fails_each_kind_of_transfer() {
        for error in errors(Duration::from_secs(120), |faults| faults.corrupt_transfers(1)) {
            assert!(error.contains("but should be"), "{error}");
        }
    }

    #[test]
    fn a_device_that_never_answers_fails_each_kind_of_transfer_at_the_timeout() {
        for error in errors(Duration::from_millis(10), Faults::pause) {
            assert!(error.contains("timed out after 10ms"), "{error}");
        }
    }
}
