//! Memory domains: whatever must be told about memory before a device can use it.
//!
//! A NIC's domain registers memory and issues keys; an accelerator's pins it. Domains compose by
//! being listed together: a pool given both is pinned and registered, all or none.

mod contract;
mod error;
mod info;
mod key;

pub use contract::{Access, Domain, Registration};
pub use error::DomainError;
pub use info::{DomainInfo, KeyFamily, MemoryKinds, RegistrationCost};
pub use key::{KeyError, RemoteKey};

pub(crate) use info::DomainId;
