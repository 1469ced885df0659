//! Loads a vendor's library at run time, so that building needs none of them.

use std::env;
use std::ffi::OsStr;
use std::mem::ManuallyDrop;

use libloading::os::unix::{self, RTLD_LOCAL, RTLD_NOW};

use super::DomainError;

/// A loaded library. It is never unloaded: drivers leave threads and exit handlers behind.
pub(super) struct Library {
    domain: &'static str,
    handle: ManuallyDrop<unix::Library>,
}

/// One of a library's functions, with the name that errors give for it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Function<F> {
    pub(super) name: &'static str,
    pub(super) call: F,
}

impl Library {
    /// Loads the file that `variable` names or, without it, the first of `sonames` that loads.
    /// One that the process already uses comes first, since a second copy would know nothing of
    /// the application's memory.
    pub(super) fn load(
        domain: &'static str,
        variable: &str,
        sonames: &[&str],
    ) -> Result<Self, DomainError> {
        let chosen = env::var_os(variable).filter(|path| !path.is_empty());
        let candidates = match &chosen {
            Some(path) => vec![path.as_os_str()],
            None => sonames.iter().map(OsStr::new).collect(),
        };
        let open = |name: &OsStr, flags| {
            // SAFETY: this runs the library's initialisers. It is the vendor's own, or one that
            // the user put in its place, and is trusted as a linked library would be.
            let handle = unsafe { unix::Library::open(Some(name), RTLD_NOW | RTLD_LOCAL | flags) };
            handle.map(|handle| Self { domain, handle: ManuallyDrop::new(handle) })
        };
        if let Some(loaded) = candidates.iter().find_map(|name| open(name, libc::RTLD_NOLOAD).ok())
        {
            return Ok(loaded);
        }
        let mut refusals = Vec::new();
        for name in candidates {
            match open(name, 0) {
                Ok(loaded) => return Ok(loaded),
                Err(refusal) => refusals.push(refusal.to_string()),
            }
        }
        let (wanted, refusals) = (sonames.join(" or "), refusals.join("; "));
        let reason = match chosen {
            Some(_) => format!("cannot load {wanted} from the path in {variable} ({refusals})"),
            None => format!(
                "cannot load its library ({refusals}); install it, or give its path in {variable}"
            ),
        };
        Err(unavailable(domain, reason))
    }

    /// Looks up a function, which stays valid for the life of the process.
    ///
    /// # Safety
    ///
    /// `F` is the `extern "C" fn` type that the library gives `name`.
    pub(super) unsafe fn function<F: Copy>(
        &self,
        name: &'static str,
    ) -> Result<Function<F>, DomainError> {
        // SAFETY: the caller vouches for the type, and the library is never unloaded.
        match unsafe { self.handle.get::<F>(name.as_bytes()) } {
            Ok(symbol) => Ok(Function { name, call: *symbol }),
            Err(refusal) => {
                Err(unavailable(self.domain, format!("its library has no {name} ({refusal})")))
            }
        }
    }
}

pub(super) fn unavailable(domain: &str, reason: impl Into<String>) -> DomainError {
    DomainError::Unavailable { domain: domain.to_owned(), reason: reason.into() }
}
