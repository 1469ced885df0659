//! Memory that the application lends by pointer, and goes on using.

mod cache;
mod check;
mod error;
mod loan;
mod view;

pub use cache::{RegistrationCache, RegistrationCacheBuilder, RegistrationCacheStats, Retention};
pub use error::{LendError, StillInUse};
pub use loan::Loan;
pub use view::View;
