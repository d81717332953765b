//! Reference-counted, immutable byte slices that keep their mapping or buffer alive.

use std::fmt;
use std::ops::{Deref, Range};
use std::panic::RefUnwindSafe;
use std::ptr::NonNull;
use std::sync::{Arc, Weak};

use crate::sys::prefetch_bytes;

/// An immutable byte slice, borrowed from a [`Segment`](crate::Segment)'s mapping or copied from a file. Cloning and
/// slicing do not copy the bytes.
#[derive(Clone)]
pub struct Bytes {
    /// The bytes, which are stored in memory that `owner` keeps alive.
    slice: NonNull<[u8]>,
    owner: Arc<dyn Send + Sync + RefUnwindSafe>,
}

// SAFETY: `Bytes` is a shared reference to bytes that never change, plus an owner that is itself `Send`.
unsafe impl Send for Bytes {}
// SAFETY: the bytes never change, the owner is `Sync`, and no method mutates anything through `&self`.
unsafe impl Sync for Bytes {}

impl Bytes {
    /// # Safety
    /// `slice` must stay valid, in place and unchanged for as long as `owner` lives.
    #[inline]
    pub(crate) unsafe fn owned_by(owner: Arc<dyn Send + Sync + RefUnwindSafe>, slice: &[u8]) -> Self {
        Self { slice: NonNull::from(slice), owner }
    }

    /// Returns a subslice that shares this slice's owner, or `None` if `range` is out of bounds.
    #[inline]
    pub fn slice(&self, range: Range<usize>) -> Option<Self> {
        Some(Self { slice: NonNull::from(self.get(range)?), owner: self.owner.clone() })
    }

    /// Narrows the slice like [`slice`](Self::slice), but consumes `self` to avoid updating the reference count.
    #[inline(always)]
    pub fn into_slice(self, range: Range<usize>) -> Option<Self> {
        Some(Self { slice: NonNull::from(self.get(range)?), owner: self.owner })
    }

    /// Returns a weak reference to these bytes, which does not keep their mapping or buffer alive.
    pub fn downgrade(&self) -> WeakBytes {
        WeakBytes { slice: self.slice, owner: Arc::downgrade(&self.owner) }
    }
}

/// A weak reference to [`Bytes`]. It does not keep the mapping alive, so a deleted file's disk space can be freed.
#[derive(Clone, Debug)]
pub struct WeakBytes {
    /// The bytes. The pointer dangles once `owner` has been dropped.
    slice: NonNull<[u8]>,
    owner: Weak<dyn Send + Sync + RefUnwindSafe>,
}

// SAFETY: the pointer is only read through a `Bytes`, which is `Send`, and the owner is `Send` and `Sync`.
unsafe impl Send for WeakBytes {}
// SAFETY: the pointer is only read through a `Bytes`, which is `Sync`, and no method mutates anything through `&self`.
unsafe impl Sync for WeakBytes {}

impl WeakBytes {
    /// Returns a strong reference to the bytes, or `None` if their mapping or buffer has been dropped.
    #[inline]
    pub fn upgrade(&self) -> Option<Bytes> {
        // A successful upgrade proves that the owner was never dropped, so the pointer is still valid.
        Some(Bytes { slice: self.slice, owner: self.owner.upgrade()? })
    }

    /// Makes `bytes` refer to up to `len` of these bytes from index `start` on, without updating the reference count.
    /// Returns false and changes nothing if `bytes` is part of another mapping or buffer, or `start` is out of bounds.
    #[inline(always)]
    pub fn reslice(&self, bytes: &mut Bytes, start: usize, len: usize) -> bool {
        if !std::ptr::addr_eq(Arc::as_ptr(&bytes.owner), self.owner.as_ptr()) {
            return false;
        }
        // SAFETY: `self.owner` keeps its allocation from being reused, so an equal address means the same owner.
        // `bytes` keeps that owner alive, and with it the memory of `self.slice`, in place and unchanged.
        let Some(rest) = unsafe { self.slice.as_ref() }.get(start..) else { return false };
        bytes.slice = NonNull::from(&rest[..len.min(rest.len())]);
        true
    }

    /// Returns true if the mapping or buffer that holds the bytes still exists.
    pub fn is_alive(&self) -> bool {
        self.owner.strong_count() > 0
    }

    /// Returns the length of the slice, even if the bytes have been dropped.
    #[inline]
    pub fn size(&self) -> usize {
        self.slice.len()
    }

    /// Prefetches `len` bytes at index `start` into the CPU cache. This is harmless even if the bytes have been
    /// dropped.
    #[inline]
    pub fn prefetch(&self, start: usize, len: usize) {
        let len = len.min(self.size().saturating_sub(start));
        prefetch_bytes(self.slice.cast::<u8>().as_ptr().wrapping_add(start), len);
    }
}

impl From<Vec<u8>> for Bytes {
    fn from(bytes: Vec<u8>) -> Self {
        let bytes = Arc::new(bytes);
        Self { slice: NonNull::from(bytes.as_slice()), owner: bytes }
    }
}

impl Deref for Bytes {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the pointer came from a shared reference to memory that `owner` keeps alive, in place and unchanged.
        unsafe { self.slice.as_ref() }
    }
}

impl AsRef<[u8]> for Bytes {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Default for Bytes {
    fn default() -> Self {
        Vec::new().into()
    }
}

impl PartialEq for Bytes {
    fn eq(&self, other: &Self) -> bool {
        **self == **other
    }
}

impl Eq for Bytes {}

impl fmt::Debug for Bytes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Bytes").field("len", &self.len()).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests;
