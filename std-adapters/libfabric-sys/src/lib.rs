//! The subset of the libfabric ABI that pinlane calls, loaded at run time.
//!
//! Nothing is linked and no header is needed to build: [`Library::load`] opens `libfabric.so.1`
//! and one binary serves libfabric 1.15 to 2.x. libfabric exports only a handful of functions,
//! which are the methods of [`Library`]. The rest are inline calls through tables in each object,
//! which are the free functions here. Names are those of the C headers, so the manual pages apply.
//!
//! ```
//! use pinlane_libfabric_sys::Library;
//!
//! match Library::load() {
//!     Ok(library) => println!("libfabric {}", library.version()),
//!     Err(error) => println!("{error}"),
//! }
//! ```

mod calls;
mod constants;
#[cfg(test)]
mod header_check;
mod library;
mod signals;
mod types;

pub use calls::*;
pub use constants::*;
pub use library::{
    API_VERSION, LIBRARY_PATH_VARIABLE, Library, LoadError, NEWEST_API_VERSION, Version,
};
pub use signals::preserving_signal_handlers;
pub use types::*;
