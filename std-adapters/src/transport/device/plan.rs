//! What a transfer does, and the plain op that does it for a buffer that the provider takes.

use std::ops::Range;

use crate::Rank;
use crate::buffer::Readable;
use crate::domain::RemoteKey;
use crate::progress::{Op, SourceKey};
use crate::transport::driver::Driver;
use crate::transport::paged::Way;
use crate::transport::transfer::Transfer;
use crate::transport::{
    PageList, PageSide, PagedOp, ReadOp, RecvAnyOp, RecvOp, SendOp, Tag, Tags, TransportError,
    WriteOp,
};

pub(super) struct Plan {
    pub(super) driver: SourceKey<Driver>,
    pub(super) peer: Rank,
    pub(super) verb: Verb,
}

#[derive(Clone)]
pub(super) enum Verb {
    Send(Tag),
    Receive(Tag),
    ReceiveAny(Tags),
    Access(Way, RemoteKey),
    /// With the local list, the remote one, and the tag of a notice.
    Paged(Way, RemoteKey, [PageList; 2], Option<Tag>),
}

/// A plain op of any kind.
pub(super) enum Wire<B> {
    Send(SendOp<B>),
    Receive(RecvOp<B>),
    ReceiveAny(RecvAnyOp<B>),
    Read(ReadOp<B>),
    Write(WriteOp<B>),
    Paged(PagedOp<B>),
}

/// What a receive got.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Arrival {
    pub(super) len: usize,
    /// For a receive from any peer.
    pub(super) envelope: Option<(Rank, Tag)>,
}

/// How far the bytes of a list have been dealt out.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Cursor {
    entry: usize,
    /// The bytes of that entry that have gone. With no list, those of the whole.
    offset: usize,
}

impl Cursor {
    /// The ranges of the next `len` bytes of a checked list, or of the whole without one.
    pub(super) fn take<'a>(
        &'a mut self,
        list: Option<&'a PageList>,
        mut len: usize,
    ) -> impl Iterator<Item = Range<usize>> {
        let mut step = move |len: usize| {
            let entry = list.map_or(Some(0..usize::MAX), |list| list.get(self.entry))?;
            let (start, left) = (entry.start + self.offset, entry.len() - self.offset);
            *self = match len < left {
                true => Self { offset: self.offset + len, ..*self },
                false => Self { entry: self.entry + 1, offset: 0 },
            };
            Some(start..start + len.min(left))
        };
        let ranges = std::iter::from_fn(move || {
            let range = (len > 0).then(|| step(len))??;
            len -= range.len();
            Some(range)
        });
        let mut ranges = ranges.filter(|range| !range.is_empty()).peekable();
        // Neighbours go in one copy.
        std::iter::from_fn(move || {
            let mut run = ranges.next()?;
            while let Some(next) = ranges.next_if(|next| next.start == run.end) {
                run.end = next.end;
            }
            Some(run)
        })
    }
}

impl Plan {
    /// Whether the bytes leave the buffer.
    pub(super) fn is_outbound(&self) -> bool {
        matches!(
            self.verb,
            Verb::Send(_) | Verb::Access(Way::Write, _) | Verb::Paged(Way::Write, ..)
        )
    }

    /// A message cannot be cut up, since its peer sends or receives it as one.
    pub(super) fn is_message(&self) -> bool {
        matches!(self.verb, Verb::Send(_) | Verb::Receive(_) | Verb::ReceiveAny(_))
    }

    pub(super) fn local_list(&self) -> Option<&PageList> {
        if let Verb::Paged(_, _, [local, _], _) = &self.verb { Some(local) } else { None }
    }

    /// Checks all the bounds, so that no chunk goes before a later one is refused, and counts the
    /// bytes.
    pub(super) fn check(&self, buffer_len: usize) -> Result<usize, TransportError> {
        match &self.verb {
            Verb::Access(_, key) => Ok(key.slice(0, buffer_len as u64).map(|_| buffer_len)?),
            Verb::Paged(_, key, [ours, theirs], _) => {
                let key_len = usize::try_from(key.len()).unwrap_or(usize::MAX);
                let local = ours.check(0..ours.len(), PageSide::Local, buffer_len)?;
                let remote = theirs.check(0..theirs.len(), PageSide::Remote, key_len)?;
                (local == remote)
                    .then_some(local)
                    .ok_or(TransportError::PageListsDiffer { local, remote })
            }
            _ => Ok(buffer_len),
        }
    }

    /// The op for all of the transfer.
    pub(super) fn whole<B>(&self, buffer: B) -> Wire<B> {
        self.wire(self.verb.clone(), buffer)
    }

    /// The op for the next `len` bytes of a checked transfer, which are all of `chunk`.
    pub(super) fn part<B>(&self, remote: &mut Cursor, len: usize, chunk: B) -> Wire<B> {
        let verb = match &self.verb {
            Verb::Access(way, key) => {
                let start = remote.take(None, len).next().map_or(0, |range| range.start);
                Verb::Access(*way, key.slice(start as u64, len as u64).expect("it was checked"))
            }
            Verb::Paged(way, key, [_, theirs], _) => {
                let theirs = PageList::ranges(remote.take(Some(theirs), len).collect());
                Verb::Paged(*way, *key, [PageList::contiguous(0..len), theirs], None)
            }
            message => message.clone(),
        };
        self.wire(verb, chunk)
    }

    /// The tag of the empty message that follows the last chunk.
    pub(super) fn notice(&self) -> Option<Tag> {
        if let Verb::Paged(.., notice) = self.verb { notice } else { None }
    }

    pub(super) fn wire<B>(&self, verb: Verb, buffer: B) -> Wire<B> {
        let (transfer, pipelined) = (|buffer| Transfer::new(self.driver, self.peer, buffer), false);
        match verb {
            Verb::Send(tag) => Wire::Send(SendOp { transfer: transfer(buffer), tag }),
            Verb::Receive(tag) => Wire::Receive(RecvOp { transfer: transfer(buffer), tag }),
            Verb::ReceiveAny(tags) => Wire::ReceiveAny(RecvAnyOp::new(transfer(buffer), tags)),
            Verb::Access(Way::Read, key) => {
                Wire::Read(ReadOp { transfer: transfer(buffer), key, pipelined })
            }
            Verb::Access(Way::Write, key) => {
                Wire::Write(WriteOp { transfer: transfer(buffer), key, pipelined })
            }
            Verb::Paged(way, key, lists, notice) => {
                let op = PagedOp::new(self.driver, (way, self.peer, &key), buffer, lists);
                Wire::Paged(notice.into_iter().fold(op, PagedOp::notice))
            }
        }
    }
}

/// Runs one expression on whichever op it is.
macro_rules! on_each {
    ($wire:expr, |$op:ident| $action:expr) => {
        match $wire {
            Wire::Send($op) => $action,
            Wire::Receive($op) => $action,
            Wire::ReceiveAny($op) => $action,
            Wire::Read($op) => $action,
            Wire::Write($op) => $action,
            Wire::Paged($op) => $action,
        }
    };
}

impl<B: Readable> Wire<B> {
    pub(super) fn op(&mut self) -> &mut dyn Op {
        on_each!(self, |op| op)
    }

    pub(super) fn buffer(&self) -> &B {
        on_each!(self, |op| op.buffer())
    }

    pub(super) fn into_buffer(self) -> B {
        on_each!(self, |op| op.into_buffer())
    }

    /// Messages always are.
    pub(super) fn pipelined(self) -> Self {
        match self {
            Self::Read(op) => Self::Read(op.pipelined()),
            Self::Write(op) => Self::Write(op.pipelined()),
            Self::Paged(op) => Self::Paged(op.pipelined()),
            message => message,
        }
    }

    pub(super) fn arrival(&self) -> Arrival {
        match self {
            Self::Receive(op) => Arrival { len: op.received(), envelope: None },
            Self::ReceiveAny(op) => {
                Arrival { len: op.received(), envelope: op.source().zip(op.tag()) }
            }
            _ => Arrival::default(),
        }
    }
}
