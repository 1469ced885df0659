//! What is in the nodes' shared segments. Each test has a process to itself, so that every segment
//! that it finds is its own.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use pinlane::Rank;
use pinlane::window::{RecordError, WindowError};
use pinlane_test_support::isolated;

use crate::support::*;

/// The segments that this process has open, and where each points.
fn segments() -> Vec<(File, String)> {
    let paths = fs::read_dir("/proc/self/fd").unwrap().map(|entry| entry.unwrap().path());
    let named =
        paths.filter_map(|path| Some((fs::read_link(&path).ok()?.display().to_string(), path)));
    let ours: Vec<_> = named.filter(|(target, _)| target.contains("pinlane-")).collect();
    let open = |path| File::options().read(true).write(true).open(path).unwrap();
    ours.into_iter().map(|(target, path)| (open(path), target)).collect()
}

/// Flips a bit `offset` bytes into `rank`'s record of this `kind`, as `docs/windows.md` lays it out.
fn flip(kind: &[u8; 4], rank: u32, offset: usize) {
    for (file, _) in segments() {
        let mut bytes = vec![0; file.metadata().unwrap().len() as usize];
        file.read_exact_at(&mut bytes, 0).unwrap();
        let is_it =
            |header: &[u8]| header.starts_with(kind) && header.ends_with(&rank.to_le_bytes());
        if let Some(start) = bytes.windows(20).position(is_it) {
            let at = start + offset;
            return file.write_all_at(&[bytes[at] ^ 0x40], at as u64).unwrap();
        }
    }
    panic!("rank {rank} has no such record");
}

#[test]
fn a_corrupt_record_is_an_error_and_never_an_address() {
    let records =
        [(Flavour::Allocated, b"PLWD"), (Flavour::Allocated, b"PLWS"), (Flavour::Created, b"PLWS")];
    let body = || {
        // A region list is given seconds to settle, so each part of one is damaged only once.
        for (fabric, part) in BOTH.into_iter().zip([b"PLWG", b"PLWR"]) {
            let job = job(fabric, 4);
            for (flavour, kind) in records.into_iter().chain([(Flavour::Dynamic, part)]) {
                let windows = windows(&job, flavour, 2);
                let damage =
                    [(5, RecordError::UnknownVersion(0x4001)), (22, RecordError::Checksum)];
                for (offset, expected) in &damage[usize::from(flavour == Flavour::Dynamic)..] {
                    flip(kind, 3, *offset);
                    match job[0].put(&windows[0], 3, 0, b"bad") {
                        Err(WindowError::Corrupt(to, cause)) => {
                            assert_eq!((to.rank, to.leader), (Rank::new(3), Some(Rank::new(2))));
                            assert_eq!(cause, *expected);
                        }
                        other => panic!("{other:?}"),
                    }
                    flip(kind, 3, *offset);
                }
                assert!(windows.iter().all(|window| own(window, 0, 64) == [0; 64]));
                job[0].put(&windows[0], 3, 0, b"good").unwrap();
                close(&job, windows);
            }
        }
    };
    isolated(|_| (), body);
}

#[test]
fn a_segment_never_has_a_name_to_leave_behind_and_goes_with_its_window() {
    let body = || {
        let job = job(Fabric::Embedded, 5);
        let windows = windows(&job, Flavour::Allocated, 3);
        let mut targets: Vec<_> = segments().into_iter().map(|(_, target)| target).collect();
        targets.sort();
        targets.dedup();
        assert_eq!(targets.len(), 2);
        let nameless =
            |target: &String| target.starts_with("/memfd:") && target.ends_with("(deleted)");
        assert!(targets.iter().all(nameless), "{targets:?}");

        close(&job, windows);
        assert!(segments().is_empty());
        assert!(!fs::read_to_string("/proc/self/maps").unwrap().contains("memfd:pinlane-"));
    };
    isolated(|_| (), body);
}

#[test]
fn dropped_windows_keep_no_descriptor_and_their_memory_still_serves_peers() {
    let body = || {
        for fabric in BOTH {
            let job = job(fabric, 2);
            let mut late = Vec::new();
            for round in 0..200 {
                let mut pair = windows(&job, FLAVOURS[round % 3], 1);
                if round % 50 == 0 {
                    // It has yet to start when its window goes.
                    let put = pair[0].put(Rank::new(1), 0, job[0].buffer(b"last")).unwrap();
                    late.push(pair.remove(1));
                    drop(pair);
                    finish(put).unwrap();
                }
            }
            for window in late {
                assert_eq!(own(&window, 0, 4), b"last");
                job[1].put(&window, 0, 0, b"late").unwrap();
                assert_eq!(job[1].get(&window, 0, 0, 4).unwrap(), b"late");
            }
            assert_eq!(segments().len(), 0);
        }
    };
    isolated(|_| (), body);
}
