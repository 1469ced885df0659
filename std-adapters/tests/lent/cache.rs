//! The registration cache on one thread.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use pinlane::buffer::{LendError, RegistrationCache, Retention};
use pinlane::domain::{Access, Host};
use pinlane::memory::page_size;
use pinlane_test_support::isolated;
use rustix::process::{Resource, Rlimit, setrlimit};

use crate::support::{Nic, Pages, assert_mentions, get, invalidate, try_get};

const KEEP: Retention = Retention::UntilInvalidated;

#[test]
fn a_range_inside_an_entry_with_no_more_rights_is_a_hit() {
    let (nic, pages) = (Nic::new(), Pages::new(3));
    let cache = nic.cache(KEEP).build().unwrap();
    let number = |range, access| nic.number(&try_get(&cache, pages.bytes(range), access).unwrap());
    assert_eq!(number(100..9000, Access::LOCAL), 1);
    for range in [100..9000, 100..101, 8999..9000, 4000..5000] {
        assert_eq!(
            [number(range.clone(), Access::LOCAL), number(range, Access::LOCAL_READ)],
            [1, 1]
        );
    }
    // One byte more on either side, though in the same page, or one right more.
    assert_eq!([number(99..200, Access::LOCAL), number(8000..9001, Access::LOCAL)], [2, 3]);
    assert_eq!(number(200..300, Access::REMOTE_READ), 4);
    // Neighbours are not merged.
    assert_eq!(number(99..9001, Access::LOCAL), 5);

    let stats = cache.stats();
    assert_eq!((stats.hits, stats.misses, stats.entries, stats.idle_entries), (8, 5, 5, 5));
    assert_eq!(stats.bytes, nic.live().iter().map(|span| span.len()).sum());
}

#[test]
fn a_registration_and_a_key_cover_no_byte_that_was_not_asked_for() {
    let (nic, pages) = (Nic::new(), Pages::new(2));
    let cache = nic.cache(KEEP).build().unwrap();
    let requests =
        [(pages.bytes(5..5000), Access::all()), (pages.bytes(77..80), Access::REMOTE_READ)];
    for (span, access) in requests {
        let key = try_get(&cache, span, access).unwrap().remote_key(&*nic).unwrap();
        assert_eq!((key.base(), key.len()), (span.address().addr() as u64, span.len() as u64));
        assert_eq!(key.access(), access & Access::REMOTE);
    }
    assert!(get(&cache, pages.bytes(77..80)).remote_key(&*nic).is_err());
    assert_eq!(nic.live(), [pages.bytes(5..5000)]);
}

#[test]
fn by_default_an_entry_dies_with_its_last_user() {
    let (nic, pages) = (Nic::new(), Pages::new(1));
    let cache = RegistrationCache::builder().domain(nic.clone()).build().unwrap();
    let (whole, part) = (get(&cache, pages.0), get(&cache, pages.bytes(1..2)));
    drop(whole);
    assert_eq!(nic.live(), [pages.0]);
    drop(part);
    assert_eq!((nic.live(), cache.stats().entries, cache.stats().bytes), (vec![], 0, 0));
    assert_eq!(nic.number(&get(&cache, pages.0)), 2);
}

#[test]
fn an_entry_that_is_invalidated_in_use_is_deregistered_after_its_last_user() {
    let (nic, pages) = (Nic::new(), Pages::new(3));
    let cache = nic.cache(KEEP).build().unwrap();
    let [in_use, idle, beside] = [0, 1, 2].map(|page| get(&cache, pages.page(page)));
    drop((idle, beside));
    assert_eq!(invalidate(&cache, pages.bytes(page_size() - 1..2 * page_size())), Ok(2));
    assert_eq!(nic.live(), [0, 2].map(|page| pages.page(page)));

    let (copy, fresh) = (in_use.clone(), get(&cache, pages.page(0)));
    assert_eq!([nic.number(&copy), nic.number(&fresh)], [1, 4]);
    drop((in_use, fresh));
    assert_eq!(nic.live().len(), 3);
    drop(copy);
    assert_eq!((nic.live(), cache.stats().invalidations), (vec![pages.page(2), pages.page(0)], 2));
}

#[test]
fn the_idle_entry_that_was_used_least_recently_is_evicted() {
    let (nic, pages) = (Nic::new(), Pages::new(8));
    let cache = nic.cache(KEEP).max_entries(4).build().unwrap();
    let held = get(&cache, pages.page(0));
    [1, 2, 3, 2, 1].into_iter().for_each(|page| drop(get(&cache, pages.page(page))));
    let after = |page| {
        get(&cache, pages.page(page));
        nic.live()
    };
    assert_eq!(after(4), [0, 1, 2, 4].map(|page| pages.page(page)));
    assert_eq!(after(5), [0, 1, 4, 5].map(|page| pages.page(page)));
    drop(held);
    assert_eq!(after(6), [0, 4, 5, 6].map(|page| pages.page(page)));
    assert_eq!(cache.stats().evictions, 3);
    assert_eq!((cache.evict_idle(), nic.live()), (4, vec![]));
}

#[test]
fn the_limits_hold_and_a_refusal_names_the_one_that_was_reached() {
    let (nic, pages) = (Nic::new(), Pages::new(1));
    let cache = nic.cache(KEEP).max_entries(3).max_bytes(100).build().unwrap();
    let refusal = |range| try_get(&cache, pages.bytes(range), Access::LOCAL).unwrap_err();
    drop([0..40, 40..80].map(|range| get(&cache, pages.bytes(range))));
    assert_mentions(refusal(200..301), &["101 bytes", "`max_bytes` of 100"]);
    assert_eq!(nic.live().len(), 2, "what can never fit evicts nothing");

    let _large = get(&cache, pages.bytes(100..190));
    assert_eq!(nic.live(), [pages.bytes(100..190)]);
    assert!(matches!(refusal(0..11), LendError::Full { setting: "max_bytes", .. }));
    let _small = [0..1, 1..2].map(|range| get(&cache, pages.bytes(range)));
    assert_mentions(refusal(2..3), &["`max_entries` of 3"]);

    assert_eq!(nic.cache(KEEP).max_entries(0).build().unwrap_err().field(), Some("max_entries"));
    assert_eq!(nic.cache(KEEP).max_bytes(0).build().unwrap_err().field(), Some("max_bytes"));
}

#[test]
fn a_domain_that_lacks_resources_gets_them_from_idle_entries() {
    let (first, nic, pages) = (Nic::new(), Nic::new(), Pages::new(8));
    let cache = first.cache(KEEP).domain(nic.clone()).build().unwrap();
    let device = Arc::downgrade(&nic);
    nic.on_register(move |_| {
        if device.upgrade().unwrap().live().len() < 3 { Ok(()) } else { Err(-libc::ENOMEM) }
    });
    (0..5).for_each(|page| drop(get(&cache, pages.page(page))));
    assert_eq!(nic.live(), [2, 3, 4].map(|page| pages.page(page)));

    let _held = [2, 3, 4].map(|page| get(&cache, pages.page(page)));
    let error = try_get(&cache, pages.page(5), Access::LOCAL).unwrap_err();
    assert_mentions(error, &["nic", "a refusal"]);
    assert_eq!((first.live(), cache.stats().entries), (nic.live(), 3));
}

#[test]
fn the_locked_memory_limit_makes_the_cache_evict() {
    isolated(
        |_| (),
        || {
            let limit = Some(4 * page_size() as u64);
            setrlimit(Resource::Memlock, Rlimit { current: limit, maximum: limit }).unwrap();
            crate::watcher::give_up_root();
            let pages = Pages::new(32);
            let cache = RegistrationCache::builder()
                .domain(Host::locked())
                .retention(KEEP)
                .build()
                .unwrap();
            (0..32).for_each(|page| drop(get(&cache, pages.page(page))));
            assert_eq!(cache.stats().entries, 4);
            assert_mentions(try_get(&cache, pages.0, Access::LOCAL).unwrap_err(), &["ulimit -l"]);
        },
    );
}

#[test]
fn any_other_refusal_evicts_nothing_and_is_not_remembered() {
    let (nic, pages) = (Nic::new(), Pages::new(2));
    let cache = nic.cache(KEEP).build().unwrap();
    drop(get(&cache, pages.page(0)));
    nic.on_register(|_| Err(libc::EFAULT));
    assert!(matches!(try_get(&cache, pages.page(1), Access::LOCAL), Err(LendError::Domain(_))));
    nic.on_register(|_| panic!("in a domain"));
    assert!(catch_unwind(AssertUnwindSafe(|| get(&cache, pages.page(1)))).is_err());
    assert_eq!((nic.live(), cache.stats().bytes), (vec![pages.page(0)], page_size()));

    nic.on_register(|_| Ok(()));
    assert_eq!(nic.number(&get(&cache, pages.page(1))), 2);
}

#[test]
fn a_domain_that_panics_in_deregistering_strands_no_other_entry() {
    let (nic, pages) = (Nic::new(), Pages::new(3));
    let (cache, bad) = (nic.cache(KEEP).build().unwrap(), pages.page(1));
    (0..3).for_each(|page| drop(get(&cache, pages.page(page))));
    nic.on_deregister(move |span| if span == bad { panic!("in a domain") } else { Ok(()) });
    assert!(catch_unwind(AssertUnwindSafe(|| invalidate(&cache, pages.0))).is_err());
    assert_eq!(
        (nic.live(), invalidate(&cache, pages.0), cache.stats().entries),
        (vec![bad], Err(LendError::Leaked(pages.0)), 0)
    );
}

#[test]
fn a_view_outlives_its_cache() {
    let (nic, pages) = (Nic::new(), Pages::new(2));
    let cache = nic.cache(KEEP).build().unwrap();
    let [mut view, idle] = [0, 1].map(|page| get(&cache, pages.page(page)));
    drop((idle, cache));
    assert_eq!(nic.live(), [pages.page(0)]);
    view.copy_in(0, b"still here").unwrap();
    drop(view);
    assert_eq!((nic.live(), Arc::strong_count(&nic)), (vec![], 1));
}

#[test]
fn a_hundred_thousand_ranges_are_each_found() {
    let (nic, pages) = (Nic::new(), Pages::new(100_000 * 24 / page_size() + 1));
    let cache = nic.cache(KEEP).build().unwrap();
    for _ in 0..2 {
        for entry in 0..100_000 {
            let span = pages.bytes(entry * 24..entry * 24 + 1 + entry % 24);
            assert_eq!(nic.number(&get(&cache, span)), entry + 1);
        }
    }
    assert_eq!((invalidate(&cache, pages.bytes(24..240)), cache.evict_idle()), (Ok(9), 99_991));
}

#[test]
fn an_invalidation_says_whether_a_view_still_has_the_range() {
    let (nic, pages) = (Nic::new(), Pages::new(2));
    let cache = nic.cache(KEEP).build().unwrap();
    let [held, _] = [0, 1].map(|page| Some(get(&cache, pages.page(page))).filter(|_| page == 0));
    let outcome = |span| cache.invalidate(span).map(|done| (done.entries, done.is_in_use)).unwrap();
    assert_eq!([pages.page(1), pages.0, pages.0].map(outcome), [(1, false), (1, true), (0, true)]);
    drop(held);
    assert_eq!((outcome(pages.0), nic.live()), ((0, false), vec![]));
}

#[test]
fn invalidating_a_range_that_could_not_be_deregistered_fails_from_then_on() {
    let (nic, pages) = (Nic::new(), Pages::new(2));
    let (cache, bad) = (nic.cache(KEEP).build().unwrap(), pages.page(0));
    (0..2).for_each(|page| drop(get(&cache, pages.page(page))));
    nic.on_deregister(move |span| if span == bad { Err(libc::EBUSY) } else { Ok(()) });
    for span in [bad, pages.bytes(1..2)] {
        assert_mentions(cache.invalidate(span).unwrap_err(), &["must never be freed"]);
    }
    assert_eq!((invalidate(&cache, pages.page(1)), cache.stats().leaks), (Ok(1), 1));
}

#[test]
fn a_request_that_the_entries_in_use_leave_no_room_for_evicts_nothing() {
    let (nic, pages) = (Nic::new(), Pages::new(1));
    let cache = nic.cache(KEEP).max_entries(4).max_bytes(100).build().unwrap();
    let _held = get(&cache, pages.bytes(0..60));
    [60..70, 70..80, 80..90].into_iter().for_each(|range| drop(get(&cache, pages.bytes(range))));
    let error = try_get(&cache, pages.bytes(200..241), Access::LOCAL).unwrap_err();
    assert_mentions(error, &["`max_bytes` of 100"]);
    assert_eq!(cache.stats().evictions, 0);
    get(&cache, pages.bytes(200..240));
    assert_eq!(cache.stats().evictions, 3);
}
