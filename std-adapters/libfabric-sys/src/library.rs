//! Finds libfabric and resolves its exported functions.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::path::{Path, PathBuf};
use std::{env, fmt, mem, ptr};

use libloading::os::unix::{self, RTLD_LOCAL, RTLD_NOW};

use crate::signals::preserving_signal_handlers;
use crate::types::{fi_fabric_attr, fi_info, fid_fabric};

/// The environment variable that names the library's path, for [`Library::load`].
pub const LIBRARY_PATH_VARIABLE: &str = "PINLANE_LIBFABRIC";

/// The API version that the declarations here follow, and so the oldest library that loads.
pub const API_VERSION: Version = Version { major: 1, minor: 15 };

/// The newest API version whose headers the declarations have been checked against. Providers go
/// by the version that is asked for: below 1.18, efa leaves RDMA off on some of its NICs.
pub const NEWEST_API_VERSION: Version = Version { major: 1, minor: 22 };

/// The name of both 1.x and 2.x.
const SONAME: &str = "libfabric.so.1";

/// A libfabric version.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Version {
    /// The 1 of 1.17.
    pub major: u16,
    /// The 17 of 1.17.
    pub minor: u16,
}

impl Version {
    fn unpack(packed: u32) -> Self {
        Self { major: (packed >> 16) as u16, minor: packed as u16 }
    }

    fn pack(self) -> u32 {
        u32::from(self.major) << 16 | u32::from(self.minor)
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.major, self.minor)
    }
}

/// Why libfabric could not be loaded.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum LoadError {
    /// The dynamic loader refused the file.
    #[error(
        "cannot load {}: {reason}; install libfabric (Debian: libfabric1), \
         or set {LIBRARY_PATH_VARIABLE} to its path",
        path.display()
    )]
    NotFound {
        /// What was asked for.
        path: PathBuf,
        /// What the loader said.
        reason: String,
    },
    /// The file lacks one of libfabric's functions.
    #[error("{} is not libfabric {API_VERSION} or later: it has no {symbol}", path.display())]
    MissingSymbol {
        /// What was loaded.
        path: PathBuf,
        /// The function, with its symbol version.
        symbol: String,
    },
    /// The library is older than [`API_VERSION`].
    #[error("{} is libfabric {found}; install {API_VERSION} or later", path.display())]
    TooOld {
        /// What was loaded.
        path: PathBuf,
        /// Its version.
        found: Version,
    },
}

type GetInfo = unsafe extern "C" fn(
    u32,
    *const c_char,
    *const c_char,
    u64,
    *const fi_info,
    *mut *mut fi_info,
) -> c_int;

/// A loaded libfabric.
///
/// It is never unloaded, because providers start threads and register exit handlers.
#[derive(Clone, Copy, Debug)]
pub struct Library {
    version: Version,
    getinfo: GetInfo,
    dupinfo: unsafe extern "C" fn(*const fi_info) -> *mut fi_info,
    freeinfo: unsafe extern "C" fn(*mut fi_info),
    fabric: unsafe extern "C" fn(*mut fi_fabric_attr, *mut *mut fid_fabric, *mut c_void) -> c_int,
}

impl Library {
    /// Loads the library that `PINLANE_LIBFABRIC` names, or else the system's `libfabric.so.1`.
    ///
    /// Signal handlers are left as they were. Blocking, and allocates. A set-user-ID program
    /// ignores the variable, as the dynamic loader ignores `LD_LIBRARY_PATH`.
    ///
    /// # Errors
    ///
    /// If the library is missing, is not libfabric, or is older than [`API_VERSION`].
    pub fn load() -> Result<Self, LoadError> {
        // SAFETY: `getauxval` has no preconditions.
        let privileged = unsafe { libc::getauxval(libc::AT_SECURE) } != 0;
        let named =
            env::var_os(LIBRARY_PATH_VARIABLE).filter(|path| !path.is_empty() && !privileged);
        // SAFETY: whoever runs the program vouches for its libraries, as with `LD_LIBRARY_PATH`.
        unsafe { Self::load_from(named.unwrap_or_else(|| SONAME.into())) }
    }

    /// Loads the library at `path`. Otherwise as [`load`](Self::load).
    ///
    /// # Safety
    ///
    /// Loading runs the file's initialisers. If it exports libfabric's functions, they must keep
    /// to libfabric's ABI.
    pub unsafe fn load_from(path: impl AsRef<Path>) -> Result<Self, LoadError> {
        let path = path.as_ref();
        let handle = preserving_signal_handlers(|| {
            // SAFETY: the caller vouches for the file.
            unsafe { unix::Library::open(Some(path), RTLD_NOW | RTLD_LOCAL) }
        })
        .map_err(|error| {
            let said = error.to_string();
            let repeated = format!("{}: ", path.display());
            let reason = said.strip_prefix(&repeated).unwrap_or(&said).to_owned();
            LoadError::NotFound { path: path.into(), reason }
        })?
        .into_raw();

        let symbols = Symbols { handle, path };
        // SAFETY: each type is the C prototype at that symbol version, which fixes the layout of
        // `fi_info` too, and the library stays loaded.
        let library = unsafe {
            let version: unsafe extern "C" fn() -> u32 =
                symbols.get(c"fi_version", c"FABRIC_1.0")?;
            Self {
                version: Version::unpack(version()),
                getinfo: symbols.get(c"fi_getinfo", c"FABRIC_1.3")?,
                dupinfo: symbols.get(c"fi_dupinfo", c"FABRIC_1.3")?,
                freeinfo: symbols.get(c"fi_freeinfo", c"FABRIC_1.3")?,
                fabric: symbols.get(c"fi_fabric", c"FABRIC_1.1")?,
            }
        };
        if library.version < API_VERSION {
            return Err(LoadError::TooOld { path: path.into(), found: library.version });
        }
        Ok(library)
    }

    /// The library's version.
    pub fn version(&self) -> Version {
        self.version
    }

    /// `fi_getinfo` at the library's version, or [`NEWEST_API_VERSION`] if that is older. The first
    /// call loads the providers, so it too leaves signal handlers as they were.
    ///
    /// # Safety
    ///
    /// The call must keep to `fi_getinfo(3)`.
    pub unsafe fn fi_getinfo(
        &self,
        node: *const c_char,
        service: *const c_char,
        flags: u64,
        hints: *const fi_info,
        info: *mut *mut fi_info,
    ) -> c_int {
        let version = self.version.min(NEWEST_API_VERSION);
        preserving_signal_handlers(|| {
            // SAFETY: the caller keeps to the manual.
            unsafe { (self.getinfo)(version.pack(), node, service, flags, hints, info) }
        })
    }

    /// `fi_dupinfo`. Given null, it allocates zeroed hints.
    ///
    /// # Safety
    ///
    /// `info` must be null or come from this library.
    pub unsafe fn fi_dupinfo(&self, info: *const fi_info) -> *mut fi_info {
        // SAFETY: the caller keeps to the manual.
        unsafe { (self.dupinfo)(info) }
    }

    /// `fi_freeinfo`.
    ///
    /// # Safety
    ///
    /// `info` must come from this library, and is gone afterwards with the rest of its list.
    pub unsafe fn fi_freeinfo(&self, info: *mut fi_info) {
        // SAFETY: the caller keeps to the manual.
        unsafe { (self.freeinfo)(info) }
    }

    /// `fi_fabric`.
    ///
    /// # Safety
    ///
    /// `attr` must come from this library's `fi_getinfo`, and `fabric` must be writable.
    pub unsafe fn fi_fabric(
        &self,
        attr: *mut fi_fabric_attr,
        fabric: *mut *mut fid_fabric,
    ) -> c_int {
        // SAFETY: the caller keeps to the manual.
        unsafe { (self.fabric)(attr, fabric, ptr::null_mut()) }
    }
}

/// Looks functions up in a library that is never closed.
struct Symbols<'a> {
    handle: *mut c_void,
    path: &'a Path,
}

impl Symbols<'_> {
    /// # Safety
    ///
    /// `F` must be the function pointer type of that symbol.
    unsafe fn get<F: Copy>(&self, name: &CStr, version: &CStr) -> Result<F, LoadError> {
        const { assert!(size_of::<F>() == size_of::<*mut c_void>()) };
        // SAFETY: the handle came from `dlopen`, and the strings are terminated.
        #[cfg(target_env = "gnu")]
        let address = unsafe { libc::dlvsym(self.handle, name.as_ptr(), version.as_ptr()) };
        // SAFETY: as above. Other C libraries have no symbol versions and give the newest, whose
        // structures begin as ours do.
        #[cfg(not(target_env = "gnu"))]
        let address = unsafe { libc::dlsym(self.handle, name.as_ptr()) };
        if address.is_null() {
            let symbol = format!("{}@{}", name.to_string_lossy(), version.to_string_lossy());
            return Err(LoadError::MissingSymbol { path: self.path.into(), symbol });
        }
        // SAFETY: the caller names the type, and the address is not null.
        Ok(unsafe { mem::transmute_copy(&address) })
    }
}
