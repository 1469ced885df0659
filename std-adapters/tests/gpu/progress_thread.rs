//! The progress thread neither frees nor unpins. The stand-ins abort if it does.

use std::sync::{Arc, mpsc};

use pinlane::buffer::{Loan, Pool, RegistrationCache, Staging};
use pinlane::domain::Access;
use pinlane::gpu::{self, Copier, Stream};
use pinlane::memory::{Memory, MemorySource};
use pinlane::progress::{Context, Direction, Engine, Op, Step};

use crate::support::{PATIENCE, run, with_each_gpu};

struct Discard(Option<Box<dyn Send>>);

impl Op for Discard {
    fn poll(&mut self, _: &mut Context<'_>) -> Step {
        self.0 = None;
        // This must not do what was just left, either.
        gpu::reclaim();
        Step::Done
    }
}

fn drop_there(engine: &Engine, value: impl Send + 'static) {
    run(engine, Discard(Some(Box::new(value)))).unwrap();
}

#[test]
fn each_free_and_unpin_is_left_for_a_callers_thread() {
    with_each_gpu(|gpu| {
        let (engine, device) = (Engine::spawn().unwrap(), || gpu.device.clone());
        let makers: [&dyn Fn() -> Box<dyn Send>; 7] = [
            &|| Box::new(gpu.pinned(b"x")),
            &|| Box::new(gpu.on_device(b"x")),
            &|| Box::new(gpu.device.allocate(1, 1).unwrap()),
            &|| Box::new(Pool::builder(1).domain(device()).build().unwrap().take().unwrap()),
            &|| Box::new(Staging::builder().domain(device()).build().unwrap().take(1).unwrap()),
            &|| Box::new(Stream::new(&gpu.device).unwrap()),
            &|| Box::new(gpu.other().on_device(b"the last of its context")),
        ];
        for (number, make) in makers.iter().enumerate() {
            let before = gpu.library.held();
            drop_there(&engine, make());
            assert!(gpu.library.held() > before, "case {number}");
            gpu::reclaim();
            assert_eq!(gpu.library.held(), before, "case {number}");
        }
    });
}

#[test]
fn allocating_registering_and_stopping_the_engine_each_do_what_was_left() {
    with_each_gpu(|gpu| {
        let (engine, before) = (Engine::spawn().unwrap(), gpu.library.held());
        drop_there(&engine, gpu.pinned(b"x"));
        drop(gpu.device.allocate(1, 1).unwrap());
        assert_eq!(gpu.library.held(), before);
        drop_there(&engine, gpu.on_device(b"x"));
        drop(gpu.pinned(b"x"));
        assert_eq!(gpu.library.held(), before);
        drop_there(&engine, gpu.on_device(b"x"));
        drop(engine);
        assert_eq!(gpu.library.held(), before);
    });
}

#[test]
fn a_copy_whose_callback_drops_the_last_of_everything_frees_nothing_there() {
    with_each_gpu(|gpu| {
        let (engine, (done, is_done)) = (Engine::spawn().unwrap(), mpsc::channel());
        let gpu = gpu.other();
        let copy =
            Copier::new(&engine, &gpu.device).unwrap().copy(gpu.pinned(b"x"), gpu.on_device(b"y"));
        drop(gpu);
        let callback = move |outcome: Result<_, _>| done.send(outcome.map(drop).is_ok()).unwrap();
        engine.lane(Direction::Send).submit_then(copy, Default::default(), callback).unwrap();
        assert!(is_done.recv_timeout(PATIENCE).unwrap());
    });
}

#[test]
fn a_loans_owner_outlasts_the_unpinning_that_was_left() {
    with_each_gpu(|gpu| {
        let (engine, memory) = (Engine::spawn().unwrap(), Arc::new(Memory::host(1).unwrap()));
        let (span, alive) = (memory.span(), Arc::downgrade(&memory));
        // SAFETY: the loan keeps the memory, which nothing touches.
        let loan =
            unsafe { Loan::new(span, &[gpu.device.clone()], Access::LOCAL, memory) }.unwrap();
        drop_there(&engine, loan);
        assert_eq!(alive.strong_count(), 1);
        gpu::reclaim();
        assert_eq!(alive.strong_count(), 0);
    });
}

#[test]
fn evicting_a_caches_idle_entries_leaves_nothing_of_it_pinned() {
    with_each_gpu(|gpu| {
        let (engine, memory) = (Engine::spawn().unwrap(), Memory::host(1).unwrap());
        let cache = RegistrationCache::builder().domain(gpu.device.clone()).build().unwrap();
        let before = gpu.library.held();
        // SAFETY: the memory outlives the cache, and nothing touches it.
        drop_there(&engine, unsafe { cache.get(memory.span(), Access::LOCAL) }.unwrap());
        cache.evict_idle();
        assert_eq!(gpu.library.held(), before);
    });
}

#[test]
fn invalidating_a_cached_range_does_the_unpinning_that_was_left() {
    with_each_gpu(|gpu| {
        let (engine, memory) = (Engine::spawn().unwrap(), Memory::host(1).unwrap());
        let cache = RegistrationCache::builder().domain(gpu.device.clone()).build().unwrap();
        let before = gpu.library.held();
        // SAFETY: the memory outlives the cache, and nothing touches it.
        drop_there(&engine, unsafe { cache.get(memory.span(), Access::LOCAL) }.unwrap());
        assert_eq!(gpu.library.held(), before + 1);
        assert!(!cache.invalidate(memory.span()).unwrap().is_in_use);
        assert_eq!(gpu.library.held(), before);
    });
}
