//! Memory that the application lends by pointer, and goes on using.

mod cache;
mod check;
mod error;
mod leaks;
mod loan;
mod view;

pub use cache::{
    Invalidation, RegistrationCache, RegistrationCacheBuilder, RegistrationCacheStats, Retention,
};
pub use error::{LendError, LoanError, StillInUse};
pub use loan::Loan;
pub use view::View;
