//! Two ranks in this process.

use std::error::Error;
use std::time::Duration;

use pinlane::Rank;
use pinlane::buffer::{Buffer, Exposure, Local, Registered};
use pinlane::domain::LibfabricOptions;
use pinlane::memory::Memory;
use pinlane::progress::{Direction, Engine, Failure, Op, Outcome, Ticket};
use pinlane::transport::{Endpoint, Tag, Transport, TransportError};

pub(crate) const PATIENCE: Duration = Duration::from_secs(30);
pub(crate) const A: Rank = Rank::new(0);
pub(crate) const B: Rank = Rank::new(1);
pub(crate) const TAG: Tag = Tag::new(7);

pub(crate) type Fallible<T = ()> = Result<T, Box<dyn Error>>;

/// One engine drives both ranks, so that waiting on either lets the other answer.
pub(crate) struct Job {
    pub(crate) a: Endpoint,
    pub(crate) b: Endpoint,
    pub(crate) engine: Engine,
}

impl Job {
    pub(crate) fn new(options: &LibfabricOptions) -> Self {
        Self::on(Engine::inline().unwrap(), options).unwrap()
    }

    pub(crate) fn on(engine: Engine, options: &LibfabricOptions) -> Fallible<Self> {
        let (a, b) = (Transport::libfabric(options)?, Transport::libfabric(options)?);
        let addresses = [a.address(), b.address()];
        let a = Endpoint::with_addresses(&engine, a, A, &addresses)?;
        let b = Endpoint::with_addresses(&engine, b, B, &addresses)?;
        Ok(Self { a, b, engine })
    }

    /// Starts `op` on a lane of its own.
    pub(crate) fn start<O: Op>(&self, op: O) -> Ticket<O> {
        start(&self.engine, op)
    }

    pub(crate) fn run<O: Op>(&self, op: O) -> Outcome<O> {
        finish(self.start(op))
    }

    /// Sends `len` bytes from `A` to `B`, and checks them.
    pub(crate) fn exchange(&self, len: usize) -> Fallible {
        let sent = try_filled::<Local>(&self.a, &pattern(len))?;
        let room = try_filled::<Local>(&self.b, &vec![0; len])?;
        let receive = self.engine.lane(Direction::Receive).submit(self.b.recv(A, TAG, room));
        let send = self.engine.lane(Direction::Send).submit(self.a.send(B, TAG, sent));
        let mut receive = receive.map_err(|refused| refused.reason)?;
        let mut send = send.map_err(|refused| refused.reason)?;
        self.engine.wait_until(PATIENCE, || receive.is_resolved() || send.is_resolved())?;
        // If one has failed, the other may never finish.
        let (sent, received) = (send.try_wait(), receive.try_wait());
        let sent = sent.transpose().map_err(|failure| failure.error)?;
        let received = received.transpose().map_err(|failure| failure.error)?;
        sent.map_or_else(|| finish(send), Ok).map_err(|failure| failure.error)?;
        let received = received.map_or_else(|| finish(receive), Ok).map_err(|f| f.error)?;
        assert_eq!(received.received(), len);
        assert!(contents(received.buffer()) == pattern(len), "{len} bytes arrived changed");
        Ok(())
    }

    /// Polls until the engine has nothing more to do.
    pub(crate) fn settle(&self) {
        while self.engine.poll() {}
    }
}

pub(crate) fn start<O: Op>(engine: &Engine, op: O) -> Ticket<O> {
    engine.lane(Direction::Send).submit(op).map_err(|refused| refused.reason).unwrap()
}

pub(crate) fn finish<O: Op>(mut ticket: Ticket<O>) -> Outcome<O> {
    ticket.wait(PATIENCE).unwrap()
}

pub(crate) fn cause<O>(failure: &Failure<O>) -> &TransportError {
    failure.error.root().downcast_ref().unwrap_or_else(|| panic!("{}", failure.error))
}

pub(crate) fn pattern(len: usize) -> Vec<u8> {
    (1..=251).cycle().take(len).collect()
}

pub(crate) fn try_filled<E: Exposure>(at: &Endpoint, bytes: &[u8]) -> Fallible<Registered<E>> {
    let memory = Memory::host(bytes.len())?;
    memory.copy_in(0, bytes)?;
    Ok(Registered::new(memory, std::slice::from_ref(at.domain()))?)
}

pub(crate) fn filled<E: Exposure>(at: &Endpoint, bytes: &[u8]) -> Registered<E> {
    try_filled(at, bytes).unwrap()
}

pub(crate) fn zeroed<E: Exposure>(at: &Endpoint, len: usize) -> Registered<E> {
    Registered::new(Memory::host(len).unwrap(), std::slice::from_ref(at.domain())).unwrap()
}

pub(crate) fn contents(buffer: &impl Buffer) -> Vec<u8> {
    let mut bytes = vec![0; buffer.len()];
    buffer.copy_out(0, &mut bytes).unwrap();
    bytes
}
