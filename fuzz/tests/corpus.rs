//! Replays the inputs that fuzzing found worth keeping. `scripts/fuzz --keep` chooses them.

use std::fs;
use std::path::{Path, PathBuf};

fn files(directory: &str) -> Vec<PathBuf> {
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join(directory);
    fs::read_dir(directory).unwrap().map(|file| file.unwrap().path()).collect()
}

macro_rules! replay {
    ($($target:ident),*) => {
        $(
            #[test]
            fn $target() {
                for path in files(concat!("corpus/", stringify!($target))) {
                    println!("replaying {}", path.display());
                    pinlane_fuzz::$target::run(&fs::read(path).unwrap());
                }
            }
        )*

        const TARGETS: &[&str] = &[$(stringify!($target)),*];
    };
}

replay!(bitmap, decoders, lanes, membership, pool, ranges, staging, table);

#[test]
fn every_target_has_a_corpus_and_together_they_stay_small() {
    let mut bytes = 0;
    for source in files("fuzz_targets") {
        let target = source.file_stem().unwrap().to_str().unwrap();
        assert!(TARGETS.contains(&target), "{target} is not replayed");
        let corpus = files(&format!("corpus/{target}"));
        assert!((1..100).contains(&corpus.len()), "{target} has {} inputs", corpus.len());
        bytes += corpus.iter().map(|path| path.metadata().unwrap().len()).sum::<u64>();
    }
    assert!(bytes < 200_000, "the corpus has grown to {bytes} bytes");
}
