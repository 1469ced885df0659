//! Device memory, on the stand-ins for CUDA and HIP.

use std::sync::Arc;

use pinlane::buffer::{LendError, Loan, RegistrationCache, Retention};
use pinlane::domain::{Accelerator, Access, Domain, MemoryKinds};
use pinlane::memory::{MemoryKind, MemorySource, Span, Vendor};
use pinlane_test_support::{StandIn, isolated_rounds};

use crate::support::{Nic, Pages, assert_mentions, get, part, try_get};

fn with_each_gpu(body: impl FnOnce(StandIn, Arc<Accelerator>)) {
    const GPUS: [StandIn; 3] = [StandIn::Cuda, StandIn::Hip(5), StandIn::Hip(7)];
    isolated_rounds(
        |command, round| StandIn::install(&[GPUS[round]], command),
        |round| {
            let vendor = if round == 0 { Vendor::Cuda } else { Vendor::Hip };
            body(GPUS[round], Accelerator::open(vendor, 1).unwrap());
            round + 1 < GPUS.len()
        },
    );
}

#[test]
fn a_new_allocation_at_the_same_address_is_told_by_its_buffer_id() {
    with_each_gpu(|_, gpu| {
        for retention in [Retention::UntilInvalidated, Retention::Watched] {
            let nic = Nic::new();
            let cache = nic.cache(retention).build().unwrap();
            let old = gpu.allocate(1000, 1).unwrap();
            let span = old.span();
            assert_eq!(
                [span, part(span, 10..20)].map(|span| nic.number(&get(&cache, span))),
                [1, 1]
            );

            drop(old);
            let new = gpu.allocate(1000, 1).unwrap();
            assert_eq!(new.span(), span, "the address was not reused");
            assert_eq!(nic.number(&get(&cache, part(span, 10..20))), 2);
            drop(new);
            assert_eq!(
                try_get(&cache, part(span, 10..20), Access::LOCAL).unwrap_err(),
                LendError::Unmapped(part(span, 10..20))
            );

            let stats = cache.stats();
            assert_eq!((stats.hits, stats.misses, stats.invalidations), (1, 2, 2));
            drop(cache);
            assert_eq!(nic.live(), []);
        }
    });
}

#[test]
fn lent_device_memory_is_copied_through_its_driver() {
    with_each_gpu(|_, gpu| {
        let (nic, tensor) = (Nic::new(), Arc::new(gpu.allocate(100, 1).unwrap()));
        // SAFETY: the loan keeps the tensor, and the copies take turns.
        let loan = unsafe { Loan::new(tensor.span(), &nic.alone(), Access::LOCAL, tensor.clone()) };
        loan.unwrap().view(50..).unwrap().copy_in(1, b"ping").unwrap();
        let mut back = [0; 6];
        tensor.copy_out(50, &mut back).unwrap();
        assert_eq!((&back, nic.made(), Arc::strong_count(&tensor)), (b"\0ping\0", 1, 1));
    });
}

#[test]
fn a_range_that_is_not_all_on_its_device_is_refused() {
    with_each_gpu(|_, gpu| {
        let (nic, tensor, pages) = (Nic::new(), gpu.allocate(100, 1).unwrap(), Pages::new(1));
        let cache = nic.cache(Retention::UntilInvalidated).build().unwrap();
        drop(get(&cache, pages.0));
        let host_as_device = Span::new(pages.0.address(), 8, tensor.kind());
        let as_managed = Span::new(tensor.address(), 8, MemoryKind::Managed(gpu.device()));
        for span in [part(tensor.span(), 0..101), host_as_device, as_managed] {
            assert_mentions(
                try_get(&cache, span, Access::LOCAL).unwrap_err(),
                &["not all mapped", "device 1"],
            );
        }
        assert_eq!(nic.made(), 1);
    });
}

#[test]
fn a_cache_pins_neighbours_in_a_page_and_evicts_when_the_driver_is_out_of_memory() {
    with_each_gpu(|library, gpu| {
        let (pages, unpinned) = (Pages::new(2), library.held());
        let cache = RegistrationCache::builder().domain(gpu).retention(Retention::UntilInvalidated);
        let cache = cache.build().unwrap();
        drop([1..100, 50..200].map(|range| get(&cache, pages.bytes(range))));
        assert_eq!(library.held(), unpinned + 1);

        let has_evicted = (1..20).any(|call| {
            library.fail(call, 2);
            // On a new thread, since a call that fails can leave another device current.
            let attempt = || try_get(&cache, pages.page(1), Access::LOCAL).map(drop);
            let outcome = std::thread::scope(|scope| scope.spawn(attempt).join().unwrap());
            library.fail(0, 0);
            cache.invalidate(pages.page(1)).unwrap();
            outcome.is_ok() && cache.stats().evictions == 1
        });
        assert!(has_evicted);
        cache.evict_idle();
        assert_eq!(library.held(), unpinned);
    });
}

#[test]
fn the_watcher_keeps_no_pin_that_could_outlive_its_memory() {
    with_each_gpu(|library, gpu| {
        let (pages, unpinned) = (Pages::new(1), library.held());
        let pinning = Nic::new().cache(Retention::Watched).domain(gpu.clone()).build().unwrap();
        drop(get(&pinning, pages.0));
        assert_eq!((library.held(), pinning.stats().unwatchable), (unpinned, 1));

        let cache = Nic::new().cache(Retention::Watched).build().unwrap();
        let error = get(&cache, pages.0).add_domain(&(gpu as Arc<dyn Domain>)).unwrap_err();
        assert_mentions(error, &["a cache watches"]);
    });
}

#[test]
fn device_memory_is_kept_only_with_domains_that_may_outlive_it() {
    with_each_gpu(|_, gpu| {
        let (strict, tensor) = (Nic::outliving(MemoryKinds::HOST), gpu.allocate(100, 1).unwrap());
        let cache = strict.cache(Retention::UntilInvalidated).build().unwrap();
        drop(get(&cache, tensor.span()));
        assert_eq!((strict.live(), cache.stats().unwatchable), (vec![], 1));

        let cache = Nic::new().cache(Retention::UntilInvalidated).domain(gpu).build().unwrap();
        let error = get(&cache, tensor.span()).add_domain(&strict.alone()[0]).unwrap_err();
        assert_mentions(error, &["could outlive"]);
        drop(tensor);
        assert_eq!((cache.evict_idle(), cache.stats().leaks), (1, 0));
    });
}
