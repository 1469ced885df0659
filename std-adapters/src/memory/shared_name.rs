//! The name with which another process opens a shared segment.

use super::MemoryError;
use crate::wire::{Reader, Writer};

const MAGIC: [u8; 4] = *b"PLSM";

pub(super) const GONE: MemoryError = MemoryError::BadSharedName(
    "its creator has dropped it, has exited, or runs on another host or PID or IPC namespace",
);
pub(super) const MISSHAPEN: MemoryError =
    MemoryError::BadSharedName("its size is not the one named");

/// What kind of segment a name leads to. The numbers are the versions of the packed name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Kind {
    Memfd = 1,
    SystemV = 2,
}

/// What another process of the same host, user and PID namespace needs to open a shared segment.
/// If its creator was not dumpable, they must share an IPC namespace instead.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SharedName {
    pub(super) kind: Kind,
    pub(super) process: u32,
    /// The creator's descriptor, or the number of a System V segment.
    pub(super) handle: u32,
    pub(super) id: u64,
    pub(super) len: u64,
}

impl SharedName {
    /// The length of a packed name.
    pub const PACKED_LEN: usize = 32;

    /// The name in its versioned, little-endian form. Wait-free; does not allocate.
    pub fn pack(&self) -> [u8; Self::PACKED_LEN] {
        let mut bytes = [0; Self::PACKED_LEN];
        Writer::new(&mut bytes)
            .bytes(&MAGIC)
            .u32(self.kind as u32)
            .u32(self.process)
            .u32(self.handle)
            .u64(self.id)
            .u64(self.len);
        bytes
    }

    /// Reads what [`pack`](Self::pack) wrote. Wait-free; does not allocate.
    pub fn unpack(bytes: &[u8]) -> Result<Self, MemoryError> {
        let read = |mut from: Reader<'_>| {
            let kind = match (from.array()?, from.u32()?) {
                (MAGIC, 1) => Kind::Memfd,
                (MAGIC, 2) => Kind::SystemV,
                _ => return None,
            };
            let (process, handle) = (from.u32()?, from.u32()?);
            let name = Self { kind, process, handle, id: from.u64()?, len: from.u64()? };
            from.rest().is_empty().then_some(name)
        };
        read(Reader::new(bytes))
            .ok_or(MemoryError::BadSharedName("these bytes are not a version 1 or 2 segment name"))
    }
}
