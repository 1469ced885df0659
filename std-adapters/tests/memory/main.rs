//! Owned memory, regions and remote keys.

mod keys;
mod pages;
mod regions;
mod undumpable;
