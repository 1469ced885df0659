//! A halo exchange on a ring, in which each rank learns about its two neighbours and nobody else.
//!
//! The ranks are threads on the embedded transport. In a real job each would be a process, with an
//! endpoint from `Endpoint::connect`; `run_rank` would stay as it is.
//!
//!     cargo run --example sparse_window

use std::error::Error;
use std::thread;
use std::time::Duration;

use pinlane::Rank;
use pinlane::buffer::Pool;
use pinlane::progress::Engine;
use pinlane::transport::Endpoint;
use pinlane::transport::embedded::Network;
use pinlane::window::{Window, WindowStats};

type Result<T = ()> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const RANKS: usize = 24;
const RANKS_PER_NODE: u32 = 4;

// A rank's part of the window is three cells, and displacements count in cells.
const CELL: usize = size_of::<u64>();
const FROM_LEFT: u64 = 0;
const FROM_RIGHT: u64 = 1;
const SUM: u64 = 2;

fn main() -> Result {
    let engine = Engine::spawn()?;
    let endpoints = Network::new().connect_all(&[&*engine; RANKS])?;
    let threads: Vec<_> =
        endpoints.into_iter().map(|endpoint| thread::spawn(move || run_rank(&endpoint))).collect();
    for (rank, thread) in threads.into_iter().enumerate() {
        let WindowStats { peers_set_up, set_up_reads, .. } = thread.join().expect("no panic")?;
        println!("rank {rank:2} set up {peers_set_up} peers with {set_up_reads} remote reads");
        assert_eq!(peers_set_up, 2);
    }
    Ok(())
}

fn run_rank(endpoint: &Endpoint) -> Result<WindowStats> {
    let window = Window::builder(endpoint)
        .ranks_per_node(RANKS_PER_NODE)
        .displacement_unit(CELL as u32)
        .allocate(3 * CELL)?;
    let cells = Pool::builder(CELL).domain(endpoint.domain().clone()).build()?;
    let ahead = |steps| Rank::new((window.rank().get() + steps) % window.ranks());
    let (left, right) = (ahead(window.ranks() - 1), ahead(1));

    // Give both neighbours our value. The fence waits for the puts, so their tickets can go.
    for (neighbour, cell) in [(left, FROM_RIGHT), (right, FROM_LEFT)] {
        let mut buffer = cells.take()?;
        buffer.copy_from_slice(&value_of(window.rank()).to_le_bytes());
        drop(window.put(neighbour, cell, buffer)?);
    }
    window.fence()?;

    let sum = own_cell(&window, FROM_LEFT)? + own_cell(&window, FROM_RIGHT)?;
    window.copy_in(SUM * CELL as u64, &sum.to_le_bytes())?;
    window.fence()?;

    // Read what our right-hand neighbour made of its halo.
    let get = window.get(right, SUM, cells.take()?)?.wait(Duration::from_secs(60))??;
    let theirs = u64::from_le_bytes(get.into_buffer()[..].try_into()?);
    assert_eq!(theirs, value_of(window.rank()) + value_of(ahead(2)));

    let stats = window.stats();
    window.close()?;
    Ok(stats)
}

fn value_of(rank: Rank) -> u64 {
    u64::from(rank.get()).pow(2)
}

fn own_cell(window: &Window, cell: u64) -> Result<u64> {
    let mut bytes = [0; CELL];
    window.copy_out(cell * CELL as u64, &mut bytes)?;
    Ok(u64::from_le_bytes(bytes))
}

#[test]
fn the_example_runs() -> Result {
    main()
}
