//! Every op moves the right bytes.

use serde_json::Value;

use crate::checksums::{OPS, assert_verified};
use crate::support::run;

const EMBEDDED: &str = "--transport embedded";
const TCP: &str = "--transport libfabric --provider tcp;ofi_rxm";
const SHM: &str = "--transport libfabric --provider shm";
const SOCKETS: &str = "--transport libfabric --provider sockets";

const PROGRESS: [&str; 2] = ["--progress thread", "--progress inline"];

#[track_caller]
fn verify(op: &str, ranks: u32, bytes: u64, flags: &str) -> Value {
    let args = format!("run --op {op} --ranks {ranks} --size {bytes} --iters 2 --json {flags}");
    assert_verified(&run(&args), op, ranks, bytes)
}

/// An odd number of elements, which no number of ranks here divides.
const AWKWARD: u64 = 8 * 1013;

/// Enough pieces to fill every pipeline and go round it again, with a short piece at the end.
const LONG: u64 = (5 << 19) + 8;

#[test]
fn every_op_verifies_for_one_to_nine_ranks_on_embedded() {
    for op in OPS {
        for ranks in 1..=9 {
            for progress in PROGRESS {
                let report = verify(op, ranks, AWKWARD, &format!("{EMBEDDED} {progress}"));
                assert_eq!(report["transport"], "embedded");
            }
        }
    }
}

/// The progress modes take turns, so that each op meets both, and so does each number of ranks.
fn verify_on_libfabric(ops: &[&str]) {
    for (turn, op) in ops.iter().enumerate() {
        for ranks in 1..=9 {
            let progress = PROGRESS[(turn + ranks as usize) % 2];
            let report = verify(op, ranks, AWKWARD, &format!("--transport libfabric {progress}"));
            assert_eq!(report["transport"], "libfabric");
        }
    }
}

#[test]
fn the_collectives_verify_for_one_to_nine_ranks_on_libfabric() {
    verify_on_libfabric(&OPS[..4]);
}

#[test]
fn the_other_ops_verify_for_one_to_nine_ranks_on_libfabric() {
    verify_on_libfabric(&OPS[4..]);
}

fn verify_allreduce_on(flags: &str, provider: &str) {
    for (ranks, bytes) in [(5, 8_000_008), (1, 8_000_008), (5, 0), (5, 24)] {
        assert_eq!(verify("allreduce", ranks, bytes, flags)["provider"], provider);
    }
}

#[test]
fn allreduce_verifies_large_lone_empty_and_tiny_on_tcp() {
    verify_allreduce_on(TCP, "tcp;ofi_rxm");
}

#[test]
fn allreduce_verifies_large_lone_empty_and_tiny_on_shm() {
    verify_allreduce_on(SHM, "shm");
}

#[test]
fn allreduce_verifies_large_lone_empty_and_tiny_on_sockets() {
    verify_allreduce_on(SOCKETS, "sockets");
}

#[test]
fn every_op_verifies_a_vector_of_many_pieces() {
    for (turn, op) in OPS.into_iter().enumerate() {
        verify(op, 4, LONG, &format!("{EMBEDDED} {}", PROGRESS[turn % 2]));
        verify(op, 3, LONG, &format!("{SHM} {}", PROGRESS[1 - turn % 2]));
    }
}

#[test]
fn every_op_verifies_no_bytes_and_one_element() {
    for op in OPS {
        for bytes in [0, 8] {
            verify(op, 3, bytes, EMBEDDED);
        }
    }
}

#[test]
fn ops_that_do_not_add_take_any_number_of_bytes() {
    for op in ["broadcast", "alltoall", "pingpong", "rma", "rma-dynamic"] {
        for bytes in [1, 300_001] {
            verify(op, 3, bytes, EMBEDDED);
        }
    }
}

#[test]
fn ten_ranks_on_four_nodes_set_up_only_their_two_neighbours() {
    for op in ["rma", "rma-dynamic"] {
        for transport in [EMBEDDED, TCP] {
            let report = verify(op, 10, AWKWARD, &format!("{transport} --ranks-per-node 3"));
            assert_eq!(report["peers_set_up"], 2, "{op} {transport}");
        }
    }
}

#[test]
fn a_node_may_hold_the_whole_job() {
    for op in ["rma", "rma-dynamic"] {
        verify(op, 3, AWKWARD, &format!("{EMBEDDED} --ranks-per-node 8"));
    }
}

#[test]
fn the_most_ranks_that_one_machine_may_start_verify() {
    verify("broadcast", 256, 8, &format!("{EMBEDDED} --progress inline"));
}
