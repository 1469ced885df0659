//! `staging/`: free a random one of 1,000 live blocks, and take another of 64 B to 1 MiB.
//!
//! Sizes are log-uniform. Nothing is written to a block, since a device would fill it.

use std::alloc::{GlobalAlloc, Layout};
use std::hint::black_box;
use std::ptr::NonNull;

use mimalloc::MiMalloc;
use pinlane::buffer::Staging;
use pinlane::domain::Host;

use crate::baselines::{FirstFit, Mutex};
use crate::harness::{Case, Contender, OURS, Suite, Worker, cpus};

/// On each thread.
const LIVE_BLOCKS: usize = 1000;
/// Too many for a branch predictor to learn.
const STEPS: usize = 1 << 16;
/// Address space for the peers that manage a fixed range. Live blocks take about 110 MB of it.
const ARENA_BYTES_PER_THREAD: usize = 256 << 20;
const LARGEST_BLOCK: usize = 1 << 20;

pub(super) fn run(suite: &mut Suite<'_>) {
    suite.case("staging/1-thread", |case| enter(case, 1));
    for threads in cpus::thread_counts() {
        suite.case(&format!("staging/{threads}-threads"), |case| enter(case, threads));
    }
}

fn enter(case: &mut Case<'_>, threads: usize) {
    let arena_bytes = threads * ARENA_BYTES_PER_THREAD;
    case.enter(OURS, |contender| {
        let staging = Staging::builder().domain(Host::plain()).build().expect("valid settings");
        contender.threads(threads, move |worker| {
            churn(worker, |bytes| staging.take(bytes).expect("memory"), drop);
        });
    });
    case.enter("mimalloc", |contender| mimalloc(contender, threads));
    case.enter("buddy", |contender| buddy(contender, threads, arena_bytes));
    case.enter("offset-allocator", |contender| {
        // Its offsets are 32 bits, so it counts in cache lines.
        let lines = |bytes: usize| u32::try_from(bytes.div_ceil(64)).expect("under 256 GiB");
        let heap = Mutex::new(offset_allocator::Allocator::<u32>::new(lines(arena_bytes)));
        contender.threads(threads, move |worker| {
            let take = |bytes| heap.lock().allocate(lines(bytes)).expect("room");
            churn(worker, take, |block| heap.lock().free(block));
        });
    });
    case.enter("first-fit", |contender| {
        let heap = Mutex::new(FirstFit::new(arena_bytes));
        contender.threads(threads, move |worker| {
            let take = |bytes| heap.lock().allocate(bytes).expect("room");
            churn(worker, take, |block| heap.lock().free(block));
        });
    });
}

fn churn<B>(worker: Worker, take: impl Fn(usize) -> B, free: impl Fn(B)) {
    let mut random = fastrand::Rng::with_seed(worker.index() as u64);
    let script: Box<[(u32, u32)]> = (0..STEPS)
        .map(|_| (random.u32(..LIVE_BLOCKS as u32), (6.0 + 14.0 * random.f64()).exp2() as u32))
        .collect();
    let first_sizes = script.iter().rev().take(LIVE_BLOCKS);
    let mut live: Vec<_> = first_sizes.map(|&(_, bytes)| Some(take(bytes as usize))).collect();
    let mut step = 0;
    let mut run = |count| {
        for _ in 0..count {
            let (victim, bytes) = script[step % STEPS];
            step += 1;
            let place = &mut live[victim as usize];
            free(place.take().expect("every place is refilled at once"));
            *place = Some(take(bytes as usize));
            black_box(place);
        }
    };
    // Every contender has grown to its full size before it is timed.
    run(STEPS as u64);
    worker.repeat(run);
    live.into_iter().flatten().for_each(free);
}

#[inline]
fn layout(bytes: usize) -> Layout {
    // SAFETY: 8 is a power of two, and the script's sizes are at most `LARGEST_BLOCK`.
    unsafe { Layout::from_size_align_unchecked(bytes, 8) }
}

fn mimalloc(contender: &mut Contender, threads: usize) {
    contender.threads(threads, |worker| {
        // SAFETY: the script has no empty block.
        let take = |bytes| NonNull::new(unsafe { MiMalloc.alloc(layout(bytes)) }).expect("memory");
        // SAFETY: `churn` frees each block from `take` once. This call needs no size.
        churn(worker, take, |block| unsafe { mimalloc::sys::mi_free(block.as_ptr().cast()) });
    });
}

fn buddy(contender: &mut Contender, threads: usize, arena_bytes: usize) {
    // No order above the largest block: merging further would only mean splitting again.
    let mut heap = buddy_system_allocator::Heap::<{ LARGEST_BLOCK.ilog2() as usize + 1 }>::new();
    let mut arena = Box::<[u8]>::new_uninit_slice(arena_bytes);
    // SAFETY: nothing else uses the arena, which the threads' closure keeps as long as the heap.
    unsafe { heap.init(arena.as_mut_ptr().expose_provenance(), arena_bytes) };
    let heap = Mutex::new(heap);
    contender.threads(threads, move |worker| {
        let _kept = &arena;
        let take = |bytes| (heap.lock().alloc(layout(bytes)).expect("room"), bytes);
        // SAFETY: `churn` frees each block from `take` once, and it carries its own size.
        churn(worker, take, |(block, bytes)| unsafe { heap.lock().dealloc(block, layout(bytes)) });
    });
}
