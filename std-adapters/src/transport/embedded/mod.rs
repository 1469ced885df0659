//! A transport between threads of one process, which needs nothing installed.
//!
//! It is as demanding as a real network, so that a runtime tested on it works on one: buffers must
//! be registered, the target checks keys, bounds and rights again, a transfer completes only once
//! the peer's engine has polled, and nothing but a posted receive can be cancelled. [`Faults`]
//! injects failures. It moves host memory only.
//!
//! ```
//! use std::time::Duration;
//! use pinlane::Rank;
//! use pinlane::buffer::{Local, Registered};
//! use pinlane::progress::{Direction, Engine};
//! use pinlane::transport::{Tag, embedded::Network};
//!
//! let engine = Engine::spawn()?;
//! let ends = Network::new().connect_all(&[&engine, &engine])?;
//! let message = Registered::<Local>::new(b"hello".to_vec().into(), &[ends[0].domain().clone()])?;
//! let room = Registered::<Local>::new(vec![0; 64].into(), &[ends[1].domain().clone()])?;
//!
//! let (sends, receives) = (engine.lane(Direction::Send), engine.lane(Direction::Receive));
//! let mut sent = sends.submit(ends[0].send(Rank::new(1), Tag::new(7), message))?;
//! let mut received = receives.submit(ends[1].recv(Rank::new(0), Tag::new(7), room))?;
//!
//! sent.wait(Duration::from_secs(60))??;
//! let receive = received.wait(Duration::from_secs(60))??;
//! assert_eq!(&receive.buffer()[..receive.received()], b"hello");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod bytes;
mod domain;
mod faults;
mod network;
mod nic;
mod packet;
mod ports;

pub use faults::Faults;
pub use network::{Network, Port};
