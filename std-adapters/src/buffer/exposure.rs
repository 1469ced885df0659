//! Who may touch a buffer's bytes, as a type.

use std::fmt::Debug;

use crate::domain::Access;

/// Who besides a buffer's owner may touch its bytes, and so how the owner reaches them.
///
/// | Type | Memory | The owner gets | Peers get |
/// |---|---|---|---|
/// | [`Local`] | the host's, not shared | slices and copies | nothing |
/// | [`Exposed`] | any | copies | a key |
/// | [`Device`] | any | an address and copies | nothing |
///
/// A key covers a whole chunk, so a peer can write an exposed buffer whoever holds it. That is why
/// this belongs to the pool and not to one entry.
pub trait Exposure: sealed::Sealed + Copy + Debug + Send + Sync + 'static {}

/// Host memory that only its owner touches. It gives slices, and no key.
#[derive(Clone, Copy, Debug)]
pub enum Local {}

/// Memory that peers may read and write at any time. It gives keys and copies, never slices.
///
/// [Not every domain](crate::domain::Libfabric) can stop a transfer that has begun. One that cannot
/// keeps the addresses of freed memory reserved until it closes, if a key to it was given out.
#[derive(Clone, Copy, Debug)]
pub enum Exposed {}

/// Memory that the host may be unable to dereference. It gives an address and copies.
#[derive(Clone, Copy, Debug)]
pub enum Device {}

pub(super) mod sealed {
    use super::Access;

    pub trait Sealed {
        /// The most that memory of this type is registered for.
        const ACCESS: Access = Access::LOCAL;
        const GIVES_SLICES: bool = false;
    }
}

impl sealed::Sealed for Local {
    const GIVES_SLICES: bool = true;
}

impl sealed::Sealed for Exposed {
    const ACCESS: Access = Access::all();
}

impl sealed::Sealed for Device {}

impl Exposure for Local {}
impl Exposure for Exposed {}
impl Exposure for Device {}
