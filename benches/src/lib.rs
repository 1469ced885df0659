//! pinlane, side by side with its peers.
