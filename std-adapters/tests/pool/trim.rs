use std::collections::BTreeSet;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, OnceLock, mpsc};
use std::thread;
use std::time::Duration;

use pinlane::buffer::{Buffer, EntryIndex, Local, Pool, PoolBuilder, ReclaimError, TakeError};
use pinlane::memory::Memory;

use crate::nic::{Nic, refusal};
use crate::take;

/// The indices between their init and their fini hook. An entry's state says whether it is out.
type Live = Arc<Mutex<BTreeSet<EntryIndex>>>;

fn with_hooks(builder: PoolBuilder) -> (Pool<Local, bool>, Live) {
    let live = Live::default();
    let (init, fini) = (live.clone(), live.clone());
    let builder = builder.state_with_fini(
        move |entry| init.lock().unwrap().insert(entry.index()).then_some(false).ok_or("twice"),
        // A panic here would only be logged, so a wrong call leaves the index behind instead.
        move |entry, is_out| _ = !is_out && fini.lock().unwrap().remove(&entry.index()),
    );
    (builder.build().unwrap(), live)
}

#[test]
fn a_burst_of_100_000_entries_is_given_back_and_the_pool_grows_again() {
    for implicit in [false, true] {
        let nic = Nic::new();
        let builder = Pool::builder(64).implicit_cache(implicit).domain(nic.clone());
        let (pool, live) = with_hooks(builder);
        drop(take(&pool, 100_000));
        let before = pool.stats();
        assert_eq!(pool.trim(), before.reserved_bytes);
        assert_eq!(pool.stats(), Default::default());
        assert_eq!((nic.counts(), live.lock().unwrap().len()), ((98, 98), 0));

        assert_eq!(pool.take().unwrap().index().get(), 0);
        assert_eq!((pool.capacity(), nic.counts()), (1024, (99, 98)));
    }
}

#[test]
fn an_entry_that_is_out_detached_lent_or_parked_keeps_its_chunk_and_no_other() {
    let (pool, live) = with_hooks(Pool::builder(8).growth_step(10).magazine_size(2));
    let mut entries = take(&pool, 60);
    let (mut idle, mut spiller) = (pool.cache(), pool.cache());
    idle.put(entries.remove(45));
    let (raw, detached) = (entries.remove(35).into_raw(), entries.remove(25).detach());
    let mut held = entries.remove(5);
    held.fill(7);
    // Most go into magazines.
    spiller.put_many(entries);
    drop(spiller);

    assert!(pool.trim() > 0);
    let chunks: BTreeSet<_> = live.lock().unwrap().iter().map(|index| index.get() / 10).collect();
    assert_eq!(chunks, [0, 2, 3, 4].into());
    assert_eq!((pool.capacity(), pool.stats().available, &held[..]), (40, 36, &[7; 8][..]));
    assert_eq!(pool.trim(), 0);
    assert_eq!(pool.reclaim(EntryIndex::new(15)).unwrap_err(), ReclaimError::NotOut);

    // SAFETY: it came from `into_raw`, and the pool lives.
    drop((pool.reclaim(detached).unwrap(), unsafe { pool.from_raw(raw) }.unwrap(), held, idle));
    pool.trim();
    assert_eq!((pool.capacity(), live.lock().unwrap().len()), (0, 0));
    // SAFETY: as above. A second return is refused even after its chunk has gone.
    assert_eq!(unsafe { pool.from_raw(raw) }.unwrap_err(), ReclaimError::NotOut);
}

#[test]
fn new_chunks_fill_the_gaps_so_indices_stay_below_the_cap() {
    let nic = Nic::new();
    let builder = Pool::builder(8).growth_step(4).max_entries(22).domain(nic.clone());
    let (pool, live) = with_hooks(builder);
    let mut held = take(&pool, 22);
    held.retain(|entry| entry.index().get() / 4 % 2 == 0);
    pool.trim();
    nic.on_next_registration(|| Err(refusal()));
    assert!(pool.grow(7).is_err());
    pool.grow(7).unwrap();
    held.extend(take(&pool, 10));
    assert!(matches!(pool.take(), Err(TakeError::AtCap { .. })));
    assert!(live.lock().unwrap().iter().map(|index| index.get()).eq(0..22));
    assert_eq!(held.iter().map(Buffer::address).collect::<BTreeSet<_>>().len(), 22);
    drop((held, pool));
    assert_eq!((live.lock().unwrap().len(), nic.counts()), (0, (8, 8)));
}

#[test]
fn the_callers_own_memory_is_never_trimmed() {
    let pool = Pool::builder(64).memory(Memory::host(4096).unwrap()).build().unwrap();
    // SAFETY: there is no peer.
    assert_eq!((pool.trim(), unsafe { pool.trim_unchecked() }), (0, 0));
    assert_eq!(take(&pool, 64).len(), pool.capacity());
}

#[test]
fn a_chunk_whose_key_was_given_out_goes_if_its_domain_can_stop_peers() {
    let nic = Nic::new();
    let pool = Pool::builder(64).exposed().domain(nic.clone()).build().unwrap();
    pool.take().unwrap().remote_key(&*nic).unwrap();
    assert!(pool.trim() > 0);
    assert_eq!(nic.counts(), (1, 1));
}

#[test]
fn a_fini_hook_that_uses_its_pool_is_refused_and_does_not_hang() {
    let (this, (report, reports)) = (Arc::new(OnceLock::<Pool>::new()), mpsc::channel());
    let seen = Arc::downgrade(&this);
    let fini = move |_: pinlane::buffer::EntryView<'_>, ()| {
        let this = seen.upgrade().unwrap();
        let pool = this.get().unwrap();
        report.send((pool.take().unwrap_err(), pool.trim())).unwrap();
    };
    let builder = Pool::builder(8).initial(1).state_with_fini(|_| Ok::<_, String>(()), fini);
    assert!(this.get_or_init(|| builder.build().unwrap()).trim() > 0);
    assert!(matches!(reports.try_recv(), Ok((TakeError::Reentered { .. }, 0))));
}

#[test]
fn a_slow_trim_stops_no_take_of_an_entry_that_stays() {
    let ((entered, has_entered), (resume, resumed)) = (mpsc::channel(), mpsc::channel::<()>());
    let resumed = Mutex::new(resumed);
    let fini = move |_: pinlane::buffer::EntryView<'_>, ()| {
        _ = entered.send(());
        _ = resumed.lock().unwrap().recv_timeout(Duration::from_secs(60));
    };
    let builder = Pool::builder(8).growth_step(4).state_with_fini(|_| Ok::<_, String>(()), fini);
    let pool = builder.build().unwrap();
    let _held = take(&pool, 8).swap_remove(0);
    thread::scope(|scope| {
        let trimmer = scope.spawn(|| pool.trim());
        has_entered.recv().unwrap();
        assert_eq!((take(&pool, 3).len(), trimmer.is_finished()), (3, false));
        drop(resume);
    });
}

#[test]
fn a_domain_that_panics_in_a_trim_leaves_a_pool_that_works() {
    let nic = Nic::new();
    let (pool, live) = with_hooks(Pool::builder(8).growth_step(2).domain(nic.clone()));
    drop(take(&pool, 4));
    let _leaking = crate::teardown::LEAKING.lock();
    _ = catch_unwind(AssertUnwindSafe(|| {
        let _log = nic.log.lock();
        panic!("the domain's own lock is poisoned");
    }));
    assert!(catch_unwind(AssertUnwindSafe(|| pool.trim())).is_err());
    nic.log.clear_poison();
    assert_eq!((pool.stats(), live.lock().unwrap().len()), (Default::default(), 0));
    assert_eq!(take(&pool, 3).len(), 3);
}

/// The cap is exactly what the takers can hold and park, so any entry that a trim hid would show.
#[test]
fn takes_beside_trims_never_fail_or_share_an_entry() {
    const HELD: usize = 12;
    let nic = Nic::new();
    let builder = Pool::builder(8).growth_step(5).magazine_size(2).max_entries(3 * (HELD + 4));
    let ((pool, live), is_over) = (with_hooks(builder.domain(nic.clone())), AtomicBool::new(false));
    let work = |stamp: u8| {
        let mut cache = pool.cache();
        for round in (0..).take_while(|&round| round < 2000 || nic.counts().1 < 200) {
            let one = |n| if n % 3 == 0 { pool.take() } else { cache.take() }.unwrap();
            let mut entries: Vec<_> = (0..=round % HELD).map(one).collect();
            for entry in &mut entries {
                assert!(!std::mem::replace(entry.state_mut(), true), "it has two owners");
                entry.fill(stamp);
            }
            for mut entry in entries {
                assert_eq!(entry[..], [stamp; 8]);
                *entry.state_mut() = false;
                cache.put(entry);
            }
            if round % 7 == 0 {
                cache.flush();
                pool.trim();
            }
        }
    };
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_over.load(Ordering::Relaxed) {
                pool.trim();
                thread::yield_now();
            }
        });
        let outcomes =
            [1, 2, 3].map(|stamp| scope.spawn(move || work(stamp))).map(|one| one.join());
        is_over.store(true, Ordering::Relaxed);
        outcomes.into_iter().for_each(Result::unwrap);
    });
    pool.trim();
    let (registered, deregistered) = nic.counts();
    assert_eq!((pool.capacity(), live.lock().unwrap().len(), registered), (0, 0, deregistered));
}
