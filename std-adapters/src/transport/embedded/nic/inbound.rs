//! Handles the packets that arrive: peers' messages, reads and writes, and answers to our own.

use std::sync::Arc;

use super::Nic;
use super::transfer::{Job, Transfer};
use crate::domain::Access;
use crate::transport::TransportError;
use crate::transport::embedded::bytes::Bytes;
use crate::transport::embedded::packet::{Body, Packet, answer};

/// The early messages that a port copies. Beyond these, their senders wait for the receive.
const MAX_EARLY_COPIES: usize = 1024;

impl Nic {
    pub(super) fn handle(&mut self, mut packet: Packet) {
        let contents = packet.get_mut();
        match contents.body.clone() {
            Body::Message { tag } | Body::Kept { tag } | Body::Offer { tag, .. } => {
                let place = self.receives.iter().position(|(wanted, _)| wanted.matches(tag));
                let id = place.and_then(|place| self.receives.remove(place));
                match id.and_then(|(_, id)| self.lift(id)) {
                    Some(receive) => self.matched(receive, tag, packet),
                    None => self.keep(tag, packet),
                }
            }
            Body::Piece { receive } => {
                if let Some(mut receive) = self.lift(receive) {
                    receive.bytes.write(contents.offset, contents.bytes());
                    receive.handled += contents.len;
                    match receive.job {
                        Job::Gather { len, .. } if len == receive.handled => {
                            self.complete(receive, Ok(len))
                        }
                        _ => self.store(receive),
                    }
                }
                answer(packet, Body::Answer(Ok(())));
            }
            Body::Abandon { receive } => {
                if let Some(receive) = self.lift(receive) {
                    self.complete(receive, Err(TransportError::PeerLost));
                }
            }
            Body::Write { key, address } => {
                let range = (key, address, contents.len);
                let copy = |target: &mut Bytes| target.write(0, contents.bytes());
                let served = self.domain.serve(range, Access::REMOTE_WRITE, copy);
                self.answer_or_retry(packet, served);
            }
            Body::Read { key, address } => {
                let range = (key, address, contents.len);
                let copy = |source: &mut Bytes| source.read(0, contents.bytes());
                let served = self.domain.serve(range, Access::REMOTE_READ, copy);
                self.answer_or_retry(packet, served);
            }
            Body::Accepted { .. } | Body::Answer(_) => self.answered(packet),
        }
    }

    fn answer_or_retry(&mut self, packet: Packet, served: Option<Result<(), TransportError>>) {
        let (packet, result) = match served {
            Some(result) => (packet, result),
            None => match self.mailbox.deliver(packet) {
                Ok(()) => return,
                Err(packet) => (packet, Err(TransportError::PeerLost)),
            },
        };
        answer(packet, Body::Answer(result));
    }

    /// Takes back one of our own packets.
    fn answered(&mut self, mut packet: Packet) {
        let contents = packet.get_mut();
        let Some(mut transfer) = self.lift(contents.transfer) else {
            return match std::mem::replace(&mut contents.body, Body::Answer(Ok(()))) {
                Body::Accepted { receive, by } => {
                    contents.body = Body::Abandon { receive };
                    drop(by.deliver(packet));
                }
                _ => self.spare.push(packet),
            };
        };
        transfer.packets_out -= 1;
        match (std::mem::replace(&mut contents.body, Body::Answer(Ok(()))), transfer.job) {
            (Body::Accepted { receive, .. }, _) => transfer.job = Job::Stream { receive },
            (Body::Answer(Err(error)), _) => transfer.error = Some(error),
            (_, Job::Read { .. }) => {
                transfer.maybe_corrupt(contents.bytes());
                transfer.bytes.write(contents.offset, contents.bytes());
            }
            _ => {}
        }
        self.spare.push(packet);
        self.settle(transfer);
    }

    /// Holds a message until its receive is posted.
    fn keep(&mut self, tag: u64, mut packet: Packet) {
        let original = packet.get_mut();
        if matches!(original.body, Body::Message { .. }) && self.early.len() < MAX_EARLY_COPIES {
            let mut copy = self.packet();
            let kept = copy.get_mut();
            (kept.body, kept.len) = (Body::Kept { tag }, original.len);
            kept.bytes().copy_from_slice(original.bytes());
            answer(std::mem::replace(&mut packet, copy), Body::Answer(Ok(())));
        }
        self.early.push_back((tag, packet));
    }

    pub(super) fn matched(&mut self, mut receive: Transfer, tag: u64, mut packet: Packet) {
        let contents = packet.get_mut();
        let capacity = receive.bytes.len();
        receive.job = Job::Gather { len: contents.len, tag };
        let result = match contents.body {
            Body::Offer { len, .. } if len <= capacity => {
                receive.job = Job::Gather { len, tag };
                let by = Arc::clone(&self.mailbox);
                return match answer(packet, Body::Accepted { receive: receive.id, by }) {
                    true => self.store(receive),
                    false => self.complete(receive, Err(TransportError::PeerLost)),
                };
            }
            Body::Message { .. } | Body::Kept { .. } if contents.len <= capacity => {
                receive.bytes.write(0, contents.bytes());
                Ok(contents.len)
            }
            _ => Err(TransportError::Truncated { capacity }),
        };
        self.complete(receive, result);
        if matches!(contents.body, Body::Kept { .. }) {
            self.spare.push(packet);
        } else {
            answer(packet, Body::Answer(Ok(())));
        }
    }
}
