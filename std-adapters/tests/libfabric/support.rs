use std::ptr::NonNull;
use std::sync::Arc;

use pinlane::buffer::{Exposed, Exposure, RegisterError, Registered};
use pinlane::domain::{Domain, DomainError, Libfabric, LibfabricOptions};
use pinlane::memory::{Backing, DeviceId, Memory, MemoryError, MemoryKind, Vendor, page_size};
use pinlane_test_support::LibfabricDouble;

pub(crate) const SOFTWARE_PROVIDERS: [&str; 3] = ["tcp;ofi_rxm", "shm", "sockets"];

pub(crate) fn real(provider: &str) -> LibfabricOptions {
    LibfabricOptions::new().provider(provider)
}

pub(crate) fn on(double: &LibfabricDouble, provider: &str) -> LibfabricOptions {
    // SAFETY: the double keeps to libfabric's contract.
    unsafe { LibfabricOptions::new().provider(provider).library(double.path()) }
}

pub(crate) fn open(options: &LibfabricOptions) -> Arc<dyn Domain> {
    Libfabric::open(options).unwrap()
}

/// Runs `test` on a fresh double for each hardware provider.
pub(crate) fn on_each_hardware(test: impl Fn(&LibfabricDouble, &str)) {
    for provider in LibfabricDouble::PROVIDERS {
        println!("provider {provider}");
        test(&LibfabricDouble::load(), provider);
    }
}

pub(crate) fn register<E: Exposure>(
    domain: &Arc<dyn Domain>,
    len: usize,
) -> Result<Registered<E>, RegisterError> {
    Registered::new(Memory::host(len).unwrap(), std::slice::from_ref(domain))
}

pub(crate) fn expose(domain: &Arc<dyn Domain>) -> Registered<Exposed> {
    register(domain, 4096).unwrap()
}

/// The provider's own key for `buffer`.
pub(crate) fn key_number(buffer: &Registered<Exposed>, domain: &Arc<dyn Domain>) -> u64 {
    let key = buffer.remote_key(&**domain).unwrap();
    key.token().iter().rev().fold(0, |number, &byte| number << 8 | u64::from(byte))
}

pub(crate) fn call_and_code(error: &DomainError) -> (&'static str, i32) {
    match error {
        DomainError::Call { call, code, .. } => (call, *code),
        other => panic!("not a failed call: {other}"),
    }
}

/// Copies to where the double keeps a device page's bytes, which is the next page.
struct DevicePage;

impl Backing for DevicePage {
    unsafe fn copy_in(&self, target: *mut u8, source: &[u8]) -> Result<(), MemoryError> {
        // SAFETY: the range is inside the device page, so the next page has room for it.
        unsafe { target.add(page_size()).copy_from(source.as_ptr(), source.len()) };
        Ok(())
    }

    unsafe fn copy_out(&self, source: *const u8, target: &mut [u8]) -> Result<(), MemoryError> {
        // SAFETY: as for `copy_in`.
        unsafe { source.add(page_size()).copy_to(target.as_mut_ptr(), target.len()) };
        Ok(())
    }
}

/// A page that faults if the host touches it.
pub(crate) fn device_page(double: &LibfabricDouble, vendor: Vendor) -> Memory {
    let address = NonNull::new(double.allocate_device(page_size())).unwrap();
    let ordinal = if vendor == Vendor::Cuda { LibfabricDouble::CUDA_ORDINAL } else { 0 };
    let kind = MemoryKind::Device(DeviceId { vendor, ordinal });
    // SAFETY: the double never frees the page, and gave it to us alone, zeroed.
    unsafe { Memory::from_raw(address, page_size(), kind, DevicePage) }
}
