//! What the workspace's tests share: C libraries that stand in for hardware, and a way to run a
//! test in a process whose loader finds them by their real names.

mod c_library;
mod counting;
mod first_release;
mod fork;
mod isolate;
mod libfabric_double;
mod provider;
mod stand_in;
mod steps;
mod streams;
mod subscriber;

pub use c_library::CLibrary;
pub use counting::Counting;
pub use first_release::as_first_release;
pub use fork::{become_undumpable, in_a_forked_child};
pub use isolate::{isolated, isolated_rounds, library_path};
pub use libfabric_double::LibfabricDouble;
pub use provider::network_provider;
pub use stand_in::StandIn;
pub use steps::instructions_in;
pub use streams::ApplicationStream;
pub use subscriber::{error_log, listener, with_a_panicking_subscriber};
