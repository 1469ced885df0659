//! `--op paged` moves the right bytes to the right places.

use crate::checksums::block;
use crate::support::run;

#[track_caller]
fn verify(ranks: u32, pages: u64, bytes: u64, flags: &str) {
    let sizes = format!("--ranks {ranks} --pages {pages} --size {bytes}");
    let report = run(&format!("run --op paged {sizes} --iters 2 --json {flags}")).json();
    let checksum: u128 = (1..=pages).map(|factor| block(factor.into(), bytes.into())).sum();
    assert_eq!(report["checksum"], (checksum as u64).to_string(), "{sizes} {flags}");
    assert_eq!((&report["op"], &report["verified"]), (&"paged".into(), &true.into()));
    assert_eq!((&report["pages"], &report["bytes"]), (&pages.into(), &bytes.into()));
}

#[test]
fn paged_writes_verify_on_every_transport() {
    for transport in ["--transport embedded", "--provider tcp;ofi_rxm", "--provider shm"] {
        verify(2, 1000, 4099, &format!("{transport} --progress thread"));
        verify(3, 5, 300_001, &format!("{transport} --progress inline"));
    }
}

#[test]
fn paged_writes_verify_alone_empty_tiny_and_by_the_hundred_thousand() {
    for (ranks, pages, bytes) in [(1, 7, 100), (2, 3, 0), (4, 1, 1), (2, 100_000, 3)] {
        verify(ranks, pages, bytes, "--transport embedded");
    }
}

#[test]
fn the_report_and_a_refusal_count_the_pages() {
    let ended = run("--op paged --transport embedded --iters 1");
    assert!(ended.stdout.starts_with("paged of 1024 pages of 4 KiB on 2 ranks"), "{ended:#?}");
    assert!(run("--transport embedded --size 8 --json").json().get("pages").is_none());
    for size in ["1T", "18446744073709551615"] {
        let ended = run(&format!("--op paged --transport embedded --pages 1000 --size {size}"));
        ended.assert_failure("lower --size, --pages or --ranks");
    }
}
