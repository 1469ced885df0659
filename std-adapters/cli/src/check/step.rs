//! One line of what `pinlane check` reports.

use serde::Serialize;

#[derive(Serialize)]
pub(super) struct Step {
    pub(super) step: &'static str,
    pub(super) result: String,
}
