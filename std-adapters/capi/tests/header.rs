//! `include/pinlane.h` is what cbindgen makes of the source.

use std::path::Path;
use std::{env, fs};

#[test]
fn the_header_is_current() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let config = cbindgen::Config::from_file(root.join("cbindgen.toml")).unwrap();
    let builder = cbindgen::Builder::new().with_config(config).with_src(root.join("src/lib.rs"));
    let mut generated = Vec::new();
    builder.generate().unwrap().write(&mut generated);

    let path = root.join("include/pinlane.h");
    let is_current = fs::read(&path).is_ok_and(|header| header == generated);
    if !is_current && env::var_os("PINLANE_WRITE_HEADER").is_some() {
        fs::write(&path, generated).unwrap();
        return;
    }
    assert!(is_current, "run `PINLANE_WRITE_HEADER=1 cargo test -p pinlane-capi --test header`");
}
