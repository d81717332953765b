//! Positional file I/O without a mapping, and the file lock that excludes a second writer.

use std::fs::{File, Metadata, OpenOptions};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use crate::claim::{Claim, FileId, Usage};
use crate::error::if_present;
use crate::operation::Operation;
use crate::owner::Owner;
use crate::sys::CHUNK_BYTES;
use crate::{Error, Result, gate, sys};

/// The read size when scanning a file backwards. It exceeds `CHUNK_BYTES` because backward reads get no read-ahead.
const BACKWARD_CHUNK_BYTES: u64 = 1 << 20;

static ZEROS: [u8; CHUNK_BYTES] = [0; CHUNK_BYTES];

/// An open file that is read and written by position. Reads copy the data, so another process may modify the file.
///
/// Every fallible method returns the operating system's error together with the path. A method that would modify bytes
/// which this process has [mapped](crate#what-mapping-a-file-assumes) fails with
/// [`ResourceBusy`](io::ErrorKind::ResourceBusy).
#[derive(Debug)]
pub struct DataFile {
    pub(crate) file: File,
    path: PathBuf,
    id: OnceLock<FileId>,
}

#[allow(clippy::missing_errors_doc, reason = "the type's documentation covers them all")]
impl DataFile {
    /// Opens a file for reading. Returns `None` if the file does not exist.
    pub fn open(path: &Path) -> Result<Option<Self>> {
        if_present(Self::open_with(Operation::Open, path, &mut OpenOptions::new()))
    }

    /// Opens an existing file for reading and writing.
    pub fn open_writable(path: &Path) -> Result<Self> {
        Self::open_with(Operation::Open, path, OpenOptions::new().write(true))
    }

    /// Creates an empty file, or truncates the file if it exists.
    pub fn create(path: &Path) -> Result<Self> {
        Operation::Create.run(path, || {
            // Avoid `O_TRUNC`, which would truncate the file even if this process has it mapped. `resize` refuses that,
            // but needs an open descriptor to identify the file.
            let file = Self::open_or_create(path)?;
            if file.stat()? > 0 {
                file.resize(0)?;
            }
            Ok(file)
        })
    }

    /// Creates a sparse file of `len` zero bytes under a unique name in `staging`, to be [renamed](Self::rename) later.
    pub fn stage(staging: &Path, len: u64) -> Result<Self> {
        let path = gate::unused_name(staging);
        let file = match if_present(Self::create(&path))? {
            Some(file) => file,
            None => gate::create_dir_all(staging).and_then(|()| Self::create(&path))?,
        };
        file.set_len(len).inspect_err(|_| file.discard())?;
        Ok(file)
    }

    /// Like [`stage`](Self::stage), and allocates disk space for the whole file. A failure leaves no file behind.
    pub fn stage_allocated(staging: &Path, len: u64) -> Result<Self> {
        let file = Self::stage(staging, len)?;
        file.allocate(len).inspect_err(|_| file.discard())?;
        Ok(file)
    }

    pub(crate) fn open_or_create(path: &Path) -> io::Result<Self> {
        let mut options = OpenOptions::new();
        options.write(true).create(true);
        let Some(owner) = Owner::of_new_file(path) else { return Self::open_directly(path, &mut options) };
        match Self::open_directly(path, options.mode(owner.mode).create_new(true)) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {
                Self::open_directly(path, options.create_new(false))
            }
            created => created.and_then(|file| owner.apply_to(&file.file).map(|()| file)),
        }
    }

    fn open_with(operation: Operation<'_>, path: &Path, options: &mut OpenOptions) -> Result<Self> {
        operation.run(path, || Self::open_directly(path, options))
    }

    fn open_directly(path: &Path, options: &mut OpenOptions) -> io::Result<Self> {
        // Without `O_NONBLOCK`, opening would block for ever if the path were a named pipe.
        let file = options.read(true).custom_flags(libc::O_NONBLOCK).open(path)?;
        Ok(Self::new(file, path))
    }

    pub(crate) fn new(file: File, path: &Path) -> Self {
        Self { file, path: path.to_owned(), id: OnceLock::new() }
    }

    /// Returns the file's length, and caches its device and inode numbers. A later write needs those numbers to check
    /// that this process has not mapped the file, and would otherwise make another system call to get them.
    fn stat(&self) -> io::Result<u64> {
        let metadata = self.file.metadata()?;
        self.id.get_or_init(|| FileId::of(&metadata));
        Ok(metadata.len())
    }

    pub(crate) fn id(&self) -> io::Result<FileId> {
        if let Some(&id) = self.id.get() {
            return Ok(id);
        }
        let metadata = self.file.metadata()?;
        Ok(*self.id.get_or_init(|| FileId::of(&metadata)))
    }

    pub(crate) fn claim(&self, usage: Usage, range: Range<u64>) -> io::Result<Claim> {
        Claim::new(self.id()?, usage, range)
    }

    /// Checks that the file can be written from position `from` on. Fails if this process has any of those bytes
    /// mapped.
    pub fn check_writable_from(&self, from: u64) -> Result<()> {
        self.claim(Usage::Write, from..u64::MAX).map(drop).map_err(|cause| Error::new("write", &self.path, cause))
    }

    /// Renames the file to `path`, which must be on the same file system. Inherits the owner and mode of a replaced
    /// file.
    pub(crate) fn move_to(&mut self, path: &Path) -> Result<()> {
        Operation::Rename(path).run(&self.path, || {
            if let Some(replaced) = path.metadata().ok().filter(Metadata::is_file) {
                Owner::of_replacement(&replaced, path).apply_to(&self.file)?;
            }
            std::fs::rename(&self.path, path)
        })?;
        self.path = path.to_owned();
        Ok(())
    }

    /// Deletes a temporary file after a failure. Errors are ignored, so that the caller reports the original failure.
    pub(crate) fn discard(&self) {
        let _ = gate::remove_file(&self.path);
    }

    /// Returns the file's current path.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Returns the file's length in bytes.
    pub fn size(&self) -> Result<u64> {
        Operation::Read.run(&self.path, || self.stat())
    }

    /// Truncates the file to `len` bytes, or extends it with zeros.
    pub fn set_len(&self, len: u64) -> Result<()> {
        Operation::Resize.run(&self.path, || self.resize(len))
    }

    fn resize(&self, len: u64) -> io::Result<()> {
        let _claim = self.claim(Usage::Truncate, len..u64::MAX)?;
        self.file.set_len(len)
    }

    /// Disables read-ahead for this handle. Read-ahead fills the page cache with large pages, and a small write to such
    /// a page causes all of it to be written back.
    pub fn forgo_read_ahead(&self) {
        sys::forgo_read_ahead(&self.file);
    }

    /// Fills `buffer` with the bytes at `position`. Bytes beyond the end of the file read as zeros.
    pub fn read_at(&self, mut buffer: &mut [u8], mut position: u64) -> Result<()> {
        Operation::Read.run(&self.path, || {
            while !buffer.is_empty() {
                match self.file.read_at(buffer, position) {
                    Ok(0) => break,
                    Ok(read) => (buffer, position) = (&mut std::mem::take(&mut buffer)[read..], position + read as u64),
                    Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                    Err(error) => return Err(error),
                }
            }
            buffer.fill(0);
            Ok(())
        })
    }

    /// Writes all of `bytes` at `position`.
    pub fn write_at(&self, bytes: &[u8], position: u64) -> Result<()> {
        let range = position..position.saturating_add(bytes.len() as u64);
        Operation::Write(range.clone()).run(&self.path, || {
            let _claim = self.claim(Usage::Write, range)?;
            self.file.write_all_at(bytes, position)
        })
    }

    /// Writes like [`write_at`](Self::write_at), but skips the check that no other part of this process has mapped the
    /// bytes or is using them. The caller must already hold a [`Claim`] (an in-process reservation) on the byte range,
    /// as a segment's writer does.
    pub(crate) fn write_claimed(&self, bytes: &[u8], position: u64) -> Result<()> {
        Operation::Write(position..position + bytes.len() as u64)
            .run(&self.path, || self.file.write_all_at(bytes, position))
    }

    /// Reads `range` and writes it back unchanged, so that the next sync writes it to disk. After a failed sync, the
    /// kernel may mark pages as clean although they never reached the disk.
    pub fn rewrite(&self, range: Range<u64>) -> Result<()> {
        Operation::Write(range.clone()).run(&self.path, || {
            let _claim = self.claim(Usage::Borrow, range.clone())?;
            sys::rewrite(&self.file, range)
        })
    }

    /// Returns true if the file system copies on write. A full disk can then fail a write even to allocated space,
    /// which raises `SIGBUS` if the write goes through a mapping.
    pub(crate) fn is_copy_on_write(&self) -> io::Result<bool> {
        #[cfg(feature = "io-seam")]
        if crate::seam::is_copy_on_write(&self.path) {
            return Ok(true);
        }
        sys::is_copy_on_write(&self.file)
    }

    /// Allocates disk space for the file's first `len` bytes, and extends the file if it is shorter.
    pub fn allocate(&self, len: u64) -> Result<()> {
        Operation::Allocate.run(&self.path, || sys::allocate(&self.file, 0..len))
    }

    /// Syncs the file, which makes its length and contents durable.
    #[track_caller]
    pub fn sync(&self) -> Result<()> {
        Operation::Sync(0..u64::MAX).run_sync(&self.path, || self.file.sync_data())
    }

    /// Returns the position just after the file's last nonzero byte, or `from` if all bytes from `from` on are zero.
    ///
    /// The search runs backwards from the end of the file. It thus reads little more than the trailing zeros, and
    /// terminates even if a writer keeps appending. On Linux, holes and preallocated space are skipped without a read.
    pub fn nonzero_end(&self, from: u64) -> Result<u64> {
        let mut buffer = Vec::new();
        // List all data ranges before reading, because read-ahead can make preallocated space appear to hold data.
        for Range { start, mut end } in sys::data_ranges(&self.file, from..self.size()?).into_iter().rev() {
            while end > start {
                buffer.resize((end - start).min(BACKWARD_CHUNK_BYTES) as usize, 0);
                end -= buffer.len() as u64;
                self.read_at(&mut buffer, end)?;
                if let Some(last) = last_nonzero(&buffer) {
                    return Ok(end + last as u64 + 1);
                }
            }
        }
        Ok(from)
    }

    /// Zeroes the file from position `from` on, without filling holes. Returns true if any byte was changed.
    pub fn zero_from(&self, from: u64) -> Result<bool> {
        self.zero_with(from, Self::write_at)
    }

    pub(crate) fn zero_with(&self, from: u64, write: fn(&Self, &[u8], u64) -> Result<()>) -> Result<bool> {
        let mut changed = false;
        self.for_each_nonzero_chunk(from, |position, chunk| {
            changed = true;
            write(self, &ZEROS[..chunk.len()], position)
        })?;
        Ok(changed)
    }

    /// Copies the bytes from position `from` on to the start of `target`. Runs of zeros may be skipped, so `target`
    /// must contain only zeros.
    pub fn copy_to(&self, target: &DataFile, from: u64) -> Result<()> {
        self.for_each_nonzero_chunk(from, |position, chunk| target.write_at(chunk, position - from))
    }

    /// Reads the next chunk at or after `from` that contains a nonzero byte into `chunk`, without trailing zeros.
    /// Returns the chunk's position, or `None` if only zeros remain. On Linux, holes are skipped without a read.
    pub fn next_nonzero_chunk(&self, mut from: u64, chunk: &mut Vec<u8>) -> Result<Option<u64>> {
        let size = self.size()?;
        while let Some(data) = sys::next_data(&self.file, from).filter(|&data| data < size) {
            chunk.resize((size - data).min(CHUNK_BYTES as u64) as usize, 0);
            self.read_at(chunk, data)?;
            if let Some(last) = last_nonzero(chunk) {
                chunk.truncate(last + 1);
                return Ok(Some(data));
            }
            from = data + chunk.len() as u64;
        }
        Ok(None)
    }

    fn for_each_nonzero_chunk(&self, mut from: u64, mut visit: impl FnMut(u64, &[u8]) -> Result<()>) -> Result<()> {
        let mut chunk = Vec::new();
        while let Some(position) = self.next_nonzero_chunk(from, &mut chunk)? {
            visit(position, &chunk)?;
            from = position + chunk.len() as u64;
        }
        Ok(())
    }
}

fn last_nonzero(bytes: &[u8]) -> Option<usize> {
    const BLOCK_BYTES: usize = 512;
    // Compare whole blocks first, which is many times faster than searching byte by byte.
    let (index, block) = bytes.chunks(BLOCK_BYTES).enumerate().rfind(|(_, block)| **block != ZEROS[..block.len()])?;
    Some(index * BLOCK_BYTES + block.iter().rposition(|&byte| byte != 0)?)
}

/// An exclusive `fcntl` lock on byte 0 of a file, the same lock that RocketMQ takes. The lock is released on drop or
/// when the process exits.
#[derive(Debug)]
pub struct Lock(DataFile);

impl Lock {
    /// Takes the lock, creating the file if needed. Returns `None` if the lock is already held, even by this process.
    ///
    /// # Errors
    /// The file cannot be opened for writing, or its file system does not support locks.
    pub fn try_acquire(path: &Path) -> Result<Option<Self>> {
        Self::try_acquire_on(Operation::Create.run(path, || DataFile::open_or_create(path))?)
    }

    /// Takes the lock like [`try_acquire`](Self::try_acquire), but never creates the file, so it works on a full disk.
    /// Returns `None` if the lock is held or the file does not exist.
    ///
    /// # Errors
    /// The file cannot be opened for writing, or its file system does not support locks.
    pub fn try_acquire_existing(path: &Path) -> Result<Option<Self>> {
        if path.exists() { Self::try_acquire_on(DataFile::open_writable(path)?) } else { Ok(None) }
    }

    pub(crate) fn try_acquire_on(file: DataFile) -> Result<Option<Self>> {
        Ok(Operation::Lock.run(file.path(), || sys::try_lock(&file.file))?.then(|| Self(file)))
    }

    /// Returns true if the lock on `path` is held. The test needs no write permission and does not take the lock.
    ///
    /// # Errors
    /// The file exists but cannot be opened, or its file system does not support locks.
    pub fn is_held(path: &Path) -> Result<bool> {
        DataFile::open(path)?.map_or(Ok(false), |file| Self::is_held_on(&file))
    }

    pub(crate) fn is_held_on(file: &DataFile) -> Result<bool> {
        Operation::Lock.run(file.path(), || sys::is_locked(&file.file))
    }

    /// Returns the locked file.
    pub fn file(&self) -> &DataFile {
        &self.0
    }

    pub(crate) fn file_mut(&mut self) -> &mut DataFile {
        &mut self.0
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        // Unlock explicitly. Closing is not enough, because a forked child shares the descriptor until it calls `exec`.
        let _ = sys::unlock(&self.0.file);
    }
}
