use std::ptr::NonNull;
use std::sync::Mutex;

use pinlane::buffer::{Buffer, Pool, TakeError};
use pinlane::domain::Access;
use pinlane::memory::{
    Backing, DeviceId, HugePages, Memory, MemoryError, MemoryKind, MemorySource, PageKind, Vendor,
    page_size,
};

use crate::nic::Nic;
use crate::take;

#[test]
fn entries_are_aligned_in_whole_pages_that_hold_nothing_else() {
    let nic = Nic::new();
    let pool = Pool::builder(100).alignment(128).initial(3).domain(nic.clone()).build().unwrap();
    let entries = take(&pool, 3);
    let [(span, _)] = nic.log.lock().unwrap().registered[..] else { panic!("one registration") };
    assert_eq!((span.address().addr() % page_size(), span.len()), (0, page_size()));

    let mut end = 0;
    for entry in &entries {
        assert_eq!((entry.address().addr() % 128, entry.len()), (0, 100));
        assert_eq!(entry.address(), span.address().wrapping_add(entry.offset()));
        assert_eq!(entry.descriptor(&*nic), Some(span.address().cast()));
        assert!(end <= entry.offset() && entry.offset() + 100 <= span.len());
        end = entry.offset() + 100;
    }
    assert_eq!(entries[0].descriptor(&*Nic::new()), None);

    // Links, descriptors or a heap neighbour would show as bytes that are not zero.
    drop(entries);
    if cfg!(not(feature = "poison")) {
        // SAFETY: the pool keeps the span mapped, and no entry is out.
        let pages = unsafe { std::slice::from_raw_parts(span.address(), span.len()) };
        assert!(pages.iter().all(|&byte| byte == 0));
    }
}

#[test]
fn an_alignment_above_a_page_is_kept_in_every_chunk() {
    let pool = Pool::builder(1).alignment(1 << 20).growth_step(2).build().unwrap();
    assert!(take(&pool, 6).iter().all(|entry| entry.address().addr() % (1 << 20) == 0));
}

#[test]
fn fresh_entries_are_zero_and_used_ones_keep_every_byte() {
    let pool = Pool::builder(3).alignment(1).max_entries(40).growth_step(16).build().unwrap();
    for mut entry in take(&pool, 40) {
        assert_eq!(*entry, [0; 3]);
        let stamp = !(entry.index().get() as u8);
        entry.fill(stamp);
    }
    assert!(take(&pool, 40).iter().all(|entry| **entry == [!(entry.index().get() as u8); 3]));
}

#[test]
fn only_an_exposed_pool_is_registered_for_peers() {
    let nic = Nic::new();
    let builder = || Pool::builder(61).initial(2).domain(nic.clone());
    builder().build().unwrap();
    builder().device().access(Access::all()).build().unwrap();
    builder().exposed().access(Access::REMOTE_READ).build().unwrap();
    let exposed = builder().exposed().build().unwrap();
    let rights: Vec<_> = nic.log.lock().unwrap().registered.iter().map(|each| each.1).collect();
    assert_eq!(rights, [Access::LOCAL, Access::LOCAL, Access::REMOTE_READ, Access::all()]);

    for mut entry in take(&exposed, 2) {
        let key = entry.remote_key(&*nic).unwrap();
        assert_eq!((key.base(), key.len()), (entry.address().addr() as u64, 61));
        let mut back = [0; 4];
        entry.copy_in(57, b"tail").unwrap();
        entry.copy_out(57, &mut back).unwrap();
        assert_eq!(&back, b"tail");
        assert!(entry.copy_in(58, b"tail").is_err());
    }
}

#[test]
fn a_huge_page_pool_says_whether_it_fell_back() {
    let pool = Pool::builder(4096).memory_source(HugePages).initial(2).build().unwrap();
    let (entry, stats) = (pool.take().unwrap(), pool.stats());
    let expected = [PageKind::Huge, PageKind::HugeFallback][stats.huge_page_fallbacks];
    assert_eq!((entry.region().page_kind(), stats.reserved_bytes), (expected, 2 << 20));
    assert_eq!(entry.address().addr() % (2 << 20), 0);
}

#[test]
fn the_callers_memory_gives_what_fits_and_never_grows() {
    let mut bytes: Vec<u8> = vec![9; 1000];
    let range = bytes.as_mut_ptr_range();
    let fit = (1000 - range.start.addr().wrapping_neg() % 256) / 256;
    let pool = Pool::builder(200).alignment(256).memory(bytes.into()).build().unwrap();
    let entries = take(&pool, fit);
    assert!(matches!(pool.take(), Err(TakeError::AtCap { cap, .. }) if cap == fit));
    for entry in entries {
        assert_eq!((entry.address().addr() % 256, &entry[..]), (0, &[9; 200][..]));
        assert!(
            range.contains(&entry.address()) && range.contains(&entry.address().wrapping_add(199))
        );
    }
}

/// Its addresses are not mapped, so any touch by the host is a crash.
struct PretendDevice(Mutex<Vec<u8>>);

const DEVICE_BASE: usize = 0x1000;

impl Backing for PretendDevice {
    unsafe fn copy_in(&self, target: *mut u8, source: &[u8]) -> Result<(), MemoryError> {
        let mut bytes = self.0.lock().unwrap();
        bytes[target.addr() - DEVICE_BASE..][..source.len()].copy_from_slice(source);
        Ok(())
    }

    unsafe fn copy_out(&self, source: *const u8, target: &mut [u8]) -> Result<(), MemoryError> {
        let bytes = self.0.lock().unwrap();
        target.copy_from_slice(&bytes[source.addr() - DEVICE_BASE..][..target.len()]);
        Ok(())
    }
}

struct DeviceMemory;

impl MemorySource for DeviceMemory {
    fn allocate(&self, len: usize, _: usize) -> Result<Memory, MemoryError> {
        let kind = MemoryKind::Device(DeviceId { vendor: Vendor::Cuda, ordinal: 0 });
        let start = NonNull::new(std::ptr::without_provenance_mut(DEVICE_BASE)).unwrap();
        // SAFETY: device memory is reached only through its backing, which holds `len` bytes.
        Ok(unsafe { Memory::from_raw(start, len, kind, PretendDevice(vec![0; len].into())) })
    }
}

#[test]
fn the_pool_never_touches_device_memory() {
    let builder = || Pool::builder(64).initial(40).memory_source(DeviceMemory).domain(Nic::new());
    let error = builder().build().unwrap_err();
    assert!(matches!(error.growth_error(), Some(TakeError::Memory { .. })), "{error}");

    let pool =
        builder().device().state(|mut entry| entry.copy_in(63, &[entry.index().get() as u8]));
    let pool = pool.build().unwrap();
    pool.put_many(take(&pool, 40));
    for entry in take(&pool, 40) {
        let mut last = [0];
        entry.copy_out(63, &mut last).unwrap();
        assert_eq!(u32::from(last[0]), entry.index().get());
    }
}
