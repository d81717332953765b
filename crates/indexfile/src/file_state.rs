//! What is recorded of an index file.

use std::ops::RangeInclusive;

use crate::{Header, Timestamp, name};

/// One file at one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct FileState {
    /// The file's name, which is 17 digits.
    pub name: u64,
    /// Its header.
    pub header: Header,
    /// The earliest and latest time in it, if known. The header does not tell, since a clock can step back.
    pub span: Option<RangeInclusive<Timestamp>>,
}

impl FileState {
    /// Puts together a state that was saved elsewhere.
    pub fn new(name: u64, header: Header, span: Option<RangeInclusive<Timestamp>>) -> Self {
        Self { name, header, span }
    }

    /// The file's name as it is spelled.
    pub fn file_name(&self) -> String {
        name::format(self.name)
    }
}
