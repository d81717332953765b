//! What readers see: the view of the files, and the positions of consumer groups.

pub(crate) mod origin;
pub(crate) mod positions;
pub(crate) mod view;
