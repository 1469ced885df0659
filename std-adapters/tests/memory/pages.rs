use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;

use pinlane::memory::{
    HostMemory, HugePages, Memory, MemoryError, MemorySource, PageKind, SharedName, page_size,
};
use pinlane_test_support::isolated;
use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

#[test]
fn host_memory_is_zeroed_whole_pages_at_any_alignment() {
    for align in [1, 128, page_size(), 1 << 21, 1 << 24] {
        let mut memory = HostMemory.allocate(100, align).unwrap();
        assert_eq!(memory.address().addr() % align.max(page_size()), 0);
        assert_eq!(memory.span().len(), page_size());
        assert_eq!(memory.as_mut_slice().unwrap(), [0; 100]);
    }
}

#[test]
fn impossible_requests_are_errors() {
    for len in [usize::MAX, usize::MAX - page_size(), 1 << 60] {
        assert_eq!(Memory::host(len).unwrap_err(), MemoryError::OutOfMemory { len });
        assert_eq!(Memory::shared(len).unwrap_err(), MemoryError::OutOfMemory { len });
        assert_eq!(HugePages.allocate(len, 1).unwrap_err(), MemoryError::OutOfMemory { len });
    }
    assert_eq!(HostMemory.allocate(1, 24).unwrap_err(), MemoryError::BadAlignment(24));
    assert_eq!(HostMemory.allocate(1, 1 << 63).unwrap_err(), MemoryError::OutOfMemory { len: 1 });
}

#[test]
fn huge_pages_say_whether_they_fell_back() {
    let free = std::fs::read_to_string("/sys/kernel/mm/hugepages/hugepages-2048kB/free_hugepages");
    let reserved = free.is_ok_and(|count| count.trim() != "0");
    let memory = HugePages.allocate(100, 1).unwrap();
    assert_eq!(memory.page_kind(), if reserved { PageKind::Huge } else { PageKind::HugeFallback });
    assert_eq!((memory.address().addr() % (2 << 20), memory.span().len()), (0, 2 << 20));
    memory.copy_in(96, b"last").unwrap();
}

#[test]
fn copies_outside_the_memory_are_refused() {
    let memory = Memory::host(10).unwrap();
    for offset in [7, 11, usize::MAX] {
        let refusal = Err(MemoryError::OutOfRange { offset, len: 4, size: 10 });
        assert_eq!(memory.copy_in(offset, &[0; 4]), refusal);
        assert_eq!(memory.copy_out(offset, &mut [0; 4]), refusal);
    }
}

#[test]
fn neighbours_that_share_a_word_keep_each_others_bytes() {
    let memory = Memory::host(8).unwrap();
    std::thread::scope(|scope| {
        for offset in [0, 3] {
            let memory = &memory;
            scope.spawn(move || {
                for round in 0..20_000u32 {
                    let (mine, mut back) = ([round as u8; 3], [0; 3]);
                    memory.copy_in(offset, &mine).unwrap();
                    memory.copy_out(offset, &mut back).unwrap();
                    assert_eq!(back, mine);
                }
            });
        }
    });
}

#[test]
fn a_shared_segment_is_seen_through_its_name_and_gives_no_slice() {
    let mut first = Memory::shared(5000).unwrap();
    let name = SharedName::unpack(&first.shared_name().unwrap().pack()).unwrap();
    let second = Memory::open_shared(name).unwrap();
    first.copy_in(4996, b"both").unwrap();
    assert!(first.as_mut_slice().is_none());
    drop(first);

    let mut seen = [0; 4];
    second.copy_out(4996, &mut seen).unwrap();
    assert_eq!(&seen, b"both");
    assert!(matches!(Memory::open_shared(name), Err(MemoryError::BadSharedName(_))));
}

#[test]
fn a_damaged_segment_name_opens_nothing() {
    let memory = Memory::shared(1).unwrap();
    let packed = memory.shared_name().unwrap().pack();
    assert!(SharedName::unpack(&packed[1..]).is_err());
    // The magic, the version, the id and the length.
    for byte in [0, 4, 16, 26] {
        let mut damaged = packed;
        damaged[byte] ^= 1;
        let opened = SharedName::unpack(&damaged).and_then(Memory::open_shared);
        assert!(matches!(opened, Err(MemoryError::BadSharedName(_))), "byte {byte}: {opened:?}");
    }
}

#[test]
fn a_version_1_segment_name_still_opens() {
    const OLD: &[u8; 32] =
        b"PLSM\x01\0\0\0\x39\x30\0\0\x07\0\0\0\xef\xcd\xab\x89\x67\x45\x23\x01\0\x10\0\0\0\0\0\0";
    assert_eq!(&SharedName::unpack(OLD).unwrap().pack(), OLD);

    // A segment as release 0.1.0 made it, under that name but for the process and descriptor.
    let file = memfd_create("pinlane-0123456789abcdef", MemfdFlags::ALLOW_SEALING).unwrap();
    let mut file = File::from(file);
    file.write_all(b"old").unwrap();
    file.set_len(page_size() as u64).unwrap();
    fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL).unwrap();
    let mut name = *OLD;
    name[8..12].copy_from_slice(&std::process::id().to_le_bytes());
    name[12..16].copy_from_slice(&file.as_raw_fd().to_le_bytes());
    let mut seen = [0; 3];
    Memory::open_shared(SharedName::unpack(&name).unwrap())
        .unwrap()
        .copy_out(0, &mut seen)
        .unwrap();
    assert_eq!(&seen, b"old");
    assert_eq!(Memory::shared(1).unwrap().shared_name().unwrap().pack()[..8], OLD[..8]);
}

fn lower_limit(resource: Resource, to: u64) {
    setrlimit(resource, Rlimit { current: Some(to), ..getrlimit(resource) }).unwrap();
}

#[test]
fn a_shared_segment_above_the_file_size_limit_is_an_error_and_not_a_signal() {
    const LIMIT: usize = 1 << 20;
    isolated(
        |_| (),
        || {
            lower_limit(Resource::Fsize, LIMIT as u64);
            assert_eq!(Memory::shared(LIMIT).unwrap().len(), LIMIT);
            let error = Memory::shared(LIMIT + 1).unwrap_err();
            assert!(error.to_string().contains("`ulimit -f`"), "{error}");
        },
    );
}

#[test]
fn an_opened_segment_holds_no_file_descriptor() {
    isolated(
        |_| (),
        || {
            let memory = Memory::shared(1).unwrap();
            memory.copy_in(0, &[7]).unwrap();
            lower_limit(Resource::Nofile, 64);
            let open = |_| Memory::open_shared(memory.shared_name().unwrap()).unwrap();
            for opened in (0..200).map(open).collect::<Vec<_>>() {
                let mut seen = [0];
                opened.copy_out(0, &mut seen).unwrap();
                assert_eq!(seen, [7]);
            }
        },
    );
}
