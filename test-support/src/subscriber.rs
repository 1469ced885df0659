//! A `tracing` subscriber is the user's code, and can panic like any other hook.

use tracing::{Event, Metadata, Subscriber, span};

use crate::isolated;

/// Runs `body` [`isolated`], in a process where every `tracing` event of `module` panics.
pub fn with_a_panicking_subscriber(module: &'static str, body: impl FnOnce()) {
    isolated(
        |_| {},
        || {
            tracing::subscriber::set_global_default(Panicking(module)).expect("the process is new");
            body();
        },
    );
}

struct Panicking(&'static str);

impl Subscriber for Panicking {
    fn enabled(&self, event: &Metadata<'_>) -> bool {
        event.target().starts_with(self.0)
    }

    fn event(&self, _: &Event<'_>) {
        panic!("the log is broken");
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}

    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}

    fn enter(&self, _: &span::Id) {}

    fn exit(&self, _: &span::Id) {}
}
