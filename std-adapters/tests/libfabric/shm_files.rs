//! shm's files, in a directory that outlives an `exec` and can fill up.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::process::{self, Command};
use std::{env, fs, ptr};

use pinlane::buffer::Local;
use pinlane::domain::Libfabric;
use pinlane::transport::Transport;
use pinlane_test_support::isolated;

use crate::job::{A, B, Job, TAG, finish, zeroed};
use crate::support::real;

#[test]
fn messages_arrive_after_an_exec_that_left_files_behind() {
    const AFTER_EXEC: &str = "PINLANE_TEST_AFTER_EXEC";
    isolated(
        |_| {},
        || {
            let job = Job::new(&real("shm"));
            job.exchange(100_000).unwrap();
            if env::var_os(AFTER_EXEC).is_none() {
                let mut again = Command::new(env::current_exe().unwrap());
                panic!("{}", again.args(env::args().skip(1)).env(AFTER_EXEC, "1").exec());
            }
            drop(job);
            assert_eq!(Libfabric::remove_files_of(process::id()).unwrap(), 2);
        },
    );
}

/// Gives this thread a `/dev/shm` of its own. Needs root.
fn mount_a_private_directory(mebibytes: u64) {
    let check = |code| assert_eq!(code, 0, "this test needs root: {}", io::Error::last_os_error());
    let size = format!("size={mebibytes}m\0");
    // SAFETY: the strings are terminated. The mounts change only in the new namespace.
    unsafe {
        check(libc::unshare(libc::CLONE_NEWNS));
        let private = libc::MS_REC | libc::MS_PRIVATE;
        check(libc::mount(ptr::null(), c"/".as_ptr(), ptr::null(), private, ptr::null()));
        let tmpfs = c"tmpfs".as_ptr();
        check(libc::mount(tmpfs, c"/dev/shm".as_ptr(), tmpfs, 0, size.as_ptr().cast()));
    }
}

#[test]
fn a_directory_that_fills_up_spoils_no_open_endpoint_and_is_named_to_a_new_one() {
    isolated(
        |_| {},
        || {
            // The provider wants room for an endpoint for each processor.
            // SAFETY: this takes no pointers.
            let processors = unsafe { libc::sysconf(libc::_SC_NPROCESSORS_ONLN) } as u64;
            mount_a_private_directory(32 * (processors + 2));
            let job = Job::new(&real("shm"));
            fill_the_directory();

            for len in [1, 3000, 100_000] {
                let send = |_| job.start(job.a.send(B, TAG, zeroed::<Local>(&job.a, len)));
                let sends: Vec<_> = (0..200).map(send).collect();
                job.settle();
                for send in sends {
                    job.run(job.b.recv(A, TAG, zeroed::<Local>(&job.b, len))).unwrap();
                    finish(send).unwrap();
                }
            }
            let error = Transport::libfabric(&real("shm")).unwrap_err();
            assert!(error.to_string().contains("/dev/shm"), "{error}");
        },
    );
}

/// Shrinks the directory to a little over what it holds, so that filling it takes little memory.
fn fill_the_directory() {
    let files = fs::read_dir("/dev/shm").unwrap().map(|file| file.unwrap().metadata().unwrap());
    let size = format!("size={}\0", files.map(|file| file.blocks() * 512).sum::<u64>() + (1 << 20));
    let (path, size) = (c"/dev/shm".as_ptr(), size.as_ptr().cast());
    // SAFETY: the strings are terminated, and the mount is this thread's own.
    assert_eq!(unsafe { libc::mount(ptr::null(), path, ptr::null(), libc::MS_REMOUNT, size) }, 0);
    let mut filler = File::create("/dev/shm/filler").unwrap();
    let full = io::copy(&mut io::repeat(0), &mut filler).unwrap_err();
    assert_eq!(full.kind(), ErrorKind::StorageFull);
}
