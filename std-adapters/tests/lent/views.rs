//! Pieces and frozen views of owned buffers, and further domains.

use std::cell::Cell;
use std::ops::{Deref, Range};
use std::sync::Arc;
use std::thread;

use pinlane::buffer::*;
use pinlane::domain::{Domain, KeyError};

use crate::support::{Nic, assert_mentions};

fn counting(len: u8) -> Registered {
    Registered::new((0..len).collect::<Vec<_>>().into(), &[]).unwrap()
}

#[test]
fn pieces_are_disjoint_and_join_in_either_order() {
    let mut middle = Piece::new(counting(10).slice(1..).unwrap());
    let (head, mut tail) = (middle.split_to(2).unwrap(), middle.split_off(3).unwrap());
    assert_eq!([&head[..], &middle[..], &tail[..]], [&[1, 2][..], &[3, 4, 5], &[6, 7, 8, 9]]);
    thread::scope(|scope| {
        scope.spawn(|| middle.fill(0));
        tail.copy_in(3, &[99]).unwrap();
    });
    assert!(tail.copy_in(4, &[0]).is_err());

    middle.join(head).unwrap();
    middle.join(tail).unwrap();
    assert_eq!(middle.into_inner().unwrap().into_inner()[..], [0, 1, 2, 0, 0, 0, 6, 7, 8, 99]);
}

#[test]
fn a_bad_split_or_join_says_why_and_loses_nothing() {
    let mut first = Piece::new(counting(9));
    for error in [first.split_off(10).unwrap_err(), first.split_to(usize::MAX).unwrap_err()] {
        assert_mentions(error, &["not within", "9 bytes"]);
    }
    let (third, second) = (first.split_off(6).unwrap(), first.split_off(3).unwrap());
    let apart = first.join(third).unwrap_err();
    assert_mentions(&apart, &["not next to each other"]);
    let stranger = Piece::new(counting(9)).split_off(3).unwrap();
    assert_mentions(first.join(stranger).unwrap_err(), &["different buffers"]);

    let mut first = first.into_inner().unwrap_err();
    first.join(second).unwrap();
    first.join(apart.into_piece()).unwrap();
    assert_eq!(first[..], counting(9)[..]);
}

#[test]
fn an_entry_goes_back_to_its_pool_with_its_last_piece_or_view() {
    let pool = Pool::builder(64).max_entries(1).build().unwrap();
    let mut head = Piece::new(pool.take().unwrap());
    let tail = Frozen::new(head.split_off(8).unwrap());
    let view = tail.view(1..=2).unwrap();
    assert_eq!((view.len(), view.address()), (2, head.address().wrapping_add(9).cast_const()));
    drop((head, tail));
    assert!(pool.take().is_err());
    drop(view);
    pool.take().unwrap();
}

#[test]
fn a_frozen_view_stays_inside_the_one_that_it_came_from() {
    let view = Frozen::new(counting(10)).view(2..8).unwrap();
    assert_eq!(view.view(1..).unwrap().view(..2).unwrap()[..], [3, 4]);
    assert!(view.view(6..).unwrap().is_empty());
    for range in [0..7, Range { start: 4, end: 3 }, usize::MAX..usize::MAX] {
        assert_mentions(view.view(range).unwrap_err(), &["not within", "6 bytes"]);
    }
    assert!(view.view(..=usize::MAX).is_err() && view.copy_out(5, &mut [0; 2]).is_err());
}

#[test]
fn the_key_of_a_piece_covers_that_piece_alone() {
    let nic = Nic::new();
    let exposed = Registered::<Exposed>::new(vec![0; 100].into(), &nic.alone()).unwrap();
    let piece = Piece::new(exposed).split_off(60).unwrap();
    let key = piece.remote_key(&*nic).unwrap();
    assert_eq!((key.base(), key.len()), (piece.address().addr() as u64, 40));

    let private = Registered::<Local>::new(vec![0; 100].into(), &nic.alone()).unwrap();
    assert_eq!(Piece::new(private).remote_key(&*nic), Err(KeyError::NoKey));
}

/// A user's buffer that is not `Sync`, and derefs to something other than its bytes.
struct Labelled(Registered<Exposed>, Cell<()>);

// SAFETY: the inner buffer upholds it all.
unsafe impl Buffer for Labelled {
    fn region(&self) -> &Region {
        self.1.set(());
        self.0.region()
    }

    fn range(&self) -> Range<usize> {
        self.0.range()
    }
}

impl Deref for Labelled {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        b"label"
    }
}

#[test]
#[should_panic = "give no slices"]
fn a_users_buffer_cannot_trick_a_view_into_a_slice_of_exposed_memory() {
    let view =
        Frozen::new(Labelled(Registered::new(vec![7; 4].into(), &[]).unwrap(), Cell::new(())));
    thread::scope(|scope| drop(scope.spawn(|| view.copy_out(0, &mut [0; 4]).unwrap())));
    let _ = view[0];
}

#[test]
fn a_further_domain_is_asked_once_and_let_go_of_with_the_rest() {
    let nics = [Nic::new(), Nic::new(), Nic::new()];
    let domains = nics.each_ref().map(|nic| nic.clone() as Arc<dyn Domain>);
    let buffer = Registered::<Exposed>::new(vec![0; 100].into(), &domains[..1]).unwrap();
    nics[1].on_register(|_| Err(libc::EFAULT));
    assert_mentions(buffer.region().add_domain(&domains[1]).unwrap_err(), &["a refusal"]);
    assert_eq!(buffer.remote_key(&*domains[1]), Err(KeyError::NoKey));

    nics[1].on_register(|_| Ok(()));
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                domains.iter().for_each(|each| buffer.region().add_domain(each).unwrap())
            });
        }
    });
    assert!(
        domains.iter().all(|each| buffer.remote_key(&**each).is_ok_and(|key| key.len() == 100))
    );
    buffer.into_memory().unwrap();
    assert!(nics.iter().all(|nic| nic.made() == 1 && nic.live().is_empty()));
}

#[test]
fn a_frozen_views_key_only_reads_its_own_bytes() {
    use pinlane::buffer::Exposed;
    use pinlane::domain::Access;

    let nic = Nic::new();
    let buffer = Registered::<Exposed>::new(vec![0; 64].into(), &nic.alone()).unwrap();
    let view = Frozen::new(buffer).view(8..24).unwrap();
    let key = view.remote_key(&*nic).unwrap();
    assert_eq!((key.base(), key.len()), (view.address().addr() as u64, 16));
    assert_eq!((key.access(), view.descriptor(&*nic).unwrap().addr()), (Access::REMOTE_READ, 1));
}
