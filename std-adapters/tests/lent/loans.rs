//! Lending a region by pointer.

use std::sync::Arc;
use std::thread;
use std::time::Duration;

use pinlane::buffer::{Loan, LoanError, Readable, Retention, View};
use pinlane::domain::{Access, Domain, KeyError};
use pinlane::memory::{MemoryKind, Span, page_size};
use pinlane_test_support::isolated;

use crate::support::{Nic, PATIENCE, Pages, assert_mentions, get, try_get};

fn lend<O: Send + Sync + 'static>(
    nic: &Arc<Nic>,
    span: Span,
    access: Access,
    owner: O,
) -> Result<Loan, LoanError<O>> {
    // SAFETY: each test keeps its memory, and touches only bytes that no view is using.
    unsafe { Loan::new(span, &nic.alone(), access, owner) }
}

#[test]
fn the_owner_goes_after_the_last_view_and_the_registration() {
    struct Owner(Arc<Nic>, #[allow(dead_code)] Arc<()>);
    impl Drop for Owner {
        fn drop(&mut self) {
            assert_eq!(self.0.live(), []);
        }
    }

    let (nic, pages, alive) = (Nic::new(), Pages::new(1), Arc::new(()));
    let cache = nic.cache(Retention::WhileInUse).build().unwrap();
    for is_cached in [false, true] {
        let (span, owner) = (pages.bytes(3..103), Owner(nic.clone(), alive.clone()));
        let loan = match is_cached {
            // SAFETY: nothing touches the pages.
            true => unsafe { cache.lend(span, Access::all(), owner) },
            false => lend(&nic, span, Access::all(), owner),
        };
        let view = loan.unwrap().view(10..).unwrap().view(..5).unwrap();
        assert_eq!((nic.live(), Arc::strong_count(&alive)), (vec![span], 2));
        assert_eq!((view.address(), view.len()), (span.address().wrapping_add(10), 5));
        drop(view);
        assert_eq!(Arc::strong_count(&alive), 1);
    }
}

#[test]
fn an_owner_whose_memory_cannot_be_deregistered_is_never_dropped() {
    let (nic, pages, owner) = (Nic::new(), Pages::new(1), Arc::new(()));
    nic.on_deregister(|_| Err(libc::EBUSY));
    drop(lend(&nic, pages.0, Access::LOCAL, owner.clone()).unwrap());
    assert_eq!(Arc::strong_count(&owner), 2);

    let cache = nic.cache(Retention::WhileInUse).build().unwrap();
    // SAFETY: nothing touches the pages.
    drop(unsafe { cache.lend(pages.0, Access::LOCAL, owner.clone()) }.unwrap());
    assert_eq!(Arc::strong_count(&owner), 3);
}

#[test]
fn a_loan_is_idle_exactly_when_no_view_is_left_and_can_be_used_again() {
    let (nic, pages) = (Nic::new(), Pages::new(1));
    let mut loan = lend(&nic, pages.0, Access::LOCAL, ()).unwrap();
    for round in 0..200u8 {
        assert!(loan.is_idle());
        let mut view = loan.view(1..2).unwrap();
        assert!(!loan.is_idle());
        assert_mentions(loan.wait_idle(Duration::ZERO).unwrap_err(), &["timed out with 1 of"]);
        let writer = thread::spawn(move || view.copy_in(0, &[round]).unwrap());
        // Short waits, so that some run out just as the view goes.
        let timeout = if round % 2 == 0 { PATIENCE } else { Duration::from_nanos(1) };
        while loan.wait_idle(timeout).is_err() {}
        // SAFETY: no view is left.
        assert_eq!(unsafe { *pages.0.address().add(1) }, round);
        writer.join().unwrap();
    }
    drop(loan);
    assert_eq!((nic.made(), nic.live()), (1, vec![]));
}

#[test]
fn the_application_goes_on_writing_the_bytes_next_to_a_view() {
    let (nic, pages) = (Nic::new(), Pages::new(1));
    let mut view = lend(&nic, pages.0, Access::LOCAL, ()).unwrap().view(1..3).unwrap();
    let writer =
        thread::spawn(move || (0..=255).for_each(|byte| view.copy_in(0, &[byte; 2]).unwrap()));
    // SAFETY: the view has neither byte, and has gone before the last line.
    unsafe {
        (0..=200).for_each(|byte| {
            [0, 3].into_iter().for_each(|at| pages.0.address().add(at).write(byte))
        });
        writer.join().unwrap();
        assert_eq!(*pages.0.address().cast::<[u8; 4]>(), [200, 255, 255, 200]);
    }
}

#[test]
fn memory_that_was_lent_for_reading_is_not_written_and_has_no_key() {
    static CONSTANT: [u8; 4] = *b"ping";
    let (nic, span) = (Nic::new(), Span::new(CONSTANT.as_ptr().cast_mut(), 4, MemoryKind::Host));
    let mut view = lend(&nic, span, Access::LOCAL_READ, ()).unwrap().view(..).unwrap();
    assert_mentions(view.copy_in(0, b"pong").unwrap_err(), &["LOCAL_WRITE"]);
    assert_eq!(view.remote_key(&*nic), Err(KeyError::NoKey));
    let mut back = [0; 4];
    view.copy_out(0, &mut back).unwrap();
    assert_eq!(back, CONSTANT);
}

#[test]
fn a_loan_takes_a_further_domain_while_its_views_are_out() {
    let (first, later, pages) = (Nic::new(), Nic::new(), Pages::new(1));
    let loan = lend(&first, pages.0, Access::all(), ()).unwrap();
    let view = loan.view(8..16).unwrap();
    loan.add_domain(&(later.clone() as Arc<dyn Domain>)).unwrap();
    assert_eq!(view.remote_key(&*later).unwrap().base(), view.address().addr() as u64);
    drop((loan, view));
    assert_eq!((later.made(), later.live()), (1, vec![]));
}

#[test]
fn overflowing_empty_and_unmapped_ranges_are_refused_and_change_nothing() {
    // Another test's thread could map the hole.
    isolated(
        |_| (),
        || {
            let (nic, kept, holed) = (Nic::new(), Pages::new(1), Pages::new(10_000));
            let cache = nic.cache(Retention::UntilInvalidated).max_entries(1).build().unwrap();
            drop(get(&cache, kept.0));
            let (before, hole) = (cache.stats(), holed.page(9_998));
            // SAFETY: the page is ours.
            unsafe { rustix::mm::munmap(hole.address().cast(), hole.len()) }.unwrap();

            let at = |address, len| {
                Span::new(kept.0.address().with_addr(address), len, MemoryKind::Host)
            };
            let start = kept.0.address().addr();
            let cases = [
                (at(start, 0), "empty"),
                (at(start, usize::MAX), "overflow"),
                (at(start, isize::MAX as usize + 1), "overflow"),
                (at(usize::MAX - 3, 8), "overflow"),
                (at(usize::MAX - 8, 4), "not all mapped"),
                (at(start, isize::MAX as usize), "not all mapped"),
                (at(0, 8), "not all mapped"),
                (hole, "not all mapped"),
                (holed.0, "not all mapped"),
                (at(hole.address().addr() - 1, 2), "not all mapped"),
                (at(hole.address().addr() + page_size() - 1, 2), "not all mapped"),
            ];
            for (span, cause) in cases {
                assert_mentions(lend(&nic, span, Access::LOCAL, ()).unwrap_err(), &[cause]);
                assert_mentions(try_get(&cache, span, Access::LOCAL).unwrap_err(), &[cause]);
                if cause != "not all mapped" {
                    assert_mentions(cache.invalidate(span).unwrap_err(), &[cause]);
                }
            }
            assert_eq!((cache.stats(), nic.made(), nic.live()), (before, 1, vec![kept.0]));
        },
    );
}

#[test]
fn a_refused_loan_hands_its_owner_back_unless_a_device_still_has_the_memory() {
    let (first, nic, pages, owner) = (Nic::new(), Nic::new(), Pages::new(1), Arc::new(()));
    let cache = first.cache(Retention::WhileInUse).domain(nic.clone()).build().unwrap();
    let domains: [Arc<dyn Domain>; 2] = [first.clone(), nic.clone()];
    nic.on_register(|_| Err(libc::EFAULT));
    let come_back = |span| {
        // SAFETY: nothing touches the pages.
        let refused = unsafe {
            let cached = cache.lend(span, Access::LOCAL, owner.clone());
            [Loan::new(span, &domains, Access::LOCAL, owner.clone()), cached]
        };
        refused.map(|refused| refused.unwrap_err().into_owner().is_some())
    };
    assert_eq!([pages.bytes(0..0), pages.0].map(come_back), [[true; 2]; 2]);
    first.on_deregister(|_| Err(libc::EBUSY));
    assert_eq!((come_back(pages.0), Arc::strong_count(&owner)), ([false; 2], 3));
}

#[test]
fn a_cached_loan_shows_only_its_own_bytes_and_rights() {
    let (nic, pages) = (Nic::new(), Pages::new(1));
    let cache = nic.cache(Retention::UntilInvalidated).build().unwrap();
    let (_whole, span) = (try_get(&cache, pages.0, Access::all()).unwrap(), pages.bytes(8..24));
    // SAFETY: nothing touches the pages.
    let loan = unsafe { cache.lend(span, Access::REMOTE_READ, ()) }.unwrap();
    let (key, view) = (loan.remote_key(&*nic).unwrap(), loan.view(..).unwrap());
    assert_eq!((key.base(), key.len()), (span.address().addr() as u64, 16));
    assert_eq!((key.access(), nic.made()), (Access::REMOTE_READ, 1));
    assert_eq!((loan.address(), loan.len(), View::span_of(&view)), (span.address(), 16, span));
    let descriptors = [loan.descriptor(&*nic), View::descriptor_of(&view, &*nic)];
    assert_eq!(descriptors.map(|each| each.unwrap().addr()), [1, 1]);
}

#[test]
fn overlapping_views_write_different_bytes_of_one_word_at_once() {
    let (nic, pages) = (Nic::new(), Pages::new(1));
    let whole = lend(&nic, pages.0, Access::LOCAL, ()).unwrap().view(..16).unwrap();
    thread::scope(|scope| {
        for (range, last) in [(0..3, 100), (3..5, 150), (5..16, 200)] {
            let mut view = whole.clone();
            scope.spawn(move || {
                (0..=last)
                    .for_each(|byte| view.copy_in(range.start, &[byte; 16][range.clone()]).unwrap())
            });
        }
    });
    let mut back = [0; 6];
    whole.copy_out(0, &mut back).unwrap();
    assert_eq!(back, [100, 100, 100, 150, 150, 200]);
}
