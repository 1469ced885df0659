//! Atomics that report each step to a hook, for faults that loom cannot produce: a thread that
//! stops for good in the middle of an operation, and a weak CAS that fails for no reason.

use core::sync::atomic::{self as native, Ordering};

/// The atomic access that a thread is about to make.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    /// A `compare_exchange_weak`, which the hook may fail.
    WeakCas,
    /// Any other access, or a fence.
    Other,
}

/// What the hook wants done with a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// Make the access.
    Proceed,
    /// Fail it, if it is a weak CAS.
    FailSpuriously,
}

static HOOK: native::AtomicPtr<()> = native::AtomicPtr::new(core::ptr::null_mut());

/// Has every thread call `hook` before each atomic access. The hook may block.
pub fn set_hook(hook: fn(Step) -> Verdict) {
    HOOK.store(hook as *mut (), Ordering::Relaxed);
}

fn announce(step: Step) -> Verdict {
    let hook = HOOK.load(Ordering::Relaxed);
    if hook.is_null() {
        return Verdict::Proceed;
    }
    // SAFETY: `set_hook` is the only writer, and it stores a function of this type.
    unsafe { core::mem::transmute::<*mut (), fn(Step) -> Verdict>(hook)(step) }
}

/// `core`'s fence, announced.
pub fn fence(order: Ordering) {
    announce(Step::Other);
    native::fence(order);
}

macro_rules! announced {
    ($($method:ident($($argument:ident: $type:ty),*) -> $result:ty;)*) => {$(
        /// As in `core`, announced.
        pub fn $method(&self, $($argument: $type),*) -> $result {
            announce(Step::Other);
            self.0.$method($($argument),*)
        }
    )*};
}

macro_rules! atomic {
    ($name:ident $(<$parameter:ident>)?, $value:ty $(, $update:ident)*) => {
        /// `core`'s atomic of this name, with every access announced.
        #[derive(Debug, Default)]
        #[repr(transparent)]
        pub struct $name$(<$parameter>)?(native::$name$(<$parameter>)?);

        impl$(<$parameter>)? $name$(<$parameter>)? {
            /// As in `core`.
            pub const fn new(value: $value) -> Self {
                Self(native::$name::new(value))
            }

            announced! {
                load(order: Ordering) -> $value;
                store(value: $value, order: Ordering) -> ();
                swap(value: $value, order: Ordering) -> $value;
                compare_exchange(old: $value, new: $value, won: Ordering, lost: Ordering)
                    -> Result<$value, $value>;
                $($update(value: $value, order: Ordering) -> $value;)*
            }

            /// As in `core`, and fails whenever the hook asks.
            pub fn compare_exchange_weak(
                &self,
                old: $value,
                new: $value,
                won: Ordering,
                lost: Ordering,
            ) -> Result<$value, $value> {
                match announce(Step::WeakCas) {
                    Verdict::Proceed => self.0.compare_exchange(old, new, won, lost),
                    Verdict::FailSpuriously => Err(self.0.load(lost)),
                }
            }
        }
    };
}

macro_rules! integers {
    ($($name:ident $value:ty),*) => {$(
        atomic!($name, $value, fetch_add, fetch_sub, fetch_and, fetch_or, fetch_xor, fetch_max);
    )*};
}

atomic!(AtomicPtr<T>, *mut T);
atomic!(AtomicBool, bool, fetch_and, fetch_or, fetch_xor);
integers!(AtomicU8 u8, AtomicU32 u32, AtomicU64 u64, AtomicUsize usize, AtomicIsize isize);
