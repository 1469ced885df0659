//! Moves a KV cache that a framework owns, and goes on using, to two peers over libfabric.
//!
//! A prefill rank lends its tensor, and sends each layer while it computes the next. Two decode
//! ranks want tokens that overlap, and receive them straight into tensors of their own. The ranks
//! are threads here, on loopback.
//!
//!     cargo run --example kv_mover

use std::error::Error;
use std::ops::Range;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use pinlane::Rank;
use pinlane::buffer::{Loan, RegistrationCache, Retention};
use pinlane::domain::{Access, LibfabricOptions};
use pinlane::memory::Span;
use pinlane::progress::{Direction, Engine};
use pinlane::transport::{Endpoint, Tag, Transport};

type Result<T = ()> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const LAYERS: usize = 8;
const TOKENS: usize = 96;
const TOKEN_BYTES: usize = 1000;
const REQUESTS: u8 = 3;
const PATIENCE: Duration = Duration::from_secs(60);

const PREFILL: Rank = Rank::new(0);
/// Each decode rank, and the tokens that it wants.
const DECODERS: [(Rank, Range<usize>); 2] = [(Rank::new(1), 0..64), (Rank::new(2), 32..96)];

/// Stands in for a framework's tensor: shared, on the heap, and reached by pointer.
struct Tensor(Span);

impl Tensor {
    fn new() -> Arc<Self> {
        let bytes = Box::into_raw(vec![0u8; LAYERS * TOKENS * TOKEN_BYTES].into_boxed_slice());
        Arc::new(Self(Span::host(bytes.cast(), bytes.len())))
    }

    fn bytes_of(layer: usize, tokens: &Range<usize>) -> Range<usize> {
        (layer * TOKENS + tokens.start) * TOKEN_BYTES..(layer * TOKENS + tokens.end) * TOKEN_BYTES
    }

    fn token(&self, layer: usize, token: usize) -> *mut [u8; TOKEN_BYTES] {
        self.0.address().wrapping_add(Self::bytes_of(layer, &(token..token)).start).cast()
    }
}

impl Drop for Tensor {
    fn drop(&mut self) {
        let bytes = std::ptr::slice_from_raw_parts_mut(self.0.address(), self.0.len());
        // SAFETY: `new` made it from this box.
        drop(unsafe { Box::from_raw(bytes) });
    }
}

fn value(request: u8, layer: usize, token: usize) -> [u8; TOKEN_BYTES] {
    [request.wrapping_add((layer * TOKENS + token) as u8); TOKEN_BYTES]
}

/// One rank. Its cache keeps the tensor registered from one request to the next.
struct Mover {
    cache: RegistrationCache,
    endpoint: Endpoint,
    engine: Engine,
    tensor: Arc<Tensor>,
}

impl Mover {
    fn new(transport: Transport, rank: Rank, addresses: &[Vec<u8>]) -> Result<Self> {
        let engine = Engine::spawn()?;
        let endpoint = Endpoint::with_addresses(&engine, transport, rank, addresses)?;
        let builder = RegistrationCache::builder().domain(endpoint.domain().clone());
        let cache = builder.retention(Retention::UntilInvalidated).build()?;
        Ok(Self { cache, endpoint, engine, tensor: Tensor::new() })
    }

    fn lend(&self) -> Result<Loan> {
        // SAFETY: the loan keeps the tensor for its views, even after an early return, and we keep
        // it for longer than the cache. Each rank touches only layers that no op is using.
        Ok(unsafe { self.cache.lend(self.tensor.0, Access::LOCAL, self.tensor.clone())? })
    }

    fn prefill(&self, request: u8) -> Result {
        let (mut loan, mut sends) = (self.lend()?, Vec::new());
        let lane = self.engine.independent_lane(Direction::Send);
        for layer in 0..LAYERS {
            for token in 0..TOKENS {
                // SAFETY: the sends in flight read only earlier layers.
                unsafe { self.tensor.token(layer, token).write(value(request, layer, token)) };
            }
            for (decoder, tokens) in &DECODERS {
                let view = loan.view(Tensor::bytes_of(layer, tokens))?;
                let send = self.endpoint.send(*decoder, Tag::new(layer as u32), view);
                sends.push(lane.submit(send)?);
            }
        }
        for mut send in sends {
            send.wait(PATIENCE)??;
        }
        // The next request writes the tensor again, so nothing may still be reading it.
        Ok(loan.wait_idle(PATIENCE)?)
    }

    fn decode(&self, request: u8, tokens: &Range<usize>) -> Result {
        let (loan, mut receives) = (self.lend()?, Vec::new());
        let lane = self.engine.lane(Direction::Receive);
        for layer in 0..LAYERS {
            let view = loan.view(Tensor::bytes_of(layer, tokens))?;
            receives.push(lane.submit(self.endpoint.recv(
                PREFILL,
                Tag::new(layer as u32),
                view,
            ))?);
        }
        for (layer, mut receive) in receives.into_iter().enumerate() {
            receive.wait(PATIENCE)??;
            for token in tokens.clone() {
                // SAFETY: the receives in flight write only later layers.
                let arrived = unsafe { self.tensor.token(layer, token).read() };
                assert!(arrived == value(request, layer, token), "layer {layer} is wrong");
            }
        }
        Ok(())
    }
}

fn main() -> Result {
    let options = LibfabricOptions::new();
    let open = |_| Transport::libfabric(&options);
    let transports = (0..3).map(open).collect::<std::result::Result<Vec<_>, _>>()?;
    let addresses: Vec<_> = transports.iter().map(Transport::address).collect();
    let join = |(transport, rank)| Mover::new(transport, Rank::new(rank), &addresses);
    let movers = transports.into_iter().zip(0..).map(join).collect::<Result<Vec<_>>>()?;

    for request in 0..REQUESTS {
        thread::scope(|scope| {
            let decoders = DECODERS.map(|(rank, tokens)| {
                let mover = &movers[rank.index()];
                scope.spawn(move || mover.decode(request, &tokens))
            });
            movers[PREFILL.index()].prefill(request)?;
            decoders.into_iter().try_for_each(|decoder| decoder.join().expect("it does not panic"))
        })?;
    }
    let stats = movers[PREFILL.index()].cache.stats();
    println!(
        "moved {REQUESTS} requests with {} registration and {} hits",
        stats.misses, stats.hits
    );
    assert_eq!((stats.misses, stats.hits), (1, u64::from(REQUESTS) - 1));
    Ok(())
}

#[test]
fn it_runs() -> Result {
    main()
}
