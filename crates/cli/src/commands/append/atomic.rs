//! Holds all the input of `append --atomic`, to store it as one batch.

use anyhow::ensure;
use mqsilo::{Message, Receipt, Store};
use unit_codec::Encoder;

use crate::input::{Defaults, Record};

/// As stored. Even the smallest messages then fit in one append with their marks, and in about 500 MB of memory.
const MAX_BYTES: usize = 64 << 20;

pub struct Held {
    /// Checks each message as the store will, while its line is known.
    encoder: Encoder,
    records: Vec<Record<'static>>,
    bytes: usize,
}

impl Held {
    pub fn new(encoder: Encoder) -> Self {
        Self { encoder, records: Vec::new(), bytes: 0 }
    }

    pub fn add(&mut self, record: &Record, message: &Message<'_>) -> anyhow::Result<()> {
        self.bytes += self.encoder.prepare(message)?.size();
        ensure!(
            self.bytes <= MAX_BYTES,
            "--atomic takes {} MiB at most, counting each message as it is stored; split the input, or give each line a \
             dedup_id and leave --atomic out",
            MAX_BYTES >> 20
        );
        self.records.push(record.detached());
        Ok(())
    }

    /// Returns each message's topic and receipt.
    pub fn store<'a>(&'a self, store: &Store, defaults: &'a Defaults) -> anyhow::Result<Vec<(&'a str, Receipt)>> {
        let mut scratches = vec![Vec::new(); self.records.len()];
        let messages =
            self.records.iter().zip(&mut scratches).map(|(record, scratch)| record.message(defaults, scratch));
        let receipts = store.append_batch(&messages.collect::<anyhow::Result<Vec<_>>>()?)?;
        self.records.iter().zip(receipts).map(|(record, receipt)| Ok((record.topic(defaults)?, receipt))).collect()
    }
}
