//! A stream of reads, or of writes that are read back, on the endpoint or through the window.

use std::collections::VecDeque;

use anyhow::{Context, Result};
use pinlane::progress::Lane;
use pinlane::transport::{ReadOp, WriteOp};
use pinlane::window::{RmaOp, WindowError};

use super::flight::{Ending, Flight, Patience};
use super::flow::{Bytes, Flow, Tools, WATCHED};
use crate::pattern::compare;
use crate::plan::{Kind, Route, Stream};
use crate::protocol::Log;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Verb {
    Read,
    Write,
}

enum AnyFlight {
    Read(Flight<ReadOp<Bytes>>),
    Write(Flight<WriteOp<Bytes>>),
    Window(Flight<RmaOp<Bytes>>),
}

/// Calls the same method whatever the type of the op.
macro_rules! on_flight {
    ($any:expr, |$flight:ident| $call:expr) => {
        match $any {
            AnyFlight::Read($flight) => $call,
            AnyFlight::Write($flight) => $call,
            AnyFlight::Window($flight) => $call,
        }
    };
}

struct Access {
    number: u32,
    verb: Verb,
    flight: AnyFlight,
}

pub(super) struct Accessor {
    stream: Stream,
    route: Route,
    may_fail: bool,
    lane: Lane,
    /// Otherwise each op holds the lane until it is done.
    is_pipelined: bool,
    accesses: VecDeque<Access>,
    started: u32,
    checked: u32,
    is_halted: bool,
}

impl Accessor {
    pub(super) fn new(
        stream: Stream,
        route: Route,
        may_fail: bool,
        lane: Lane,
        is_pipelined: bool,
    ) -> Self {
        let (accesses, started, checked, is_halted) = Default::default();
        Self { stream, route, may_fail, lane, is_pipelined, accesses, started, checked, is_halted }
    }

    fn start(&mut self, number: u32, verb: Verb, tools: &mut Tools) -> Result<()> {
        let Some(links) = tools.links.as_ref().filter(|_| !self.is_halted) else { return Ok(()) };
        let (stream, item) = (self.stream, self.stream.item(number));
        let offset = match stream.kind {
            Kind::Writes { base, .. } => base + number as usize * stream.max_len,
            _ => item.start,
        } as u64;
        let mut buffer = tools.buffer(item.len)?;
        match verb {
            Verb::Write => buffer.copy_from_slice(tools.pattern.part(item)),
            // The block may be the one that these bytes were written from.
            Verb::Read => buffer.fill(0),
        }
        let patience = Patience::choose(stream.impatient, &mut tools.rng);
        let flight = match (self.route, &links.window) {
            (Route::Window, Some(window)) => {
                let ticket = match verb {
                    Verb::Read => window.get(stream.to, offset, buffer),
                    Verb::Write => window.put(stream.to, offset, buffer),
                };
                AnyFlight::Window(Flight::adopt(ticket.map_err(WindowError::from)?, patience))
            }
            _ => {
                let key = links.keys[stream.to.index()].slice(offset, item.len as u64)?;
                if verb == Verb::Read {
                    let read = links.endpoint.read(stream.to, &key, buffer);
                    let read = if self.is_pipelined { read.pipelined() } else { read };
                    AnyFlight::Read(Flight::submit(&self.lane, read, patience)?)
                } else {
                    let write = links.endpoint.write(stream.to, &key, buffer);
                    let write = if self.is_pipelined { write.pipelined() } else { write };
                    AnyFlight::Write(Flight::submit(&self.lane, write, patience)?)
                }
            }
        };
        self.accesses.push_back(Access { number, verb, flight });
        Ok(())
    }
}

impl Flow for Accessor {
    fn stream(&self) -> &Stream {
        &self.stream
    }

    fn step(&mut self, tools: &mut Tools) -> Result<bool> {
        let (stream, mut has_moved) = (self.stream, false);
        for access in self.accesses.iter_mut().take(WATCHED) {
            on_flight!(&mut access.flight, |flight| flight.cancel_if_due());
        }
        while let Some(Access { number, verb, flight }) = self.accesses.front_mut() {
            let (number, verb) = (*number, *verb);
            let name = || format!("{verb:?} {number}, of {} B", stream.item(number).len);
            let ending = on_flight!(flight, |flight| flight
                .ending(self.may_fail)
                .with_context(name)?
                .map(|ending| ending.map(|op| op.into_buffer())));
            let Some(ending) = ending else { break };
            self.accesses.pop_front();
            has_moved = true;
            match (ending, verb) {
                (Ending::Done(_), Verb::Write) => self.start(number, Verb::Read, tools)?,
                (Ending::Done(buffer), Verb::Read) => {
                    compare(&buffer, tools.pattern.part(stream.item(number))).with_context(name)?;
                    self.checked += 1;
                }
                (Ending::Early(_) | Ending::Lost(_), _) => {}
            }
        }
        let verb =
            if matches!(stream.kind, Kind::Writes { .. }) { Verb::Write } else { Verb::Read };
        while !self.is_halted
            && self.accesses.len() < stream.depth
            && self.started < tools.allowed(&stream)
        {
            self.start(self.started, verb, tools)?;
            self.started += 1;
            has_moved = true;
        }
        Ok(has_moved)
    }

    fn halt(&mut self) {
        self.is_halted = true;
    }

    fn cancel_all(&mut self) {
        for access in &mut self.accesses {
            on_flight!(&mut access.flight, |flight| flight.cancel());
        }
    }

    fn ended(&self) -> u32 {
        self.started - self.accesses.len() as u32
    }

    fn is_done(&self) -> bool {
        self.accesses.is_empty() && (self.is_halted || self.started == self.stream.count)
    }

    fn waiting_for(&self) -> String {
        self.accesses.front().map_or("nothing".to_owned(), |Access { number, verb, .. }| {
            let len = self.stream.item(*number).len;
            format!("{} ops, from {verb:?} {number} of {len} B", self.accesses.len())
        })
    }

    fn log(&self) -> Log {
        Log::Accessed { checked: self.checked }
    }
}
