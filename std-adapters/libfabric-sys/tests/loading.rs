//! Loading the real library, and refusing what is not it.

use std::ffi::c_int;
use std::path::PathBuf;
use std::process::Command;
use std::{fs, mem, ptr};

use pinlane_libfabric_sys::{API_VERSION, Library, LoadError, Version, error_name};
use tempfile::TempDir;

/// Builds a library with libfabric's exports, which reports `version` and runs `on_load`.
fn imitation(version: u32, on_load: &str) -> (TempDir, PathBuf) {
    let directory = tempfile::tempdir().unwrap();
    let source = format!(
        "#include <signal.h>
         unsigned fi_version(void) {{ return {version}; }}
         void fi_fabric(void) {{}}
         void fi_getinfo(void) {{}} void fi_dupinfo(void) {{}} void fi_freeinfo(void) {{}}
         __attribute__((constructor)) static void on_load(void) {{ {on_load} }}"
    );
    let versions = "FABRIC_1.0 { fi_version; }; FABRIC_1.1 { fi_fabric; };
                    FABRIC_1.3 { fi_getinfo; fi_dupinfo; fi_freeinfo; };";
    fs::write(directory.path().join("lib.c"), source).unwrap();
    fs::write(directory.path().join("lib.map"), versions).unwrap();
    let built = Command::new("cc")
        .args(["-shared", "-fPIC", "-Wl,--version-script=lib.map", "-o", "lib.so", "lib.c"])
        .current_dir(&directory)
        .status();
    assert!(built.expect("this test needs a C compiler").success());
    let path = directory.path().join("lib.so");
    (directory, path)
}

fn handler_of(signal: c_int) -> libc::sighandler_t {
    // SAFETY: zeroes are a valid `sigaction`, and a null new action only reads.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        assert_eq!(libc::sigaction(signal, ptr::null(), &mut action), 0);
        action.sa_sigaction
    }
}

/// The only test here that loads anything with handlers, since they belong to the whole process.
#[test]
fn loading_leaves_signal_handlers_as_they_were() {
    use libc::{SIGABRT, SIGBUS, SIGILL, SIGINT, SIGSEGV, SIGTERM, SIGUSR1};
    let handlers = || [SIGINT, SIGTERM, SIGSEGV, SIGBUS, SIGILL, SIGABRT, SIGUSR1].map(handler_of);
    let before = handlers();

    let library = Library::load().expect("this test needs libfabric");
    assert!(library.version() >= API_VERSION);
    assert_eq!(handlers(), before);

    let (_directory, grabby) = imitation(0x1_0011, "signal(SIGUSR1, SIG_IGN);");
    // SAFETY: the imitation's only initialiser is the line above, and we call nothing else in it.
    unsafe { Library::load_from(grabby) }.unwrap();
    assert_eq!(handlers(), before);
}

#[test]
fn a_missing_library_is_named_with_the_cure() {
    // SAFETY: there is no such file.
    let error = unsafe { Library::load_from("/nonexistent/libfabric.so.1") }.unwrap_err();
    let message = error.to_string();
    assert!(matches!(error, LoadError::NotFound { .. }));
    assert!(message.contains("/nonexistent/libfabric.so.1"), "{message}");
    assert!(message.contains("PINLANE_LIBFABRIC"), "{message}");
}

#[test]
fn another_library_is_refused() {
    // SAFETY: the C library is loaded already, and exports none of libfabric's functions.
    let error = unsafe { Library::load_from("libc.so.6") }.unwrap_err();
    assert!(error.to_string().contains("has no fi_version@FABRIC_1.0"), "{error}");
}

#[test]
fn an_old_release_is_refused() {
    let (_directory, path) = imitation(0x1_000e, "");
    // SAFETY: only `fi_version` is called, which the imitation implements.
    let error = unsafe { Library::load_from(&path) }.unwrap_err();
    assert_eq!(error, LoadError::TooOld { path, found: Version { major: 1, minor: 14 } });
}

#[test]
fn error_codes_have_names() {
    assert_eq!(error_name(libc::ENOMEM), Some("FI_ENOMEM"));
    assert_eq!(error_name(-1), None);
}
