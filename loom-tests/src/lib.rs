//! What the models in `tests/` share. Run them with `scripts/loom`.

#![cfg(pinlane_loom)]

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::ops::Deref;
use std::sync::{Arc, Mutex};

use loom::thread::{self, JoinHandle};

/// Runs `work` on a new thread, with what `shared` points to.
///
/// Pass the standard library's `Arc`, unless the model is about who frees the value. loom sees the
/// count of its own `Arc`, which orders the threads and so can hide a missing ordering.
pub fn spawn<P: Deref + Clone + 'static, T: 'static>(
    shared: &P,
    work: impl FnOnce(&P::Target) -> T + 'static,
) -> JoinHandle<T> {
    let shared = shared.clone();
    thread::spawn(move || work(&shared))
}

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
