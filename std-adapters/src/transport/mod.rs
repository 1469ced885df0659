//! Send, receive, read and write, as ops.
