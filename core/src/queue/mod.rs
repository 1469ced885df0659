//! Multi-producer, single-consumer (MPSC) queues: the intrusive [`Queue`], and with the `alloc`
//! feature a `Ring` of indices, which is several times faster for items that are scattered in memory.
//!
//! A `Queue` is a Treiber stack. Producers push a node, or a whole [`Chain`], with one CAS, and the
//! consumer takes everything at once and reverses the pushes. So there is no ABA problem and no half-linked
//! state, the queue is never full, and nothing here allocates or waits.
//!
//! An owning [`Handle`] goes in, and the same handle comes out. Wrap your own type in a [`Node`]
//! and no unsafe code is needed:
//!
//! ```
//! use pinlane_core::queue::{Claimed, Node, Queue};
//!
//! static NODES: [Node<u32>; 4] = [const { Node::new(0) }; 4];
//! static QUEUE: Queue<Claimed<'static, u32>> = Queue::new();
//!
//! for (node, value) in NODES.iter().zip([10, 20, 30]) {
//!     let mut node = node.claim().expect("nobody else has it");
//!     *node = value;
//!     QUEUE.push(node).expect("the queue is open");
//! }
//! let mut consumer = QUEUE.consumer().expect("there is no other consumer");
//! assert!(consumer.drain().map(|node| *node).eq([10, 20, 30]));
//! ```
//!
//! A slot of a freelist, or an entry of a pool, needs no node of its own: see [`Linked`].
//!
//! # Sleeping
//!
//! The consumer calls [`Consumer::try_sleep`], and sleeps only if that succeeds. The first push,
//! nudge or close after it is answered [`Wake::Needed`], and its caller wakes the consumer. The
//! means of waking are yours, and must remember a wake that comes before the sleep, as an eventfd
//! or a thread's park token does.
//!
//! # Provenance
//!
//! A push links to the newest node that it saw. If that node is drained and one at the same address
//! is pushed before the CAS, the link has the right address but the earlier handle's provenance, and
//! following it would be undefined. So each push exposes its node, and a drain follows these links by
//! address. It costs no instruction, but this module does not keep to strict provenance.

mod chain;
mod linked;
mod mpsc;
mod node;
#[cfg(all(feature = "alloc", target_has_atomic = "64"))]
mod ring;

pub use chain::{Chain, Drain};
pub use linked::Linked;
pub use mpsc::{Closed, Consumer, Queue, Wake};
pub use node::{Claimed, Handle, Link, Node};
#[cfg(all(feature = "alloc", target_has_atomic = "64"))]
pub use ring::{Batch, Cursor, Drained, Ring};
