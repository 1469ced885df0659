use pinlane::buffer::{Pool, TakeError};
use pinlane::memory::Memory;

use crate::nic::{Nic, refusal};

#[test]
fn a_bad_setting_is_an_error_that_names_it() {
    let small = || Pool::builder(64);
    let wrong = [
        ("entry_size", Pool::builder(0)),
        ("entry_size", Pool::builder(usize::MAX)),
        ("entry_size", Pool::builder(isize::MAX as usize)),
        ("alignment", small().alignment(0)),
        ("alignment", small().alignment(48)),
        ("alignment", small().alignment(1 << (usize::BITS - 1))),
        ("initial", small().initial(5).max_entries(4)),
        ("initial", small().initial(usize::MAX)),
        ("initial", Pool::builder(usize::MAX / 8).initial(16)),
        ("growth_step", small().growth_step(0)),
        ("growth_step", Pool::builder(usize::MAX / 8).growth_step(16)),
        ("max_entries", small().max_entries(0)),
        ("max_entries", small().max_entries(usize::MAX)),
        ("fill_pages", small().fill_pages(0)),
        ("fill_pages", small().fill_pages(3000)),
        ("magazine_size", small().magazine_size(257)),
        ("memory", small().memory(Memory::host(63).unwrap())),
        ("memory", small().memory(Memory::host(128).unwrap()).initial(3)),
    ];
    for (field, builder) in wrong {
        let error = builder.name("rx").build().unwrap_err();
        assert_eq!(error.field(), Some(field), "{error}");
        assert!(error.to_string().starts_with(&format!("cannot build pool \"rx\": `{field}` is")));
    }
}

#[test]
fn an_initial_count_of_zero_maps_nothing_until_the_first_take() {
    let nic = Nic::new();
    let pool = Pool::builder(64).initial(0).domain(nic.clone()).build().unwrap();
    assert_eq!((pool.capacity(), nic.counts()), (0, (0, 0)));
    pool.take().unwrap();
    assert_eq!((pool.capacity(), nic.counts()), (1024, (1, 0)));
}

#[test]
fn a_step_above_the_cap_is_cut_to_it() {
    let pool = Pool::builder(64).growth_step(usize::MAX).max_entries(3).build().unwrap();
    pool.take().unwrap();
    assert_eq!(pool.capacity(), 3);
}

#[test]
fn a_failed_build_hands_the_callers_memory_back() {
    let builder = || Pool::builder(4).alignment(1).memory(b"mine".to_vec().into());
    let nic = Nic::new();
    nic.on_next_registration(|| Err(refusal()));

    let refused = builder().domain(nic.clone()).build().unwrap_err();
    assert!(matches!(refused.growth_error(), Some(TakeError::Registration { .. })));
    let errors = [
        refused,
        builder().initial(2).build().unwrap_err(),
        builder().magazine_size(999).build().unwrap_err(),
        builder().domain(nic.clone()).state(|_| Err::<(), _>("no")).build().unwrap_err(),
    ];
    for error in errors {
        assert_eq!(error.into_memory().unwrap().into_vec().unwrap(), b"mine");
    }
    assert_eq!(nic.counts(), (1, 1));
}

#[test]
fn chunks_are_filled_to_whole_pages_on_request_but_keep_to_the_cap() {
    // Entries so far apart have the same stride with red zones and without.
    let builder = Pool::builder(900).alignment(1024).initial(1).growth_step(5).max_entries(18);
    let pool = builder.fill_pages(4096).build().unwrap();
    assert_eq!(pool.capacity(), 4);
    let _held = crate::take(&pool, 5);
    assert_eq!(pool.capacity(), 12);
    pool.grow(1).unwrap();
    assert_eq!(pool.capacity(), 16);
    pool.grow(usize::MAX).unwrap();
    assert_eq!(pool.capacity(), 18);
}
