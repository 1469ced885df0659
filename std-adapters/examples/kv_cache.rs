//! Moves a KV cache that the application owns to decoders that come and go.
//!
//! A prefill process lends its tensor, and writes each layer of a prefix to two decoders at once
//! while it computes the next. One of them is killed in mid-transfer. A third joins late and gets
//! the same prefix. At the end every block of the tensor is free again.
//!
//!     cargo run --example kv_cache

use std::error::Error;
use std::io::{self, Read, Write};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::time::Duration;

use pinlane::Rank;
use pinlane::buffer::{Buffer, Loan, Pool, RegistrationCache, Retention, View};
use pinlane::domain::{Access, LibfabricOptions, RemoteKey};
use pinlane::memory::Span;
use pinlane::progress::{Direction, Engine, Lane, Options, Ticket};
use pinlane::transport::{Endpoint, PageList, PagedOp, Tag, Transport, TransportError};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

/// The tensor has a page for each block in each layer. A prefix takes the same blocks in every layer.
const LAYERS: usize = 8;
const BLOCKS: u32 = 256;
const PAGE: usize = 2048;
const LAYER_LEN: usize = BLOCKS as usize * PAGE;
const PREFIX_BLOCKS: usize = 100;

/// A request is the key to a decoder's tensor, and then the blocks that it has set aside.
const REQUEST: Tag = Tag::new(1000);
const REQUEST_LEN: usize = RemoteKey::PACKED_LEN + 4 * PREFIX_BLOCKS;
const PATIENCE: Duration = Duration::from_secs(60);

/// What the model computes for a byte of the prefix's `index`th page.
fn value(layer: usize, index: usize, byte: usize) -> u8 {
    ((layer * PREFIX_BLOCKS + index + byte) % 251) as u8 + 1
}

/// What prefill and decode both have.
struct Worker {
    endpoint: Endpoint,
    cache: RegistrationCache,
    requests: Pool,
    /// Independent, so that one peer's failure fails no other's ops.
    lane: Lane,
    engine: Engine,
    /// Stands in for a framework's tensor. It outlives the cache.
    tensor: Arc<[AtomicU8]>,
    /// In no useful order, as on a server that has run for a while.
    free_blocks: Vec<u32>,
}

impl Worker {
    fn open() -> Result<Self> {
        let engine = Engine::spawn()?;
        let endpoint = Endpoint::open(&engine, Transport::libfabric(&LibfabricOptions::new())?)?;
        let cache = RegistrationCache::builder().domain(endpoint.domain().clone());
        let step = 2 * (std::process::id() % BLOCKS) + 1;
        Ok(Self {
            cache: cache.retention(Retention::UntilInvalidated).build()?,
            requests: Pool::builder(REQUEST_LEN).domain(endpoint.domain().clone()).build()?,
            lane: engine.independent_lane(Direction::Send),
            endpoint,
            engine,
            tensor: (0..LAYERS * LAYER_LEN).map(|_| AtomicU8::new(0)).collect(),
            free_blocks: (0..BLOCKS).map(|block| block * step % BLOCKS).collect(),
        })
    }

    /// Only the first call registers the tensor: the cache keeps that from request to request.
    fn lend(&self, access: Access) -> Result<Loan> {
        let span = Span::host(Arc::as_ptr(&self.tensor).cast_mut().cast(), self.tensor.len());
        // SAFETY: the loan keeps the tensor, and we keep it for longer than the cache and the
        // endpoint. Prefill writes a layer before any op reads it, and a decoder looks at its tensor
        // only after the notices.
        Ok(unsafe { self.cache.lend(span, access, self.tensor.clone())? })
    }

    fn take_blocks(&mut self) -> Vec<u32> {
        self.free_blocks.split_off(self.free_blocks.len() - PREFIX_BLOCKS)
    }

    /// Each byte of one layer of a prefix, with what it should hold.
    fn layer(&self, layer: usize, blocks: &[u32]) -> impl Iterator<Item = (&AtomicU8, u8)> {
        blocks.iter().enumerate().flat_map(move |(index, &block)| {
            let page = &self.tensor[layer * LAYER_LEN + block as usize * PAGE..][..PAGE];
            page.iter().enumerate().map(move |(at, byte)| (byte, value(layer, index, at)))
        })
    }
}

/// A decoder, as prefill sees it.
struct Decoder {
    process: Child,
    rank: Rank,
    key: RemoteKey,
    pages: PageList,
    writes: Vec<Ticket<PagedOp<View>>>,
}

impl Decoder {
    /// Starts a decoder and takes its request. It is told prefill's address, and that is enough.
    fn admit(prefill: &Worker) -> Result<Self> {
        let mut command = Command::new(std::env::current_exe()?);
        let mut process = command.arg("--decode").stdin(Stdio::piped()).spawn()?;
        process.stdin.take().ok_or("no pipe")?.write_all(prefill.endpoint.address())?;

        let receive = prefill.endpoint.recv_any(REQUEST, prefill.requests.take()?);
        let request = prefill.lane.submit(receive)?.wait(PATIENCE)??;
        let bytes = &request.buffer()[..request.received()];
        let (key, blocks) = bytes.split_at_checked(RemoteKey::PACKED_LEN).ok_or("too short")?;
        let blocks = blocks.as_chunks().0.iter().map(|&block| u32::from_le_bytes(block));
        Ok(Self {
            process,
            rank: request.source().ok_or("a request has a source")?,
            key: prefill.endpoint.domain().unpack_key(key)?,
            pages: PageList::numbered(blocks.collect(), PAGE),
            writes: Vec::new(),
        })
    }

    /// One op moves the layer's pages, and then tells the decoder, with the layer as the tag.
    fn write(&mut self, prefill: &Worker, loan: &Loan, prefix: &PageList, layer: usize) -> Result {
        let [from, to] =
            [prefix, &self.pages].map(|list| list.clone().with_offset(layer * LAYER_LEN));
        let write = prefill.endpoint.write_pages(self.rank, &self.key, loan.view(..)?, from, to);
        // Even a write that fails then resolves only once its pages are safe to use again.
        let options = Options::new().timeout(PATIENCE).return_retained();
        let write = write.notice(Tag::new(layer as u32)).pipelined();
        self.writes.push(prefill.lane.submit_with(write, options)?);
        Ok(())
    }

    /// Waits for the writes and the process, and says whether the decoder got its whole prefix.
    fn finish(mut self, prefill: &Worker) -> Result<bool> {
        let mut layers = 0;
        for mut write in self.writes {
            match write.wait(2 * PATIENCE)? {
                Ok(_) => layers += 1,
                Err(lost) if lost.error.downcast_ref() == Some(&TransportError::PeerLost) => {}
                Err(failure) => return Err(failure.into()),
            }
        }
        let status = self.process.wait()?;
        prefill.endpoint.remove_peer(self.rank)?;
        println!(
            "decoder {} was sent {layers} of {LAYERS} layers, and ended with {status}",
            self.rank
        );
        Ok(layers == LAYERS && status.success())
    }
}

fn prefill() -> Result {
    let mut worker = Worker::open()?;
    let blocks = worker.take_blocks();
    let prefix = PageList::numbered(blocks.clone(), PAGE);

    let (mut first, mut doomed) = (Decoder::admit(&worker)?, Decoder::admit(&worker)?);
    let mut loan = worker.lend(Access::LOCAL_READ)?;
    for layer in 0..LAYERS {
        // The earlier layers are on their way meanwhile.
        worker.layer(layer, &blocks).for_each(|(byte, value)| byte.store(value, Relaxed));
        first.write(&worker, &loan, &prefix, layer)?;
        doomed.write(&worker, &loan, &prefix, layer)?;
        if layer == LAYERS / 2 {
            doomed.process.kill()?;
            doomed.process.wait()?;
        }
    }
    assert!(first.finish(&worker)? && !doomed.finish(&worker)?);
    assert!(loan.is_idle(), "every write has given its view back");

    let mut late = Decoder::admit(&worker)?;
    let mut loan = worker.lend(Access::LOCAL_READ)?;
    (0..LAYERS).try_for_each(|layer| late.write(&worker, &loan, &prefix, layer))?;
    assert!(late.finish(&worker)?);

    // No op reads the prefix any more, so its blocks can go to another request.
    loan.wait_idle(PATIENCE)?;
    worker.free_blocks.extend(blocks);
    let stats = worker.cache.stats();
    assert_eq!((stats.misses, stats.hits), (1, 1), "the tensor was registered once");
    println!("{} of {BLOCKS} blocks are free", worker.free_blocks.len());
    // If any op were stuck, the error would list it.
    Ok(worker.engine.shutdown(PATIENCE)?)
}

fn decode() -> Result {
    let (mut worker, mut address) = (Worker::open()?, Vec::new());
    io::stdin().read_to_end(&mut address)?;
    let (prefill, blocks) = (worker.endpoint.add_peer(&address)?, worker.take_blocks());
    let (Worker { endpoint, lane, requests, .. }, loan) = (&worker, worker.lend(Access::all())?);

    let mut request = loan.remote_key(&**endpoint.domain())?.pack().to_vec();
    request.extend(blocks.iter().flat_map(|block| block.to_le_bytes()));
    let mut message = requests.take()?;
    message.copy_in(0, &request)?;
    lane.submit(endpoint.send(prefill, REQUEST, message))?.wait(PATIENCE)??;

    // The progress thread serves the writes. A notice comes only when all of its layer has landed.
    for layer in 0..LAYERS {
        let notice = endpoint.recv(prefill, Tag::new(layer as u32), requests.take()?);
        lane.submit(notice)?.wait(PATIENCE)??;
    }
    let mut bytes = (0..LAYERS).flat_map(|layer| worker.layer(layer, &blocks));
    assert!(bytes.all(|(byte, value)| byte.load(Relaxed) == value), "a page is wrong");
    Ok(())
}

fn main() -> Result {
    if std::env::args().any(|argument| argument == "--decode") { decode() } else { prefill() }
}
