//! What these tests share.

use std::fmt::Debug;
use std::sync::Arc;

use pinlane::domain::{Accelerator, DomainError};
use pinlane::memory::Vendor;
use pinlane_test_support::{StandIn, error_log, isolated, isolated_rounds};

pub(crate) type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

pub(crate) const GPUS: [StandIn; 4] =
    [StandIn::Cuda, StandIn::Hip(5), StandIn::Hip(6), StandIn::Hip(7)];

/// Runs `body` in a process that has `stand_ins`. Whatever it leaks fails the test.
pub(crate) fn with(stand_ins: &[StandIn], body: impl FnOnce()) {
    isolated(|command| StandIn::install(stand_ins, command), body);
}

/// Runs `body` once for each GPU library, in a process that has uGNI as well.
pub(crate) fn with_each_gpu(body: impl FnOnce(StandIn)) {
    isolated_rounds(
        |command, round| StandIn::install(&[GPUS[round], StandIn::Ugni], command),
        |round| {
            body(GPUS[round]);
            round + 1 < GPUS.len()
        },
    );
}

pub(crate) fn open_gpu(library: StandIn, ordinal: u32) -> Result<Arc<Accelerator>, DomainError> {
    Accelerator::open(if library == StandIn::Cuda { Vendor::Cuda } else { Vendor::Hip }, ordinal)
}

/// Bytes that differ from their neighbours and from a stand-in's rubbish.
pub(crate) fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|index| (index % 151) as u8).collect()
}

#[track_caller]
pub(crate) fn assert_mentions(error: impl ToString, words: &[&str]) {
    let text = error.to_string();
    assert!(words.iter().all(|word| text.contains(word)), "{text:?} lacks one of {words:?}");
}

/// Checks that a domain was not opened because of something missing, which `words` name.
#[track_caller]
pub(crate) fn assert_missing(opened: Result<impl Debug, DomainError>, words: &[&str]) {
    let error = opened.unwrap_err();
    assert!(matches!(error, DomainError::Unavailable { .. }), "{error:?}");
    assert_mentions(error, words);
}

/// Runs `body`, and gives the errors that it reported through `tracing` on this thread.
pub(crate) fn reports_of<T>(body: impl FnOnce() -> T) -> (T, Vec<String>) {
    let (subscriber, errors) = error_log();
    let result = tracing::subscriber::with_default(subscriber, body);
    (result, errors.try_iter().collect())
}
