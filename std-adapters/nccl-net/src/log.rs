//! Hands the `tracing` events of the plugin, and of its own copy of pinlane, to NCCL's logger.

use std::ffi::{CString, c_int};
use std::io::{self, Write};
use std::sync::Mutex;

use tracing::{Level, Metadata};
use tracing_subscriber::fmt::MakeWriter;

use crate::abi::{LOG_INFO, LOG_INIT_AND_NET, LOG_WARN, Logger};
use crate::lock;

static LOGGER: Mutex<Option<Logger>> = Mutex::new(None);

pub(crate) fn send_to(logger: Option<Logger>) {
    *lock(&LOGGER) = logger;
    let format = tracing_subscriber::fmt().without_time().with_level(false).with_target(false);
    // It fails if an earlier `init` has done it.
    let _ = format.with_writer(AtLevel(LOG_INFO)).try_init();
}

struct AtLevel(c_int);

impl MakeWriter<'_> for AtLevel {
    type Writer = Self;

    fn make_writer(&self) -> Self {
        Self(self.0)
    }

    fn make_writer_for(&self, event: &Metadata<'_>) -> Self {
        Self(if *event.level() <= Level::WARN { LOG_WARN } else { LOG_INFO })
    }
}

/// Each write is one whole event.
impl Write for AtLevel {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        let (logger, text) = (*lock(&LOGGER), CString::new(event.trim_ascii())?);
        if let Some(logger) = logger {
            let (file, format) = (c"pinlane".as_ptr(), c"NET/pinlane: %s".as_ptr());
            // SAFETY: NCCL's logger works on any thread, and the format takes one string.
            unsafe { logger(self.0, LOG_INIT_AND_NET, file, 0, format, text.as_ptr()) };
        }
        Ok(event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
