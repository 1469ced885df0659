//! How the ports of one network find each other.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};

use super::packet::Mailbox;
use crate::fork::Origin;
use crate::lock::lock;

pub(super) struct Ports {
    table: Mutex<Table>,
    pub(super) origin: Origin,
}

#[derive(Default)]
struct Table {
    /// How many there have been. A port's address is its number, which no other ever has.
    opened: u64,
    open: HashMap<u64, Arc<Mailbox>>,
}

impl Ports {
    pub(super) fn new() -> Self {
        Self { table: Mutex::default(), origin: Origin::current() }
    }

    /// Gives the new port's number.
    pub(super) fn add(&self, mailbox: Arc<Mailbox>) -> u64 {
        let table = &mut *lock(&self.table);
        table.open.insert(table.opened, mailbox);
        table.opened += 1;
        table.opened - 1
    }

    pub(super) fn find(&self, address: &[u8]) -> Option<Arc<Mailbox>> {
        lock(&self.table).open.get(&u64::from_le_bytes(address.try_into().ok()?)).cloned()
    }

    pub(super) fn forget(&self, number: u64) {
        if !self.origin.is_inherited() {
            lock(&self.table).open.remove(&number);
        }
    }
}
