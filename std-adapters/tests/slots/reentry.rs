//! A domain or a memory source that calls back into the allocator that is calling it.

use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::Duration;

use pinlane::buffer::{SharedBuffers, SharedBuffersError, Staging, StagingError};
use pinlane::memory::{HostMemory, Memory, MemoryError, MemorySource};
use pinlane::progress::Direction;

use crate::doubles::{KIB, Ledger, MIB};

/// Fails, instead of hanging, if `test` waits for itself.
fn without_deadlock(test: impl FnOnce() + Send + 'static) {
    let (done, finished) = mpsc::channel();
    thread::spawn(move || {
        test();
        done.send(()).unwrap();
    });
    finished.recv_timeout(Duration::from_secs(20)).expect("the test hung or failed");
}

#[test]
fn a_domain_that_asks_staging_for_a_segment_is_refused() {
    without_deadlock(|| {
        let ledger = Ledger::new();
        let staging = Staging::builder().segment_size(MIB).domain(ledger.clone()).build().unwrap();
        let _first = staging.take(KIB).unwrap();
        let inner = staging.clone();
        ledger.before_next(move || {
            assert_eq!(inner.take(MIB).unwrap_err(), StagingError::Reentered { len: MIB });
            assert_eq!(inner.take(2 * KIB).unwrap().len(), 2 * KIB, "this needs no segment");
            assert_eq!((inner.trim(), inner.stats().segments), (0, 1));
            Ok(())
        });
        let _second = staging.take(MIB).unwrap();
        let _third = staging.take(MIB).unwrap();
        assert_eq!(ledger.registrations(), 3);
    });
}

#[test]
fn a_domain_that_asks_staging_for_a_segment_during_a_trim_is_refused() {
    without_deadlock(|| {
        let ledger = Ledger::new();
        let staging = Staging::builder().segment_size(MIB).domain(ledger.clone()).build().unwrap();
        drop(staging.take(KIB).unwrap());
        let (inner, (tell, told)) = (staging.clone(), mpsc::channel());
        ledger.before_next_deregistration(move || {
            tell.send(inner.take(100).unwrap_err()).unwrap();
            Ok(())
        });
        assert_eq!(staging.trim(), MIB);
        assert_eq!(told.try_recv(), Ok(StagingError::Reentered { len: 100 }));
        assert!(staging.take(100).is_ok());
    });
}

#[test]
fn a_domain_that_asks_for_the_shared_region_it_is_registering_is_refused() {
    without_deadlock(|| {
        let ledger = Ledger::new();
        let shared = SharedBuffers::builder().domain(ledger.clone()).build().unwrap();
        let inner = shared.clone();
        ledger.before_next(move || {
            let refused = inner.take(0, Direction::Send, 1);
            assert_eq!(refused.unwrap_err(), SharedBuffersError::Reentered);
            assert_eq!(inner.region().unwrap_err(), SharedBuffersError::Reentered);
            Ok(())
        });
        assert!(shared.take(0, Direction::Send, 1).is_ok());
        assert_eq!(ledger.registrations(), 1);
    });
}

#[test]
fn a_memory_source_that_takes_from_its_own_allocator_is_refused() {
    struct Circular(mpsc::Sender<StagingError>, Mutex<Option<Staging>>);

    impl MemorySource for Circular {
        fn allocate(&self, len: usize, align: usize) -> Result<Memory, MemoryError> {
            let staging = self.1.lock().unwrap().take().unwrap();
            self.0.send(staging.take(1).unwrap_err()).unwrap();
            HostMemory.allocate(len, align)
        }
    }

    without_deadlock(|| {
        let (tell, told) = mpsc::channel();
        let source = Arc::new(Circular(tell, None.into()));
        let staging = Staging::builder().memory_source(Arc::clone(&source)).build().unwrap();
        *source.1.lock().unwrap() = Some(staging.clone());
        assert!(staging.take(1).is_ok());
        assert_eq!(told.try_recv(), Ok(StagingError::Reentered { len: 1 }));
    });
}
