//! Making a view allocates nothing.

use pinlane::buffer::{Frozen, Local, Piece, Registered, Retention};
use pinlane::domain::Access;
use pinlane_test_support::Counting;

use crate::support::{Nic, Pages, get};

#[test]
fn splitting_joining_viewing_and_hitting_allocate_nothing() {
    let buffer = || Registered::<Local>::new(vec![0; 64].into(), &[]).unwrap();
    let (mut piece, frozen) = (Piece::new(buffer()), Frozen::new(buffer()));
    let (nic, pages) = (Nic::new(), Pages::new(1));
    let cache = nic.cache(Retention::UntilInvalidated).build().unwrap();
    // SAFETY: nothing touches the pages.
    let mut loan = unsafe { cache.lend(pages.0, Access::all(), ()) }.unwrap();

    let before = Counting::on_this_thread();
    for at in 1..64 {
        let tail = piece.split_off(at).unwrap();
        piece.join(tail).unwrap();
        frozen.view(at..).unwrap();
        loan.view(at..).unwrap().remote_key(&*nic).unwrap();
        get(&cache, pages.bytes(at..100)).view(1..).unwrap();
        assert!(loan.is_idle());
    }
    assert_eq!((Counting::on_this_thread(), nic.made()), (before, 1));
}
