//! The two ends of a stream of messages.
//!
//! The last message is never cancelled, and messages keep their order. So when that one has come,
//! the receiver has all that will ever come.

use std::collections::VecDeque;

use anyhow::{Context, Result, ensure};
use pinlane::progress::Lane;
use pinlane::transport::{RecvOp, SendOp, Tag};

use super::flight::{Ending, Flight, Patience};
use super::flow::{Bytes, Flow, Tools, WATCHED};
use crate::pattern::compare;
use crate::plan::{HEADER_LEN, Stream};
use crate::protocol::{Log, Sent};

/// A receiver stops posting after this many failures for a rank that has gone.
const MOST_LOSSES: u32 = 100;

pub(super) struct Sender {
    stream: Stream,
    may_fail: bool,
    lane: Lane,
    flights: VecDeque<Flight<SendOp<Bytes>>>,
    sends: Vec<Sent>,
    is_halted: bool,
}

impl Sender {
    pub(super) fn new(stream: Stream, may_fail: bool, lane: Lane) -> Self {
        let (flights, sends) = Default::default();
        Self { stream, may_fail, lane, flights, sends, is_halted: false }
    }

    fn started(&self) -> u32 {
        self.ended() + self.flights.len() as u32
    }
}

impl Flow for Sender {
    fn stream(&self) -> &Stream {
        &self.stream
    }

    fn step(&mut self, tools: &mut Tools) -> Result<bool> {
        let (stream, before) = (self.stream, (self.started(), self.ended()));
        self.flights.iter_mut().take(WATCHED).for_each(Flight::cancel_if_due);
        while let Some(flight) = self.flights.front_mut()
            && let Some(ending) = flight.ending(self.may_fail).context("sending")?
        {
            self.flights.pop_front();
            let is_empty = stream.item(self.ended()).len == 0;
            self.sends.push(Sent { is_empty, succeeded: matches!(ending, Ending::Done(_)) });
        }
        while let Some(links) = tools.links.as_ref().filter(|_| !self.is_halted)
            && self.flights.len() < stream.depth
            && self.started() < tools.allowed(&stream)
        {
            let number = self.started();
            let item = stream.item(number);
            let mut buffer = tools.buffer(item.len)?;
            buffer.copy_from_slice(tools.pattern.part(item));
            if let Some(header) = buffer.first_chunk_mut() {
                *header = number.to_le_bytes();
            }
            let is_impatient = stream.impatient && item.len > 0 && !stream.is_last(number);
            let patience = Patience::choose(is_impatient, &mut tools.rng);
            let send = links.endpoint.send(stream.to, Tag::new(stream.id), buffer);
            self.flights.push_back(Flight::submit(&self.lane, send, patience)?);
        }
        Ok(before != (self.started(), self.ended()))
    }

    fn halt(&mut self) {
        self.is_halted = true;
    }

    fn cancel_all(&mut self) {
        self.flights.iter_mut().for_each(Flight::cancel);
    }

    fn ended(&self) -> u32 {
        self.sends.len() as u32
    }

    fn is_done(&self) -> bool {
        self.flights.is_empty() && (self.is_halted || self.ended() == self.stream.count)
    }

    fn waiting_for(&self) -> String {
        let (oldest, flights) = (self.ended(), self.flights.len());
        format!("{flights} sends, from number {oldest} of {} B", self.stream.item(oldest).len)
    }

    fn log(&self) -> Log {
        Log::Sent { stream: self.stream.id, sends: self.sends.clone() }
    }
}

pub(super) struct Receiver {
    stream: Stream,
    may_fail: bool,
    lane: Lane,
    posted: usize,
    is_impatient: bool,
    flights: VecDeque<Flight<RecvOp<Bytes>>>,
    arrivals: Vec<Option<u32>>,
    losses: u32,
    is_halted: bool,
}

impl Receiver {
    pub(super) fn new(
        stream: Stream,
        may_fail: bool,
        lane: Lane,
        posted: usize,
        is_impatient: bool,
    ) -> Self {
        let (flights, arrivals, losses, is_halted) = Default::default();
        Self { stream, may_fail, lane, posted, is_impatient, flights, arrivals, losses, is_halted }
    }

    fn take_message(&mut self, receive: &RecvOp<Bytes>, tools: &Tools) -> Result<()> {
        let message = &receive.buffer()[..receive.received()];
        let Some((header, body)) = message.split_first_chunk() else {
            ensure!(message.is_empty(), "a message has only {} bytes", message.len());
            self.arrivals.push(None);
            return Ok(());
        };
        let number = u32::from_le_bytes(*header);
        ensure!(number < self.stream.count, "a message of {} B has number {number}", message.len());
        let expected = tools.pattern.part(self.stream.item(number));
        compare(body, expected.get(HEADER_LEN..).unwrap_or_default())
            .with_context(|| format!("the body of message {number}"))?;
        self.arrivals.push(Some(number));
        if self.stream.is_last(number) {
            self.halt();
            self.cancel_all();
        }
        Ok(())
    }
}

impl Flow for Receiver {
    fn stream(&self) -> &Stream {
        &self.stream
    }

    fn step(&mut self, tools: &mut Tools) -> Result<bool> {
        let (stream, before) = (self.stream, self.arrivals.len());
        self.flights.iter_mut().take(WATCHED).for_each(Flight::cancel_if_due);
        while let Some(flight) = self.flights.front_mut()
            && let Some(ending) = flight.ending(self.may_fail).context("receiving")?
        {
            self.flights.pop_front();
            self.losses += u32::from(matches!(ending, Ending::Lost(_)));
            self.is_halted |= self.losses >= MOST_LOSSES;
            match ending {
                Ending::Done(receive) => self.take_message(&receive, tools)?,
                Ending::Early(Some(receive)) | Ending::Lost(Some(receive))
                    if receive.received() > 0 =>
                {
                    self.take_message(&receive, tools).context("in a failed receive")?;
                }
                Ending::Early(_) | Ending::Lost(_) => {}
            }
        }
        while let Some(links) = tools.links.as_ref().filter(|_| !self.is_halted)
            && self.flights.len() < self.posted
        {
            let buffer = tools.buffer(stream.max_len)?;
            let patience = Patience::choose(self.is_impatient, &mut tools.rng);
            let receive = links.endpoint.recv(stream.from, Tag::new(stream.id), buffer);
            self.flights.push_back(Flight::submit(&self.lane, receive, patience)?);
        }
        Ok(before != self.arrivals.len())
    }

    fn halt(&mut self) {
        self.is_halted = true;
    }

    fn cancel_all(&mut self) {
        self.flights.iter_mut().for_each(Flight::cancel);
    }

    fn ended(&self) -> u32 {
        0
    }

    fn is_done(&self) -> bool {
        self.flights.is_empty() && self.is_halted
    }

    fn waiting_for(&self) -> String {
        let (flights, count) = (self.flights.len(), self.arrivals.len());
        let latest = self.arrivals.iter().flatten().next_back();
        let cancelled = if self.is_halted { " cancelled" } else { "" };
        format!("{flights}{cancelled} receives, after {count} messages up to number {latest:?}")
    }

    fn log(&self) -> Log {
        Log::Received { stream: self.stream.id, arrivals: self.arrivals.clone() }
    }
}
