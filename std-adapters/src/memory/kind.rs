//! Plain descriptions of memory.

use std::fmt;

/// An accelerator's programming interface.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Vendor {
    /// NVIDIA's CUDA.
    Cuda,
    /// AMD's HIP.
    Hip,
}

/// One accelerator of this host.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DeviceId {
    /// The interface that numbers it.
    pub vendor: Vendor,
    /// Its number there, from 0.
    pub ordinal: u32,
}

/// Where bytes live.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MemoryKind {
    /// Ordinary memory, pinned or not.
    Host,
    /// An accelerator's own memory, which the host cannot dereference.
    Device(DeviceId),
    /// Memory that migrates between the host and an accelerator.
    Managed(DeviceId),
}

impl MemoryKind {
    /// The device that has the bytes, unless the host does.
    #[inline]
    pub const fn device(self) -> Option<DeviceId> {
        match self {
            Self::Host => None,
            Self::Device(device) | Self::Managed(device) => Some(device),
        }
    }
}

/// The pages behind host memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum PageKind {
    /// The system's ordinary pages, or memory that pinlane did not map.
    Normal,
    /// Reserved 2 MiB pages.
    Huge,
    /// Huge pages were asked for and none were reserved. These are ordinary pages, which the
    /// kernel was advised to merge into transparent huge ones.
    HugeFallback,
}

/// An address range and its kind, as a domain is asked to register it. It owns nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Span {
    start: *mut u8,
    len: usize,
    kind: MemoryKind,
}

// SAFETY: a span is only a description; using its address needs `unsafe` of the user's own.
unsafe impl Send for Span {}
// SAFETY: as for `Send`.
unsafe impl Sync for Span {}

impl Span {
    /// Describes `len` bytes at `start`.
    #[inline]
    pub const fn new(start: *mut u8, len: usize, kind: MemoryKind) -> Self {
        Self { start, len, kind }
    }

    /// Describes `len` bytes of host memory at `start`.
    #[inline]
    pub const fn host(start: *mut u8, len: usize) -> Self {
        Self::new(start, len, MemoryKind::Host)
    }

    /// The first byte.
    #[inline]
    pub const fn address(self) -> *mut u8 {
        self.start
    }

    /// The length in bytes.
    #[inline]
    pub const fn len(self) -> usize {
        self.len
    }

    /// Whether there are no bytes.
    #[inline]
    pub const fn is_empty(self) -> bool {
        self.len == 0
    }

    /// Where the bytes live.
    #[inline]
    pub const fn kind(self) -> MemoryKind {
        self.kind
    }
}

impl fmt::Display for DeviceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let vendor = match self.vendor {
            Vendor::Cuda => "CUDA",
            Vendor::Hip => "HIP",
        };
        write!(f, "{vendor} device {}", self.ordinal)
    }
}

impl fmt::Display for MemoryKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host => f.write_str("host memory"),
            Self::Device(device) => write!(f, "memory of {device}"),
            Self::Managed(device) => write!(f, "managed memory of {device}"),
        }
    }
}
