//! The yardstick for latency: a store that does nothing, which leaves the delays of the machine and the harness.

use std::hint::black_box;

use anyhow::Result;
use mqsilo_benches::{Draft, Request, Subject};

pub struct EmptyLoop;

impl Subject for EmptyLoop {
    const HAS_KEYS: bool = false;

    fn open(_: &Request) -> Result<Self> {
        Ok(Self)
    }

    fn append(&self, draft: Draft) -> Result<()> {
        black_box(draft);
        Ok(())
    }

    fn sync(&self) -> Result<()> {
        Ok(())
    }
}
