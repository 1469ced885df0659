//! The progress engine.

use std::ffi::{c_char, c_int};
use std::mem::MaybeUninit;
use std::sync::{Mutex, OnceLock};
use std::thread::{self, Thread};
use std::time::Duration;

use libc::{EALREADY, EBUSY, ECHILD, EINVAL, ETIMEDOUT};
use pinlane::progress::{Engine, EngineBuilder, Handle, Idle, Report, Token, WaitError};

use crate::arguments::{Versioned, array, check_flags, create, destroy, given, required, string};
use crate::error::{Result, fail, guard, guard_value};

/// Engine flag: start no thread. Ops run only inside pinlane_engine_poll and the calls that wait.
pub const PINLANE_ENGINE_FLAG_INLINE: u32 = 1;

/// Idle policy: spin for a while, then sleep until there is work.
pub const PINLANE_IDLE_SLEEP: u32 = 0;
/// Idle policy: never sleep, but let other threads run.
pub const PINLANE_IDLE_YIELD: u32 = 1;
/// Idle policy: never leave the CPU.
pub const PINLANE_IDLE_SPIN: u32 = 2;

const DEFAULT_GRACE: Duration = Duration::from_secs(5);

/// Runs ops, on a thread of its own or on yours. One thread at a time runs all of its callbacks,
/// so they need no lock against each other, and they must not block. In a forked child, an
/// inherited engine and its lanes, counters and tickets give -ECHILD or do nothing.
pub struct pinlane_engine {
    pub(crate) handle: Handle,
    /// `None` once a shutdown has begun.
    owner: Mutex<Option<Engine>>,
    grace: Duration,
}

/// For pinlane_engine_create.
#[repr(C)]
pub struct pinlane_engine_options {
    /// The size of this struct.
    pub struct_size: usize,
    /// PINLANE_ENGINE_FLAG_ bits.
    pub flags: u32,
    /// The idle policy of the thread, and of any thread that waits.
    pub idle: u32,
    /// The thread's name.
    pub name: *const c_char,
    /// Default 4096; the limit is 2^24. An op counts until it completes and its ticket is spent.
    pub max_in_flight: usize,
    /// The CPUs to pin the thread to. Default any.
    pub cpus: *const usize,
    /// How many there are.
    pub cpu_count: usize,
    /// How long PINLANE_IDLE_SLEEP spins first. Default 500 us.
    pub spin_ns: u64,
    /// The longest sleep while an idle op or a source with no descriptor needs polls. Default 4 ms.
    pub max_backoff_ns: u64,
    /// How long stopping waits for a callback that does not return. Default 5 s.
    pub grace_ns: u64,
}

// SAFETY: its fields are words and a pair of `u32`, and each may be zero.
unsafe impl Versioned for pinlane_engine_options {}

impl pinlane_engine_options {
    /// # Safety
    ///
    /// Its pointers are null or valid.
    unsafe fn build(&self) -> Result<pinlane_engine> {
        check_flags(self.flags, PINLANE_ENGINE_FLAG_INLINE, "flags")?;
        // SAFETY: the caller vouches for both.
        let (name, cpus) =
            unsafe { (string(self.name), array(self.cpus, self.cpu_count, "cpus")?) };
        let time = |ns| given(ns).map(Duration::from_nanos);
        let mut builder = Engine::builder().idle(match self.idle {
            PINLANE_IDLE_SLEEP => {
                time(self.spin_ns).map_or(Idle::default(), |spin| Idle::Sleep { spin })
            }
            PINLANE_IDLE_YIELD => Idle::Yield,
            PINLANE_IDLE_SPIN => Idle::Spin,
            idle => return Err(fail(EINVAL, format_args!("{idle} is no `idle` policy"))),
        });
        if self.flags & PINLANE_ENGINE_FLAG_INLINE != 0 {
            builder = builder.inline();
        }
        builder = name.into_iter().fold(builder, EngineBuilder::name);
        builder = cpus.iter().copied().fold(builder, EngineBuilder::cpu);
        builder = given(self.max_in_flight).into_iter().fold(builder, EngineBuilder::max_in_flight);
        builder = time(self.max_backoff_ns).into_iter().fold(builder, EngineBuilder::max_backoff);
        let grace = time(self.grace_ns).unwrap_or(DEFAULT_GRACE);
        keep_main_thread_reachable();
        let engine = builder.grace(grace).build()?;
        Ok(pinlane_engine {
            handle: engine.handle().clone(),
            owner: Mutex::new(Some(engine)),
            grace,
        })
    }
}

/// std never frees its handle to the main thread, and keeps only a pointer into the middle of it,
/// which Valgrind reports as a possible leak in the caller's program.
fn keep_main_thread_reachable() {
    static MAIN: OnceLock<Thread> = OnceLock::new();
    if rustix::thread::gettid() == rustix::process::getpid() {
        MAIN.get_or_init(thread::current);
    }
}

impl pinlane_engine {
    fn take_owner(&self) -> Option<Engine> {
        // Whoever holds the lock is taking it, and after a fork would never let go.
        self.owner.try_lock().ok()?.take()
    }
}

/// Makes an engine, and starts its thread unless it is inline. Blocking.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_engine_create(
    options: *const pinlane_engine_options,
    engine: Option<&mut MaybeUninit<*mut pinlane_engine>>,
) -> c_int {
    // SAFETY: the caller vouches for the options and all that they name.
    let build = || unsafe { pinlane_engine_options::read(options, "options")?.build() };
    guard(|| create(engine, "engine", build))
}

/// Frees an engine, after a shutdown with no timeout if there has been none. Its lanes, counters
/// and tickets may outlive it. Blocks for the grace period at most. After a success no callback runs.
/// -EBUSY: the engine is stopping, but callbacks are still to come, since one has not returned or
/// the caller is one. The handle stays valid for them. Destroy it again later.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_engine_destroy(engine: *mut pinlane_engine) -> c_int {
    // Stopping comes first, because the last callbacks may still use the handle.
    let stop = |engine: &pinlane_engine| {
        // Dropping the owner waits for the grace period itself.
        let patience = engine.take_owner().map_or(engine.grace, |_| Duration::ZERO);
        match engine.handle.wait_until_stopped(patience) {
            Ok(()) | Err(WaitError::Forked) => Ok(()),
            Err(_) => {
                Err(fail(EBUSY, "callbacks are still to come; destroy the engine again later"))
            }
        }
    };
    // SAFETY: the caller gives up the handle.
    guard(|| unsafe { destroy(engine, "engine", stop) })
}

/// Refuses new ops, lets the rest run for up to `timeout_ns`, ends any that remain with -ESHUTDOWN,
/// and closes the sources. Blocks for the timeout and the grace period at most.
/// -ETIMEDOUT: some ops had to be ended, and all have completed. -EALREADY: this was done before.
/// -EBUSY: an op is retained for good or a callback has not returned; free nothing that they use.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_engine_shutdown(
    engine: Option<&pinlane_engine>,
    timeout_ns: u64,
) -> c_int {
    guard(|| {
        let owner = required(engine, "engine")?.take_owner();
        let owner = owner.ok_or_else(|| fail(EALREADY, "the engine has been shut down already"))?;
        owner.shutdown(Duration::from_nanos(timeout_ns)).map_err(|report: Report| {
            let is_settled = report.leaked == 0 && report.blocked_in.is_none();
            let errno = if is_settled { ETIMEDOUT } else { EBUSY };
            fail(if report.forked { ECHILD } else { errno }, report)
        })
    })
}

/// Waits until the engine has no op left, retained ones included. It stays open. Blocking.
/// -ETIMEDOUT: the last error lists what is stuck.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_engine_drain(engine: Option<&pinlane_engine>, timeout_ns: u64) -> c_int {
    guard(|| {
        let drained = required(engine, "engine")?.handle.drain(Duration::from_nanos(timeout_ns));
        drained.map_err(|report| fail(if report.forked { ECHILD } else { ETIMEDOUT }, report))
    })
}

/// Makes one pass over an inline engine's ops and sources, and returns 1 if anything happened or 0.
/// It does nothing if the engine has a thread, or another thread is in a pass. It never waits.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_engine_poll(engine: Option<&pinlane_engine>) -> c_int {
    guard_value(|| Ok(required(engine, "engine")?.handle.poll().into()))
}

/// Has the parked or retained op behind `token` called again. It sees all that this thread wrote
/// before. A stale token is harmless. Lock-free.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_engine_wake(engine: Option<&pinlane_engine>, token: u64) -> c_int {
    guard(|| required(engine, "engine").map(|engine| engine.handle.wake(Token::from_bits(token))))
}
