//! `consumerOffset.json` and `delayOffset.json`: how far groups have read, and delayed messages have been delivered.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Map, Value};

/// Our member of `consumerOffset.json`. A broker ignores it, and drops it when it next saves the file.
pub(crate) const LOG_OFFSET: &str = "mqsiloLogOffset";

/// By queue id or by delay level. RocketMQ has been known to store negative values.
pub(crate) type Offsets = BTreeMap<i32, i64>;

/// By `topic@group`, spelled as in the file.
pub(crate) type OffsetFile = WithTable<BTreeMap<String, Offsets>>;
/// By delay level, which is one more than the queue id.
pub(crate) type DelayFile = WithTable<Offsets>;

#[derive(Clone, Debug, Default, Deserialize, PartialEq, Eq)]
pub(crate) struct WithTable<T> {
    #[serde(rename = "offsetTable", default)]
    pub(crate) table: T,
    /// RocketMQ's own members, which are carried along.
    #[serde(flatten)]
    others: Map<String, Value>,
}

impl<T> WithTable<T> {
    fn text_with(&self, table: &str) -> String {
        let member = |(name, value): (&String, &Value)| format!("\n\t{}:{value},", Value::from(name.as_str()));
        format!("{{{}\n\t\"offsetTable\":{table}\n}}\n", self.others.iter().map(member).collect::<String>())
    }
}

impl OffsetFile {
    /// The transactions that end here or earlier have made their moves.
    pub(crate) fn log_offset(&self) -> u64 {
        self.others.get(LOG_OFFSET).and_then(Value::as_u64).unwrap_or(0)
    }

    pub(crate) fn set_log_offset(&mut self, offset: u64) {
        self.others.insert(LOG_OFFSET.to_owned(), offset.into());
    }

    pub(crate) fn to_text(&self) -> String {
        let line = |(key, queues): (&String, _)| format!("\n\t\t{}:{}", Value::from(key.as_str()), text_of(queues));
        self.text_with(&format!("{{{}\n\t}}", self.table.iter().map(line).collect::<Vec<_>>().join(",")))
    }
}

impl DelayFile {
    pub(crate) fn to_text(&self) -> String {
        self.text_with(&text_of(&self.table))
    }
}

pub(crate) fn key(topic: &str, group: &str) -> String {
    format!("{topic}@{group}")
}

/// With bare keys, as a broker writes them.
fn text_of(offsets: &Offsets) -> String {
    format!("{{{}}}", offsets.iter().map(|(id, offset)| format!("{id}:{offset}")).collect::<Vec<_>>().join(","))
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use crate::broker::config::parse;

    #[test]
    fn members_of_rocketmqs_own_are_written_back() {
        let text = br#"{"dataVersion":{"counter":3},"offsetTable":{"t@g":{0:21,"13":23}}}"#;
        let file: OffsetFile = parse(Path::new(""), text).unwrap();
        assert_eq!(file.table["t@g"], [(0, 21), (13, 23)].into());
        assert!(file.to_text().contains(r#""dataVersion":{"counter":3}"#));
        assert_eq!(parse::<OffsetFile>(Path::new(""), file.to_text().as_bytes()).unwrap(), file);
    }
}
