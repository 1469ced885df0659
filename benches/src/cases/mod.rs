//! What is measured: one file for each family of cases, with our row and every peer's.
//!
//! The contenders of a case do the same work, each in its own best idiom. Ours use only the safe
//! public API. Each handle passes through `black_box` while it is held, so that the optimiser
//! cannot cancel a take against its return.

mod bitmap;
mod c_pool;
mod device;
mod footprint;
mod freelist;
mod paged;
mod pingpong;
mod pool;
mod pools;
mod programs;
mod progress;
mod queue;
mod regcache;
mod staging;
mod table;

use crate::harness::Suite;

pub(crate) fn run_all(suite: &mut Suite<'_>) {
    pool::run(suite);
    pools::run(suite);
    c_pool::run(suite);
    freelist::run(suite);
    queue::run(suite);
    bitmap::run(suite);
    staging::run(suite);
    table::run(suite);
    regcache::run(suite);
    progress::run(suite);
    device::run(suite);
    pingpong::run(suite);
    paged::run(suite);
    footprint::run(suite);
}
