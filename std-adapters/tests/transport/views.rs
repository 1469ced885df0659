//! Pieces, frozen views and lent memory in ops.

use std::slice;
use std::sync::Arc;
use std::time::Duration;

use pinlane::buffer::{Buffer, Frozen, Loan, Local, Piece, Registered, RegistrationCache};
use pinlane::domain::Access;
use pinlane::memory::{MemoryKind, Span};
use pinlane::progress::Options;
use pinlane::transport::{Endpoint, SendOp, Tag, TransportError};

use crate::job::{Fabric, Member, PATIENCE, TAG, contents, done, failed, pattern};

on_transports!({
    pieces_of_one_buffer_receive_at_once_and_join_again,
    overlapping_frozen_views_go_to_two_peers_at_once,
    views_of_a_lent_tensor_take_part_in_every_op,
    a_view_has_only_the_rights_that_were_asked_for,
    a_loan_is_not_idle_until_the_op_of_a_silent_peer_has_ended,
    memory_can_be_registered_with_an_endpoint_that_opens_later,
});

const LEN: usize = 100_000;

fn span(bytes: &mut [u8]) -> Span {
    Span::new(bytes.as_mut_ptr(), bytes.len(), MemoryKind::Host)
}

fn cache(member: &Member) -> RegistrationCache {
    RegistrationCache::builder().domain(member.endpoint.domain().clone()).build().unwrap()
}

/// As released code has it: nothing here may come to need another bound.
fn send_any<B: Buffer>(endpoint: &Endpoint, to: &Member, tag: Tag, buffer: B) -> SendOp<B> {
    assert!(buffer.len() <= buffer.region().len());
    endpoint.send(to.rank(), tag, buffer)
}

fn pieces_of_one_buffer_receive_at_once_and_join_again(fabric: Fabric) {
    let [a, b] = fabric.job();
    let (mut source, mut target) =
        (Piece::new(a.buffer(pattern(LEN, 1))), Piece::new(b.buffer(vec![0; LEN])));
    let receives = [3, 40_000, LEN - 40_003].map(|len| {
        let tag = Tag::new(source.len() as u32);
        let receive =
            b.receives.submit(b.endpoint.recv(a.rank(), tag, target.split_to(len).unwrap()));
        let send = a.sends.submit(send_any(&a.endpoint, &b, tag, source.split_to(len).unwrap()));
        (receive.unwrap(), send.unwrap())
    });
    for (receive, send) in receives.into_iter().rev() {
        target.join(done(receive).into_buffer()).unwrap();
        done(send);
    }
    assert_eq!(target.into_inner().unwrap()[..], pattern(LEN, 1));
}

fn overlapping_frozen_views_go_to_two_peers_at_once(fabric: Fabric) {
    let ([a, b, c], bytes) = (fabric.job(), pattern(LEN, 2));
    let whole = Frozen::new(a.buffer(bytes.clone()));
    let (exposed, key) = c.expose(vec![0; 70_000]);
    let send =
        a.sends.submit(a.endpoint.send(b.rank(), TAG, whole.view(..70_000).unwrap())).unwrap();
    let write =
        a.sends.submit(a.endpoint.write(c.rank(), &key, whole.view(30_000..).unwrap())).unwrap();
    assert_eq!(whole[..], bytes);
    let whole = whole.into_inner().unwrap_err();

    assert_eq!(b.receive(&a, TAG, LEN), bytes[..70_000]);
    drop((done(send), done(write)));
    assert_eq!(contents(&exposed), bytes[30_000..]);
    whole.into_inner().unwrap().fill(0);
}

fn views_of_a_lent_tensor_take_part_in_every_op(fabric: Fabric) {
    let [a, b] = fabric.job();
    let (mut tensor, theirs) = (pattern(LEN + 1, 3), pattern(20_000, 4));
    let (mut expected, cache) = (tensor.clone(), cache(&a));
    // SAFETY: the tensor is left alone until the loan has gone, and the peer's write has ended.
    let mut loan = unsafe { cache.lend(span(&mut tensor[1..]), Access::all(), ()) }.unwrap();
    let view = |start: usize| loan.view(start - 1..start + 19_999).unwrap();
    let ((exposed, key), (_source, source_key)) =
        (b.expose(vec![0; 20_000]), b.expose(theirs.clone()));
    let our_key = view(80_001).remote_key(&**a.endpoint.domain()).unwrap();

    let send = a.sends.submit(a.endpoint.send(b.rank(), TAG, view(1))).unwrap();
    let write = a.sends.submit(a.endpoint.write(b.rank(), &key, view(7))).unwrap();
    let receive = a.receives.submit(a.endpoint.recv(b.rank(), TAG, view(30_003))).unwrap();
    let read = a.sends.submit(a.endpoint.read(b.rank(), &source_key, view(50_003))).unwrap();
    assert!(!loan.is_idle());
    assert_eq!(b.receive(&a, TAG, 20_000), expected[1..20_001]);
    done(b.send(&a, TAG, theirs.clone()));
    done(b.sends.submit(b.endpoint.write(a.rank(), &our_key, b.buffer(theirs.clone()))).unwrap());
    drop((done(send), done(write), done(receive), done(read)));
    assert_eq!(contents(&exposed), expected[7..20_007]);

    loan.wait_idle(PATIENCE).unwrap();
    drop(loan);
    for start in [30_003, 50_003, 80_001] {
        expected[start..][..20_000].copy_from_slice(&theirs);
    }
    assert!(tensor == expected);
}

fn a_view_has_only_the_rights_that_were_asked_for(fabric: Fabric) {
    let ([a, b], mut tensor) = (fabric.job(), vec![0; 64]);
    let (cache, whole) = (cache(&a), span(&mut tensor));
    // SAFETY: the tensor is left alone, and outlives the views.
    let [_all, read_only] = [Access::all(), Access::LOCAL_READ | Access::REMOTE_READ]
        .map(|access| unsafe { cache.get(whole, access) }.unwrap());
    assert_eq!(cache.stats().hits, 1);

    let key = read_only.remote_key(&**a.endpoint.domain()).unwrap();
    let refusal = b.refusal(b.endpoint.write(a.rank(), &key, b.buffer([1])));
    assert_eq!(refusal, TransportError::AccessDenied(Access::REMOTE_WRITE));
    let refusal = a.refusal(a.endpoint.recv(b.rank(), TAG, read_only));
    assert_eq!(refusal, TransportError::AccessDenied(Access::LOCAL_WRITE));
}

fn a_loan_is_not_idle_until_the_op_of_a_silent_peer_has_ended(fabric: Fabric) {
    let ([a, b], mut tensor) = (fabric.job(), vec![0; 64]);
    let (whole, domains) = (span(&mut tensor), slice::from_ref(a.endpoint.domain()));
    let owner = Arc::new(tensor);
    // SAFETY: the loan keeps the tensor, which nothing else touches.
    let mut loan = unsafe { Loan::new(whole, domains, Access::LOCAL, owner.clone()) }.unwrap();
    let receive = || a.endpoint.recv(b.rank(), TAG, loan.view(..).unwrap());
    let options = Options::new().timeout(Duration::from_millis(20));
    let (timed, patient) =
        (a.receives.submit_with(receive(), options), a.receives.submit(receive()));
    drop(failed(timed.unwrap()));
    assert!(loan.wait_idle(Duration::from_millis(10)).is_err());

    let patient = patient.unwrap();
    patient.cancel();
    drop(failed(patient));
    loan.wait_idle(PATIENCE).unwrap();
    drop(loan);
    assert_eq!(Arc::strong_count(&owner), 1);
}

fn memory_can_be_registered_with_an_endpoint_that_opens_later(fabric: Fabric) {
    let frozen = Frozen::new(Registered::<Local>::new(pattern(LEN, 5).into(), &[]).unwrap());
    let [a, b] = fabric.job();
    assert_eq!(
        a.refusal(a.endpoint.send(b.rank(), TAG, frozen.clone())),
        TransportError::NotRegistered
    );

    frozen.region().add_domain(a.endpoint.domain()).unwrap();
    let send = a.sends.submit(a.endpoint.send(b.rank(), TAG, frozen)).unwrap();
    assert_eq!(b.receive(&a, TAG, LEN), pattern(LEN, 5));
    done(send);
}
