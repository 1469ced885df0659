//! Fails each foreign call of a domain's whole life in turn, each in a process of its own.

use pinlane::buffer::{Exposed, Pool, Registered, leaked_bytes};
use pinlane::domain::Ugni;
use pinlane::memory::{Memory, MemorySource, page_size};
use pinlane_test_support::{StandIn, isolated_rounds};

use crate::support::{Outcome, assert_mentions, open_gpu, reports_of};

/// Means nothing to any of the libraries, so that none of it is retried or explained away.
const CODE: i32 = 999;

/// `life` makes at least `calls` calls, which shows that the rounds did not stop early.
fn fail_each_call(library: StandIn, calls: usize, life: impl Fn() -> Outcome) {
    isolated_rounds(
        |command, _| StandIn::install(&[library], command),
        |round| {
            library.fail(round + 1, CODE);
            let (outcome, reports) = reports_of(life);
            let Some(call) = library.failed_call() else {
                outcome.unwrap();
                assert!(round >= calls, "there were only {round} calls");
                assert_eq!((reports, library.held(), leaked_bytes()), (vec![], 0, 0));
                return false;
            };

            // The failure is told once: as an error where there is a caller, or else as a report.
            let told = match (outcome, &reports[..]) {
                (Err(error), []) => error.to_string(),
                (Ok(()), [report]) => report.clone(),
                other => panic!("{call} failed, and led to {other:?}"),
            };
            assert_mentions(&told, &[call, "(999)"]);

            let keeps_memory = told.contains("memory stays mapped");
            assert_eq!(leaked_bytes(), usize::from(keeps_memory) * page_size(), "{told}");
            // What cannot be released keeps its context or communication domain. HIP has none.
            let parent = usize::from(!matches!(library, StandIn::Hip(_)));
            let reported = match &told {
                told if keeps_memory || told.contains("keeps its device open") => 1 + parent,
                told => usize::from(told.contains("is leaked")),
            };
            assert_eq!(library.held(), reported, "{told}");
            library.accept_leaks();
            true
        },
    );
}

fn life_of_a_gpu(library: StandIn) -> Outcome {
    let gpu = open_gpu(library, 1)?;
    let pinned = Registered::<Exposed>::new(Memory::host(1)?, &[gpu.clone()])?;
    // This alignment takes a second allocation.
    let memory = gpu.allocate(4, 4096)?;
    let mut back = [0; 4];
    memory.copy_in(0, b"ping")?;
    memory.copy_out(0, &mut back)?;
    assert_eq!((&back, gpu.classify(memory.address())?), (b"ping", memory.kind()));
    drop((gpu, pinned, memory));
    Ok(())
}

#[test]
fn no_failure_in_ugni_leaks_more_than_it_reports() {
    fail_each_call(StandIn::Ugni, 9, || {
        let nic = Ugni::open()?;
        let _first = Registered::<Exposed>::new(Memory::host(1)?, &[nic.clone()])?;
        let _second = Registered::<Exposed>::new(Memory::host(1)?, &[nic])?;
        Ok(())
    });
}

#[test]
fn no_failure_in_cuda_leaks_more_than_it_reports() {
    fail_each_call(StandIn::Cuda, 37, || life_of_a_gpu(StandIn::Cuda));
}

#[test]
fn no_failure_in_hip_5_leaks_more_than_it_reports() {
    fail_each_call(StandIn::Hip(5), 44, || life_of_a_gpu(StandIn::Hip(5)));
}

#[test]
fn no_failure_in_hip_6_leaks_more_than_it_reports() {
    fail_each_call(StandIn::Hip(6), 44, || life_of_a_gpu(StandIn::Hip(6)));
}

#[test]
fn no_failure_under_a_growing_device_pool_leaks_more_than_it_reports() {
    fail_each_call(StandIn::Cuda, 25, || {
        let builder = Pool::builder(64).device().initial(1).growth_step(1);
        let pool = builder.memory_source(open_gpu(StandIn::Cuda, 0)?).build()?;
        let _entries = [pool.take()?, pool.take()?];
        Ok(())
    });
}
