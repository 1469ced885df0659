//! One op that moves many pages between a local buffer and a remote key.
//!
//! The op only names its two lists. On the engine it checks them, and then walks them side by side,
//! cutting them into posts that go through the same admission as any read or write.

mod list;
mod op;
mod run;
mod walk;

pub use list::PageList;
pub(super) use op::Way;
pub use op::{NoPayload, PagedOp};
pub(super) use run::SpareRuns;
