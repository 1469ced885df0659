//! Messages and RMA between the round's two ranks. What arrives must be what was sent.

use std::time::Duration;

use pinlane::buffer::{Buffer, Entry};
use pinlane::progress::{Op, Options, Ticket};

use crate::dice::Dice;
use crate::ledger::Event;
use crate::round::{MESSAGE_LEN, Round};

/// In a storm, a peer may never answer.
const STORM_TIMEOUT: Duration = Duration::from_millis(20);

fn payload(stamp: u64) -> Vec<u8> {
    stamp.to_le_bytes().repeat(MESSAGE_LEN / 8)
}

impl Round<'_> {
    /// Sends a message, or writes and reads back. Only a storm may make that fail.
    pub(crate) fn transfer(&self, dice: &mut Dice, stamp: u64) {
        let (from, cancels) = (dice.below(2), self.is_stormy && dice.one_in(8));
        let (event, arrived) = match dice.one_in(2) {
            true => (Event::Message, self.message(from, stamp, cancels)),
            false => (Event::Rma, self.write_and_read(from, stamp, cancels)),
        };
        match arrived {
            Some(entry) => {
                assert_eq!(*entry, payload(stamp));
                event.note();
            }
            None => assert!(self.is_stormy, "a {event:?} failed in a calm round"),
        }
    }

    fn filled(&self, stamp: u64) -> Option<Entry> {
        let mut entry = self.messages.take().inspect_err(|_| Event::FailedGrowth.note()).ok()?;
        entry.copy_from_slice(&payload(stamp));
        Some(entry)
    }

    fn post<O: Op>(&self, rank: usize, lane: usize, op: O, cancels: bool) -> Option<Ticket<O>> {
        let timeout = if self.is_stormy { STORM_TIMEOUT } else { Duration::MAX };
        let ticket = self.crews[rank].lanes[lane].submit_with(op, Options::new().timeout(timeout));
        let ticket = ticket.inspect_err(|_| Event::Refused.note()).ok()?;
        Event::Accepted.note();
        if cancels {
            std::thread::yield_now();
            ticket.cancel();
        }
        Some(ticket)
    }

    fn message(&self, from: usize, stamp: u64, cancels: bool) -> Option<Entry> {
        let (sender, receiver) = (&self.endpoints[from], &self.endpoints[1 - from]);
        let (tag, message, room) = (self.unique_tag(), self.filled(stamp)?, self.filled(0)?);
        let receive = self.post(1 - from, 2, receiver.recv(sender.rank(), tag, room), false)?;
        let send = self.post(from, 1, sender.send(receiver.rank(), tag, message), cancels);
        if send.is_none_or(|send| self.finish(send).is_err()) {
            receive.cancel();
        }
        self.finish(receive).ok().map(|receive| receive.into_buffer())
    }

    fn write_and_read(&self, from: usize, stamp: u64, cancels: bool) -> Option<Entry> {
        let (origin, peer) = (&self.endpoints[from], &self.endpoints[1 - from]);
        let (message, room) = (self.filled(stamp)?, self.filled(0)?);
        let target = self.targets.take().inspect_err(|_| Event::FailedGrowth.note()).ok()?;
        let key = target.remote_key(&**peer.domain()).unwrap();
        let round_trip = || {
            let write = self.post(from, 1, origin.write(peer.rank(), &key, message), cancels)?;
            self.finish(write).ok()?;
            let mut landed = [0; MESSAGE_LEN];
            target.copy_out(0, &mut landed).unwrap();
            assert_eq!(landed[..], payload(stamp));
            let read = self.post(from, 2, origin.read(peer.rank(), &key, room), cancels)?;
            self.finish(read).ok().map(|read| read.into_buffer())
        };
        let arrived = round_trip();
        if arrived.is_none() {
            self.tainted.lock().unwrap().push(target);
        }
        arrived
    }
}
