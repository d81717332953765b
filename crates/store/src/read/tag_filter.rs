//! The filter with which a reader selects messages by their tags.

use std::str::FromStr;

use crate::{Error, ErrorKind, Result, StoredMessage};

/// A set of tags in RocketMQ's syntax, such as `paid || shipped`. `*` and the empty string match all messages.
///
/// Create a filter with [`str::parse`], and pass it to [`Reader::tags`](crate::Reader::tags).
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TagFilter {
    /// The code of each tag (the hash that queue entries store) and its text. An empty list matches all messages.
    tags: Vec<(i64, String)>,
}

impl TagFilter {
    /// Returns true if the message has one of the tags, or if the filter matches all messages.
    #[inline]
    pub fn matches(&self, message: &StoredMessage) -> bool {
        self.tags.is_empty() || message.has_tag_among(self.tags.iter().map(|(_, tag)| tag.as_str()))
    }

    /// Returns true if a queue entry with this tag code may point at a matching message. The code is normally the
    /// 32-bit hash of the message's tag. A code that does not fit in 32 bits is something else, such as a delayed
    /// message's due time, so the result is true and the caller must check the message's own tag.
    #[inline]
    pub(crate) fn may_match(&self, code: i64) -> bool {
        // Stopping at the first match would be a branch that the processor cannot predict.
        let is_listed = || self.tags.iter().fold(false, |is_listed, (wanted, _)| is_listed | (*wanted == code));
        self.tags.is_empty() || i32::try_from(code).is_err() || is_listed()
    }
}

impl FromStr for TagFilter {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if ["", "*"].contains(&text.trim()) {
            return Ok(Self::default());
        }
        let tags = text.split("||").map(str::trim).filter(|tag| !tag.is_empty());
        let tags: Vec<_> = tags.map(|tag| (unit_codec::tag_code(tag), tag.to_owned())).collect();
        if tags.is_empty() {
            return Err(Error::new(
                ErrorKind::InvalidInput,
                format!("the filter {text:?} names no tag; write `A || B`, or `*`"),
            ));
        }
        Ok(Self { tags })
    }
}
