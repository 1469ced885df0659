use std::num::NonZeroUsize;
use std::time::Duration;

use pinlane::buffer::{Buffer, Exposed, Pool, Registered};
use pinlane::domain::{Access, KeyError};
use pinlane::transport::TransportError;
use pinlane::transport::embedded::Network;

use crate::job::{Fabric, TAG, contents, done, join, pattern, threaded};

on_transports!({
    a_write_is_visible_when_it_is_done_and_touches_only_its_range,
    a_pool_entrys_key_reaches_that_entry,
    a_rank_can_read_and_write_itself,
    a_read_from_a_rank_that_has_been_idle_for_two_seconds_completes,
    bad_keys_are_refused_before_anything_is_posted,
});

fn a_write_is_visible_when_it_is_done_and_touches_only_its_range(fabric: Fabric) {
    let [a, b] = fabric.job();
    for len in [0, 1, 100, 5000, 300_001] {
        let (target, key) = b.expose(vec![0; len + 6]);
        let middle = key.slice(3, len as u64).unwrap();
        drop(done(
            a.sends.submit(a.endpoint.write(b.rank(), &middle, a.buffer(pattern(len, 1)))).unwrap(),
        ));
        let expected = [&[0; 3][..], &pattern(len, 1), &[0; 3]].concat();
        assert!(contents(&target) == expected, "writing {len} bytes");

        let read = a.endpoint.read(b.rank(), &key, a.buffer(vec![9; len + 6]));
        assert!(
            done(a.receives.submit(read).unwrap()).buffer()[..] == expected,
            "reading {len} bytes"
        );
    }
}

fn a_pool_entrys_key_reaches_that_entry(fabric: Fabric) {
    let [a, b] = fabric.job();
    let domain = b.endpoint.domain();
    let pool = Pool::builder(8).exposed().initial(4).domain(domain.clone()).build().unwrap();
    let entries = [0, 1, 2, 3].map(|_| pool.take().unwrap());
    let writes = [0, 1, 2, 3].map(|number: u8| {
        let key = entries[usize::from(number)].remote_key(&**domain).unwrap();
        a.sends.submit(a.endpoint.write(b.rank(), &key, a.buffer([number; 8])).pipelined()).unwrap()
    });
    drop(writes.map(done));
    assert_eq!(entries.each_ref().map(contents), [[0; 8], [1; 8], [2; 8], [3; 8]]);
}

fn a_rank_can_read_and_write_itself(fabric: Fabric) {
    let [only] = fabric.job();
    let (_target, key) = only.expose(vec![0; 4]);
    let written = only.sends.submit(only.endpoint.write(only.rank(), &key, only.buffer("self")));
    let read = only.sends.submit(only.endpoint.read(only.rank(), &key, only.buffer([0; 4])));
    done(written.unwrap());
    assert_eq!(&done(read.unwrap()).buffer()[..], b"self");
}

fn a_read_from_a_rank_that_has_been_idle_for_two_seconds_completes(fabric: Fabric) {
    let [a, b] = fabric.job();
    let (_target, key) = b.expose(b"idle".into());
    // Before the first read the two have never met; before the second they are connected.
    for _ in 0..2 {
        std::thread::sleep(Duration::from_secs(2));
        let read = a.receives.submit(a.endpoint.read(b.rank(), &key, a.buffer([0; 4])));
        assert_eq!(&done(read.unwrap()).buffer()[..], b"idle");
    }
}

fn bad_keys_are_refused_before_anything_is_posted(fabric: Fabric) {
    let [a, b] = fabric.job();
    let (end, domain) = (&a.endpoint, b.endpoint.domain());
    let (target, key) = b.expose(vec![1; 4]);
    let too_long = TransportError::Key(KeyError::OutOfRange { offset: 0, len: 5, size: 4 });
    assert_eq!(a.refusal(end.write(b.rank(), &key, a.buffer([0; 5]))), too_long);
    assert_eq!(a.refusal(end.read(b.rank(), &key, a.buffer([0; 5]))), too_long);
    assert_eq!(
        a.refusal(end.write(a.rank(), &key, a.buffer([0; 4]))),
        TransportError::WrongKey(a.rank())
    );

    let domains = std::slice::from_ref(domain);
    let read_only =
        Registered::<Exposed>::with_access(vec![1].into(), domains, Access::REMOTE_READ).unwrap();
    let write = end.write(b.rank(), &read_only.remote_key(&**domain).unwrap(), a.buffer([0]));
    assert_eq!(a.refusal(write), TransportError::AccessDenied(Access::REMOTE_WRITE));
    assert_eq!((contents(&target), contents(&read_only)), (vec![1; 4], vec![1]));
}

#[test]
fn the_embedded_target_refuses_a_key_whose_memory_has_gone() {
    let [a, b] = Fabric::Embedded.job();
    let (target, key) = b.expose(vec![0; 4]);
    drop(target);
    let _successor = b.expose(vec![0; 4]);
    assert_eq!(
        a.refusal(a.endpoint.write(b.rank(), &key, a.buffer([0; 4]))),
        TransportError::RemoteAccess
    );
    assert_eq!(
        a.refusal(a.endpoint.read(b.rank(), &key, a.buffer([0; 4]))),
        TransportError::RemoteAccess
    );
}

#[test]
fn beyond_the_message_limit_a_send_is_refused_and_rma_goes_in_pieces() {
    let (network, max) = (Network::new(), NonZeroUsize::new(1000).unwrap());
    let ports = [(); 2].map(|()| network.open().unwrap().with_max_message_len(max).into());
    let [a, b] = join(ports, [threaded(), threaded()]);
    assert_eq!(a.endpoint.max_message_len(), 1000);
    let refusal = a.refusal(a.endpoint.send(b.rank(), TAG, a.buffer([0; 1001])));
    assert_eq!(refusal, TransportError::MessageTooLong { len: 1001, limit: 1000 });

    let (target, key) = b.expose(vec![0; 3500]);
    drop(done(
        a.sends.submit(a.endpoint.write(b.rank(), &key, a.buffer(pattern(3500, 2)))).unwrap(),
    ));
    let read = a.endpoint.read(b.rank(), &key, a.buffer([0; 3001]).slice(1..).unwrap());
    assert_eq!(done(a.sends.submit(read).unwrap()).buffer()[..], pattern(3000, 2));
    assert_eq!(contents(&target), pattern(3500, 2));
}
