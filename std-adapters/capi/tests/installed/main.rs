//! C and C++ programs, built against the installed files and run under Valgrind.

mod install;
mod plugins;
mod support;

use std::process::Command;
use std::sync::LazyLock;

use pinlane_test_support::StandIn;
use support::{Linkage, PREFIX, Program, run};

const C: [&str; 2] = ["cc", "-std=c99"];

fn build_suites(linkage: Linkage) -> Program {
    let files = [&["main", "streams"][..], &SUITES, &EMBEDDING_SUITES].concat();
    let sources: Vec<_> = files.iter().map(|file| format!("tests/c/{file}.c")).collect();
    let sources: Vec<_> = sources.iter().map(String::as_str).chain(["-ldl"]).collect();
    Program::build(C, &sources, linkage, &["pinlane"])
}

static SHARED: LazyLock<Program> = LazyLock::new(|| build_suites(Linkage::Shared));

/// The suites that need no library but ours.
const SUITES: [&str; 6] = ["allocators", "arguments", "domains", "engine", "pool", "sources"];
const EMBEDDING_SUITES: [&str; 5] = ["batch", "cache", "freelist", "lent", "reentry"];

fn pass(mut program: Command, suites: &[&str]) {
    assert_eq!(run(program.args(suites)).lines().collect::<Vec<_>>(), suites);
}

#[test]
fn c_passes_with_the_shared_library() {
    pass(SHARED.under_valgrind(), &SUITES);
}

#[test]
fn c_passes_with_the_static_library() {
    pass(build_suites(Linkage::Static).under_valgrind(), &SUITES);
}

#[test]
fn what_a_runtime_embeds_passes_with_the_shared_library() {
    pass(SHARED.under_valgrind(), &EMBEDDING_SUITES);
}

#[test]
fn a_watched_cache_misses_after_a_remap() {
    pass(SHARED.command(), &["watched"]);
}

#[test]
fn buffers_go_back_in_the_order_of_a_stream() {
    let mut program = SHARED.command();
    StandIn::install(&[StandIn::Cuda], &mut program);
    // That replaced the search path.
    program.env("LD_PRELOAD", PREFIX.join("lib/libpinlane.so.0"));
    pass(program, &["streams"]);
}

#[test]
fn lent_memory_that_fails_to_deregister_is_reported() {
    pass(SHARED.command(), &["lent_for_good"]);
}

#[test]
fn cpp_passes_with_either_library() {
    for linkage in [Linkage::Shared, Linkage::Static] {
        let program =
            Program::build(["c++", "-std=c++17"], &["tests/c/owners.cpp"], linkage, &["pinlane"]);
        assert_eq!(run(&mut program.under_valgrind()).trim(), env!("CARGO_PKG_VERSION"));
    }
}

#[test]
fn our_libfabric_domain_issues_keys() {
    pass(SHARED.under_valgrind(), &["libfabric"]);
}

#[test]
fn the_ugni_cuda_and_hip_domains_work_on_their_stand_ins() {
    let mut program = SHARED.command();
    StandIn::install(&[StandIn::Ugni, StandIn::Cuda, StandIn::Hip(7)], &mut program);
    // That replaced the search path.
    program.env("LD_PRELOAD", PREFIX.join("lib/libpinlane.so.0"));
    pass(program, &["stand_ins"]);
}

#[test]
fn memory_that_fails_to_deregister_stays_mapped_and_keeps_its_domain() {
    pass(SHARED.command(), &["failed_deregistration"]);
}

#[test]
fn the_example_moves_a_message_through_its_own_libfabric_domain() {
    let (source, packages) = (["examples/bounce_buffers.c"], ["pinlane", "libfabric"]);
    let example = Program::build(C, &source, Linkage::Shared, &packages);
    assert_eq!(run(&mut example.under_valgrind()), "received \"hello from a bounce buffer\"\n");
}
