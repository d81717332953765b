//! Selects jobs.

use mqsilo::{StoredMessage, Timestamp};

use crate::{Error, Job, JobState, Priority, Result};

/// The prefix of the properties that hold a filter's conditions in a request.
const CONDITION_PREFIX: &str = "MQSILO_IF_";

/// Selects among a queue's open jobs and dead letters. A job must meet every condition that is set, so a new filter
/// selects them all.
///
/// A queue refuses a filter with an empty id, key, tag or error text as [invalid](crate::ErrorKind::InvalidInput). Such
/// a value usually comes from an unset variable, and an empty error text would select every job that has ever failed.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Filter {
    states: Vec<JobState>,
    pub(crate) id: Option<String>,
    key: Option<String>,
    tag: Option<String>,
    error: Option<String>,
    priority: Option<Priority>,
    due_before: Option<Timestamp>,
}

impl Filter {
    /// Returns a filter that selects every open job and every dead letter.
    pub fn new() -> Self {
        Self::default()
    }

    /// Selects the jobs in this state. Call it again to select those in any of several states.
    /// [`Ready`](JobState::Ready) includes [`Waiting`](JobState::Waiting), as it does in the [counts](crate::Counts).
    pub fn state(mut self, state: JobState) -> Self {
        self.states.push(state);
        self
    }

    /// Selects the job with this [id](Job::id), without reading the others. If a dead letter and a newer open job share
    /// the id, both are selected.
    pub fn id(self, id: impl Into<String>) -> Self {
        Self { id: Some(id.into()), ..self }
    }

    /// Selects the jobs that have this among their keys.
    pub fn key(self, key: impl Into<String>) -> Self {
        Self { key: Some(key.into()), ..self }
    }

    /// Selects the jobs with this tag.
    pub fn tag(self, tag: impl Into<String>) -> Self {
        Self { tag: Some(tag.into()), ..self }
    }

    /// Selects the jobs whose [last error](Job::last_error) contains `text`.
    pub fn error_contains(self, text: impl Into<String>) -> Self {
        Self { error: Some(text.into()), ..self }
    }

    /// Selects the jobs with this priority.
    pub fn priority(self, priority: Priority) -> Self {
        Self { priority: Some(priority), ..self }
    }

    /// Selects the jobs that are or were due before `time`.
    pub fn due_before(self, time: impl Into<Timestamp>) -> Self {
        Self { due_before: Some(time.into()), ..self }
    }

    pub(crate) fn accepts(&self, state: JobState) -> bool {
        let is_ready = state == JobState::Waiting && self.states.contains(&JobState::Ready);
        self.states.is_empty() || self.states.contains(&state) || is_ready
    }

    pub(crate) fn check(&self) -> Result<()> {
        let texts = [("id", &self.id), ("key", &self.key), ("tag", &self.tag), ("error text", &self.error)];
        match texts.iter().find(|(_, text)| text.as_deref() == Some("")) {
            Some((name, _)) => Err(Error::invalid(format!("the {name} by which to select jobs is empty"))),
            None => Ok(()),
        }
    }

    pub(crate) fn to_properties(&self) -> Vec<(String, String)> {
        let states = Vec::from_iter(self.states.iter().map(|state| state.name())).join(" ");
        let conditions = [
            ("STATE", Some(states).filter(|states| !states.is_empty())),
            ("ID", self.id.clone()),
            ("KEY", self.key.clone()),
            ("TAG", self.tag.clone()),
            ("ERROR", self.error.clone()),
            ("PRIORITY", self.priority.map(|priority| priority.name().to_owned())),
            ("DUE_BEFORE", self.due_before.map(|time| time.as_millis().to_string())),
        ];
        conditions.into_iter().filter_map(|(name, value)| Some((format!("{CONDITION_PREFIX}{name}"), value?))).collect()
    }

    /// Returns `None` if a condition is unknown, because leaving it out would select too many jobs.
    pub(crate) fn from_properties(request: &StoredMessage) -> Option<Self> {
        let mut filter = Self::new();
        for (name, value) in request.properties() {
            filter = match name.strip_prefix(CONDITION_PREFIX) {
                None => filter,
                Some("STATE") => {
                    Self { states: value.split(' ').map(JobState::named).collect::<Option<_>>()?, ..filter }
                }
                Some("ID") => filter.id(value),
                Some("KEY") => filter.key(value),
                Some("TAG") => filter.tag(value),
                Some("ERROR") => filter.error_contains(value),
                Some("PRIORITY") => filter.priority(Priority::ALL.into_iter().find(|it| it.name() == value)?),
                Some("DUE_BEFORE") => filter.due_before(Timestamp::from_millis(value.parse().ok()?)),
                Some(_) => return None,
            };
        }
        Some(filter)
    }

    /// Returns true if `job` meets every condition.
    pub fn matches(&self, job: &Job) -> bool {
        self.accepts(job.state())
            && self.id.as_ref().is_none_or(|id| job.id() == *id)
            && self.key.as_ref().is_none_or(|key| job.message.keys().any(|own| own == *key))
            && self.tag.as_ref().is_none_or(|tag| job.message.tag().is_some_and(|own| own == *tag))
            && self.error.as_ref().is_none_or(|text| job.last_error().is_some_and(|error| error.contains(text)))
            && self.priority.is_none_or(|priority| job.priority() == priority)
            && self.due_before.is_none_or(|time| job.due() < time)
    }
}
