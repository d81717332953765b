//! Keeps one process from opening a work queue twice. The store's lock keeps other processes out.

use std::collections::BTreeSet;
use std::sync::{Mutex, MutexGuard, PoisonError};

use mqsilo::Store;

use crate::{Error, ErrorKind, Result};

/// By the store's address, which stays the same while a claim borrows or shares the store, and by group.
static CLAIMED: Mutex<BTreeSet<(usize, String)>> = Mutex::new(BTreeSet::new());

#[derive(Debug)]
pub(crate) struct Claim((usize, String));

impl Claim {
    pub(crate) fn take(store: &Store, group: &str) -> Result<Self> {
        let name = (std::ptr::from_ref(store).addr(), group.to_owned());
        if !claimed().insert(name.clone()) {
            let cause =
                format!("the work queue of the group {group} is open already, or one of its leases is still held");
            return Err(Error::new(ErrorKind::InUse, cause));
        }
        Ok(Self(name))
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        claimed().remove(&self.0);
    }
}

fn claimed() -> MutexGuard<'static, BTreeSet<(usize, String)>> {
    CLAIMED.lock().unwrap_or_else(PoisonError::into_inner)
}
