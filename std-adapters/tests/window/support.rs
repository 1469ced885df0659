//! Jobs whose ranks are threads, on the embedded transport or on libfabric over loopback.

use std::fmt::Debug;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use pinlane::Rank;
use pinlane::buffer::Registered;
use pinlane::domain::LibfabricOptions;
use pinlane::memory::Memory;
use pinlane::progress::{Activity, Engine, Op, Source, Ticket, Wakeups};
use pinlane::transport::embedded::{Faults, Network};
use pinlane::transport::{Endpoint, Transport};
use pinlane::window::{Window, WindowBuilder, WindowError};
use pinlane_test_support::network_provider;

/// For what should happen. Only a hang comes near it.
pub(crate) const PATIENCE: Duration = Duration::from_secs(60);
/// For what should time out.
pub(crate) const BRIEFLY: Duration = Duration::from_millis(300);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fabric {
    Embedded,
    /// Embedded, with no progress threads.
    Inline,
    /// `tcp;ofi_rxm`, or the provider that the environment puts in its place.
    Network,
    Libfabric(&'static str),
}

pub(crate) const TCP: Fabric = Fabric::Network;
pub(crate) const BOTH: [Fabric; 2] = [Fabric::Embedded, TCP];
pub(crate) const ALL: [Fabric; 5] =
    [Fabric::Embedded, Fabric::Inline, TCP, Fabric::Libfabric("sockets"), Fabric::Libfabric("shm")];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Flavour {
    Allocated,
    Created,
    Dynamic,
}

pub(crate) const FLAVOURS: [Flavour; 3] = [Flavour::Allocated, Flavour::Created, Flavour::Dynamic];

/// One rank of a job.
pub(crate) struct Member {
    pub(crate) endpoint: Endpoint,
    pub(crate) engine: Engine,
    faults: Option<Faults>,
}

impl Member {
    pub(crate) fn new(engine: Engine, endpoint: Endpoint) -> Self {
        Self { endpoint, engine, faults: None }
    }

    pub(crate) fn me(&self) -> u32 {
        self.endpoint.rank().get()
    }

    pub(crate) fn faults(&self) -> &Faults {
        self.faults.as_ref().expect("only the embedded transport injects faults")
    }

    /// Ends the rank as if its process had died.
    pub(crate) fn die(&self) {
        /// The engine drops it after it has closed its endpoints.
        struct Witness(#[expect(dead_code)] Arc<()>);
        impl Source for Witness {
            fn poll(&mut self, _: &mut Wakeups<'_>) -> Activity {
                Activity::Idle
            }
        }
        if let Some(faults) = &self.faults {
            return faults.kill();
        }
        let alive = Arc::new(());
        self.engine.attach(Witness(Arc::clone(&alive))).unwrap();
        self.engine.abort();
        eventually(|| Arc::strong_count(&alive) == 1);
    }

    pub(crate) fn builder(&self) -> WindowBuilder {
        Window::builder(&self.endpoint).timeout(PATIENCE)
    }

    pub(crate) fn buffer(&self, bytes: &[u8]) -> Registered {
        Registered::new(bytes.to_vec().into(), &[self.endpoint.domain().clone()]).unwrap()
    }

    pub(crate) fn put(
        &self,
        window: &Window,
        target: u32,
        displacement: u64,
        bytes: &[u8],
    ) -> Result<(), WindowError> {
        finish(window.put(Rank::new(target), displacement, self.buffer(bytes))?).map(drop)
    }

    pub(crate) fn get(
        &self,
        window: &Window,
        target: u32,
        displacement: u64,
        len: usize,
    ) -> Result<Vec<u8>, WindowError> {
        let ticket = window.get(Rank::new(target), displacement, self.buffer(&vec![0xee; len]))?;
        Ok(finish(ticket)?.into_buffer().to_vec())
    }
}

pub(crate) fn job(fabric: Fabric, ranks: u32) -> Vec<Member> {
    let network = Network::new();
    let libfabric = |provider| {
        let options = LibfabricOptions::new().provider(provider);
        (Transport::libfabric(&options).expect("libfabric is installed"), None)
    };
    let open = |_| match fabric {
        Fabric::Network => libfabric(network_provider()),
        Fabric::Libfabric(provider) => libfabric(provider),
        Fabric::Embedded | Fabric::Inline => {
            let port = network.open().unwrap();
            let faults = port.faults();
            (port.into(), Some(faults))
        }
    };
    let transports: Vec<(Transport, _)> = (0..ranks).map(open).collect();
    let addresses: Vec<_> = transports.iter().map(|(transport, _)| transport.address()).collect();
    let connect = |((transport, faults), rank)| {
        let engine = if fabric == Fabric::Inline { Engine::inline() } else { Engine::spawn() };
        let engine = engine.unwrap();
        let endpoint = Endpoint::with_addresses(&engine, transport, Rank::new(rank), &addresses);
        Member { endpoint: endpoint.unwrap(), engine, faults }
    };
    transports.into_iter().zip(0..).map(connect).collect()
}

/// Runs `body` for each item at once. An inline engine is driven until every one has finished.
pub(crate) fn together<T: Send, R: Send>(
    job: &[Member],
    items: impl IntoIterator<Item = T>,
    body: impl Fn(&Member, T) -> R + Sync,
) -> Vec<R> {
    struct Leaving<'a>(&'a AtomicUsize);
    impl Drop for Leaving<'_> {
        fn drop(&mut self) {
            self.0.fetch_sub(1, Ordering::Relaxed);
        }
    }
    let work: Vec<_> = job.iter().zip(items).collect();
    let running = AtomicUsize::new(work.len());
    let run = |member: &Member, item| {
        let leaving = Leaving(&running);
        let result = body(member, item);
        drop(leaving);
        while member.engine.is_inline() && running.load(Ordering::Relaxed) > 0 {
            member.engine.poll();
            thread::yield_now();
        }
        result
    };
    thread::scope(|scope| {
        let spawn = |(member, item)| scope.spawn(move || run(member, item));
        let threads: Vec<_> = work.into_iter().map(spawn).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

pub(crate) fn on_each<R: Send>(job: &[Member], body: impl Fn(&Member) -> R + Sync) -> Vec<R> {
    together(job, 0..job.len(), |member, _| body(member))
}

/// A window in which this rank has `size` bytes, from displacement 0.
pub(crate) fn make(builder: WindowBuilder, flavour: Flavour, size: usize) -> Window {
    match flavour {
        Flavour::Allocated => builder.allocate(size).unwrap(),
        Flavour::Created => builder.create(Memory::host(size).unwrap()).unwrap(),
        Flavour::Dynamic => {
            let window = builder.dynamic().unwrap();
            window.attach(0, Memory::host(size).unwrap()).unwrap();
            window.fence().unwrap();
            window
        }
    }
}

/// Every rank's handle on one window of 64 bytes a rank.
pub(crate) fn windows(job: &[Member], flavour: Flavour, ranks_per_node: u32) -> Vec<Window> {
    on_each(job, |member| make(member.builder().ranks_per_node(ranks_per_node), flavour, 64))
}

pub(crate) fn close(job: &[Member], windows: Vec<Window>) {
    together(job, windows, |_, window| drop(window.close().unwrap()));
}

pub(crate) fn own(window: &Window, offset: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0xee; len];
    window.copy_out(offset, &mut bytes).unwrap();
    bytes
}

/// The op, or the window's account of why it failed.
pub(crate) fn finish<O: Op>(mut ticket: Ticket<O>) -> Result<O, WindowError> {
    ticket.wait(PATIENCE).expect("every op resolves").map_err(|failure| {
        let cause = failure.error.downcast_ref::<WindowError>().cloned();
        cause.unwrap_or(WindowError::Engine(failure.error))
    })
}

pub(crate) fn eventually(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "the condition never held");
        thread::sleep(Duration::from_millis(1));
    }
}

/// Checks that `result` is an error whose message has each of `words` in it.
#[track_caller]
pub(crate) fn assert_says<T: Debug, E: ToString>(result: Result<T, E>, words: &[&str]) {
    let message = result.expect_err("this should fail").to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{message:?} lacks one of {words:?}");
}
