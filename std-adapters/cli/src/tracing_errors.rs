//! Catches the errors that the library can report only through `tracing`, such as a destructor's.

use std::fmt::Debug;
use std::sync::{Arc, OnceLock};

use anyhow::{Result, anyhow};
use tracing::field::Field;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Level, Metadata, Subscriber};

/// Runs `work`, and fails with the first error that it reports on this thread, if there is one.
pub(crate) fn as_failures<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let first = Arc::new(FirstError(OnceLock::new()));
    let outcome = tracing::subscriber::with_default(Arc::clone(&first), work);
    first.0.get().map_or(outcome, |report| Err(anyhow!(report.clone())))
}

struct FirstError(OnceLock<String>);

impl Subscriber for FirstError {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        *metadata.level() == Level::ERROR
    }

    fn event(&self, event: &Event<'_>) {
        let mut parts = Vec::new();
        event.record(&mut |field: &Field, value: &dyn Debug| {
            if matches!(field.name(), "message" | "error") {
                parts.push(format!("{value:?}"));
            }
        });
        self.0.get_or_init(|| parts.join(": "));
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}
