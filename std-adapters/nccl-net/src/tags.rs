//! Fits a connection and one of NCCL's tags into one of the endpoint's.
//!
//! Each connection has a channel: a range of tags, of which the first is for its greeting. NCCL's
//! tags are ranks, of any size but few to a connection. They are folded into the rest of its first
//! half. The second half is for the receiver's credits.

use std::collections::HashMap;
use std::ffi::c_int;

use pinlane::transport::{Endpoint, Tag};

use crate::abi::Status;
use crate::error::Result;

/// The receiver numbers its channels, and never reuses one: after an abort, messages may still come.
#[derive(Clone, Copy)]
pub(crate) struct Channel {
    pub(crate) number: u32,
    first: u32,
    half: u32,
    /// A prime, so that the ranks of one host differ however the job is laid out.
    modulus: u32,
}

impl Channel {
    pub(crate) fn new(number: u32, endpoint: &Endpoint) -> Result<Self> {
        let max_tag = endpoint.max_tag().get();
        let (bits, modulus) = if max_tag == u32::MAX { (12, 2039) } else { (8, 127) };
        if number > max_tag >> bits {
            let reason = format!("the endpoint has had its {} connections", (max_tag >> bits) + 1);
            return Err(Status::SystemError.because(reason));
        }
        Ok(Self { number, first: number << bits, half: 1 << (bits - 1), modulus })
    }

    pub(crate) fn greeting(self) -> Tag {
        Tag::new(self.first)
    }
}

/// What one of NCCL's tags travels as.
#[derive(Clone, Copy)]
pub(crate) struct Folded {
    pub(crate) data: Tag,
    pub(crate) credits: Tag,
}

/// The tags that one end of a connection has used.
pub(crate) struct Tags {
    channel: Channel,
    used: HashMap<u32, c_int>,
}

impl Tags {
    pub(crate) fn new(channel: Channel) -> Self {
        Self { channel, used: HashMap::new() }
    }

    /// Refuses a tag that folds as an earlier one did, since their messages would be confused.
    pub(crate) fn fold(&mut self, tag: c_int) -> Result<Folded> {
        let Channel { first, half, modulus, .. } = self.channel;
        let folded = first + 1 + tag.cast_unsigned() % modulus;
        match *self.used.entry(folded).or_insert(tag) {
            earlier if earlier == tag => {
                Ok(Folded { data: Tag::new(folded), credits: Tag::new(folded + half) })
            }
            earlier => Err(Status::InvalidUsage.because(format_args!(
                "tags {earlier} and {tag} cannot share a connection, being equal modulo {modulus}"
            ))),
        }
    }
}
