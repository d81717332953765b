//! Protects a broker's store in a build that lacks the feature `rocketmq`, and so cannot read the broker's state.
//!
//! Such a store can be opened read-only, with queues that are derived from the log. It cannot be written.

use std::collections::BTreeSet;
use std::path::Path;

use indexfile::Survey;
use segment::fs;

use super::{Backlog, Broker, DELAY_TOPIC, DeletedTopics, Refusals, has_broker_run};
use crate::catalog::Catalog;
use crate::catalog::view::View;
use crate::dir::inventory::Inventory;
use crate::dir::json::TOPICS;
use crate::dir::layout::{Feature, FoundFeature, Use};
use crate::dir::{Paths, segment_files};
use crate::groups::positions::Positions;
use crate::{Error, ErrorKind, Options, Pending, PhysicalOffset, Result};

const REMEDY: &str = "this build of mqsilo lacks the feature `rocketmq`, so enable it";
const WHAT_IS_READ: &str = "without the feature `rocketmq`, `Store::open_read_only` reads the messages in `commitlog`, \
                            including those of topics that the broker has deleted";

#[derive(Debug, Default)]
pub(crate) struct UnknownBroker;

impl Broker for UnknownBroker {
    fn inspect(&self, root: &Path, _: &Options, _: Option<&BTreeSet<String>>) -> Result<Paths> {
        let mut paths = Paths::new(root);
        if fs::is_dir(&paths.root)? {
            paths.check_is_finished()?;
            let has_segments = fs::is_dir(&paths.log())? && !segment_files(paths.log())?.is_empty();
            let evidence = if has_broker_run(&paths.config())? {
                Some("files of a RocketMQ broker")
            } else if has_segments && !fs::exists(&paths.own())? {
                Some("a log that a RocketMQ broker may have written (the directory `mqsilo` is missing)")
            } else {
                None
            };
            if let Some(name) = evidence {
                paths.layout.features.push(FoundFeature {
                    feature: Feature::Unknown,
                    path: paths.root.clone(),
                    name,
                    what_is_read: Some(WHAT_IS_READ),
                    refused: &[Use::Write, Use::ReadPositions],
                    remedy: Some(REMEDY),
                });
            }
        }
        Ok(paths)
    }

    fn deleted_topics(&self, _: &Inventory, _: PhysicalOffset) -> Option<Box<dyn DeletedTopics>> {
        None
    }

    fn indexes_tags(&self, _: &Inventory, _: &Survey) -> Result<bool> {
        Ok(false)
    }

    fn refusals(&self, _: &Paths, _: &Options) -> Result<Option<Refusals>> {
        Ok(None)
    }

    /// Fails if the store has a `topics.json`. This build cannot remove the topic from that file, so a broker would go
    /// on serving the deleted topic.
    fn delete_topic(&self, paths: &Paths, _: &str, delete_messages: &mut dyn FnMut() -> Result<bool>) -> Result<bool> {
        let topics = paths.config().join(TOPICS);
        if fs::exists(&topics)? {
            let cause = format!("the topic must be removed from this file too; {REMEDY}");
            return Err(Error::in_file(ErrorKind::Unsupported, &topics, cause));
        }
        delete_messages()
    }

    fn backlogs(&self, _: &Paths, _: &Catalog, subscribed: Vec<Backlog>) -> Result<Vec<Backlog>> {
        Ok(subscribed)
    }

    /// Fails if the store has any of a broker's system topics, such as those of delayed messages and timers. This build
    /// cannot tell which of their messages the broker has yet to deliver, so none of them may be pruned.
    fn oldest_pending(&self, paths: &Paths, view: &View, _: &Positions) -> Result<Option<Pending>> {
        for prefix in [DELAY_TOPIC, "rmq_sys_", "RMQ_SYS_"] {
            if let Some((topic, ..)) = view.catalog.queues_with_prefix(prefix).first() {
                let cause = format!("a broker may still need the messages of {topic}; {REMEDY}");
                return Err(Error::in_file(ErrorKind::Unsupported, &paths.root, cause));
            }
        }
        Ok(None)
    }
}
