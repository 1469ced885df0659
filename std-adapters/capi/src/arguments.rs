//! Checks what C passes in: pointers, strings, flags and size-versioned structs.

use std::borrow::Cow;
use std::ffi::{CStr, c_char, c_void};
use std::mem::MaybeUninit;
use std::ptr::{self, NonNull};
use std::slice;

use libc::{E2BIG, EINVAL};

use crate::error::{Failed, Result, fail};
use crate::resident::stay_loaded;

/// No struct will ever be larger, so a `struct_size` above this was never set.
const MAX_STRUCT_SIZE: usize = 4096;

#[inline(always)]
pub(crate) fn required<T>(pointer: Option<T>, name: &str) -> Result<T> {
    pointer.ok_or_else(|| fail(EINVAL, format_args!("`{name}` is null")))
}

/// Makes a handle, but only if there is somewhere to put it.
pub(crate) fn create<T>(
    out: Option<&mut MaybeUninit<*mut T>>,
    name: &str,
    make: impl FnOnce() -> Result<T>,
) -> Result {
    stay_loaded();
    required(out, name)?.write(Box::into_raw(Box::new(make()?)));
    Ok(())
}

/// The process that made a handle. In a forked child nothing is released, so nothing is ever busy.
pub(crate) struct Maker(u32);

impl Maker {
    pub(crate) fn current() -> Self {
        Self(std::process::id())
    }

    /// Whether the caller is a forked child of it. Makes a system call.
    pub(crate) fn is_ancestor(&self) -> bool {
        self.0 != std::process::id()
    }
}

/// Frees a handle, if `prepare` agrees.
///
/// # Safety
///
/// `handle` is null or came from [`create`], and is not used again after a success.
pub(crate) unsafe fn destroy<T>(
    handle: *mut T,
    name: &str,
    prepare: impl FnOnce(&T) -> Result,
) -> Result {
    // SAFETY: the caller's handle is null or alive.
    prepare(required(unsafe { handle.as_ref() }, name)?)?;
    // SAFETY: `create` boxed it, and the caller gives it up.
    drop(unsafe { Box::from_raw(handle) });
    Ok(())
}

/// # Safety
///
/// `text` is null or a C string that outlives the result.
pub(crate) unsafe fn string<'a>(text: *const c_char) -> Option<Cow<'a, str>> {
    // SAFETY: the caller vouches for it.
    (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_string_lossy())
}

/// # Safety
///
/// `first` is null, or points to `count` values that outlive the result.
pub(crate) unsafe fn array<'a, T>(first: *const T, count: usize, name: &str) -> Result<&'a [T]> {
    // SAFETY: the caller vouches for it.
    Ok(unsafe { slice::from_raw_parts(first_of(first.cast_mut(), count, name)?.as_ptr(), count) })
}

/// # Safety
///
/// `first` is null, or has room for `count` values that nothing else uses while the result lives.
pub(crate) unsafe fn out_array<'a, T>(
    first: *mut T,
    count: usize,
    name: &str,
) -> Result<&'a mut [MaybeUninit<T>]> {
    // SAFETY: the caller vouches for it.
    Ok(unsafe { slice::from_raw_parts_mut(first_of(first, count, name)?.as_ptr().cast(), count) })
}

/// Where a slice of `count` values may start. An empty array need not exist.
#[inline]
fn first_of<T>(first: *mut T, count: usize, name: &str) -> Result<NonNull<T>> {
    if count > isize::MAX as usize / size_of::<T>() {
        return Err(fail(EINVAL, format_args!("`{name}` cannot have {count} elements")));
    }
    if count == 0 { Ok(NonNull::dangling()) } else { required(NonNull::new(first), name) }
}

/// For a struct that uses a field of a later release.
pub(crate) fn too_new(name: &str) -> Failed {
    let version = env!("CARGO_PKG_VERSION");
    fail(E2BIG, format_args!("`{name}` sets a field that {version} lacks"))
}

/// Refuses any flag but the `known` ones, so that a later release can give it a meaning.
pub(crate) fn check_flags(flags: u32, known: u32, name: &str) -> Result {
    match flags & !known {
        0 => Ok(()),
        unknown => Err(fail(EINVAL, format_args!("`{name}` has the unknown bits {unknown:#x}"))),
    }
}

/// The value of an option, unless it is 0, which asks for the default.
pub(crate) fn given<T: Default + PartialEq>(value: T) -> Option<T> {
    (value != T::default()).then_some(value)
}

/// The pointer that the caller's callbacks get back.
#[derive(Clone, Copy)]
pub(crate) struct UserData(*mut c_void);

// SAFETY: we only pass it back, and the header says on which threads.
unsafe impl Send for UserData {}
// SAFETY: as for `Send`.
unsafe impl Sync for UserData {}

impl UserData {
    pub(crate) fn new(pointer: *mut c_void) -> Self {
        Self(pointer)
    }

    pub(crate) fn get(self) -> *mut c_void {
        self.0
    }
}

/// A struct that the caller's header may have declared shorter or longer than ours does.
///
/// # Safety
///
/// It is `repr(C)`, starts with `struct_size: usize`, has no padding, and may be all zeros. Cutting
/// it at any multiple of 8 bytes splits no field.
pub(crate) unsafe trait Versioned: Sized {
    /// Copies the caller's struct in. The fields that it lacks are zero.
    ///
    /// # Safety
    ///
    /// `theirs` is null, or has as many initialised bytes as its `struct_size` says.
    #[inline]
    unsafe fn read(theirs: *const Self, name: &str) -> Result<Self> {
        // SAFETY: the caller vouches for it.
        let size = unsafe { struct_size(theirs, name) }?;
        if size == size_of::<Self>() {
            // SAFETY: it is a whole `Self`.
            return Ok(unsafe { theirs.read() });
        }
        // SAFETY: the caller vouches for `size` bytes.
        let bytes = unsafe { slice::from_raw_parts(theirs.cast::<u8>(), size) };
        let (known, newer) = bytes.split_at(size.min(size_of::<Self>()));
        if newer.iter().any(|&byte| byte != 0) {
            return Err(too_new(name));
        }
        let mut ours = MaybeUninit::<Self>::zeroed();
        // SAFETY: `known` fits and ends between fields, and the rest may be zero.
        unsafe {
            ptr::copy_nonoverlapping(theirs.cast::<u8>(), ours.as_mut_ptr().cast(), known.len());
            Ok(ours.assume_init())
        }
    }

    /// As [`read`](Self::read), but null asks for every default.
    ///
    /// # Safety
    ///
    /// As there.
    unsafe fn read_or_default(theirs: *const Self, name: &str) -> Result<Self> {
        // SAFETY: the trait allows zeros, and the caller vouches for the rest.
        unsafe { if theirs.is_null() { Ok(std::mem::zeroed()) } else { Self::read(theirs, name) } }
    }

    /// Fills the caller's struct, after its `struct_size`. The fields that we lack are zero.
    ///
    /// # Safety
    ///
    /// `theirs` is null, or has as many writable bytes as its `struct_size` says.
    unsafe fn write(&self, theirs: *mut Self, name: &str) -> Result {
        // SAFETY: the caller vouches for `size` bytes, and we have `known`, with no padding.
        unsafe {
            let size = struct_size(theirs, name)?;
            let (known, bytes) = (size.min(size_of::<Self>()), theirs.cast::<u8>());
            bytes.copy_from_nonoverlapping(ptr::from_ref(self).cast(), known);
            bytes.add(known).write_bytes(0, size - known);
            theirs.cast::<usize>().write(size);
        }
        Ok(())
    }
}

/// # Safety
///
/// `theirs` is null, or starts with an initialised `usize`.
#[inline]
pub(crate) unsafe fn struct_size<T: Versioned>(theirs: *const T, name: &str) -> Result<usize> {
    // SAFETY: the caller vouches for it.
    let size = *required(unsafe { theirs.cast::<usize>().as_ref() }, name)?;
    if size == size_of::<T>() || (1..=MAX_STRUCT_SIZE).contains(&size) && size.is_multiple_of(8) {
        return Ok(size);
    }
    Err(fail(EINVAL, format_args!("`{name}->struct_size` is {size}; set it with `sizeof`")))
}
