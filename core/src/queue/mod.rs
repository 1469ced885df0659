//! An intrusive multi-producer, single-consumer queue.
