use std::ffi::{CStr, c_char, c_int, c_long};
use std::mem::ManuallyDrop;
use std::process::Command;

use libloading::Library;

use crate::{CLibrary, library_path};

/// A strict C library in the place of a vendor's. `stand-ins/strict.h` says how they behave.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StandIn {
    /// `libugni.so.0`.
    Ugni,
    /// `libcuda.so.1`.
    Cuda,
    /// `libamdhip64.so`, of this major version.
    Hip(u8),
}

impl StandIn {
    /// The name that the real library has.
    pub fn soname(self) -> String {
        match self {
            Self::Ugni => "libugni.so.0".into(),
            Self::Cuda => "libcuda.so.1".into(),
            Self::Hip(major) => format!("libamdhip64.so.{major}"),
        }
    }

    /// The library, ready to build.
    pub fn library(self) -> CLibrary {
        let library = CLibrary::new(&self.soname())
            .file("strict.h", include_str!("../stand-ins/strict.h"))
            .file("gpu.h", include_str!("../stand-ins/gpu.h"))
            .file("streams.h", include_str!("../stand-ins/streams.h"));
        match self {
            Self::Ugni => library.file("ugni.c", include_str!("../stand-ins/ugni.c")),
            Self::Cuda => library.file("cuda.c", include_str!("../stand-ins/cuda.c")),
            Self::Hip(major) => {
                // The loader stops at an empty file, so a newer, real runtime is not found first.
                let newer = (major + 1..=7).map(|newer| Self::Hip(newer).soname());
                newer
                    .fold(library, |library, soname| library.file(&soname, ""))
                    .file("hip.c", include_str!("../stand-ins/hip.c"))
                    .flag(&format!("-DMAJOR={major}"))
            }
        }
    }

    /// Makes `command` a process of a Cray job that finds `stand_ins` by their names.
    pub fn install(stand_ins: &[Self], command: &mut Command) {
        command
            .env("LD_LIBRARY_PATH", library_path(stand_ins.iter().map(|s| s.library().build())))
            .env("PMI_GNI_PTAG", "58:59")
            .env("PMI_GNI_COOKIE", "3588096000:3588161536");
        for path in ["PINLANE_UGNI", "PINLANE_CUDA", "PINLANE_HIP"] {
            command.env_remove(path);
        }
    }

    /// One of its functions, in a process where it is installed.
    ///
    /// # Safety
    ///
    /// `F` is that function's type.
    pub unsafe fn function<F: Copy>(self, name: &str) -> F {
        // SAFETY: a stand-in has no initialiser. It stays loaded, so the function stays valid.
        let library = ManuallyDrop::new(unsafe { Library::new(self.soname()) }.expect("installed"));
        // SAFETY: the caller vouches for the type.
        *unsafe { library.get::<F>(name.as_bytes()) }.expect("the stand-in has this function")
    }

    /// Fails its `nth` call from now, counted from 1, with `code`.
    pub fn fail(self, nth: usize, code: c_int) {
        // SAFETY: this is the type in `strict.h`.
        let fail = unsafe { self.function::<extern "C" fn(c_long, c_int)>("stand_in_fail") };
        fail(nth as c_long, code);
    }

    /// Runs `work`, whose calls [`fail`](Self::fail) does not count.
    pub fn uncounted<T>(self, work: impl FnOnce() -> T) -> T {
        // SAFETY: this is the type in `strict.h`.
        let skip = unsafe { self.function::<extern "C" fn(bool)>("stand_in_skip_calls") };
        skip(true);
        let result = work();
        skip(false);
        result
    }

    /// The function that [`fail`](Self::fail) hit, if that call has come.
    pub fn failed_call(self) -> Option<&'static str> {
        // SAFETY: this is the type in `strict.h`, and the result is null or a function's name.
        unsafe {
            let name = self.function::<extern "C" fn() -> *const c_char>("stand_in_failed_call")();
            (!name.is_null()).then(|| CStr::from_ptr(name).to_str().expect("the name is ASCII"))
        }
    }

    /// How many handles, registrations and allocations it has out.
    pub fn held(self) -> usize {
        // SAFETY: this is the type in `strict.h`.
        let held = unsafe { self.function::<extern "C" fn() -> c_long>("stand_in_held") };
        held().try_into().expect("an accepted leak is never released")
    }

    /// Lets the process exit with what is [held](Self::held) now, which would otherwise abort it.
    pub fn accept_leaks(self) {
        // SAFETY: this is the type in `strict.h`.
        unsafe { self.function::<extern "C" fn()>("stand_in_accept_leaks")() }
    }
}
