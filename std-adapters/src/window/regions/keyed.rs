//! Registering memory for peers to reach.

use std::sync::Arc;

use crate::buffer::{Exposed, Refusal, Region};
use crate::domain::{Access, Domain, RemoteKey};
use crate::memory::{Memory, MemoryError};
use crate::window::{ExposeError, WindowError};

/// A region that peers may reach, and its key for each of the window's endpoints.
pub(crate) struct KeyedRegion {
    pub(crate) region: Region,
    pub(crate) keys: Vec<RemoteKey>,
}

impl KeyedRegion {
    /// Registers `memory` with every domain. A refusal carries it back, unless a domain then failed
    /// to deregister it.
    pub(crate) fn new(
        memory: Memory,
        domains: &[Arc<dyn Domain>],
        access: Access,
    ) -> Result<Self, ExposeError> {
        let region = Region::with_access::<Exposed>(memory, domains, access).map_err(|error| {
            let reason = match &error.cause {
                Refusal::Memory(cause) => MemoryError::clone(cause).into(),
                Refusal::Domain(cause) => WindowError::Domain(cause.clone()),
            };
            ExposeError::new(reason, error.into_memory())
        })?;
        let key = |domain: &Arc<dyn Domain>| region.remote_key(&**domain, 0..region.len());
        match domains.iter().map(key).collect() {
            Ok(keys) => Ok(Self { region, keys }),
            Err(error) => {
                let reason = WindowError::invalid(format_args!("cannot expose memory: {error}"));
                Err(ExposeError::new(reason, region.into_memory().ok()))
            }
        }
    }
}
