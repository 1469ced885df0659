//! `tracing` subscribers: one that listens, and one that panics, as any hook of the user's can.

use std::fmt::{Debug, Write};
use std::sync::mpsc::{self, Receiver};

use tracing::field::Field;
use tracing::{Event, Level, Metadata, Subscriber, span};

use crate::isolated;

/// A subscriber that gives `hear` each event that `wants` accepts.
pub fn listener(
    wants: impl Fn(&Metadata<'_>) -> bool + Send + Sync + 'static,
    hear: impl Fn(&Event<'_>) + Send + Sync + 'static,
) -> impl Subscriber + Send + Sync {
    Listener { wants, hear }
}

/// A subscriber, and the text of each error that it hears.
pub fn error_log() -> (impl Subscriber + Send + Sync, Receiver<String>) {
    let (sender, lines) = mpsc::channel();
    let hear = move |event: &Event<'_>| {
        let mut line = String::new();
        event.record(&mut |_: &Field, value: &dyn Debug| write!(line, "{value:?} ").unwrap());
        // A global subscriber outlives the test that reads it.
        let _ = sender.send(line);
    };
    (listener(|event| *event.level() == Level::ERROR, hear), lines)
}

/// Runs `body` [`isolated`], in a process where every `tracing` event of `module` panics.
pub fn with_a_panicking_subscriber(module: &'static str, body: impl FnOnce()) {
    isolated(
        |_| {},
        || {
            let panicking = listener(
                move |event| event.target().starts_with(module),
                |_| panic!("the log is broken"),
            );
            tracing::subscriber::set_global_default(panicking).expect("the process is new");
            body();
        },
    );
}

struct Listener<W, H> {
    wants: W,
    hear: H,
}

impl<W, H> Subscriber for Listener<W, H>
where
    W: Fn(&Metadata<'_>) -> bool + 'static,
    H: Fn(&Event<'_>) + 'static,
{
    fn enabled(&self, event: &Metadata<'_>) -> bool {
        (self.wants)(event)
    }

    fn event(&self, event: &Event<'_>) {
        (self.hear)(event);
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}
