//! Shared segments of a process that is not dumpable.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::{fs, panic};

use pinlane::memory::{Memory, MemoryError, SharedName, page_size};
use pinlane_test_support::{become_undumpable, in_a_forked_child, isolated};
use rustix::process::{Signal, getpid, kill_process};

fn undumpable(body: impl FnOnce()) {
    let body = || {
        become_undumpable();
        body();
    };
    isolated(|_| (), body);
}

/// Whether the kernel has the System V segment that a version 2 name gives the number of.
fn exists(name: SharedName) -> bool {
    let packed = name.pack();
    assert_eq!(packed[..8], *b"PLSM\x02\0\0\0");
    let number = u32::from_le_bytes(packed[12..16].try_into().unwrap()).to_string();
    let table = fs::read_to_string("/proc/sysvipc/shm").unwrap();
    table.lines().any(|line| line.split_whitespace().nth(1) == Some(&number))
}

#[test]
fn another_process_of_the_user_opens_it_until_it_is_dropped() {
    undumpable(|| {
        let len = 2 * page_size();
        let memory = Memory::shared(len).unwrap();
        let name = SharedName::unpack(&memory.shared_name().unwrap().pack()).unwrap();
        in_a_forked_child(|| Memory::open_shared(name).unwrap().copy_in(len - 4, b"last").unwrap());
        let mut seen = vec![9; len];
        memory.copy_out(0, &mut seen).unwrap();
        assert_eq!(seen, [&vec![0; len - 4][..], b"last"].concat());

        assert!(exists(name));
        drop(memory);
        assert!(!exists(name));
        assert!(matches!(Memory::open_shared(name), Err(MemoryError::BadSharedName(_))));
    });
}

#[test]
fn a_damaged_name_opens_nothing() {
    undumpable(|| {
        let memory = Memory::shared(1).unwrap();
        // The version, the number, the id and the length.
        for (byte, bit) in [(4, 1), (15, 0x80), (16, 1), (26, 1), (31, 0x80)] {
            let mut damaged = memory.shared_name().unwrap().pack();
            damaged[byte] ^= bit;
            let opened = SharedName::unpack(&damaged).and_then(Memory::open_shared);
            assert!(matches!(opened, Err(MemoryError::BadSharedName(_))), "{byte}: {opened:?}");
        }
    });
}

#[test]
fn a_killed_process_leaves_no_segment() {
    undumpable(|| {
        let (mut ours, theirs) = UnixStream::pair().unwrap();
        let child = || {
            let memory = Memory::shared(1).unwrap();
            assert!(exists(memory.shared_name().unwrap()));
            (&theirs).write_all(&memory.shared_name().unwrap().pack()).unwrap();
            kill_process(getpid(), Signal::KILL).unwrap();
        };
        let death = panic::catch_unwind(|| in_a_forked_child(child)).unwrap_err();
        assert!(death.downcast_ref::<String>().unwrap().contains("signal 9"));
        let mut packed = [0; SharedName::PACKED_LEN];
        ours.read_exact(&mut packed).unwrap();
        assert!(!exists(SharedName::unpack(&packed).unwrap()));
    });
}
