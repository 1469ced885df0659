//! Moves KV-cache pages between two processes over libfabric, on loopback.
//!
//! A prefill process fills pages and publishes their keys. A decode process reads the pages, cancels
//! a request whose client has gone, and shuts down within a deadline.
//!
//!     cargo run --example kv_cache

use std::error::Error;
use std::io::{self, Read, Write};
use std::process::{Command, Stdio};
use std::time::Duration;

use pinlane::Rank;
use pinlane::buffer::{Buffer, Pool};
use pinlane::domain::{LibfabricOptions, RemoteKey};
use pinlane::progress::{Direction, Engine, OpError, Options};
use pinlane::transport::{Endpoint, Tag, Transport};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

const PAGE: usize = 256 << 10;
const PAGES: usize = 16;
const PATIENCE: Duration = Duration::from_secs(60);

const DECODE: Rank = Rank::new(0);
const PREFILL: Rank = Rank::new(1);
const FIRST_REQUEST: Tag = Tag::new(1);
const SECOND_REQUEST: Tag = Tag::new(2);
const RELEASE: Tag = Tag::new(3);

fn main() -> Result {
    if std::env::args().any(|argument| argument == "--prefill") {
        return prefill(io::stdin(), io::stdout());
    }
    let mut peer = Command::new(std::env::current_exe()?)
        .arg("--prefill")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()?;
    let (from_peer, to_peer) = (peer.stdout.take(), peer.stdin.take());
    let outcome = decode(from_peer.ok_or("no pipe")?, to_peer.ok_or("no pipe")?);
    if outcome.is_err() {
        peer.kill()?;
    }
    let status = peer.wait()?;
    outcome?;
    if status.success() { Ok(()) } else { Err(format!("prefill ended with {status}").into()) }
}

/// Joins the job. The two processes swap addresses over pipes; a server would use its scheduler.
fn connect(
    engine: &Engine,
    rank: Rank,
    mut from: impl Read,
    mut to: impl Write,
) -> Result<Endpoint> {
    let transport = Transport::libfabric(&LibfabricOptions::new())?;
    let all_gather = |own: &[u8]| -> io::Result<_> {
        to.write_all(&own.len().to_le_bytes())?;
        to.write_all(own)?;
        to.flush()?;
        let mut len = [0; size_of::<usize>()];
        from.read_exact(&mut len)?;
        let mut addresses = vec![vec![0; usize::from_le_bytes(len)]];
        from.read_exact(&mut addresses[0])?;
        addresses.insert(rank.index(), own.to_vec());
        Ok(addresses)
    };
    Ok(Endpoint::connect(engine, transport, rank, 2, all_gather)?)
}

fn control_messages(endpoint: &Endpoint) -> Result<Pool> {
    let builder = Pool::builder(PAGES * RemoteKey::PACKED_LEN).name("control");
    Ok(builder.domain(endpoint.domain().clone()).build()?)
}

fn prefill(from: impl Read, to: impl Write) -> Result {
    let engine = Engine::spawn()?;
    let endpoint = connect(&engine, PREFILL, from, to)?;
    let (domain, control) = (endpoint.domain(), control_messages(&endpoint)?);

    // Peers can reach an exposed pool, so its entries give keys and copies, never slices.
    let cache =
        Pool::builder(PAGE).name("kv").exposed().initial(PAGES).domain(domain.clone()).build()?;
    let mut pages = Vec::new();
    cache.take_many(PAGES, &mut pages)?;
    let mut keys = control.take()?;
    for ((page, key), number) in
        pages.iter_mut().zip(keys.chunks_mut(RemoteKey::PACKED_LEN)).zip(1..)
    {
        page.copy_in(0, &vec![number; PAGE])?;
        key.copy_from_slice(&page.remote_key(&**domain)?.pack());
    }

    let (sends, receives) = (engine.lane(Direction::Send), engine.lane(Direction::Receive));
    sends.submit(endpoint.send(DECODE, FIRST_REQUEST, keys))?.wait(PATIENCE)??;
    // The progress thread serves the reads. The pages stay put until the reader says it is done.
    receives.submit(endpoint.recv(DECODE, RELEASE, control.take()?))?.wait(PATIENCE)??;
    drop(pages);
    Ok(engine.shutdown(PATIENCE)?)
}

fn decode(from: impl Read, to: impl Write) -> Result {
    let engine = Engine::spawn()?;
    let endpoint = connect(&engine, DECODE, from, to)?;
    let (domain, control) = (endpoint.domain(), control_messages(&endpoint)?);
    let cache = Pool::builder(PAGE).name("kv").max_entries(PAGES).domain(domain.clone()).build()?;

    // Requests have nothing to do with each other, so one that fails must not fail its lane.
    let requests = engine.independent_lane(Direction::Receive);
    let mut second = requests.submit(endpoint.recv(PREFILL, SECOND_REQUEST, control.take()?))?;
    let mut first = requests.submit(endpoint.recv(PREFILL, FIRST_REQUEST, control.take()?))?;
    let keys = first.wait(PATIENCE)??.into_buffer();

    let (reads, mut tickets) = (engine.lane(Direction::Receive), Vec::new());
    for packed in keys.chunks(RemoteKey::PACKED_LEN) {
        let read = endpoint.read(PREFILL, &domain.unpack_key(packed)?, cache.take()?).pipelined();
        tickets.push(reads.submit_with(read, Options::new().timeout(PATIENCE))?);
    }
    for (mut ticket, number) in tickets.into_iter().zip(1..) {
        let page = ticket.wait(PATIENCE)??.into_buffer();
        assert!(page.iter().all(|&byte| byte == number), "page {number} is wrong");
    }
    println!("read {PAGES} pages of {} KiB over {}", PAGE >> 10, endpoint.name());

    // The second request's client has gone. Its buffer comes back only once the NIC has let go.
    second.cancel();
    let failure = second.wait(PATIENCE)?.expect_err("its keys were never sent");
    assert!(matches!(failure.error, OpError::Cancelled));
    match failure.op {
        Some(_) => println!("cancelled the second request, and have its buffer back"),
        None => println!("cancelled the second request; the engine keeps its buffer for now"),
    }

    let release = endpoint.send(PREFILL, RELEASE, control.take()?.slice(..0)?);
    engine.lane(Direction::Send).submit(release)?.wait(PATIENCE)??;
    // If anything were stuck, the error would list it, and nothing in use would be freed.
    engine.shutdown(Duration::from_secs(5))?;
    println!("shut down with nothing in flight");
    Ok(())
}
