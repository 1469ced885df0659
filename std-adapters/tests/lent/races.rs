//! The registration cache on several threads, and in a forked child.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Barrier, Mutex};
use std::thread;
use std::time::Duration;

use pinlane::buffer::{LendError, Retention};
use pinlane::domain::Access;
use pinlane::memory::Span;
use pinlane_test_support::{in_a_forked_child, isolated};

use crate::support::{Change, Nic, PATIENCE, Pages, assert_mentions, get, invalidate, try_get};

type Answer = Result<(), i32>;

/// A hook that stops in a call for `span`, says so, and goes on with the answer that it is sent.
fn gate(span: Span) -> (impl Fn(Span) -> Answer, Receiver<()>, Sender<Answer>) {
    let ((entered, has_entered), (answer, answers)) = (channel(), channel());
    let answers = Mutex::new(answers);
    let hook = move |asked| {
        if asked != span {
            return Ok(());
        }
        let _ = entered.send(());
        answers.lock().unwrap().recv().unwrap_or(Ok(()))
    };
    (hook, has_entered, answer)
}

#[test]
fn threads_that_miss_together_register_once() {
    let (nic, pages, together) = (Nic::new(), Pages::new(50), Barrier::new(4));
    let cache = nic.cache(Retention::WhileInUse).build().unwrap();
    nic.on_register(|_| {
        thread::sleep(Duration::from_micros(200));
        Ok(())
    });
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                for page in 0..50 {
                    let _view = get(&cache, pages.page(page));
                    together.wait();
                }
            });
        }
    });
    assert_eq!((nic.made(), cache.stats().misses, cache.stats().hits), (50, 50, 150));
}

#[test]
fn a_miss_that_is_stuck_in_the_domain_holds_up_no_hit_miss_or_invalidation() {
    let (nic, pages) = (Nic::new(), Pages::new(3));
    let cache = nic.cache(Retention::UntilInvalidated).build().unwrap();
    drop(get(&cache, pages.page(0)));
    let (hook, has_entered, answer) = gate(pages.page(1));
    nic.on_register(hook);
    thread::scope(|scope| {
        let stuck = scope.spawn(|| get(&cache, pages.page(1)));
        has_entered.recv_timeout(PATIENCE).unwrap();
        assert_eq!([0, 2].map(|page| nic.number(&get(&cache, pages.page(page)))), [1, 2]);
        assert_eq!(invalidate(&cache, pages.0), Ok(3));
        drop(answer);
        drop(stuck.join().unwrap());
    });
    assert_eq!(nic.live(), [], "an entry that was invalidated while pending is not kept");
}

#[test]
fn a_thread_that_waited_for_a_registration_that_fails_makes_its_own() {
    let (nic, pages) = (Nic::new(), Pages::new(1));
    let cache = nic.cache(Retention::WhileInUse).build().unwrap();
    let (hook, has_entered, answer) = gate(pages.0);
    nic.on_register(hook);
    thread::scope(|scope| {
        let failing = scope.spawn(|| try_get(&cache, pages.0, Access::LOCAL));
        has_entered.recv_timeout(PATIENCE).unwrap();
        let waiting = scope.spawn(|| get(&cache, pages.bytes(1..2)));
        thread::sleep(Duration::from_millis(20));
        assert_eq!(nic.made(), 0);
        answer.send(Err(libc::EFAULT)).unwrap();
        assert!(failing.join().unwrap().is_err());
        let _view = waiting.join().unwrap();
        assert_eq!(nic.live(), [pages.bytes(1..2)]);
    });
}

#[test]
fn an_invalidation_waits_for_another_threads_eviction_of_its_range() {
    let (nic, pages) = (Nic::new(), Pages::new(1));
    let cache = nic.cache(Retention::UntilInvalidated).build().unwrap();
    drop(get(&cache, pages.0));
    let (hook, has_entered, answer) = gate(pages.0);
    nic.on_deregister(hook);
    thread::scope(|scope| {
        scope.spawn(|| cache.evict_idle());
        has_entered.recv_timeout(PATIENCE).unwrap();
        let owner = scope.spawn(|| (invalidate(&cache, pages.0), nic.live()));
        thread::sleep(Duration::from_millis(20));
        drop(answer);
        assert_eq!(owner.join().unwrap(), (Ok(0), vec![]));
    });
}

#[test]
fn threads_that_hit_evict_and_invalidate_never_pass_a_limit_or_lose_a_registration() {
    let (nic, pages) = (Nic::new(), Pages::new(12));
    let cache = nic.cache(Retention::UntilInvalidated).max_entries(6).build().unwrap();
    thread::scope(|scope| {
        for stride in [1, 5, 7] {
            let (nic, pages, cache) = (&nic, &pages, &cache);
            scope.spawn(move || {
                for step in 0..5000 {
                    let span = pages.page(step / 3 * stride % 12);
                    let _view = get(cache, span);
                    let live = nic.live();
                    assert!(live.contains(&span) && live.len() <= 6, "{live:?}");
                    if step % 16 == 0 {
                        invalidate(cache, pages.page(step % 11)).unwrap();
                    }
                }
            });
        }
    });
    let stats = cache.stats();
    assert_eq!((stats.hits + stats.misses, stats.misses), (15_000, nic.made() as u64));
    assert_eq!(stats.misses, stats.evictions + stats.invalidations + stats.entries as u64);
    drop(cache);
    assert_eq!(nic.live(), []);
}

#[test]
fn a_forked_child_is_refused_and_leaves_its_parents_cache_and_watcher_alone() {
    isolated(
        |_| (),
        || {
            let (nic, pages) = (Nic::new(), Pages::new(2));
            let mut cache = Some(nic.cache(Retention::Watched).build().unwrap());
            let mut views =
                Vec::from([0, 1].map(|page| get(cache.as_ref().unwrap(), pages.page(page))));
            views.pop();
            in_a_forked_child(|| {
                let cache = cache.take().unwrap();
                assert_mentions(
                    try_get(&cache, pages.page(0), Access::LOCAL).unwrap_err(),
                    &["fork"],
                );
                assert_eq!(
                    (invalidate(&cache, pages.0), cache.evict_idle()),
                    (Err(LendError::Forked), 0)
                );
                drop((cache, views.pop()));
                assert_eq!(nic.live().len(), 2);

                let own = Nic::new().cache(Retention::Watched).build().unwrap();
                drop(get(&own, pages.0));
                Change::MapOver.apply(pages.0);
                assert_eq!(own.stats().invalidations, 1);
            });
            let cache = cache.unwrap();
            assert_eq!(cache.stats().invalidations, 0);
            Change::MapOver.apply(pages.0);
            assert_eq!(cache.stats().invalidations, 2);
        },
    );
}
