//! A job whose ranks are all in the test's process.

use std::cell::RefCell;
use std::fmt::Debug;
use std::time::Duration;

use pinlane::Rank;
use pinlane::buffer::{Buffer, Exposed, Local, Pool, Registered};
use pinlane::domain::{Libfabric, LibfabricOptions, ProviderBehaviour, RemoteKey};
use pinlane::progress::{Direction, Engine, Failure, Lane, Op, Ticket};
use pinlane::transport::embedded::{Faults, Network};
use pinlane::transport::{Endpoint, SendOp, Tag, Transport, TransportError};
use pinlane_test_support::LibfabricDouble;

/// Only a hang takes this long.
pub(crate) const PATIENCE: Duration = Duration::from_secs(120);
pub(crate) const TAG: Tag = Tag::new(7);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Fabric {
    Embedded,
    Provider(&'static str),
    /// A provider of the strict double, which stands in for hardware.
    Double(&'static str),
}

thread_local! {
    static DOUBLE: RefCell<Option<LibfabricDouble>> = const { RefCell::new(None) };
}

/// Fails if the test broke the double's rules, or left anything open without saying so by its name.
pub(crate) fn check_double(test: &str) {
    let leaks = DOUBLE.take().map(LibfabricDouble::into_leaks).unwrap_or_default();
    let on_purpose = test.contains("leaks") || test.contains("forgotten");
    assert!(leaks.is_empty() || on_purpose, "still open: {leaks:?}");
}

/// Makes a test of each function on each transport, or on those named first.
macro_rules! on_transports {
    ([$($fabric:ident),*] $tests:tt) => {$(on_transports!(@one $fabric $tests);)*};
    ({$($test:ident),* $(,)?}) => { on_transports!([embedded, tcp, shm, sockets, verbs, efa, cxi] {$($test),*}); };
    (@one $fabric:ident {$($test:ident),* $(,)?}) => {
        mod $fabric {$(
            #[test]
            fn $test() {
                super::$test($crate::job::$fabric());
                $crate::job::check_double(stringify!($test));
            }
        )*}
    };
}

pub(crate) fn embedded() -> Fabric {
    Fabric::Embedded
}

/// `tcp;ofi_rxm`, or the provider that the environment puts in its place.
pub(crate) fn tcp() -> Fabric {
    Fabric::Provider(pinlane_test_support::network_provider())
}

/// Whether a refused key ends the connection for good.
pub(crate) fn never_reconnects(fabric: Fabric) -> bool {
    let Fabric::Provider(name) = fabric else { return false };
    let behaviour =
        ProviderBehaviour::of(name, Libfabric::version(&LibfabricOptions::new()).unwrap());
    behaviour.faults().any(|fault| fault.name() == "no-reconnection")
}

pub(crate) fn shm() -> Fabric {
    Fabric::Provider("shm")
}

pub(crate) fn sockets() -> Fabric {
    Fabric::Provider("sockets")
}

pub(crate) fn verbs() -> Fabric {
    Fabric::Double("verbs")
}

pub(crate) fn efa() -> Fabric {
    Fabric::Double("efa")
}

pub(crate) fn cxi() -> Fabric {
    Fabric::Double("cxi")
}

pub(crate) struct Member {
    pub(crate) endpoint: Endpoint,
    pub(crate) engine: Engine,
    pub(crate) sends: Lane,
    pub(crate) receives: Lane,
}

pub(crate) fn threaded() -> Engine {
    Engine::spawn().unwrap()
}

pub(crate) fn inline() -> Engine {
    Engine::inline().unwrap()
}

impl Fabric {
    pub(crate) fn open<const N: usize>(self) -> [Transport; N] {
        let network = Network::new();
        std::array::from_fn(|_| match self {
            Self::Embedded => network.open().unwrap().into(),
            Self::Provider(name) => {
                Transport::libfabric(&LibfabricOptions::new().provider(name)).unwrap()
            }
            Self::Double(name) => DOUBLE.with_borrow_mut(|double| {
                let path = double.get_or_insert_with(LibfabricDouble::load).path();
                // SAFETY: the double keeps to libfabric's contract.
                let options = unsafe { LibfabricOptions::new().library(path) };
                Transport::libfabric(&options.provider(name)).unwrap()
            }),
        })
    }

    /// Ranks with a progress thread each.
    pub(crate) fn job<const N: usize>(self) -> [Member; N] {
        join(self.open(), [(); N].map(|()| threaded()))
    }
}

pub(crate) fn join<const N: usize>(
    transports: [Transport; N],
    engines: [Engine; N],
) -> [Member; N] {
    let addresses = transports.each_ref().map(Transport::address);
    let mut parts = transports.into_iter().zip(engines).zip(0..);
    std::array::from_fn(|_| {
        let ((transport, engine), rank) = parts.next().unwrap();
        Member::new(transport, engine, Rank::new(rank), &addresses)
    })
}

/// Two embedded ranks, and the handles that break them.
pub(crate) fn faulty_pair() -> ([Member; 2], [Faults; 2]) {
    let network = Network::new();
    let ports = [(); 2].map(|()| network.open().unwrap());
    let faults = ports.each_ref().map(|port| port.faults());
    (join(ports.map(Into::into), [threaded(), threaded()]), faults)
}

impl Member {
    pub(crate) fn new(
        transport: Transport,
        engine: Engine,
        rank: Rank,
        addresses: &[Vec<u8>],
    ) -> Self {
        let endpoint = Endpoint::with_addresses(&engine, transport, rank, addresses).unwrap();
        let sends = engine.independent_lane(Direction::Send);
        let receives = engine.independent_lane(Direction::Receive);
        Self { endpoint, engine, sends, receives }
    }

    pub(crate) fn rank(&self) -> Rank {
        self.endpoint.rank()
    }

    pub(crate) fn buffer(&self, bytes: impl Into<Vec<u8>>) -> Registered<Local> {
        Registered::new(bytes.into().into(), &[self.endpoint.domain().clone()]).unwrap()
    }

    pub(crate) fn expose(&self, bytes: Vec<u8>) -> (Registered<Exposed>, RemoteKey) {
        let domain = self.endpoint.domain();
        let memory =
            Registered::<Exposed>::new(bytes.into(), std::slice::from_ref(domain)).unwrap();
        let packed = domain.pack_key(&memory.remote_key(&**domain).unwrap());
        (memory, domain.unpack_key(&packed).unwrap())
    }

    pub(crate) fn pool_of_one(&self, entry_size: usize) -> Pool {
        let builder = Pool::builder(entry_size).max_entries(1);
        builder.domain(self.endpoint.domain().clone()).build().unwrap()
    }

    pub(crate) fn send(
        &self,
        to: &Self,
        tag: Tag,
        bytes: impl Into<Vec<u8>>,
    ) -> Ticket<SendOp<Registered>> {
        self.sends.submit(self.endpoint.send(to.rank(), tag, self.buffer(bytes))).unwrap()
    }

    /// Waits for a message of at most `room` bytes.
    pub(crate) fn receive(&self, from: &Self, tag: Tag, room: usize) -> Vec<u8> {
        let op = self.endpoint.recv(from.rank(), tag, self.buffer(vec![0xEE; room]));
        let op = done(self.receives.submit(op).unwrap());
        op.buffer()[..op.received()].to_vec()
    }

    /// Runs an op that must fail, without retaining anything.
    pub(crate) fn refusal(&self, op: impl Op + Debug) -> TransportError {
        let failure = failed(self.sends.submit(op).unwrap());
        assert!(failure.op.is_some(), "{failure}");
        cause(&failure)
    }
}

#[track_caller]
pub(crate) fn done<O>(mut ticket: Ticket<O>) -> O {
    ticket.wait(PATIENCE).unwrap().unwrap()
}

#[track_caller]
pub(crate) fn failed<O: Debug>(mut ticket: Ticket<O>) -> Failure<O> {
    ticket.wait(PATIENCE).unwrap().unwrap_err()
}

#[track_caller]
pub(crate) fn cause<O>(failure: &Failure<O>) -> TransportError {
    failure.error.downcast_ref::<TransportError>().unwrap_or_else(|| panic!("{failure}")).clone()
}

/// Bytes that differ from `seed` to `seed`, and repeat at no power of two.
pub(crate) fn pattern(len: usize, seed: u8) -> Vec<u8> {
    let period: Vec<u8> = (0..251).map(|byte: u8| byte.wrapping_add(seed)).collect();
    let mut bytes = period.repeat(len.div_ceil(251));
    bytes.truncate(len);
    bytes
}

pub(crate) fn contents(buffer: &impl Buffer) -> Vec<u8> {
    let mut bytes = vec![0; buffer.len()];
    buffer.copy_out(0, &mut bytes).unwrap();
    bytes
}
