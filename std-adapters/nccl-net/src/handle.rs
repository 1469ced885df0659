//! The bytes that NCCL carries from a listener to the process that connects.

use pinlane::transport::Endpoint;

use crate::abi::Status;
use crate::error::Result;

/// It ends in the version of this format, and of the tags.
const MAGIC: [u8; 4] = *b"PLN1";

#[repr(C)]
pub(crate) struct Handle {
    magic: [u8; 4],
    /// Little-endian.
    channel: [u8; 4],
    address_len: u8,
    address: [u8; Endpoint::MAX_ADDRESS_LEN],
}

const _: () = assert!(size_of::<Handle>() <= 128 && align_of::<Handle>() == 1);

impl Handle {
    pub(crate) fn new(channel: u32, own: &[u8]) -> Self {
        let mut address = [0; Endpoint::MAX_ADDRESS_LEN];
        address[..own.len()].copy_from_slice(own);
        Self { magic: MAGIC, channel: channel.to_le_bytes(), address_len: own.len() as u8, address }
    }

    /// The number of the channel, and the listener's address.
    pub(crate) fn read(&self) -> Result<(u32, &[u8])> {
        let address = self.address.get(..self.address_len.into()).filter(|_| self.magic == MAGIC);
        let foreign = || Status::InvalidArgument.because("the handle is not one that we wrote");
        Ok((u32::from_le_bytes(self.channel), address.ok_or_else(foreign)?))
    }
}
