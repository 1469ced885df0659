//! An intrusive Treiber stack.
