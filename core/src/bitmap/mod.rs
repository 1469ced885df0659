//! Slot and id allocators.
