//! Keeps the plugin mapped after `dlclose`, since threads and thread-local destructors outlive that.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-link-arg-cdylib=-Wl,-z,nodelete");
}
