//! Where things are: the ranks of a node, the layout of its segment, and the way to each place.

pub(super) mod node;
pub(super) mod place;
pub(super) mod plan;
pub(super) mod topology;
