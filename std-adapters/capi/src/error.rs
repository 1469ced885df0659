//! The last error, and the wall that no panic passes.

use std::any::Any;
use std::cell::Cell;
use std::ffi::{c_char, c_int};
use std::fmt::{self, Display, Write};
use std::panic::{AssertUnwindSafe, catch_unwind};

const TEXT_BYTES: usize = 1024;

thread_local! {
    // In place, so that reporting an empty pool allocates nothing, even while its thread exits.
    static TEXT: Cell<[u8; TEXT_BYTES]> = const { Cell::new([0; TEXT_BYTES]) };
}

/// The version of this header, which pinlane_version gives for the library.
pub const PINLANE_VERSION_MAJOR: u32 = 0;
/// Its second number.
pub const PINLANE_VERSION_MINOR: u32 = 1;
/// Its third.
pub const PINLANE_VERSION_PATCH: u32 = 0;

/// The library's version, such as "0.1.0". The string is static.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}

/// Says why this thread's latest failed call failed, or is empty if none has. The string belongs to
/// the thread, and its next failure overwrites it.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_last_error() -> *const c_char {
    TEXT.with(|text| text.as_ptr().cast_const().cast())
}

/// The negative errno of a failure whose text has been recorded.
#[derive(Debug)]
pub(crate) struct Failed(pub(crate) c_int);

pub(crate) type Result<T = ()> = std::result::Result<T, Failed>;

/// Makes `cause` this thread's last error. `errno` is positive.
#[cold]
#[inline(never)]
pub(crate) fn fail(errno: c_int, cause: impl Display) -> Failed {
    let mut text = Text { bytes: [0; TEXT_BYTES], len: 0 };
    // The only error is a text that was cut short.
    let _ = write!(text, "{cause}");
    TEXT.set(text.bytes);
    Failed(-errno)
}

/// Runs the body of an exported function.
#[inline(always)]
pub(crate) fn guard(body: impl FnOnce() -> Result) -> c_int {
    guard_value(|| body().map(|()| 0))
}

/// As [`guard`], for a body that gives a number from 0 up.
#[inline(always)]
pub(crate) fn guard_value(body: impl FnOnce() -> Result<c_int>) -> c_int {
    match catch_unwind(AssertUnwindSafe(body)) {
        Ok(Ok(code) | Err(Failed(code))) => code,
        Err(payload) => panicked(payload).0,
    }
}

#[cold]
#[inline(never)]
fn panicked(payload: Box<dyn Any + Send>) -> Failed {
    let message = panic_message::get_panic_message(&payload).unwrap_or("no message");
    fail(libc::ENOTRECOVERABLE, format_args!("a bug in pinlane: {message}"))
}

/// A C string that keeps as many whole characters as fit.
struct Text {
    bytes: [u8; TEXT_BYTES],
    len: usize,
}

impl Write for Text {
    fn write_str(&mut self, part: &str) -> fmt::Result {
        let room = TEXT_BYTES - 1 - self.len;
        let fits = (0..=part.len().min(room)).rfind(|&len| part.is_char_boundary(len)).unwrap_or(0);
        self.bytes[self.len..][..fits].copy_from_slice(&part.as_bytes()[..fits]);
        self.len += fits;
        if fits == part.len() { Ok(()) } else { Err(fmt::Error) }
    }
}

#[cfg(test)]
mod tests {
    use std::ffi::CStr;

    use super::*;

    fn last_error() -> String {
        // SAFETY: the text always ends in a zero, and nothing fails while it is borrowed.
        unsafe { CStr::from_ptr(pinlane_last_error()) }.to_str().unwrap().to_owned()
    }

    #[test]
    fn a_panic_becomes_an_error_with_its_message() {
        assert_eq!(
            guard(|| panic!("entry {} is lost", std::hint::black_box(7))),
            -libc::ENOTRECOVERABLE
        );
        assert_eq!(last_error(), "a bug in pinlane: entry 7 is lost");
        assert_eq!(guard(|| std::panic::panic_any(7)), -libc::ENOTRECOVERABLE);
        assert_eq!(last_error(), "a bug in pinlane: no message");
    }

    #[test]
    fn a_long_text_is_cut_between_characters() {
        fail(libc::EIO, "é".repeat(TEXT_BYTES));
        assert_eq!(last_error(), "é".repeat(TEXT_BYTES / 2 - 1));
    }
}
