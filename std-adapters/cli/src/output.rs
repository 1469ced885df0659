//! Standard output and standard error, either of which may have been closed.

use std::fmt::{Display, Write as _};
use std::io::{self, ErrorKind, Write as _};

use anyhow::{Context, Result};
use serde::Serialize;

/// Prints a result. A reader that has seen enough, such as `head`, is not a failure.
pub(crate) fn print(text: &str) -> Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(text.as_bytes()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write to standard output"),
    }
}

pub(crate) fn print_json(value: &impl Serialize) -> Result<()> {
    print(&(serde_json::to_string(value)? + "\n"))
}

/// Prints the one message of a failure, in one write so that other ranks cannot split it.
pub(crate) fn complain(message: impl Display) {
    // There is nowhere left to report that standard error is closed.
    let _ = io::stderr().write_all(format!("pinlane: {message}\n").as_bytes());
}

/// An error and its causes on one line, less any cause that its parent has already quoted.
pub(crate) fn describe(error: &anyhow::Error) -> String {
    let mut line = error.to_string();
    for cause in error.chain().skip(1).map(ToString::to_string) {
        if !line.contains(&cause) {
            line = format!("{line}: {cause}");
        }
    }
    line
}

/// A heading, and under it two aligned columns.
pub(crate) fn table(heading: &str, rows: &[(impl AsRef<str>, String)]) -> String {
    let width = rows.iter().map(|(label, _)| label.as_ref().len()).max().unwrap_or(0);
    rows.iter().fold(format!("{heading}\n"), |mut text, (label, value)| {
        let _ = writeln!(text, "  {:width$}  {value}", label.as_ref());
        text
    })
}

/// "1 rank" or "2 ranks".
pub(crate) fn counted(count: impl Into<u64>, noun: &str) -> String {
    match count.into() {
        1 => format!("1 {noun}"),
        count => format!("{count} {noun}s"),
    }
}
