//! Gives the shared library its soname, which `scripts/install-c` installs it under.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-link-arg-cdylib=-Wl,-soname,libpinlane.so.0");
}
