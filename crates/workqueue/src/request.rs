//! The requests that an instance on standby stores for the active one, and the replies to them.
//!
//! A request to add a job is that job's message with a stamp. Any other request is a [`Request`].

use mqsilo::{Message, StoredMessage};

use crate::Filter;
use crate::lanes::{Names, REQUESTS};
use crate::ledger::Action;

/// The property that says what is requested.
const REQUEST: &str = "MQSILO_REQUEST";
const STOP_RECURRING: &str = "stop";
/// The property of a reply. Its value is the offset of the next request, and then a word `<offset>=<count>` for each
/// request that was carried out.
pub(crate) const REPLY: &str = "MQSILO_REPLY";

#[derive(Debug)]
pub(crate) enum Request {
    Act(Action, Filter),
    StopRecurring(String),
}

/// The offset of a request in its lane, and the number of jobs that it has added or changed.
pub(crate) type Answer = (u64, u64);

impl Request {
    /// Calls `send` with the request as a message.
    pub(crate) fn with_message<T>(&self, names: &Names, send: impl FnOnce(Message<'_>) -> T) -> T {
        let (word, body, conditions) = match self {
            Self::Act(action, filter) => (action.name(), "", filter.to_properties()),
            Self::StopRecurring(name) => (STOP_RECURRING, &**name, Vec::new()),
        };
        let (topic, queue_id) = names.queue_of(REQUESTS);
        let message = Message::new(topic, body).queue(queue_id).property(REQUEST, word);
        send(conditions.iter().fold(message, |message, (name, value)| message.property(name, value)))
    }

    /// Returns `None` if the message is no request that this release understands.
    pub(crate) fn read(message: &StoredMessage) -> Option<Self> {
        let word = message.property(REQUEST)?;
        if word == STOP_RECURRING {
            return Some(Self::StopRecurring(String::from_utf8_lossy(message.body()).into_owned()));
        }
        let action = Action::ALL.into_iter().find(|action| action.name() == word)?;
        Some(Self::Act(action, Filter::from_properties(message)?))
    }
}

pub(crate) fn reply_text(next: u64, answers: &[Answer]) -> String {
    answers.iter().fold(next.to_string(), |text, (offset, count)| format!("{text} {offset}={count}"))
}

/// Returns the offset of the next request, and the answers.
pub(crate) fn read_reply(reply: &StoredMessage) -> Option<(u64, Vec<Answer>)> {
    let parse = |word: &str| {
        let (offset, count) = word.split_once('=')?;
        offset.parse().ok().zip(count.parse().ok())
    };
    let text = reply.property(REPLY)?;
    let mut words = text.split(' ');
    Some((words.next()?.parse().ok()?, words.filter_map(parse).collect()))
}
