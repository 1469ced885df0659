//! An interrupt handler passes packets to the main loop, with no allocator and no lock.
//!
//! It runs on a host with `cargo run --example static_pool`, and builds for bare metal as it is. On
//! a 32-bit microcontroller, enable the `critical-section` or `unsafe-assume-single-core` feature.

#![cfg_attr(target_os = "none", no_std, no_main)]

use pinlane_core::freelist::{self, Freelist, Slot};
use pinlane_core::queue::{self, Claimed, Queue};

const BUFFERS: usize = 4;

struct Packet {
    len: usize,
    bytes: [u8; 64],
}

/// Owns a packet, and gives it back to the pool when it is dropped.
type Buffer = Slot<'static, Packet, BUFFERS>;

static POOL: Freelist<Packet, BUFFERS> =
    Freelist::new([const { freelist::Node::new(Packet { len: 0, bytes: [0; 64] }) }; BUFFERS]);

/// A queue links nodes that its user provides. Each of these carries one buffer.
static ENVELOPES: [queue::Node<Option<Buffer>>; BUFFERS] =
    [const { queue::Node::new(None) }; BUFFERS];
static INBOX: Queue<Claimed<'static, Option<Buffer>>> = Queue::new();

/// The interrupt handler. It never waits: with no buffer free, the packet is lost.
fn on_receive(frame: &[u8]) -> Option<()> {
    let mut packet = POOL.pop()?;
    packet.bytes.get_mut(..frame.len())?.copy_from_slice(frame);
    packet.len = frame.len();

    let mut envelope = ENVELOPES.iter().find_map(queue::Node::claim)?;
    *envelope = Some(packet);
    INBOX.push(envelope).ok().map(|_| ())
}

/// One turn of the main loop: hands each waiting packet to `handle`, oldest first.
fn poll(mut handle: impl FnMut(&[u8])) {
    let mut inbox = INBOX.consumer().expect("only the main loop drains the inbox");
    for packet in inbox.drain().filter_map(|mut envelope| envelope.take()) {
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

/// What a board's runtime crate, such as `cortex-m-rt`, would provide.
#[cfg(target_os = "none")]
mod board {
    #[unsafe(no_mangle)]
    extern "C" fn _start() -> ! {
        loop {
            super::main();
        }
    }

    #[panic_handler]
    fn halt(_: &core::panic::PanicInfo<'_>) -> ! {
        loop {}
    }
}

#[test]
fn buffers_come_back_for_the_next_burst() {
    main();
    main();
}
