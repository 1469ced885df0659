//! How big a rank's part of a window is, and how displacements count within it.

use std::fmt;

/// The size of one rank's part of a window, and the unit in which peers count their way into it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Shape {
    /// In bytes.
    pub size: u64,
    /// The bytes in one step of a displacement. It is never 0.
    pub displacement_unit: u32,
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} bytes (displacement unit {})", self.size, self.displacement_unit)
    }
}
