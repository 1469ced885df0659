use std::sync::{Arc, Mutex, mpsc};
use std::thread;

use pinlane::buffer::{Pool, leaked_bytes};

use crate::nic::Nic;
use crate::take;

/// Held by the tests that leak, since the count is the whole process's.
pub(crate) static LEAKING: Mutex<()> = Mutex::new(());

#[test]
fn a_pool_dropped_with_entries_out_lives_until_the_last_is_back() {
    let nic = Nic::new();
    let pool = Pool::builder(64).growth_step(2).domain(nic.clone()).build().unwrap();
    let mut entries = take(&pool, 5);
    drop(pool);
    let mut last = entries.pop().unwrap();
    let threads: Vec<_> = entries.into_iter().map(|entry| thread::spawn(|| drop(entry))).collect();
    threads.into_iter().for_each(|thread| thread.join().unwrap());

    last.fill(1);
    assert_eq!(nic.counts(), (3, 0));
    drop(last);
    assert_eq!((nic.counts(), Arc::strong_count(&nic)), ((3, 3), 1));
}

#[test]
fn a_leak_is_reported_by_name_and_its_memory_stays_registered() {
    let (nic, (report, reports)) = (Nic::new(), mpsc::channel());
    let builder = || {
        let report = report.clone();
        let builder = Pool::builder(64).name("rx").initial(40).magazine_size(2).domain(nic.clone());
        builder.on_leak(move |leak| report.send(leak.clone()).unwrap())
    };
    let tidy = builder().build().unwrap();
    tidy.put_many(take(&tidy, 40));
    drop(tidy);
    assert!(reports.try_recv().is_err());

    let pool = builder().build().unwrap();
    let mut cache = pool.cache();
    std::mem::forget(take(&pool, 3));
    cache.put_many(take(&pool, 20));
    let bytes = pool.stats().reserved_bytes;
    drop(pool);
    assert!(reports.try_recv().is_err(), "a cache keeps the pool open");
    drop(cache);
    let text = format!("pool \"rx\" was dropped with 3 entries out, holding {bytes} bytes");
    assert!(reports.try_iter().map(|leak| leak.to_string()).eq([text]));
    assert_eq!(nic.counts(), (2, 1));
}

#[test]
fn memory_stays_mapped_when_deregistration_fails() {
    let nic = Nic::new();
    let pool = Pool::builder(64).initial(1).domain(nic.clone()).build().unwrap();
    pool.take().unwrap().fill(7);
    nic.log.lock().unwrap().refuse_deregistration = true;
    let _leaking = LEAKING.lock();
    let before = leaked_bytes();
    drop(pool);

    let (span, _) = nic.log.lock().unwrap().registered[0];
    assert_eq!(leaked_bytes() - before, span.len());
    // SAFETY: a region that could not be deregistered is never unmapped.
    assert_eq!(unsafe { span.address().read_volatile() }, 7);
}

#[test]
fn teardown_finishes_every_entry_before_deregistering_even_if_hooks_panic() {
    let (nic, (finished, was_finished)) = (Nic::new(), mpsc::channel());
    let seen = nic.clone();
    let pool = Pool::builder(64).initial(3).domain(nic.clone()).on_leak(|_| panic!("on_leak"));
    let pool = pool.state_with_fini(
        |_| Ok::<_, String>(()),
        move |entry, ()| {
            finished.send((entry.index().get(), seen.counts())).unwrap();
            panic!("fini");
        },
    );
    let entry = pool.build().unwrap().take().unwrap();
    drop(entry);
    assert!(was_finished.try_iter().eq((0..3).map(|index| (index, (1, 0)))));
    assert_eq!(nic.counts(), (1, 1));
}
