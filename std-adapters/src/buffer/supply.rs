//! Where shared buffers and the staging allocator get their regions, and the options that say so.

use std::fmt;
use std::sync::Arc;

use super::{Exposure, Refusal, Region};
use crate::domain::{Access, Domain, DomainError};
use crate::memory::{HostMemory, MemoryError, MemorySource, allocate_checked, page_size};

/// A source of memory, and the domains to register it with.
#[derive(Clone)]
pub(super) struct Supply {
    pub(super) source: Arc<dyn MemorySource>,
    pub(super) domains: Vec<Arc<dyn Domain>>,
    pub(super) access: Access,
}

/// The step at which a region could not be made. Nothing is left of the steps before it.
pub(super) enum SupplyError {
    Memory(MemoryError),
    Registration(DomainError),
}

impl Default for Supply {
    fn default() -> Self {
        Self { source: Arc::new(HostMemory), domains: Vec::new(), access: Access::all() }
    }
}

impl Supply {
    /// Allocates and registers `len` bytes, aligned to `align` and at least to a page.
    pub(super) fn region<E: Exposure>(
        &self,
        len: usize,
        align: usize,
    ) -> Result<Region, SupplyError> {
        let memory = allocate_checked(&*self.source, len, align.max(page_size()));
        let memory = memory.map_err(SupplyError::Memory)?;
        let region = Region::with_access::<E>(memory, &self.domains, self.access);
        region.map_err(|error| match error.cause {
            Refusal::Memory(cause) => SupplyError::Memory(cause),
            Refusal::Domain(cause) => SupplyError::Registration(*cause),
        })
    }
}

impl fmt::Debug for Supply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Supply").field("domains", &self.domains).finish_non_exhaustive()
    }
}

/// `len` in whole pages, unless no allocation can be that long.
pub(super) fn whole_pages(len: usize) -> Option<usize> {
    len.checked_next_multiple_of(page_size()).filter(|&bytes| isize::try_from(bytes).is_ok())
}

/// The builder methods that fill in a `supply` field and choose the exposure. The builder's other
/// fields are in `config`.
macro_rules! supply_options {
    ($builder:ident) => {
        impl<E: Exposure> $builder<E> {
            /// Registers the memory with `domain`, after the domains already listed. A domain or memory
            /// source that calls back and needs new memory gets the error `Reentered`.
            pub fn domain(mut self, domain: std::sync::Arc<dyn $crate::domain::Domain>) -> Self {
                self.supply.domains.push(domain);
                self
            }

            /// Registers with fewer rights than the exposure allows.
            pub fn access(mut self, access: $crate::domain::Access) -> Self {
                self.supply.access = access;
                self
            }

            /// Takes memory from `source`. Device memory needs [`device`](Self::device) or
            /// [`exposed`](Self::exposed) too.
            pub fn memory_source(mut self, source: impl $crate::memory::MemorySource) -> Self {
                self.supply.source = std::sync::Arc::new(source);
                self
            }

            /// Lets peers read and write the memory. Buffers then give keys and copies, not slices.
            pub fn exposed(self) -> $builder<$crate::buffer::Exposed> {
                $builder { config: self.config, supply: self.supply, exposure: PhantomData }
            }

            /// Allows memory that the host cannot touch. Buffers then give addresses and copies.
            pub fn device(self) -> $builder<$crate::buffer::Device> {
                $builder { config: self.config, supply: self.supply, exposure: PhantomData }
            }
        }
    };
}

pub(super) use supply_options;
