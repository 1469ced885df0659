//! Small unique numbers.

use std::ffi::c_int;
use std::mem::MaybeUninit;

use libc::EAGAIN;
use pinlane_core::bitmap::{Heap, Id, IdPool};

use crate::arguments::{create, destroy, required};
use crate::error::{fail, guard};

/// Hands out the numbers from 0 to one less than its capacity, for keys, tags and the like.
pub struct pinlane_ids(IdPool<Heap>);

/// Makes up to 2^30 ids, all free. Allocates.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_ids_create(
    capacity: usize,
    ids: Option<&mut MaybeUninit<*mut pinlane_ids>>,
) -> c_int {
    guard(|| create(ids, "ids", || Ok(pinlane_ids(IdPool::new(capacity)?))))
}

/// As pinlane_ids_create, and each take gives the lowest id that is free, apart from one that is
/// being returned meanwhile. A take reads a word for every 2048 ids below its own.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_ids_create_lowest_first(
    capacity: usize,
    ids: Option<&mut MaybeUninit<*mut pinlane_ids>>,
) -> c_int {
    guard(|| create(ids, "ids", || Ok(pinlane_ids(IdPool::new(capacity)?.lowest_first()))))
}

/// Frees the ids, whether or not any is out.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pinlane_ids_destroy(ids: *mut pinlane_ids) -> c_int {
    // SAFETY: the caller gives up the handle.
    guard(|| unsafe { destroy(ids, "ids", |_| Ok(())) })
}

/// Takes a free id. Lock-free.
/// -EAGAIN: all are out.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_ids_take(
    ids: Option<&pinlane_ids>,
    id: Option<&mut MaybeUninit<u32>>,
) -> c_int {
    guard(|| {
        let (pinlane_ids(ids), out) = (required(ids, "ids")?, required(id, "id")?);
        let all_out = || fail(EAGAIN, format_args!("all {} ids are out", ids.capacity()));
        out.write(ids.take_id().ok_or_else(all_out)?.get());
        Ok(())
    })
}

/// Returns an id. Lock-free.
/// -EALREADY: it is free. -ERANGE: it is not below the capacity.
#[unsafe(no_mangle)]
pub extern "C" fn pinlane_ids_put(ids: Option<&pinlane_ids>, id: u32) -> c_int {
    guard(|| Ok(required(ids, "ids")?.0.free(Id::new(id))?))
}
