//! Compiles the loops of the C peers, when the `c-peers` feature asks for them.

fn main() {
    println!("cargo::rerun-if-changed=c");
    println!("cargo::rerun-if-changed=../std-adapters/capi/include");
    #[cfg(feature = "c-peers")]
    c_peers::build();
    #[cfg(feature = "ucx-cache")]
    build_ucx_cache();
}

#[cfg(feature = "ucx-cache")]
fn build_ucx_cache() {
    println!("cargo::rerun-if-env-changed=PINLANE_BENCH_UCX");
    let prefix = std::env::var("PINLANE_BENCH_UCX").expect("scripts/bench sets PINLANE_BENCH_UCX");
    let library = format!("\"{prefix}/lib/libucs.so.0\"");
    let mut build = cc::Build::new();
    // As system headers, so that their warnings are not shown as ours.
    build.flag(format!("-isystem{prefix}/include"));
    build.file("c/ucx_cache.c").define("LIBUCS", &*library);
    build.opt_level(3).define("NDEBUG", None).compile("peer_ucx_cache");
}

#[cfg(feature = "c-peers")]
mod c_peers {
    use std::env;
    use std::path::PathBuf;
    use std::process::{Command, exit};

    /// Static, because a shared DPDK loads every device driver that is installed.
    const DPDK_LIBRARIES: [&str; 6] =
        ["rte_mempool_ring", "rte_mempool", "rte_ring", "rte_eal", "rte_telemetry", "rte_kvargs"];

    pub(super) fn build() {
        let mut dpdk = optimised("c/dpdk.c");
        dpdk.define("_GNU_SOURCE", None)
            .flags(pkg_config("--cflags", "libdpdk").split_whitespace());
        dpdk.compile("peer_dpdk");
        optimised("c/ucx.c").compile("peer_ucx");
        let mut ours = optimised("c/pinlane.c");
        ours.include("../std-adapters/capi/include").compile("peer_pinlane");
        ours.define("SHARED", None).compile("peer_pinlane_shared");
        link_our_c_library();
        optimised("c/mimalloc.c").compile("peer_mimalloc");
        optimised("c/ck.c").compile("peer_ck");
        optimised("c/moodycamel.cpp").cpp(true).std("c++17").compile("peer_moodycamel");

        println!("cargo::rustc-link-search={}", pkg_config("--variable=libdir", "libdpdk").trim());
        for library in DPDK_LIBRARIES {
            // Whole, because they register themselves from constructors.
            println!("cargo::rustc-link-lib=static:+whole-archive,-bundle={library}");
        }
        for library in ["bsd", "numa", "ucs"] {
            println!("cargo::rustc-link-lib={library}");
        }
    }

    /// Cargo cannot make one crate depend on another's C library, so `scripts/bench` builds it first.
    fn link_our_c_library() {
        let out = PathBuf::from(env::var_os("OUT_DIR").expect("cargo sets it"));
        let profile = out.ancestors().nth(3).expect("it is PROFILE/build/CRATE/out");
        let archive = profile.join("libpinlane.a");
        if !archive.exists() {
            println!("cargo::warning=run `cargo build -p pinlane-capi` with this profile first");
        }
        println!("cargo::rerun-if-changed={}", archive.display());
        println!("cargo::rustc-link-search=native={}", profile.display());
        println!("cargo::rustc-link-lib=static:-bundle=pinlane");
    }

    fn optimised(file: &str) -> cc::Build {
        let mut build = cc::Build::new();
        build.file(file).opt_level(3).define("NDEBUG", None);
        build
    }

    fn pkg_config(question: &str, package: &str) -> String {
        match Command::new("pkg-config").args([question, package]).output() {
            Ok(output) if output.status.success() => String::from_utf8_lossy(&output.stdout).into(),
            _ => {
                eprintln!("pkg-config does not know {package}; scripts/bench installs the C peers");
                exit(1);
            }
        }
    }
}
