//! A sparse table whose entries are built once.
