//! What an endpoint knows about its job, and the checks that a transfer must pass.

use std::ffi::c_void;
use std::num::NonZeroU32;
use std::ops::Range;
use std::sync::Arc;

use super::address::{Contact, Identity};
use super::backend::{Action, Limits, Local, Remote};
use super::directory::Directory;
use super::rank_map::RankMap;
use super::record::Alias;
use super::tag::TagLayout;
use super::{Tag, Tags, TransportError};
use crate::Rank;
use crate::buffer::{Extent, Region};
use crate::domain::{Access, Domain, DomainError, RemoteKey};
use crate::fork::Origin;

/// An open endpoint is a job of one rank, with guests. The driver has a copy of its own.
#[derive(Clone, Debug)]
pub(super) struct Roster {
    pub(super) name: String,
    pub(super) rank: Rank,
    pub(super) domain: Arc<dyn Domain>,
    pub(super) limits: Limits,
    pub(super) tags: TagLayout,
    /// One for each rank; `None` where it is unreachable.
    pub(super) contacts: Arc<[Option<Contact>]>,
    /// The peers that have been added and not removed. Only the driver's copy has any.
    pub(super) guests: RankMap<Contact>,
    pub(super) directory: Arc<Directory>,
    pub(super) address: Arc<[u8]>,
    /// `None` in a fixed job.
    pub(super) identity: Option<Identity>,
    /// A peer's alias is its rank XOR this. It is random, so that an endpoint which gets its
    /// predecessor's port matches none of its predecessor's messages. In a fixed job it is 0.
    pub(super) salt: u32,
    pub(super) origin: Origin,
}

/// What an op wants done with its buffer.
#[derive(Clone, Copy, Debug)]
pub(super) enum Intent<'a> {
    Send(Tag),
    Receive(Tag),
    ReceiveAny(Tags),
    Read(&'a RemoteKey),
    Write(&'a RemoteKey),
}

impl Roster {
    #[inline]
    pub(super) fn contact(&self, rank: Rank) -> Result<&Contact, TransportError> {
        match self.contacts.get(rank.index()) {
            Some(Some(contact)) => Ok(contact),
            Some(None) => Err(TransportError::Unreachable(rank)),
            None => self.guests.get(rank).ok_or_else(|| self.no_such(rank)),
        }
    }

    #[cold]
    fn no_such(&self, rank: Rank) -> TransportError {
        match self.identity {
            Some(_) => TransportError::NoSuchPeer(rank),
            None => TransportError::NoSuchRank { rank, ranks: self.contacts.len() as u32 },
        }
    }

    #[cold]
    fn no_wildcards(&self) -> TransportError {
        let request =
            "receiving from anyone in a fixed job; use `Endpoint::open`, or a newer libfabric";
        DomainError::Unsupported { domain: self.name.clone(), request: request.into() }.into()
    }

    /// What turns the source in a received tag from an alias into a rank, and back.
    #[inline]
    pub(super) fn salt(&self) -> u64 {
        self.tags.source_bits(self.salt)
    }

    /// An open endpoint's salt is above all its ranks, so no alias is 0.
    pub(super) fn alias_of(&self, rank: Rank) -> Option<Alias> {
        NonZeroU32::new(rank.get() ^ self.salt).map(Alias)
    }

    pub(super) fn rank_of(&self, alias: Alias) -> Rank {
        Rank::new(alias.0.get() ^ self.salt)
    }

    /// The tag of every membership record, as it is on the wire.
    pub(super) fn record_tag(&self) -> u64 {
        let tag = self.tags.pack(Rank::new(0), Tag::probe(self.tags));
        tag.expect("it has the largest number that fits")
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
                let action = Action::Receive { tag: self.tags.pack(peer, tag)?, ignore: 0 };
                (action, len.min(limits.max_message))
            }
            Intent::ReceiveAny(_) if !limits.has_wildcards => return Err(self.no_wildcards()),
            Intent::ReceiveAny(tags) => {
                let (tag, ignore) = self.tags.pattern(None, tags)?;
                (Action::Receive { tag, ignore }, len.min(limits.max_message))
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
    let descriptor = match region.registration(domain) {
        Some(registration) => registration.descriptor(),
        None if region.is_empty() => std::ptr::null_mut(),
        None => return Err(TransportError::NotRegistered),
    };
    let needed = match intent {
        Intent::Send(_) | Intent::Write(_) => Access::LOCAL_READ,
        Intent::Receive(_) | Intent::ReceiveAny(_) | Intent::Read(_) => Access::LOCAL_WRITE,
    };
    if !access.contains(needed) {
        return Err(TransportError::AccessDenied(needed));
    }
    Ok(descriptor)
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
