//! Builds and controls the strict double of libfabric; `double.h` says how it behaves.

use std::ffi::{CStr, CString, c_char, c_int, c_long};
use std::panic::{self, AssertUnwindSafe};
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::{fs, process, thread};

use libloading::Library;

use crate::CLibrary;

/// A copy of the double with state of its own, so tests need not take turns.
///
/// Dropping it fails the test if it saw a violation, or if anything is still open.
#[derive(Debug)]
pub struct LibfabricDouble {
    path: PathBuf,
    library: Library,
    leaks_expected: bool,
}

/// Calls one of the controls in `checks.c`.
macro_rules! control {
    ($double:expr, $name:ident($($argument:expr => $type:ty),*) -> $result:ty) => {{
        let name = concat!(stringify!($name), "\0").as_bytes();
        // SAFETY: each use repeats the C prototype, and passes pointers that outlive the call.
        unsafe {
            let function = $double.library.get::<unsafe extern "C" fn($($type),*) -> $result>(name);
            function.expect("the double exports its controls")($($argument),*)
        }
    }};
}

impl LibfabricDouble {
    /// The providers that stand for hardware. There are also `psm3`, which has no device memory, and
    /// `one-byte-keys`, which has 155 keys and 33 tag bits.
    pub const PROVIDERS: [&str; 5] = ["verbs", "efa", "efa-direct", "cxi", "cxi-prov-key"];

    /// The only CUDA ordinal that the double's device memory may be registered as.
    pub const CUDA_ORDINAL: u32 = 3;

    /// Builds the double if need be, and loads a fresh copy.
    pub fn load() -> Self {
        // Not `libfabric.so.1`, or the loader would give this to whoever asks for the real one.
        const NAME: &str = "libfabric-double.so";
        static COPIES: Mutex<u32> = Mutex::new(0);
        let directory = CLibrary::new(NAME)
            .file("double.h", include_str!("double.h"))
            .file("checks.c", include_str!("checks.c"))
            .file("domain.c", include_str!("domain.c"))
            .file("endpoint.c", include_str!("endpoint.c"))
            .file("gpu.c", include_str!("gpu.c"))
            .file("transfers.c", include_str!("transfers.c"))
            .file("symbols.map", include_str!("symbols.map"))
            .flag("-Wl,--version-script=symbols.map")
            .flag("-ldl")
            .build();
        let mut copies = COPIES.lock().unwrap();
        *copies += 1;
        let path = directory.join(format!("copy-{}-{copies}", process::id()));
        fs::copy(directory.join(NAME), &path).expect("the build directory is writable");
        // SAFETY: the double has no initialisers.
        let library = unsafe { Library::new(&path) }.expect("the double loads");
        Self { path, library, leaks_expected: false }
    }

    /// What to load instead of libfabric.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Makes the next `times` calls of this name, such as `fi_tsend` or `fi_close(mr)`, fail.
    pub fn fail(&self, call: &str, times: u32, code: c_int) {
        self.plan_failure(call, 0, times, code);
    }

    /// Lets `skip` calls of any name pass, and fails the one after them.
    pub fn fail_after(&self, skip: u32, code: c_int) {
        self.plan_failure("", skip, 1, code);
    }

    fn plan_failure(&self, call: &str, skip: u32, times: u32, code: c_int) {
        let call = CString::new(call).unwrap();
        control!(self, double_fail(
            call.as_ptr() => *const c_char, skip as _ => c_long, times as _ => c_long, code => c_int
        ) -> ());
    }

    /// The call that the last planned failure struck, if it has struck.
    pub fn failed_call(&self) -> Option<String> {
        let name = control!(self, double_failed_call() -> *const c_char);
        // SAFETY: names are string literals of the double, which is still loaded.
        (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) }.to_string_lossy().into_owned())
    }

    /// Makes the next send, read or write that reaches its target complete with an error.
    pub fn fail_next_completion(&self, code: c_int) {
        control!(self, double_fail_next_completion(code => c_int) -> ());
    }

    /// Makes it this release of libfabric, with that release's faults. It starts as 2.6.
    pub fn set_version(&self, major: u16, minor: u16) {
        control!(self, double_set_version(major.into() => c_int, minor.into() => c_int) -> ());
    }

    /// Has efa up to 2.3 report each failed transmit again, as for a later packet, and counts them.
    pub fn repeat_errors(&self) -> usize {
        control!(self, double_repeat_errors() -> c_int) as usize
    }

    /// Makes it a violation, and not only `FI_EAGAIN`, to post more than 16 transmits or 64
    /// receives at once, which are the sizes that it states. Injects count until they arrive.
    pub fn forbid_overruns(&self) {
        control!(self, double_forbid_overruns() -> ());
    }

    /// How many events cxi's hardware queues hold, going by the last completion queue opened.
    pub fn hardware_events(&self) -> usize {
        control!(self, double_hardware_events() -> usize)
    }

    /// Runs `call` on another thread as far as the libfabric call `name`, and `meanwhile` on this.
    pub fn while_held_in(&self, name: &str, call: impl FnOnce() + Send, meanwhile: impl FnOnce()) {
        let name = CString::new(name).unwrap();
        control!(self, double_hold(name.as_ptr() => *const c_char) -> ());
        thread::scope(|scope| {
            scope.spawn(call);
            control!(self, double_wait_until_held() -> ());
            let outcome = panic::catch_unwind(AssertUnwindSafe(meanwhile));
            control!(self, double_release() -> ());
            outcome.unwrap_or_else(|payload| panic::resume_unwind(payload));
        });
    }

    /// Stops or restarts all data movement.
    pub fn stall(&self, stalled: bool) {
        control!(self, double_stall(stalled.into() => c_int) -> ());
    }

    /// Makes the providers offer this `FI_THREAD_` level at most.
    pub fn limit_threading(&self, level: c_int) {
        control!(self, double_limit_threading(level => c_int) -> ());
    }

    /// How often a call has been made.
    pub fn calls(&self, call: &str) -> usize {
        let call = CString::new(call).unwrap();
        control!(self, double_calls(call.as_ptr() => *const c_char) -> c_long) as usize
    }

    /// Allocates whole pages of device memory for good. The address faults when touched, and the
    /// bytes really are `len` further on.
    pub fn allocate_device(&self, len: usize) -> *mut u8 {
        let address = control!(self, double_allocate_device(len => usize) -> *mut u8);
        assert!(!address.is_null(), "the double is out of device memory");
        address
    }

    /// The breaches of libfabric's contract since this was last called.
    pub fn take_violations(&self) -> Vec<String> {
        lines(
            |text, len| control!(self, double_take_violations(text => *mut c_char, len => usize) -> ()),
        )
    }

    /// The kind of each open object, such as `mr` or `ep`, in alphabetical order.
    pub fn open_objects(&self) -> Vec<String> {
        let mut kinds = lines(|text, len| {
            control!(self, double_open_objects(text => *mut c_char, len => usize) -> ());
        });
        kinds.sort();
        kinds
    }

    /// Ends a test that leaves objects open on purpose, and gives their kinds.
    pub fn into_leaks(mut self) -> Vec<String> {
        self.leaks_expected = true;
        self.open_objects()
    }
}

impl Drop for LibfabricDouble {
    fn drop(&mut self) {
        fs::remove_file(&self.path).expect("the copy is ours");
        let violations = self.take_violations();
        if thread::panicking() {
            eprintln!("the double's violations: {violations:#?}");
        } else {
            assert!(violations.is_empty(), "libfabric's contract was broken: {violations:#?}");
            let open = self.open_objects();
            assert!(open.is_empty() || self.leaks_expected, "still open: {open:?}");
        }
    }
}

fn lines(fill: impl FnOnce(*mut c_char, usize)) -> Vec<String> {
    let mut text = vec![0u8; 16 << 10];
    fill(text.as_mut_ptr().cast(), text.len());
    let text = CStr::from_bytes_until_nul(&text).unwrap().to_string_lossy();
    text.lines().map(str::to_owned).collect()
}
