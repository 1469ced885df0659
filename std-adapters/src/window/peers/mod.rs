//! What this rank knows about other ranks, and how it finds out. Nothing here touches an endpoint.

pub(super) mod discovery;
mod epoch;
pub(super) mod refresh;
pub(super) mod table;
