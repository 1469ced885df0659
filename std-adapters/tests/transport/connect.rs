use pinlane::Rank;
use pinlane::progress::Direction;
use pinlane::transport::{Endpoint, TransportError};

use crate::job::{Fabric, TAG, cause, failed, inline, shm, tcp};

fn connect(
    rank: u32,
    ranks: u32,
    all_gather: impl FnOnce(&[u8]) -> Result<Vec<Vec<u8>>, &'static str>,
) -> String {
    let [transport] = Fabric::Embedded.open();
    Endpoint::connect(&inline(), transport, Rank::new(rank), ranks, all_gather)
        .unwrap_err()
        .to_string()
}

#[test]
fn a_bad_bootstrap_is_an_error_that_names_the_cause() {
    let [other] = Fabric::Embedded.open().map(|transport| transport.address());
    let unused = |_: &[u8]| unreachable!("the rank is checked first");
    assert_eq!(connect(0, 0, unused), "there is no rank 0 in a job of 0");
    assert!(connect(0, 2, |_| Err("the launcher died")).ends_with("the launcher died"));
    assert!(connect(0, 2, |own| Ok(vec![own.into()])).ends_with("got 1 addresses for 2 ranks"));
    assert!(
        connect(0, 2, |own| Ok(vec![other.clone(), own.into()])).ends_with("not that of rank 0")
    );
    for len in 1..other.len() {
        let error = connect(0, 2, |own| Ok(vec![own.into(), other[..len].into()]));
        assert!(error.contains("the address of rank 1 is"), "{len} bytes: {error}");
    }
}

#[test]
fn a_stopped_engine_takes_no_endpoint() {
    let (engine, [transport]) = (inline(), Fabric::Embedded.open());
    engine.abort();
    let addresses = [transport.address()];
    let refusal = Endpoint::with_addresses(&engine, transport, Rank::new(0), &addresses);
    assert_eq!(refusal.unwrap_err(), TransportError::EngineStopped);
}

#[test]
fn ranks_on_other_networks_are_unreachable() {
    for fabric in [Fabric::Embedded, tcp()] {
        let ([own], [stranger], [neighbour]) =
            (fabric.open(), Fabric::Embedded.open(), shm().open());
        let addresses = [own.address(), stranger.address(), neighbour.address(), Vec::new()];
        let engine = inline();
        let endpoint = Endpoint::with_addresses(&engine, own, Rank::new(0), &addresses).unwrap();
        assert_eq!(
            [0, 1, 2, 3, 4].map(|rank| endpoint.reaches(Rank::new(rank))),
            [true, false, false, false, false]
        );

        let buffer = pinlane::buffer::Pool::builder(1).domain(endpoint.domain().clone()).build();
        let send = endpoint.send(Rank::new(2), TAG, buffer.unwrap().take().unwrap());
        let failure = failed(engine.lane(Direction::Send).submit(send).unwrap());
        assert_eq!(cause(&failure), TransportError::Unreachable(Rank::new(2)));
    }
}
