//! What an endpoint knows about its job, and the checks that a transfer must pass.

use std::ffi::c_void;
use std::ops::Range;
use std::sync::Arc;

use super::address::Contact;
use super::backend::{Action, Limits, Local, Remote};
use super::tag::TagLayout;
use super::{Tag, TransportError};
use crate::Rank;
use crate::buffer::{Extent, Region};
use crate::domain::{Access, Domain, RemoteKey};

/// It never changes.
#[derive(Debug)]
pub(super) struct Roster {
    pub(super) name: String,
    pub(super) rank: Rank,
    pub(super) domain: Arc<dyn Domain>,
    pub(super) limits: Limits,
    pub(super) tags: TagLayout,
    /// One for each rank; `None` where it is unreachable.
    pub(super) contacts: Box<[Option<Contact>]>,
}

/// What an op wants done with its buffer.
#[derive(Clone, Copy, Debug)]
pub(super) enum Intent<'a> {
    Send(Tag),
    Receive(Tag),
    Read(&'a RemoteKey),
    Write(&'a RemoteKey),
}

impl Roster {
    #[inline]
    pub(super) fn contact(&self, rank: Rank) -> Result<&Contact, TransportError> {
        match self.contacts.get(rank.index()) {
            Some(Some(contact)) => Ok(contact),
            Some(None) => Err(TransportError::Unreachable(rank)),
            None => Err(TransportError::NoSuchRank { rank, ranks: self.contacts.len() as u32 }),
        }
    }

    /// Checks a transfer of `range`, and describes the piece that starts `done` bytes into it.
    #[inline(always)]
    pub(super) fn check(
        &self,
        intent: Intent<'_>,
        peer: Rank,
        Extent { region, range, access, .. }: Extent<'_>,
        done: usize,
    ) -> Result<(Action, Local), TransportError> {
        let contact = self.contact(peer)?;
        let descriptor = check_local(region, access, &*self.domain, intent)?;
        let (len, limits) = (range.len(), &self.limits);
        let remote = |key, needed| check_remote(key, contact, peer, needed, done..len);
        let (action, len) = match intent {
            Intent::Send(_) if len > limits.max_message => {
                return Err(TransportError::MessageTooLong { len, limit: limits.max_message });
            }
            Intent::Send(tag) => (Action::Send { tag: self.tags.pack(self.rank, tag)? }, len),
            Intent::Receive(tag) => {
                (Action::Receive { tag: self.tags.pack(peer, tag)? }, len.min(limits.max_message))
            }
            Intent::Read(key) => {
                (Action::Read(remote(key, Access::REMOTE_READ)?), limits.max_rma.min(len - done))
            }
            Intent::Write(key) => {
                (Action::Write(remote(key, Access::REMOTE_WRITE)?), limits.max_rma.min(len - done))
            }
        };
        Ok((action, Local::within(region, range.start + done, len, descriptor)))
    }
}

#[inline]
fn check_local(
    region: &Region,
    access: Access,
    domain: &dyn Domain,
    intent: Intent<'_>,
) -> Result<*mut c_void, TransportError> {
    let registration = region.registration(domain).ok_or(TransportError::NotRegistered)?;
    let needed = match intent {
        Intent::Send(_) | Intent::Write(_) => Access::LOCAL_READ,
        Intent::Receive(_) | Intent::Read(_) => Access::LOCAL_WRITE,
    };
    if !access.contains(needed) {
        return Err(TransportError::AccessDenied(needed));
    }
    Ok(registration.descriptor())
}

/// Providers report a bad key late, or not at all, so the initiator checks it. `left` is the part
/// of the transfer that is still to do.
#[inline]
fn check_remote(
    key: &RemoteKey,
    contact: &Contact,
    peer: Rank,
    needed: Access,
    left: Range<usize>,
) -> Result<Remote, TransportError> {
    if key.issuer() != contact.domain {
        return Err(TransportError::WrongKey(peer));
    }
    if !key.access().contains(needed) {
        return Err(TransportError::AccessDenied(needed));
    }
    let key = key.slice(0, left.end as u64)?.slice(left.start as u64, left.len() as u64)?;
    let number = key.token().iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte));
    Ok(Remote { address: key.base(), key: number, segments: None })
}
