//! The macOS counterparts of the calls in `linux.rs`. Most do nothing, or report that they are unsupported.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::Path;

use memmap2::MmapRaw;

pub(crate) fn create_unnamed(_: &Path) -> io::Result<File> {
    Err(io::Error::new(io::ErrorKind::Unsupported, "a new file on another file system needs Linux"))
}

pub(crate) fn link_unnamed(_: &File, _: &Path) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

pub(crate) fn sync_file_system(_: &File) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

pub(crate) fn file_system_sync_reports_errors() -> bool {
    false
}

/// Always returns false, although APFS copies on write. Returning true would make `Words`, a mapped file accessed as
/// atomic integers, keep its changes in a `MAP_PRIVATE` mapping. That works only if the mapping shows later writes to
/// the underlying file. It does on Linux, but is not known to on macOS.
pub(crate) fn is_copy_on_write(_: &File) -> io::Result<bool> {
    Ok(false)
}

pub(crate) fn allocates_on_read(_: &File) -> io::Result<bool> {
    Ok(false)
}

/// # Safety
/// The mapping must be accessed only through atomics, as on Linux.
pub(crate) unsafe fn drop_private_pages(_: &MmapRaw, _: Range<usize>) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

pub(crate) fn start_writing(_: &File, _: Range<u64>) -> io::Result<()> {
    Ok(())
}

pub(crate) fn forgo_read_ahead(_: &File) {}

pub(crate) fn use_batch_scheduling() {}

pub(crate) fn prefer_huge_pages(_: &MmapRaw) {}

pub(crate) fn split_huge_page(_: &MmapRaw, _: usize) {}

pub(crate) fn prefault(map: &MmapRaw, range: Range<usize>) {
    let _ = map.advise_range(memmap2::Advice::WillNeed, range.start, range.len());
}
