//! The ways to open an index.

use std::path::{Path, PathBuf};

use segment::Category;

use crate::index::Access;
use crate::{Error, Geometry, IndexWriter, Result, Survey};

/// How to open an index. Keeping a second writer out of its directory is up to the caller.
#[derive(Clone, Debug)]
pub struct Options {
    access: Access,
    slots: u32,
    entries: u32,
    recorded: Option<Geometry>,
}

impl Options {
    /// The defaults. New files are made in `staging`, best on the index's file system, and then moved into place.
    pub fn new(staging: impl Into<PathBuf>) -> Self {
        let slots = Geometry::DEFAULT.slots();
        let entries = Geometry::DEFAULT.entries();
        let access = Access { staging: staging.into(), filter_dir: None, read_only: false };
        Self { access, slots, entries, recorded: None }
    }

    /// How many slots the files of a new index have: 5,000,000 by default. Existing files win.
    #[must_use]
    pub fn slots(mut self, slots: u32) -> Self {
        self.slots = slots;
        self
    }

    /// The count at which the files of a new index are full: 20,000,000 by default. Existing files win.
    #[must_use]
    pub fn entries(mut self, entries: u32) -> Self {
        self.entries = entries;
        self
    }

    /// The geometry that this index is known to have had, so that it need not be inferred.
    #[must_use]
    pub fn recorded(mut self, geometry: Option<Geometry>) -> Self {
        self.recorded = geometry;
        self
    }

    /// Where [`Index::add_filter`](crate::Index::add_filter) keeps a filter for each full file, which makes a lookup that
    /// misses several times quicker. Each is a tenth of its file's size, and can be removed while the index is closed.
    /// By default there are none.
    #[must_use]
    pub fn filter_dir(mut self, dir: impl Into<PathBuf>) -> Self {
        self.access.filter_dir = Some(dir.into());
        self
    }

    /// Changes no byte on the disk, and copies what it reads. Keys that are put stay in memory.
    #[must_use]
    pub fn read_only(mut self, read_only: bool) -> Self {
        self.access.read_only = read_only;
        self
    }

    /// Opens the index in `dir` as of its last sync. The first key creates the directory and the first file. To catch up
    /// with your records, put the keys from [`IndexWriter::last_physical_offset`] on again.
    ///
    /// A writer reads all entries of the newest file, to finish a sync that a crash interrupted. If you save the
    /// [`state`](IndexWriter::state) after each sync, [`Survey::open`] avoids that.
    ///
    /// # Errors
    /// As for [`survey`](Self::survey) and [`Survey::open`], or a file has the wrong size or a damaged header.
    pub fn open(&self, dir: impl AsRef<Path>) -> Result<IndexWriter> {
        let survey = self.survey(dir)?;
        if let Some(path) = survey.unusable().next() {
            return Err(Error::new(
                Category::Unsupported,
                &path,
                "its size or its count differs from the other files'",
            ));
        }
        survey.open_all()
    }

    /// Reads the headers in `dir` and works out the geometry, so that the caller can choose how much to trust.
    ///
    /// # Errors
    /// The files cannot be read or do not tell their geometry, or the one that was set is out of range.
    pub fn survey(&self, dir: impl AsRef<Path>) -> Result<Survey> {
        let dir = dir.as_ref();
        let configured = Geometry::new(self.slots, self.entries).ok_or_else(|| {
            let cause = format!(
                "an index file needs at least 1 slot and 2 entries, in less than 2 GiB; got {} slots and {} entries",
                self.slots, self.entries
            );
            Error::new(Category::InvalidInput, dir, cause)
        })?;
        Survey::take(dir, self.access.clone(), self.recorded, configured)
    }
}
