//! The fuzzer's way into the decoders of a window. It is no part of the API.

use super::collective::message::{self, Body, Close, Fence, Grant, Holders, Proposal, Request};
use super::wire::frame::Owner;
use super::wire::record::{DirectoryEntry, ListStamp, RegionList, StateRecord};
use crate::Rank;

/// Gives `bytes` to every decoder, and returns what those that accept them would write back.
pub fn reencode(bytes: &[u8], window: u64, rank: Rank, endpoints: usize) -> Vec<Vec<u8>> {
    fn body<B: Body>(bytes: &[u8], owner: Owner) -> Option<Vec<u8>> {
        message::decode::<B>(bytes, owner).ok().map(|body| message::encode(owner, &body))
    }
    let owner = Owner { window, rank };
    let answers = [
        DirectoryEntry::decode(bytes, owner, endpoints).ok().map(|entry| entry.encode(owner)),
        StateRecord::decode(bytes, owner, endpoints).ok().map(|state| state.encode(owner)),
        ListStamp::decode(bytes, owner, 64).ok().map(|stamp| stamp.encode(owner)),
        RegionList::decode(bytes, owner, endpoints).ok().map(|list| searched(list).encode(owner)),
        body::<Proposal>(bytes, owner),
        body::<Request>(bytes, owner),
        body::<Grant>(bytes, owner),
        body::<DirectoryEntry>(bytes, owner),
        body::<Holders>(bytes, owner),
        body::<Fence>(bytes, owner),
        body::<Close>(bytes, owner),
    ];
    answers.into_iter().flatten().collect()
}

/// Checks that a list which was accepted can be searched: each region is found, and no byte more.
fn searched(list: RegionList) -> RegionList {
    for region in &list.regions {
        assert_eq!(list.find(region.address, region.len), Some((region, 0)));
        let last = region.len - 1;
        assert_eq!(list.find(region.address + last, 1), Some((region, last)));
        assert_eq!(list.find(region.address + last, 2), None);
    }
    list
}
