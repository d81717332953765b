//! The system calls that exist only on Linux.

use std::ffi::CString;
use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use memmap2::{Advice, MmapRaw, UncheckedAdvice};

/// Creates an unnamed file on the file system of `dir`. The file is deleted on close unless it has been linked.
pub(crate) fn create_unnamed(dir: &Path) -> io::Result<File> {
    File::options().read(true).write(true).custom_flags(libc::O_TMPFILE).open(dir)
}

pub(crate) fn link_unnamed(unnamed: &File, path: &Path) -> io::Result<()> {
    // Link through `/proc`, because linking the descriptor itself with `AT_EMPTY_PATH` requires a capability.
    let from = CString::new(format!("/proc/self/fd/{}", unnamed.as_raw_fd()))?;
    let to = CString::new(path.as_os_str().as_bytes())?;
    // SAFETY: both strings end in a NUL and outlive the call, which only reads them.
    let status =
        unsafe { libc::linkat(libc::AT_FDCWD, from.as_ptr(), libc::AT_FDCWD, to.as_ptr(), libc::AT_SYMLINK_FOLLOW) };
    if status == -1 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

pub(crate) fn sync_file_system(file: &File) -> io::Result<()> {
    // SAFETY: the descriptor is open, and the call touches no memory.
    if unsafe { libc::syncfs(file.as_raw_fd()) } == -1 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Returns true if `syncfs` reports write errors. Before Linux 5.8 it succeeds even if a write has failed.
pub(crate) fn file_system_sync_reports_errors() -> bool {
    // SAFETY: `utsname` is arrays of integers, for which zeros are valid.
    let mut names: libc::utsname = unsafe { std::mem::zeroed() };
    // SAFETY: the call only writes to `names`, which outlives it. If it fails, the release stays empty.
    unsafe { libc::uname(&raw mut names) };
    is_at_least(&String::from_utf8_lossy(&names.release.map(|letter| letter.to_ne_bytes()[0])), [5, 8])
}

/// Returns true if the kernel `release` string is at least version `wanted`, and false if it cannot be parsed.
pub(super) fn is_at_least(release: &str, wanted: [u32; 2]) -> bool {
    let mut numbers = release.split(|letter: char| !letter.is_ascii_digit()).map(|number| number.parse().ok());
    matches!([numbers.next(), numbers.next()], [Some(Some(major)), Some(Some(minor))] if [major, minor] >= wanted)
}

/// Returns true if the file system needs new space for every write, even when overwriting an allocated block.
pub(crate) fn is_copy_on_write(file: &File) -> io::Result<bool> {
    const BTRFS: u32 = 0x9123_683E;
    const ZFS: u32 = 0x2FC1_2FC1;
    const BCACHEFS: u32 = 0xCA45_1A4E;
    const NILFS: u32 = 0x3434;
    Ok(file_system_type(file)?.is_some_and(|magic| [BTRFS, ZFS, BCACHEFS, NILFS].contains(&magic)))
}

/// Returns true if even reading a hole through a mapping may need new space, as it does on tmpfs. An overlay can hide a
/// tmpfs.
pub(crate) fn allocates_on_read(file: &File) -> io::Result<bool> {
    const TMPFS: u32 = 0x0102_1994;
    const OVERLAYFS: u32 = 0x794C_7630;
    Ok(file_system_type(file)?.is_none_or(|magic| [TMPFS, OVERLAYFS].contains(&magic)))
}

fn file_system_type(file: &File) -> io::Result<Option<u32>> {
    let mut status = MaybeUninit::<libc::statfs>::zeroed();
    // SAFETY: the descriptor is open, and the call only writes to `status`, which outlives it.
    if unsafe { libc::fstatfs(file.as_raw_fd(), status.as_mut_ptr()) } == -1 {
        let error = io::Error::last_os_error();
        return if error.raw_os_error() == Some(libc::ENOSYS) { Ok(None) } else { Err(error) };
    }
    // SAFETY: `statfs` is plain integers, and was zeroed.
    Ok(Some(unsafe { status.assume_init() }.f_type as u32))
}

/// Discards a private mapping's copies of the pages in `range`, so that they show the file's contents again.
///
/// # Safety
/// The mapping must be accessed only through atomics, since its bytes can change.
pub(crate) unsafe fn drop_private_pages(map: &MmapRaw, range: Range<usize>) -> io::Result<()> {
    // SAFETY: the pages stay mapped, and to the caller a changed byte is like another thread's store.
    unsafe { map.unchecked_advise_range(UncheckedAdvice::DontNeed, range.start, range.len()) }
}

/// Starts writeback of `range` without waiting for it. If the write fails later, the next sync through any
/// descriptor that is currently open reports the error.
pub(crate) fn start_writing(file: &File, range: Range<u64>) -> io::Result<()> {
    let start = range.start.cast_signed();
    let len = (range.end - range.start).cast_signed();
    // SAFETY: the descriptor is open, and the call touches no memory.
    let status = unsafe { libc::sync_file_range(file.as_raw_fd(), start, len, libc::SYNC_FILE_RANGE_WRITE) };
    let error = io::Error::last_os_error();
    // These errors mean that writeback was not attempted, so no dirty page was dropped.
    let is_harmless = matches!(error.raw_os_error(), Some(libc::ENOSYS | libc::EPERM | libc::ENOMEM | libc::EINTR));
    if status == -1 && !is_harmless { Err(error) } else { Ok(()) }
}

pub(crate) fn forgo_read_ahead(file: &File) {
    // SAFETY: the descriptor is open, and the call touches no memory. It is only advice, so a failure does no harm.
    unsafe { libc::posix_fadvise(file.as_raw_fd(), 0, 0, libc::POSIX_FADV_RANDOM) };
}

/// Switches the calling thread from the default scheduling policy to `SCHED_BATCH`. An inherited real-time or idle
/// policy was chosen deliberately, and is left unchanged.
pub(crate) fn use_batch_scheduling() {
    // SAFETY: `sched_param` is plain integers, for which zeros are valid.
    let (mut policy, mut parameters) = (0, unsafe { std::mem::zeroed() });
    // Use the pthread functions, because musl's `sched_getscheduler` and `sched_setscheduler` always fail.
    // SAFETY: the calls name this thread, and touch only `policy` and `parameters`, which outlive them.
    unsafe {
        let thread = libc::pthread_self();
        let is_known = libc::pthread_getschedparam(thread, &raw mut policy, &raw mut parameters) == 0;
        if is_known && policy == libc::SCHED_OTHER {
            libc::pthread_setschedparam(thread, libc::SCHED_BATCH, &raw const parameters);
        }
    }
}

/// Requests huge pages, so that one page fault covers 2 MiB instead of 4 KiB. A failure only costs speed.
pub(crate) fn prefer_huge_pages(map: &MmapRaw) {
    if !cfg!(miri) {
        let _ = map.advise(Advice::HugePage);
    }
}

/// Faults in the pages of `range` for writing, without changing their contents. A failure only costs speed.
pub(crate) fn prefault(map: &MmapRaw, range: Range<usize>) {
    let _ = map.advise_range(Advice::PopulateWrite, range.start, range.len());
}

/// Asks the kernel to split the huge page that is mapped at byte `at` into small ones. The kernel does so when it is told
/// that only a part of a huge page is seldom used, provided that the page is clean. A failure only costs disk traffic.
pub(crate) fn split_huge_page(map: &MmapRaw, at: usize) {
    if at < map.len() && !cfg!(miri) {
        let page = map.as_mut_ptr().wrapping_add(at - at % super::page_bytes());
        // SAFETY: the page lies within the mapping, and `MADV_COLD` changes neither its contents nor its address.
        unsafe { libc::madvise(page.cast(), 1, libc::MADV_COLD) };
    }
}
