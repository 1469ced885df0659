//! On a NIC a stale registration moves the old page's bytes. `scripts/verbs stale` runs this on soft
//! RoCE, with libfabric's own cache turned off.

use pinlane::Rank;
use pinlane::buffer::{Buffer, Exposed, Registered, RegistrationCache, Retention};
use pinlane::domain::LibfabricOptions;
use pinlane::progress::{Direction, Engine};
use pinlane::transport::{Endpoint, Transport};
use pinlane_test_support::network_provider;

use crate::support::{Change, PATIENCE, Pages, get};

#[test]
#[ignore = "it needs a NIC that pins pages"]
fn a_stale_entry_moves_the_wrong_bytes_and_no_retention_leaves_one() {
    let options = LibfabricOptions::new().provider(network_provider());
    let transports = [(); 2].map(|()| Transport::libfabric(&options).unwrap());
    let addresses = transports.each_ref().map(Transport::address);
    let (engine, mut ranks) = (Engine::inline().unwrap(), (0..).map(Rank::new));
    let [ours, theirs] = transports.map(|transport| {
        Endpoint::with_addresses(&engine, transport, ranks.next().unwrap(), &addresses).unwrap()
    });
    let (lane, pages) = (engine.lane(Direction::Send), Pages::new(16));
    let target =
        Registered::<Exposed>::new(vec![0; pages.0.len()].into(), &[theirs.domain().clone()])
            .unwrap();
    let key = target.remote_key(&**theirs.domain()).unwrap();

    // Fills the pages with `byte`, writes them to the peer, and gives the byte that arrived.
    let write = |cache: &RegistrationCache, byte| {
        // SAFETY: the pages are ours, and no op is using them.
        unsafe { pages.0.address().write_bytes(byte, pages.0.len()) };
        let op = ours.write(theirs.rank(), &key, get(cache, pages.0));
        lane.submit(op).unwrap().wait(PATIENCE).unwrap().unwrap();
        let mut arrived = vec![0; target.len()];
        target.copy_out(0, &mut arrived).unwrap();
        assert!(arrived.iter().all(|&each| each == arrived[0]));
        arrived[0]
    };
    let (old, new) = (1, 2);
    let cases = [
        // The application breaks its promise to invalidate, which shows what the others prevent.
        (Retention::UntilInvalidated, false, old),
        (Retention::UntilInvalidated, true, new),
        (Retention::WhileInUse, false, new),
        (Retention::Watched, false, new),
    ];
    for (retention, invalidates, expected) in cases {
        for change in Change::ALL {
            let cache = RegistrationCache::builder().domain(ours.domain().clone());
            let cache = cache.retention(retention).build().unwrap();
            assert_eq!([write(&cache, 3), write(&cache, old)], [3, old]);
            assert_eq!(cache.stats().hits, u64::from(retention != Retention::WhileInUse));
            if invalidates {
                cache.invalidate(pages.0).unwrap();
            }
            change.apply(pages.0);
            assert_eq!(write(&cache, new), expected, "{retention:?} after {change:?}");
        }
    }
}
