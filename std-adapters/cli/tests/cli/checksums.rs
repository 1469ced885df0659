//! What each op must report, in closed form. It shares no code with the binary.

use crate::support::Ended;

pub(crate) const OPS: [&str; 8] = [
    "allreduce",
    "tree-allreduce",
    "broadcast",
    "reduce",
    "alltoall",
    "pingpong",
    "rma",
    "rma-dynamic",
];

/// The checksum of `bytes` of the vector whose element `i` is `factor * (i + 1)`.
pub(crate) fn block(factor: u128, bytes: u128) -> u128 {
    let whole = bytes / 8;
    let squares = whole * (whole + 1) * (2 * whole + 1) / 6;
    let partial = factor * (whole + 1) % (1 << (8 * (bytes % 8)));
    factor * squares + (whole + 1) * partial
}

fn checksum(op: &str, ranks: u128, bytes: u128) -> u64 {
    let (previous, next) = (ranks - 1, 1 % ranks);
    let factors = match op {
        "allreduce" | "tree-allreduce" | "reduce" => vec![(1..=ranks).sum()],
        "broadcast" | "pingpong" => vec![1],
        "alltoall" => (0..ranks).map(|source| source * ranks + 1).collect(),
        "rma" | "rma-dynamic" => {
            vec![3 * previous + 1, 3 * next + 2, 3 * previous + 3, 3 * next + 3]
        }
        _ => panic!("no closed form for {op}"),
    };
    factors.into_iter().map(|factor| block(factor, bytes)).sum::<u128>() as u64
}

/// Checks the report of a job against its closed form, and gives the report.
#[track_caller]
pub(crate) fn assert_verified(
    ended: &Ended,
    op: &str,
    ranks: u32,
    bytes: u64,
) -> serde_json::Value {
    let report = ended.json();
    let checksum = checksum(op, ranks.into(), bytes.into()).to_string();
    assert_eq!(report["op"], op, "{ended:#?}");
    assert_eq!(report["ranks"], ranks, "{ended:#?}");
    assert_eq!(report["bytes"], bytes, "{ended:#?}");
    assert_eq!(report["verified"], true, "{ended:#?}");
    assert_eq!(report["checksum"], checksum, "{}", ended.command);
    report
}
