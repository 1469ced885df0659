//! Lanes, which order ops, and counters, which hold them back.

use std::ffi::c_int;
use std::mem::MaybeUninit;

use libc::EINVAL;
use pinlane::progress::{Counter, Direction, Lane};

use crate::arguments::{check_flags, create, destroy, required};
use crate::engine::pinlane_engine;
use crate::error::{Result, fail, guard};

/// Direction: data leaves this rank.
pub const PINLANE_SEND: u32 = 0;
/// Direction: data arrives.
pub const PINLANE_RECEIVE: u32 = 1;

/// Lane flag: an op's failure is its own, and never fails the lane.
pub const PINLANE_LANE_FLAG_INDEPENDENT: u32 = 1;

#[inline]
pub(crate) fn read_direction(direction: u32) -> Result<Direction> {
    match direction {
        PINLANE_SEND => Ok(Direction::Send),
        PINLANE_RECEIVE => Ok(Direction::Receive),
        _ => Err(fail(EINVAL, format_args!("{direction} is no `direction`"))),
    }
}

/// A line of ops. Each starts when the one ahead has ended or is posted, whatever other lanes do.
/// When a started op fails, is cancelled or times out, the lane fails: until it is
/// reset, each op that has not started ends with -EPIPE.
pub struct pinlane_lane(pub(crate) Lane);

/// A number that only rises, for ops to wait for: say, the steps that a GPU stream has finished.
pub struct pinlane_counter(pub(crate) Counter);

/// Makes a lane. `direction` is PINLANE_SEND or PINLANE_RECEIVE. Allocates.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_lane_create(
    engine: Option<&pinlane_engine>,
    direction: u32,
    flags: u32,
    lane: Option<&mut MaybeUninit<*mut pinlane_lane>>,
) -> c_int {
    guard(|| {
        let (engine, direction) = (&required(engine, "engine")?.handle, read_direction(direction)?);
        check_flags(flags, PINLANE_LANE_FLAG_INDEPENDENT, "flags")?;
        create(lane, "lane", || match flags & PINLANE_LANE_FLAG_INDEPENDENT {
            0 => Ok(pinlane_lane(engine.lane(direction))),
            _ => Ok(pinlane_lane(engine.independent_lane(direction))),
        })
    })
}

/// Frees a lane. The ops on it run on.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_lane_destroy(lane: *mut pinlane_lane) -> c_int {
    // SAFETY: the caller gives up the handle.
    guard(|| unsafe { destroy(lane, "lane", |_| Ok(())) })
}

/// Makes a lane sound again, for the ops submitted from now on. Wait-free.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_lane_reset(lane: Option<&pinlane_lane>) -> c_int {
    guard(|| required(lane, "lane").map(|lane| lane.0.reset()))
}

/// Makes a counter, at 0. Allocates.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_counter_create(
    engine: Option<&pinlane_engine>,
    counter: Option<&mut MaybeUninit<*mut pinlane_counter>>,
) -> c_int {
    guard(|| {
        let engine = &required(engine, "engine")?.handle;
        create(counter, "counter", || Ok(pinlane_counter(engine.counter())))
    })
}

/// Frees a counter. Ops that it holds stay held until they are cancelled or time out.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_counter_destroy(counter: *mut pinlane_counter) -> c_int {
    // SAFETY: the caller gives up the handle.
    guard(|| unsafe { destroy(counter, "counter", |_| Ok(())) })
}

/// Raises a counter to `count` if it is below, and lets the ops held for that start. Lock-free.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_counter_release(
    counter: Option<&pinlane_counter>,
    count: usize,
) -> c_int {
    guard(|| required(counter, "counter").map(|counter| counter.0.release(count)))
}
