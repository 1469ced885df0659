//! What a domain says about itself.

use std::fmt;

use super::NicInfo;
use crate::memory::{MemoryKind, Vendor};

/// Names one way of making keys. Domains can use each other's keys only within a family.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct KeyFamily(pub(crate) [u8; 4]);

impl KeyFamily {
    /// The family with this tag, by convention four ASCII letters.
    pub const fn new(tag: [u8; 4]) -> Self {
        Self(tag)
    }
}

impl fmt::Debug for KeyFamily {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\"{}\"", self.0.escape_ascii())
    }
}

/// Tells one open domain from every other in the job, so that a key goes only to its issuer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct DomainId(pub(crate) u64);

impl DomainId {
    /// The top bits of the id of a domain whose endpoints know our own rendezvous, ending in its
    /// version. An address has no other place for that which the first release would accept.
    const RENDEZVOUS: u64 = u64::from_be_bytes(*b"RV\x01\0\0\0\0\0");
    const RANDOM: u64 = u64::MAX >> 24;

    pub(crate) fn with_rendezvous(self) -> Self {
        Self(Self::RENDEZVOUS | self.0 & Self::RANDOM)
    }

    pub(crate) fn knows_rendezvous(self) -> bool {
        self.0 & !Self::RANDOM == Self::RENDEZVOUS
    }
}

bitflags::bitflags! {
    /// The kinds of memory that a domain can register.
    #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
    pub struct MemoryKinds: u32 {
        /// Host memory.
        const HOST = 1;
        /// CUDA's device and managed memory.
        const CUDA = 1 << 1;
        /// HIP's device and managed memory.
        const HIP = 1 << 2;
    }
}

impl From<MemoryKind> for MemoryKinds {
    fn from(kind: MemoryKind) -> Self {
        match kind {
            MemoryKind::Host => Self::HOST,
            MemoryKind::Device(device) | MemoryKind::Managed(device) => match device.vendor {
                Vendor::Cuda => Self::CUDA,
                Vendor::Hip => Self::HIP,
            },
        }
    }
}

/// An estimate of what one registration takes, for choosing between copying and registering.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct RegistrationCost {
    /// Nanoseconds, whatever the size.
    pub fixed_ns: f64,
    /// Further nanoseconds for each byte.
    pub per_byte_ns: f64,
}

impl RegistrationCost {
    /// An estimate of `fixed_ns`, and `per_byte_ns` more for each byte.
    pub const fn new(fixed_ns: f64, per_byte_ns: f64) -> Self {
        Self { fixed_ns, per_byte_ns }
    }
}

/// A domain's name, limits and abilities. Start from [`DomainInfo::new`], then set fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DomainInfo {
    /// The name that errors use.
    pub name: String,
    /// The family of its keys; `None` if it has none.
    pub key_family: Option<KeyFamily>,
    /// The bytes of the device's own key, at most [`RemoteKey::MAX_TOKEN_LEN`](super::RemoteKey).
    pub key_size: usize,
    /// The longest span that it registers, in bytes.
    pub max_registration_len: usize,
    /// How many registrations can exist at once, where that is known.
    pub max_registrations: Option<usize>,
    /// Whether [`retire`](super::Domain::retire) keeps memory. A `trim` then spares the memory that
    /// peers may have a key to, since it could only be kept, and never reused.
    ///
    /// It also promises that peers learn a [`Registration`](super::Registration)'s key only through
    /// that, so `retire` is not called for one that nobody has looked at.
    pub keeps_exposed_memory: bool,
    /// What it can register.
    pub memory_kinds: MemoryKinds,
    /// What registering takes, where there is an estimate.
    pub registration_cost: Option<RegistrationCost>,
    /// The kinds of memory that may be freed, unmapped or replaced before they are deregistered,
    /// with no harm to the domain or to later registrations at that address. By default, none.
    ///
    /// Only for those does a [`RegistrationCache`](crate::buffer::RegistrationCache) keep entries
    /// that its watcher, or a buffer id, finds stale afterwards.
    pub may_outlive: MemoryKinds,
    /// Whether [`register_dmabuf`](super::Domain::register_dmabuf) tries the descriptor, and does
    /// not simply go by address.
    pub takes_dmabuf: bool,
    /// Its network device. A libfabric domain has one, unless it is borrowed.
    pub nic: Option<NicInfo>,
    /// The vendor for whose devices it pins host memory, if it is an accelerator.
    pub(crate) pins_for: Option<Vendor>,
    pub(crate) id: DomainId,
}

impl DomainInfo {
    /// Describes a new domain for host memory, with no keys and no limits.
    pub fn new(name: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            key_family: None,
            key_size: 0,
            max_registration_len: usize::MAX,
            max_registrations: None,
            keeps_exposed_memory: false,
            memory_kinds: MemoryKinds::HOST,
            registration_cost: None,
            may_outlive: MemoryKinds::empty(),
            takes_dmabuf: false,
            nic: None,
            pins_for: None,
            id: DomainId(crate::wire::unique_id()),
        }
    }
}
