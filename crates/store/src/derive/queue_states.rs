//! The range of every queue, as the state file records it.

use super::catalog::Catalog;
use crate::disk::queue_table::{QueueState, TopicStates};

pub(crate) fn queue_states(catalog: &Catalog) -> TopicStates {
    let mut topics = TopicStates::new();
    for (topic, id, queue) in catalog.queues() {
        if let Some(state) = QueueState::of(&queue) {
            topics.entry(topic.to_string()).or_default().insert(id, state);
        }
    }
    topics
}
