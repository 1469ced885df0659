//! The subset of the libfabric ABI that pinlane calls, loaded at run time.
