//! Flags, enumerators and error codes.

use std::ffi::c_int;

/// Declares constants, and lists them for the check against the C headers.
macro_rules! constants {
    ($($kind:literal $type:ty { $($name:ident = $value:expr,)* })*) => {
        $($(#[doc = $kind] pub const $name: $type = $value;)*)*

        #[cfg(test)]
        pub(crate) const CONSTANTS: &[(&str, u64)] = &[$($((stringify!($name), $name as u64),)*)*];
    };
}

/// Declares error codes, so that [`error_name`] knows each one.
macro_rules! error_codes {
    ($($name:ident = $value:expr,)*) => {
        $(#[doc = "An error code; see `fi_errno(3)`."] pub const $name: c_int = $value;)*

        pub(crate) const ERROR_CODES: &[(&str, c_int)] = &[$((stringify!($name), $name),)*];
    };
}

constants! {
    "A capability or access bit; see `fi_getinfo(3)`." u64 {
        FI_RMA = 1 << 2,
        FI_TAGGED = 1 << 3,
        FI_READ = 1 << 8,
        FI_WRITE = 1 << 9,
        FI_RECV = 1 << 10,
        FI_SEND = 1 << 11,
        FI_TRANSMIT = 1 << 11,
        FI_REMOTE_READ = 1 << 12,
        FI_REMOTE_WRITE = 1 << 13,
        FI_HMEM_DEVICE_ONLY = 1 << 46,
        FI_HMEM = 1 << 47,
    }
    "An operation flag; see `fi_cq(3)`." u64 {
        FI_PEEK = 1 << 19,
        FI_REMOTE_CQ_DATA = 1 << 17,
        FI_COMPLETION = 1 << 24,
        FI_INJECT_COMPLETE = 1 << 26,
        FI_DELIVERY_COMPLETE = 1 << 28,
        FI_CLAIM = 1 << 59,
    }
    "A mode bit; see `fi_getinfo(3)`." u64 {
        FI_CONTEXT2 = 1 << 52,
        FI_CONTEXT = 1 << 59,
    }
    "A message order; see `fi_endpoint(3)`." u64 {
        FI_ORDER_SAS = 1 << 8,
    }
    "A value that stands for none." u64 {
        FI_ADDR_UNSPEC = u64::MAX,
        FI_ADDR_NOTAVAIL = u64::MAX,
        FI_KEY_NOTAVAIL = u64::MAX,
    }
    "An `mr_mode` bit; see `fi_mr(3)`." c_int {
        FI_MR_BASIC = 1 << 0,
        FI_MR_SCALABLE = 1 << 1,
        FI_MR_LOCAL = 1 << 2,
        FI_MR_RAW = 1 << 3,
        FI_MR_VIRT_ADDR = 1 << 4,
        FI_MR_ALLOCATED = 1 << 5,
        FI_MR_PROV_KEY = 1 << 6,
        FI_MR_MMU_NOTIFY = 1 << 7,
        FI_MR_RMA_EVENT = 1 << 8,
        FI_MR_ENDPOINT = 1 << 9,
        FI_MR_HMEM = 1 << 10,
        FI_MR_COLLECTIVE = 1 << 11,
    }
    "A threading level; see `fi_domain(3)`." c_int {
        FI_THREAD_UNSPEC = 0,
        FI_THREAD_SAFE = 1,
        FI_THREAD_FID = 2,
        FI_THREAD_DOMAIN = 3,
        FI_THREAD_COMPLETION = 4,
        FI_THREAD_ENDPOINT = 5,
    }
    "A domain attribute; see `fi_domain(3)`." c_int {
        FI_PROGRESS_MANUAL = 2,
        FI_RM_ENABLED = 2,
        FI_AV_TABLE = 2,
    }
    "A bus type; see `fi_nic(3)`." c_int {
        FI_BUS_PCI = 1,
    }
    "An endpoint type; see `fi_endpoint(3)`." c_int {
        FI_EP_RDM = 3,
    }
    "An address format; see `fi_getinfo(3)`." u32 {
        FI_SOCKADDR = 1,
        FI_SOCKADDR_IN = 2,
        FI_SOCKADDR_IN6 = 3,
        FI_ADDR_STR = 9,
    }
    "A kind of memory; see `fi_mr(3)`." c_int {
        FI_HMEM_SYSTEM = 0,
        FI_HMEM_CUDA = 1,
        FI_HMEM_ROCR = 2,
    }
    "A completion queue attribute; see `fi_cq(3)`." c_int {
        FI_CQ_FORMAT_MSG = 2,
        FI_CQ_FORMAT_DATA = 3,
        FI_CQ_FORMAT_TAGGED = 4,
        FI_WAIT_NONE = 0,
        FI_WAIT_FD = 3,
    }
    "A class of object; see `fi_fabric(3)`." usize {
        FI_CLASS_MR = 12,
    }
    "A level for `fi_setopt`; see `fi_endpoint(3)`." c_int {
        FI_OPT_ENDPOINT = 0,
    }
    "A command for `fi_control(3)`." c_int {
        FI_GETWAIT = 5,
        FI_ENABLE = 6,
    }
}

/// An endpoint option of libfabric 1.21 and later, which is a `bool`; see `fi_endpoint(3)`.
pub const FI_OPT_SHARED_MEMORY_PERMITTED: c_int = 11;

error_codes! {
    FI_EPERM = libc::EPERM,
    FI_ENOENT = libc::ENOENT,
    FI_EINTR = libc::EINTR,
    FI_EIO = libc::EIO,
    FI_EAGAIN = libc::EAGAIN,
    FI_ENOMEM = libc::ENOMEM,
    FI_EACCES = libc::EACCES,
    FI_EFAULT = libc::EFAULT,
    FI_EBUSY = libc::EBUSY,
    FI_ENODEV = libc::ENODEV,
    FI_EINVAL = libc::EINVAL,
    FI_EMFILE = libc::EMFILE,
    FI_ENOSPC = libc::ENOSPC,
    FI_ENOSYS = libc::ENOSYS,
    FI_ENOMSG = libc::ENOMSG,
    FI_ENODATA = libc::ENODATA,
    FI_EMSGSIZE = libc::EMSGSIZE,
    FI_EOPNOTSUPP = libc::EOPNOTSUPP,
    FI_EADDRINUSE = libc::EADDRINUSE,
    FI_EADDRNOTAVAIL = libc::EADDRNOTAVAIL,
    FI_ENETDOWN = libc::ENETDOWN,
    FI_ENETUNREACH = libc::ENETUNREACH,
    FI_ECONNABORTED = libc::ECONNABORTED,
    FI_ECONNRESET = libc::ECONNRESET,
    FI_ENOTCONN = libc::ENOTCONN,
    FI_ESHUTDOWN = libc::ESHUTDOWN,
    FI_ETIMEDOUT = libc::ETIMEDOUT,
    FI_ECONNREFUSED = libc::ECONNREFUSED,
    FI_EHOSTDOWN = libc::EHOSTDOWN,
    FI_EHOSTUNREACH = libc::EHOSTUNREACH,
    FI_EREMOTEIO = libc::EREMOTEIO,
    FI_ECANCELED = libc::ECANCELED,
    FI_EKEYREJECTED = libc::EKEYREJECTED,
    FI_EOTHER = 256,
    FI_ETOOSMALL = 257,
    FI_EOPBADSTATE = 258,
    FI_EAVAIL = 259,
    FI_EBADFLAGS = 260,
    FI_ENOEQ = 261,
    FI_EDOMAIN = 262,
    FI_ENOCQ = 263,
    FI_ECRC = 264,
    FI_ETRUNC = 265,
    FI_ENOKEY = 266,
    FI_ENOAV = 267,
    FI_EOVERRUN = 268,
    FI_ENORX = 269,
}

/// The name of a positive error code, such as `"FI_ENOMEM"`, if it is one declared here.
pub fn error_name(code: c_int) -> Option<&'static str> {
    ERROR_CODES.iter().find(|(_, value)| *value == code).map(|(name, _)| *name)
}

/// A registration flag of libfabric 1.20 and later: the attributes' `mr_iov` points to a
/// [`fi_mr_dmabuf`](crate::fi_mr_dmabuf). See `fi_mr(3)`.
pub const FI_MR_DMABUF: u64 = 1 << 40;
