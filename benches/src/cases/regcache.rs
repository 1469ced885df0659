//! `regcache/`: look up a random part of a random registered range, and release it.

use std::collections::BTreeMap;
use std::hint::black_box;
use std::sync::{Arc, RwLock};

use pinlane::buffer::{RegistrationCache, Retention};
use pinlane::domain::{Access, Host};
use pinlane::memory::Span;

use crate::harness::{Case, Contender, OURS, Suite, cpus};
use crate::workloads::ranges::{Extent, Ranges, Sizes};

const RANGES: usize = 1024;

pub(super) fn run(suite: &mut Suite<'_>) {
    suite.case("regcache/hit", |case| enter(case, RANGES, Sizes::Equal, 1));
    for threads in cpus::thread_counts() {
        let name = format!("regcache/{threads}-threads");
        suite.case(&name, |case| enter(case, RANGES, Sizes::Equal, threads));
    }
    suite.case("regcache/mixed-sizes", |case| enter(case, RANGES, Sizes::Mixed, 1));
    suite.case("regcache/watched", |case| {
        let ranges = Ranges::new(RANGES, Sizes::Equal);
        // A container may forbid userfaultfd.
        match RegistrationCache::builder().retention(Retention::Watched).build() {
            Ok(_) => case.enter(OURS, |contender| ours(contender, ranges, Retention::Watched, 1)),
            Err(error) => eprintln!("regcache/watched is left out: {error}"),
        }
    });
    for count in [1000, 10_000, 100_000] {
        suite.case(&format!("growth/ranges-{count}"), |case| enter(case, count, Sizes::Equal, 1));
    }
}

fn enter(case: &mut Case<'_>, count: usize, sizes: Sizes, threads: usize) {
    let ranges = || Ranges::new(count, sizes);
    case.enter(OURS, |contender| ours(contender, ranges(), Retention::UntilInvalidated, threads));
    case.enter("rwlock", |contender| {
        struct Entry {
            end: usize,
            access: Access,
        }
        let ranges = ranges();
        let entry = |it: &Extent| {
            (
                it.start.addr(),
                Arc::new(Entry { end: it.start.addr() + it.len, access: Access::LOCAL }),
            )
        };
        let map = RwLock::new(ranges.extents.iter().map(entry).collect::<BTreeMap<_, _>>());
        look_up(contender, ranges, threads, move |Extent { start, len }| {
            let map = map.read().expect("nobody panics");
            let (_, entry) = map.range(..=start.addr()).next_back().expect("it is registered");
            assert!(start.addr() + len <= entry.end && entry.access.contains(Access::LOCAL));
            Arc::clone(entry)
        });
    });
    #[cfg(feature = "ucx-cache")]
    case.enter("UCX", |contender| crate::ucx_cache::enter(contender, ranges(), threads));
}

fn ours(contender: &mut Contender, ranges: Ranges, retention: Retention, threads: usize) {
    let builder = RegistrationCache::builder().domain(Host::plain()).retention(retention);
    let cache = builder.build().expect("the settings are valid");
    let get = move |Extent { start, len }| {
        // SAFETY: no op uses the ranges, the domain does nothing, and the cache goes with them.
        unsafe { cache.get(Span::host(start, len), Access::LOCAL) }.expect("it is mapped")
    };
    ranges.extents.iter().for_each(|&whole| drop(get(whole)));
    look_up(contender, ranges, threads, get);
}

fn look_up<T>(
    contender: &mut Contender,
    ranges: Ranges,
    threads: usize,
    get: impl Fn(Extent) -> T + Send + Sync + 'static,
) {
    contender.threads(threads, move |worker| {
        let mut state = worker.index() as u64;
        worker.repeat(|count| {
            for _ in 0..count {
                black_box(&get(ranges.request(&mut state)));
            }
        });
    });
}
