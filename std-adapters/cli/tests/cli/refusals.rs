//! Bad input gets a message that names the cause.

use crate::checksums::OPS;
use crate::support::{BINARY, Job, program, run, run_without_libfabric};

#[test]
fn bad_usage_exits_with_2_and_names_the_flag() {
    for (args, expected) in [
        ("--ranks 0", "the number of ranks must be from 1"),
        ("--ranks -1", "the number of ranks must be from 1"),
        ("--ranks 99999999999999999999", "the number of ranks must be from 1"),
        ("--ranks 257", "--ranks 257 is above the limit of 256"),
        ("--ranks-per-node 0", "--ranks-per-node"),
        ("--size 1001", "--size 1001 is not a whole number of elements"),
        ("--op reduce --size 4", "--size 4 is not a whole number of elements"),
        ("--size lots", "expected a size"),
        ("--size -8", "expected a size"),
        ("--size 99999999999999999999", "too large"),
        ("--op paged --pages 0", "the number of pages must be from 1 to 16777216"),
        ("--op paged --pages 16777217", "the number of pages must be from 1 to 16777216"),
        ("--pages 8", "--pages needs --op paged"),
        ("--iters 0", "--iters"),
        ("--timeout 0", "--timeout"),
        ("--op gossip", "gossip"),
        ("--transport pigeon", "pigeon"),
        ("--provider=", "--provider"),
        ("--transport embedded --provider shm", "--provider needs libfabric"),
        ("--transport embedded --rendezvous x", "--rendezvous needs libfabric"),
        ("--rendezvous x", "run it under mpirun, srun or torchrun"),
        ("check", "--domain"),
        ("check --domain host --iface lo", "--iface needs --domain libfabric"),
        ("rank 0", "only `pinlane run`"),
    ] {
        run(args).assert_bad_usage(expected);
    }
}

#[test]
fn a_size_that_cannot_fit_is_refused_before_anything_starts() {
    for op in OPS {
        for size in ["900T", "18446744073709551608"] {
            let args = format!("--transport embedded --op {op} --ranks 256 --size {size}");
            run(&args).assert_failure("does not fit in memory");
        }
    }
    run("--transport libfabric --size 900T").assert_failure("does not fit in memory");
}

/// The binary under a shell's `ulimit`.
fn run_limited(limit: &str, args: &str) -> crate::support::Ended {
    let script = format!("ulimit {limit} && exec \"$0\" {args}");
    Job::start(program("sh").args(["-c", &script, BINARY])).wait()
}

#[test]
fn memory_that_the_kernel_refuses_is_an_error() {
    for op in OPS {
        let args = format!("--transport embedded --op {op} --ranks 1 --size 512M");
        run_limited("-v 400000", &args).assert_failure("memory");
    }
}

#[test]
fn running_out_of_descriptors_is_an_error() {
    for transport in ["embedded", "libfabric"] {
        let args = format!("--transport {transport} --ranks 40 --size 8");
        run_limited("-n 32", &args).assert_failure("Too many open files");
    }
}

#[test]
fn an_unknown_provider_is_named_and_never_replaced_by_embedded() {
    run("--transport libfabric --provider carrier-pigeon").assert_failure("carrier-pigeon");
    run("--provider carrier-pigeon").assert_failure("carrier-pigeon");
}

#[test]
fn an_unknown_interface_is_named() {
    run("--iface no-such-nic").assert_failure("no-such-nic");
}

#[test]
fn asking_for_libfabric_where_there_is_none_is_an_error() {
    for args in ["--transport libfabric", "--provider shm"] {
        run_without_libfabric(args).assert_failure("/nonexistent/libfabric.so.1");
    }
}
