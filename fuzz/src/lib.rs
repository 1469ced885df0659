//! Reference models of pinlane, driven by fuzzers and seeded tests.

pub mod bitmap;
pub mod decoders;
pub mod lanes;
pub mod membership;
pub mod pool;
pub mod ranges;
pub mod staging;
pub mod table;

/// Makes a model into a program: a fuzzer under cargo-fuzz, and otherwise one that replays the
/// files named on its command line.
#[macro_export]
macro_rules! target {
    ($model:ident) => {
        libfuzzer_sys::fuzz_target!(|data: &[u8]| $crate::$model::run(data));

        #[cfg(not(fuzzing))]
        fn main() -> std::io::Result<()> {
            for path in std::env::args_os().skip(1) {
                $crate::$model::run(&std::fs::read(path)?);
            }
            Ok(())
        }
    };
}
