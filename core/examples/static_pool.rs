//! An interrupt handler passes packets to the main loop, with no allocator and no lock.
//!
//! It runs on a host with `cargo run --example static_pool`, and on an emulated Cortex-M, fed by a
//! timer interrupt, with `scripts/verify bare-metal`. On a 32-bit microcontroller, enable the
//! `critical-section` or `unsafe-assume-single-core` feature.

#![cfg_attr(target_os = "none", no_std, no_main)]

use pinlane_core::freelist::{Freelist, Node, Slot};
use pinlane_core::queue::{Linked, Queue};

#[cfg(target_os = "none")]
#[cfg_attr(target_arch = "arm", path = "boards/cortex_m.rs")]
#[cfg_attr(not(target_arch = "arm"), path = "boards/link_only.rs")]
mod board;

const BUFFERS: usize = 4;

struct Packet {
    len: usize,
    bytes: [u8; 64],
}

/// All zeros, so it takes no room in the program's image.
static POOL: Freelist<Linked<Packet>, BUFFERS> =
    Freelist::new([const { Node::new(Linked::new(Packet { len: 0, bytes: [0; 64] })) }; BUFFERS]);

/// A slot owns its packet, in the queue too, and gives it back to the pool when it is dropped.
static INBOX: Queue<Slot<'static, Linked<Packet>, BUFFERS>> = Queue::new();

/// The interrupt handler. It never waits: with no buffer free, it refuses the frame.
fn on_receive(frame: &[u8]) -> Option<()> {
    let mut packet = POOL.pop()?;
    packet.bytes.get_mut(..frame.len())?.copy_from_slice(frame);
    packet.len = frame.len();
    INBOX.push(packet).ok().map(|_| ())
}

/// One turn of the main loop: hands each waiting packet to `handle`, oldest first.
fn poll(mut handle: impl FnMut(&[u8])) {
    let mut inbox = INBOX.consumer().expect("only the main loop drains the inbox");
    for packet in inbox.drain() {
        handle(&packet.bytes[..packet.len]);
    }
}

fn main() {
    // Six packets arrive before the main loop gets a turn, and there is room for four.
    let accepted = (1..=6).filter_map(|number| on_receive(&[number; 8])).count();
    assert_eq!(accepted, BUFFERS);

    let mut expected = 1..=4;
    poll(|packet| assert_eq!(Some(packet[0]), expected.next()));
    assert!(expected.is_empty());
    assert_eq!(POOL.available(), BUFFERS);
}

#[test]
fn buffers_come_back_for_the_next_burst() {
    main();
    main();
}
