//! Compiles the loops of the C peers, when the `c-peers` feature asks for them.

fn main() {
    println!("cargo::rerun-if-changed=c");
    println!("cargo::rerun-if-changed=../std-adapters/capi/include");
    #[cfg(feature = "c-peers")]
    c_peers::build();
}

#[cfg(feature = "c-peers")]
mod c_peers {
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
        optimised("c/from_c.c").include("../std-adapters/capi/include").compile("peer_from_c");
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
