//! The `pinlane` binary.

fn main() {}
