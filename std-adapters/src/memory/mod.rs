//! Owned pages.
