//! What communication runtimes write for themselves: simple structures behind a pthread mutex.

mod first_fit;
mod list;
mod mutex;
mod proxy;

pub(crate) use first_fit::FirstFit;
pub(crate) use list::{List, Node, Stock};
use mutex::Condvar;
pub(crate) use mutex::Mutex;
pub(crate) use proxy::Proxy;
