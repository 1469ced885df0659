//! Exposed memory that is released while a peer is still writing it.

use std::ptr::NonNull;
use std::sync::Arc;

use pinlane::buffer::{Buffer, Exposed, Pool, Registered};
use pinlane::domain::RemoteKey;
use pinlane::memory::{Backing, Memory, MemoryKind, page_size};

use crate::job::{Fabric, Member, PATIENCE, inline, join, tcp};

on_transports!([tcp, sockets] {
    a_dropped_vector_passes_no_write_to_the_next,
    a_dropped_pool_passes_no_write_to_the_next,
    a_trimmed_pool_passes_no_write_to_the_next,
    memory_that_is_taken_back_gets_no_more_of_a_write,
});

/// More than the sockets between two ranks hold, and than the allocator keeps for reuse.
const LEN: usize = 40 << 20;

fn byte_at(buffer: &impl Buffer, offset: usize) -> u8 {
    let mut byte = [0];
    buffer.copy_out(offset, &mut byte).unwrap();
    byte[0]
}

/// Has `release` turn the buffer into other memory, half-way through a write of 7s.
fn interrupt<B: Buffer>(
    fabric: Fabric,
    expose: impl FnOnce(&Member) -> (B, RemoteKey),
    release: impl FnOnce(B) -> Memory,
) {
    let [a, b] = join(fabric.open(), [inline(), inline()]);
    let (target, key) = expose(&b);
    let write = a.sends.submit(a.endpoint.write(b.rank(), &key, a.buffer(vec![7; LEN]))).unwrap();
    let drive_until = |condition: &dyn Fn() -> bool| {
        let look = || {
            b.engine.poll();
            condition()
        };
        a.engine.wait_until(PATIENCE, look).unwrap();
    };
    drive_until(&|| byte_at(&target, 0) == 7);
    assert_eq!(byte_at(&target, LEN - 1), 0, "the write should be under way");

    let mut next = release(target);
    drive_until(&|| write.is_resolved());
    assert!(next.as_mut_slice().unwrap()[LEN - (64 << 10)..].iter().all(|&byte| byte == 0));
}

fn a_dropped_vector_passes_no_write_to_the_next(fabric: Fabric) {
    let replace = |target| {
        drop(target);
        vec![0; LEN].into()
    };
    interrupt(fabric, |b| b.expose(vec![0; LEN]), replace);
}

fn a_dropped_pool_passes_no_write_to_the_next(fabric: Fabric) {
    let expose = |b: &Member| {
        let domain = b.endpoint.domain();
        let pool = Pool::builder(LEN).max_entries(1).exposed().domain(domain.clone()).build();
        let entry = pool.unwrap().take().unwrap();
        let key = entry.remote_key(&**domain).unwrap();
        (entry, key)
    };
    interrupt(fabric, expose, |entry| {
        let start = entry.address();
        drop(entry);
        pinlane::buffer::flush_implicit_caches();
        // The kernel need not give the next mapping this address, so check that it cannot.
        assert_eq!(resident_pages(start, LEN), 0);
        Memory::host(LEN).unwrap()
    });
}

fn a_trimmed_pool_passes_no_write_to_the_next(fabric: Fabric) {
    let pool = std::cell::OnceCell::new();
    let expose = |b: &Member| {
        let domain = b.endpoint.domain();
        let builder = Pool::builder(LEN).max_entries(1).exposed().domain(domain.clone());
        let entry = pool.get_or_init(|| builder.build().unwrap()).take().unwrap();
        let key = entry.remote_key(&**domain).unwrap();
        (entry, key)
    };
    interrupt(fabric, expose, |entry| {
        drop(entry);
        assert_eq!(pool.get().unwrap().trim(), 0);
        Memory::host(LEN).unwrap()
    });
}

fn memory_that_is_taken_back_gets_no_more_of_a_write(fabric: Fabric) {
    let take_back = |target: Registered<Exposed>| {
        let bytes = target.into_memory().unwrap().into_vec().unwrap();
        assert_eq!((bytes.len(), bytes[0]), (LEN, 7));
        bytes.into()
    };
    interrupt(fabric, |b| b.expose(vec![0; LEN]), take_back);
}

/// Registers `memory` and reads its key, after which a peer might have that.
fn expose(member: &Member, memory: Memory) -> Registered<Exposed> {
    let buffer = Registered::new(memory, &[member.endpoint.domain().clone()]).unwrap();
    buffer.remote_key(&**member.endpoint.domain()).unwrap();
    buffer
}

/// How many of the whole pages among `len` mapped bytes are in memory.
fn resident_pages(start: *mut u8, len: usize) -> usize {
    let skipped = start.align_offset(page_size());
    let mut pages = vec![0; (len - skipped) / page_size()];
    let (start, len) = (start.wrapping_add(skipped), pages.len() * page_size());
    // SAFETY: there is a byte for each page, and the pages themselves are not touched.
    assert_eq!(unsafe { libc::mincore(start.cast(), len, pages.as_mut_ptr()) }, 0, "unmapped");
    pages.iter().filter(|&page| page & 1 == 1).count()
}

#[test]
fn memory_that_is_kept_gives_back_its_pages() {
    let [only] = tcp().job();
    for memory in [Memory::host(1 << 20).unwrap(), vec![0; 1 << 20].into()] {
        memory.copy_in(0, &vec![1; 1 << 20]).unwrap();
        let buffer = expose(&only, memory);
        let start = buffer.address();
        assert!(resident_pages(start, 1 << 20) > 0);
        drop(buffer);
        assert_eq!(resident_pages(start, 1 << 20), 0);
    }
}

#[test]
fn foreign_memory_is_kept_untouched_until_the_endpoint_and_its_domain_have_closed() {
    struct Foreign {
        bytes: Vec<u8>,
        _alive: Arc<()>,
    }
    impl Backing for Foreign {}

    let ([only], alive) = (tcp().job(), Arc::new(()));
    let mut foreign = Foreign { bytes: vec![1; 1 << 20], _alive: Arc::clone(&alive) };
    let start = NonNull::new(foreign.bytes.as_mut_ptr()).unwrap();
    // SAFETY: the vector's bytes do not move with it, and nothing else touches them.
    drop(expose(&only, unsafe { Memory::from_raw(start, 1 << 20, MemoryKind::Host, foreign) }));
    assert_eq!(Arc::strong_count(&alive), 2);
    assert!(resident_pages(start.as_ptr(), 1 << 20) > 0);
    drop(only);
    assert_eq!(Arc::strong_count(&alive), 1);
}

#[test]
fn only_the_unchecked_call_gives_back_the_original() {
    let [only] = tcp().job();
    let buffer = expose(&only, Memory::shared(100).unwrap());
    let start = buffer.address();
    // SAFETY: no peer has its key.
    let buffer = expose(&only, unsafe { buffer.into_memory_unchecked() }.unwrap());
    assert_eq!(buffer.address(), start);
    let refusal = buffer.into_memory().unwrap_err().to_string();
    assert!(refusal.contains("shared memory") && refusal.contains("unchecked"), "{refusal}");

    let mut buffer = expose(&only, Memory::host(100).unwrap());
    buffer.copy_in(96, b"tail").unwrap();
    let start = buffer.address();
    let mut copy = buffer.into_memory().unwrap();
    let bytes = copy.as_mut_slice().unwrap();
    assert_eq!(&bytes[96..], b"tail");
    assert_ne!(bytes.as_mut_ptr(), start);
}
