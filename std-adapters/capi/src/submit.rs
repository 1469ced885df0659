//! Giving ops to an engine.

use std::ffi::c_int;
use std::mem::MaybeUninit;

use libc::EINVAL;
use pinlane::progress::Refused;

use crate::arguments::{array, out_array, required, struct_size};
use crate::engine::pinlane_engine;
use crate::error::{fail, guard};
use crate::lane::pinlane_lane;
use crate::op::{ForeignOp, pinlane_op};
use crate::ticket::pinlane_ticket;

/// Gives a copy of `op` to the lane's engine, which may complete it before this returns. `ticket`
/// may be null; otherwise keep it out of memory that `complete` frees, and spend it with
/// pinlane_ticket_wait or pinlane_ticket_release. Lock-free, unless more ops are in flight than
/// ever before. A refused op gets no callback.
/// -EAGAIN: the engine is full. -ESHUTDOWN: it is stopping. -EXDEV: the counter is another's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_lane_submit(
    lane: Option<&pinlane_lane>,
    op: *const pinlane_op,
    ticket: Option<&mut MaybeUninit<pinlane_ticket>>,
) -> c_int {
    guard(|| {
        let lane = required(lane, "lane")?;
        // SAFETY: the caller vouches for the op and its counter.
        let (op, options) = unsafe { ForeignOp::read(op) }?;
        let accepted = lane.0.submit_with(op, options).map_err(|Refused { reason, .. }| reason)?;
        if let Some(out) = ticket {
            pinlane_ticket::issue(out, accepted);
        }
        Ok(())
    })
}

/// Submits `count` ops as one batch, each to the lane at its position: all reach the engine
/// together, or none does and none gets a callback. Each lane keeps the order of the array. Between
/// lanes receives go before sends, so that two ranks which exchange data cannot wait for each other.
/// `tickets` is null or has room for `count`; a failure leaves those that it wrote spent. All else
/// is as for pinlane_lane_submit, and -EXDEV is also for a lane of another engine.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_engine_submit(
    engine: Option<&pinlane_engine>,
    lanes: *const *mut pinlane_lane,
    ops: *const pinlane_op,
    count: usize,
    tickets: *mut pinlane_ticket,
) -> c_int {
    guard(|| {
        let mut batch = required(engine, "engine")?.handle.batch();
        let room = if tickets.is_null() { 0 } else { count };
        // SAFETY: the caller vouches for both arrays.
        let (lanes, tickets) =
            unsafe { (array(lanes, count, "lanes")?, out_array(tickets, room, "tickets")?) };
        // The caller's header says how far apart its ops are.
        // SAFETY: the caller vouches for the first.
        let stride = if count == 0 { 0 } else { unsafe { struct_size(ops, "ops") }? };
        let mut issued = 0;
        let staged = lanes.iter().enumerate().try_for_each(|(position, &lane)| {
            // SAFETY: the caller has `count` ops of this size, and vouches for all that they name.
            let (lane, (op, options)) = unsafe {
                let op = ops.byte_add(position * stride);
                if struct_size(op, "ops[i]")? != stride {
                    return Err(fail(EINVAL, "the ops of a batch differ in `struct_size`"));
                }
                (required(lane.as_ref(), "lanes[i]")?, ForeignOp::read(op)?)
            };
            let ticket = batch.push_with(&lane.0, op, options).map_err(|refused| refused.reason)?;
            if let Some(out) = tickets.get_mut(position) {
                pinlane_ticket::issue(out, ticket);
                issued += 1;
            }
            Ok(())
        });
        // A batch that is dropped gives each op back to its ticket, and calls nothing.
        staged.and_then(|()| Ok(batch.commit()?)).inspect_err(|_| {
            // SAFETY: the loop issued these, and C has seen none of them.
            tickets[..issued].iter_mut().for_each(|it| _ = unsafe { it.assume_init_mut() }.spend());
        })
    })
}
