//! Memory domains: whatever must be told about memory before a device can use it.
//!
//! A NIC's domain registers memory and issues keys; an accelerator's pins it. Domains compose by
//! being listed together: a pool given both is pinned and registered, all or none.

pub(crate) mod accelerator;
mod access;
mod contract;
mod dmabuf;
mod exhaustion;
mod host;
mod info;
mod key;
pub(crate) mod libfabric;
mod loader;
mod nic;
mod ugni;

pub use accelerator::Accelerator;
pub use access::Access;
pub use contract::{Domain, Registration};
pub use dmabuf::Dmabuf;
pub use host::Host;
pub use info::{DomainInfo, KeyFamily, MemoryKinds, RegistrationCost};
pub use key::{KeyError, RemoteKey};
pub use libfabric::{Libfabric, LibfabricOptions, ProviderBehaviour, ProviderFault, RawDomain};
pub use nic::NicInfo;
pub use ugni::Ugni;

pub use crate::domain_error::DomainError;

pub(crate) use accelerator::BufferId;
pub(crate) use info::DomainId;
