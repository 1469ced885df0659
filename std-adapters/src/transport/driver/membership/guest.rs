//! What the driver keeps for one membership.

use std::time::Instant;

use super::RecordBuffer;
use crate::transport::TransportError;
use crate::transport::address::{Incarnation, OpenAddress};
use crate::transport::driver::slots::SlotIndex;
use crate::transport::record::{Alias, Kind};

/// Counts the flushes to one peer. A ping carries the latest.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::transport) struct FlushSerial(pub(super) u64);

/// What the other side has said.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Stage {
    /// Nothing.
    Greeting,
    Joined,
    /// It will send no more messages.
    Left,
}

/// The receive that discards the messages of a removed peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Sink {
    Wanted,
    Posted(SlotIndex),
    /// There is nothing left to discard.
    Finished,
}

/// A set of kinds of record.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Kinds(u8);

impl Kinds {
    pub(super) fn insert(&mut self, kind: Kind) {
        self.0 |= 1 << kind as u8;
    }

    pub(super) fn remove(&mut self, kind: Kind) {
        self.0 &= !(1 << kind as u8);
    }

    pub(super) fn iter(self) -> impl Iterator<Item = Kind> {
        Kind::ALL.into_iter().filter(move |&kind| self.0 & 1 << kind as u8 != 0)
    }
}

/// The records to a peer have been failing, or have been refused.
#[derive(Clone, Copy)]
pub(super) struct Trouble {
    pub(super) since: Instant,
    /// Those that speak against its being alive.
    pub(super) strikes: u32,
    pub(super) retry: Instant,
}

pub(super) struct Guest {
    pub(super) address: OpenAddress,
    /// Whom the peer took us for, if that was another endpoint at our address.
    pub(super) mistaken_for: Option<Incarnation>,
    /// The alias that we gave it.
    pub(super) offer: Option<Alias>,
    /// The alias that it gave us.
    pub(super) echo: Option<Alias>,
    pub(super) stage: Stage,
    /// When to give it up, if it has said nothing.
    pub(super) deadline: Option<Instant>,
    /// `Some` once it has been removed here.
    pub(super) sink: Option<Sink>,
    /// Its endpoint has gone, so it is sent nothing.
    pub(super) is_dead: bool,
    /// What its ops fail with, if not `PeerLost`.
    pub(super) cause: Option<TransportError>,

    pub(super) owed: Kinds,
    /// One record goes at a time.
    pub(super) sending: Option<(Kind, RecordBuffer)>,
    pub(super) has_tried_sending: bool,
    pub(super) has_sent: bool,
    pub(super) has_said_bye: bool,
    pub(super) trouble: Option<Trouble>,
    pub(super) is_busy: bool,

    pub(super) asked: FlushSerial,
    pub(super) answered: FlushSerial,
    /// That of its latest ping.
    pub(super) pinged: FlushSerial,
    /// How many sweeps have passed since it was last heard from.
    pub(super) silence: u32,
    /// The backend has a check under way, which it ends only when it is asked again.
    pub(super) is_checking: bool,
}

impl Guest {
    pub(super) fn new(address: OpenAddress, offer: Option<Alias>) -> Self {
        Self {
            address,
            mistaken_for: None,
            offer,
            echo: None,
            stage: Stage::Greeting,
            deadline: None,
            sink: None,
            is_dead: false,
            cause: None,
            owed: Kinds::default(),
            sending: None,
            has_tried_sending: false,
            has_sent: false,
            has_said_bye: false,
            trouble: None,
            is_busy: false,
            asked: FlushSerial::default(),
            answered: FlushSerial::default(),
            pinged: FlushSerial::default(),
            silence: 0,
            is_checking: false,
        }
    }

    pub(super) fn is_removed(&self) -> bool {
        self.sink.is_some()
    }

    /// The next record to send.
    pub(super) fn next_owed(&self) -> Option<Kind> {
        // A ping that overtook the answer to our hello would be refused.
        let is_early =
            |kind| kind == Kind::Ping && self.stage == Stage::Greeting && !self.is_removed();
        self.owed.iter().find(|&kind| !self.is_dead && !is_early(kind))
    }

    pub(super) fn owes_an_answer(&self) -> bool {
        match self.stage {
            Stage::Greeting => true,
            Stage::Joined => self.is_removed() || self.answered < self.asked,
            Stage::Left => false,
        }
    }
}
