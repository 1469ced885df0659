//! An RPC server on tokio, whose clients come and go. It keeps four receives posted, however many
//! clients there are, and learns of each from the client itself.
//!
//! Here the clients are tasks, each with an endpoint of its own, on loopback. One leaves politely, one
//! just closes, and one gives up on a slow call. All that a client in another process would need is
//! the server's address.
//!
//! Run it with `cargo run --example rpc_server`, and add `-- shm` for another provider.

#![forbid(unsafe_code)]

use std::error::Error;
use std::time::Duration;

use pinlane::Rank;
use pinlane::buffer::{Buffer, Pool};
use pinlane::domain::LibfabricOptions;
use pinlane::progress::{Direction, Engine, Lane, OpError, Options};
use pinlane::transport::{Endpoint, PeerEvent, Tag, Tags, Transport, TransportError};
use tokio::task::JoinSet;

type Fallible<T = ()> = Result<T, Box<dyn Error + Send + Sync>>;

const LONGEST_MESSAGE: usize = 4096;
const POSTED_RECEIVES: usize = 4;
/// Only a peer that has stopped takes this long.
const PATIENCE: Duration = Duration::from_secs(60);

/// An endpoint, and what it takes to use it.
#[derive(Clone)]
struct Node {
    endpoint: Endpoint,
    pool: Pool,
    /// Independent, so that one peer's failure or delay is no other's.
    lane: Lane,
}

impl Node {
    fn open(engine: &Engine, transport: Transport) -> Fallible<Self> {
        let pool = Pool::builder(LONGEST_MESSAGE).domain(transport.domain().clone()).build()?;
        let lane = engine.independent_lane(Direction::Send);
        Ok(Self { endpoint: Endpoint::open(engine, transport)?, pool, lane })
    }

    async fn send(&self, to: Rank, tag: Tag, text: &str) -> Fallible {
        let mut buffer = self.pool.take()?;
        buffer.copy_in(0, text.as_bytes())?;
        let send = self.endpoint.send(to, tag, buffer.slice(..text.len())?);
        self.lane.submit_with(send, Options::new().timeout(PATIENCE))?.await?;
        Ok(())
    }
}

/// The service itself.
async fn shout(request: &str) -> String {
    if request.starts_with("slowly") {
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    request.to_uppercase()
}

/// Keeps one receive posted. A reply has its request's tag, which the client uses as a call number.
async fn take_requests(server: Node) -> Fallible {
    let mut receive = server.endpoint.recv_any(Tags::ANY, server.pool.take()?);
    loop {
        receive = match server.lane.submit(receive)?.await {
            Ok(receive) => receive,
            Err(failure) => match (failure.error.downcast_ref(), failure.op) {
                (Some(TransportError::Truncated { .. }), Some(same)) => {
                    eprintln!("server: a request from {:?} is too long", same.source());
                    receive = same;
                    continue;
                }
                _ => return Err(failure.error.into()),
            },
        };
        let (client, tag) = receive.source().zip(receive.tag()).ok_or("a message has a source")?;
        let request = String::from_utf8_lossy(&receive.buffer()[..receive.received()]).into_owned();
        let server = server.clone();
        tokio::spawn(async move {
            // The client may have gone by now, which is no fault of the server's.
            if let Err(error) = server.send(client, tag, &shout(&request).await).await {
                println!("server: no reply for client {client}: {error}");
            }
        });
    }
}

/// Frees what is kept for each client that has gone.
async fn see_clients_out(server: Node) -> Fallible {
    loop {
        match server.lane.submit(server.endpoint.peer_event())?.await?.event() {
            Some(PeerEvent::Joined(client)) => println!("server: client {client} has joined"),
            Some(PeerEvent::Left(client)) => {
                println!("server: client {client} has left");
                server.endpoint.remove_peer(client)?;
            }
            _ => {}
        }
    }
}

/// It ends only with an error.
async fn serve(server: Node) -> Fallible {
    let mut tasks = JoinSet::new();
    tasks.spawn(see_clients_out(server.clone()));
    for _ in 0..POSTED_RECEIVES {
        tasks.spawn(take_requests(server.clone()));
    }
    tasks.join_next().await.ok_or("it has tasks")??
}

struct Client {
    node: Node,
    server: Rank,
    calls: u32,
}

impl Client {
    fn connect(node: Node, server: &[u8]) -> Fallible<Self> {
        Ok(Self { server: node.endpoint.add_peer(server)?, node, calls: 0 })
    }

    /// `None` if the reply does not come in time.
    async fn call(&mut self, request: &str, timeout: Duration) -> Fallible<Option<String>> {
        let Node { endpoint, pool, lane } = &self.node;
        self.calls = self.calls % endpoint.max_tag().get() + 1;
        let tag = Tag::new(self.calls);
        self.node.send(self.server, tag, request).await?;

        let reply = endpoint.recv(self.server, tag, pool.take()?);
        let reply = match lane.submit_with(reply, Options::new().timeout(timeout))?.await {
            Ok(reply) => Some(reply),
            // It may have got its message at the last moment.
            Err(failure) if matches!(failure.error, OpError::TimedOut) => {
                failure.op.filter(|reply| reply.received() > 0)
            }
            Err(failure) => return Err(failure.error.into()),
        };
        let Some(reply) = reply else {
            // Otherwise the late reply would be kept for a receive that never comes.
            endpoint.discard(self.server, tag)?;
            return Ok(None);
        };
        Ok(Some(String::from_utf8_lossy(&reply.buffer()[..reply.received()]).into_owned()))
    }
}

async fn visit(mut client: Client, number: usize) -> Fallible {
    if number.is_multiple_of(3) {
        let reply = client.call("slowly now", Duration::from_millis(1)).await?;
        println!("client: gave a slow call 1 ms, and got {reply:?}");
    }
    for call in 0..20 {
        let reply = client.call(&format!("call {call} of visitor {number}"), PATIENCE).await?;
        assert_eq!(reply, Some(format!("CALL {call} OF VISITOR {number}")));
    }
    // The server finds out about the others when their endpoints close.
    if number % 3 == 1 {
        client.node.endpoint.remove_peer(client.server)?;
    }
    Ok(())
}

fn run(provider: &str) -> Fallible {
    const WAVES: usize = 2;
    const CLIENTS_AT_ONCE: usize = 3;
    let options = LibfabricOptions::new().provider(provider);
    let engines = [Engine::spawn()?, Engine::spawn()?];
    let server = Node::open(&engines[0], Transport::libfabric(&options)?)?;

    let clients = async {
        for wave in 0..WAVES {
            let mut visits = JoinSet::new();
            for number in (wave * CLIENTS_AT_ONCE..).take(CLIENTS_AT_ONCE) {
                let node = Node::open(&engines[1], Transport::libfabric(&options)?)?;
                visits.spawn(visit(Client::connect(node, server.endpoint.address())?, number));
            }
            visits.join_all().await.into_iter().collect::<Fallible>()?;
        }
        let all_gone = async {
            while !server.endpoint.peers().is_empty() {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        };
        Ok(tokio::time::timeout(PATIENCE, all_gone).await?)
    };
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build()?;
    let serving = serve(server.clone());
    runtime.spawn(async { serving.await.inspect_err(|error| eprintln!("server: {error}")) });
    runtime.block_on(clients)
}

fn main() -> Fallible {
    run(std::env::args().nth(1).as_deref().unwrap_or(LibfabricOptions::DEFAULT_PROVIDER))
}

#[test]
fn the_example_runs_on_tcp() {
    run(LibfabricOptions::DEFAULT_PROVIDER).unwrap();
}

#[test]
fn the_example_runs_on_shm() {
    run("shm").unwrap();
}
