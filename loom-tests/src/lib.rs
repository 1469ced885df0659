//! What the models in `tests/` share. Run them with `scripts/loom`.

#![cfg(pinlane_loom)]

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::sync::{Arc, Mutex};

/// Explores every interleaving of `model` with at most `preemptions` preemptions.
pub fn check(preemptions: usize, model: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(preemptions);
    // Either limit would end a run early and call it a pass.
    builder.max_duration = None;
    builder.max_permutations = None;
    builder.check(model);
}

/// As [`check`], and the values that `model` returns must be exactly `expected`: a model that
/// never reaches one side of its race proves nothing about that side.
pub fn check_outcomes<T: Ord + Debug + Send + 'static>(
    preemptions: usize,
    expected: impl IntoIterator<Item = T>,
    model: impl Fn() -> T + Send + Sync + 'static,
) {
    let reached = Arc::new(Mutex::new(BTreeSet::new()));
    let record = Arc::clone(&reached);
    check(preemptions, move || {
        let outcome = model();
        record.lock().unwrap().insert(outcome);
    });
    assert_eq!(*reached.lock().unwrap(), expected.into_iter().collect(), "outcomes reached");
}
