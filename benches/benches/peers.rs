//! `cargo bench -p pinlane-benches -- --help` says what this measures and how to narrow it.

fn main() -> std::process::ExitCode {
    pinlane_benches::main()
}
