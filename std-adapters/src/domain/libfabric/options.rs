//! What to open.

use std::path::PathBuf;

use pinlane_libfabric_sys::Library;

use crate::domain::DomainError;

/// Which libfabric library, provider and network to use.
///
/// The default is the system's library and `tcp;ofi_rxm` on loopback, so nothing leaves this host
/// until an [`interface`](Self::interface) or a hardware provider is named.
///
/// ```
/// use pinlane::domain::{Libfabric, LibfabricOptions};
///
/// let error = Libfabric::open(&LibfabricOptions::new().interface("no-such-nic")).unwrap_err();
/// assert!(error.to_string().contains("no-such-nic"));
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct LibfabricOptions {
    pub(super) provider: String,
    pub(super) interface: Option<String>,
    pub(super) device_memory: bool,
    pub(super) dmabuf: bool,
    pub(super) wait_descriptor: bool,
    library: Option<PathBuf>,
}

impl LibfabricOptions {
    /// The provider that is used unless another is named.
    pub const DEFAULT_PROVIDER: &'static str = "tcp;ofi_rxm";

    /// The defaults.
    pub fn new() -> Self {
        Self {
            provider: Self::DEFAULT_PROVIDER.to_owned(),
            interface: None,
            device_memory: false,
            dmabuf: true,
            wait_descriptor: true,
            library: None,
        }
    }

    /// Names the provider as `fi_info` does, such as `shm`, `efa` or `verbs;ofi_rxm`.
    pub fn provider(self, name: impl Into<String>) -> Self {
        Self { provider: name.into(), ..self }
    }

    /// Names the network: what `fi_info` calls the domain, such as `eth0` or `mlx5_0`.
    ///
    /// Without it, providers over IP sockets use loopback and the others their first device. shm
    /// uses no network, and accepts any interface that exists.
    pub fn interface(self, name: impl Into<String>) -> Self {
        Self { interface: Some(name.into()), ..self }
    }

    /// Asks for `FI_HMEM`, without which CUDA and HIP memory cannot be registered. It is off by
    /// default, because some providers lack it and others give up their fastest host paths for it.
    pub fn device_memory(self, wanted: bool) -> Self {
        Self { device_memory: wanted, ..self }
    }

    /// Whether to register through dma-bufs: the caller's, or one that CUDA exports. It is on by
    /// default, and takes [`device_memory`](Self::device_memory), a NIC and libfabric 1.20.
    pub fn dmabuf(self, wanted: bool) -> Self {
        Self { dmabuf: wanted, ..self }
    }

    /// Whether to ask for a descriptor that an idle engine can sleep on. It is on by default.
    ///
    /// Keeping one up to date costs the provider system calls, so turn it off for an engine that
    /// never sleeps. One that does then polls with a capped back-off, as it does on `shm`.
    pub fn wait_descriptor(self, wanted: bool) -> Self {
        Self { wait_descriptor: wanted, ..self }
    }

    /// Loads the library at `path`. Otherwise it is the one that the environment variable
    /// `PINLANE_LIBFABRIC` names, or else the system's `libfabric.so.1`.
    ///
    /// # Safety
    ///
    /// Loading runs the file's initialisers. If it exports libfabric's functions, they must keep
    /// to libfabric's contract.
    pub unsafe fn library(self, path: impl Into<PathBuf>) -> Self {
        Self { library: Some(path.into()), ..self }
    }

    pub(super) fn load(&self) -> Result<Library, DomainError> {
        let _setup = super::Setup::begin()?;
        let loaded = match &self.library {
            // SAFETY: the caller of `library` vouched for the file.
            Some(path) => unsafe { Library::load_from(path) },
            None => Library::load(),
        };
        loaded.map_err(super::error::unavailable)
    }
}

impl Default for LibfabricOptions {
    fn default() -> Self {
        Self::new()
    }
}
