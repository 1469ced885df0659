//! Awaits tickets under tokio: two ranks echo a message, and a receive that nobody answers is
//! given up. The ranks share this process, over the embedded transport.
//!
//! Run it with `cargo run --example tokio_tickets`.

use std::error::Error;
use std::time::Duration;

use pinlane::Rank;
use pinlane::buffer::Pool;
use pinlane::progress::{Direction, Engine, OpError};
use pinlane::transport::embedded::Network;
use pinlane::transport::{Endpoint, Tag};

type Fallible<T = ()> = Result<T, Box<dyn Error + Send + Sync>>;

const CLIENT: Rank = Rank::new(0);
const SERVER: Rank = Rank::new(1);
const ECHO: Tag = Tag::new(1);
const MESSAGE: &[u8] = b"hello, progress";

fn pool(endpoint: &Endpoint) -> Fallible<Pool> {
    Ok(Pool::builder(MESSAGE.len()).domain(endpoint.domain().clone()).build()?)
}

/// Receives one message, and sends the same buffer back.
async fn serve(endpoint: Endpoint) -> Fallible {
    let engine = endpoint.engine();
    let (receives, sends) = (engine.lane(Direction::Receive), engine.lane(Direction::Send));
    let receive = endpoint.recv(CLIENT, ECHO, pool(&endpoint)?.take()?);
    let buffer = receives.submit(receive)?.await?.into_buffer();
    sends.submit(endpoint.send(CLIENT, ECHO, buffer))?.await?;
    Ok(())
}

async fn ask(endpoint: &Endpoint) -> Fallible {
    let (engine, pool) = (endpoint.engine(), pool(endpoint)?);
    let (receives, sends) = (engine.lane(Direction::Receive), engine.lane(Direction::Send));
    let mut request = pool.take()?;
    request.copy_from_slice(MESSAGE);

    // An op runs from the moment it is submitted, whether or not its ticket is being awaited.
    let reply = receives.submit(endpoint.recv(SERVER, ECHO, pool.take()?))?;
    sends.submit(endpoint.send(SERVER, ECHO, request))?.await?;
    let reply = reply.await?.into_buffer();
    assert_eq!(&reply[..], MESSAGE);
    println!("the server echoed {:?}", String::from_utf8_lossy(&reply));

    // Dropping a ticket would leave its op running. So lend it to the timeout, and then cancel.
    let mut unanswered = receives.submit(endpoint.recv(SERVER, ECHO, reply))?;
    assert!(tokio::time::timeout(Duration::from_millis(20), &mut unanswered).await.is_err());
    unanswered.cancel();
    let failure = unanswered.await.err().ok_or("nobody sent a second reply")?;
    assert!(matches!(failure.error, OpError::Cancelled));
    println!("gave up on a second reply: {failure}");
    Ok(())
}

fn main() -> Fallible {
    let engines = [Engine::spawn()?, Engine::spawn()?];
    let endpoints = Network::new().connect_all(&[&engines[0], &engines[1]])?;

    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build()?;
    let server = runtime.spawn(serve(endpoints[SERVER.index()].clone()));
    runtime.block_on(async {
        ask(&endpoints[CLIENT.index()]).await?;
        server.await?
    })
}

#[test]
fn the_example_runs() {
    main().unwrap();
}
