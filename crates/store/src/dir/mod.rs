//! The paths of a store's files, and checks on the store's directory.

pub(crate) mod checkpoint_file;
pub(crate) mod end_notes;
pub(crate) mod inventory;
pub(crate) mod json;
pub(crate) mod layout;
pub(crate) mod lock;
pub(crate) mod queue_table;
pub(crate) mod state_file;

use std::collections::BTreeSet;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use segment::{SegmentDir, SegmentFile, fs, tree};

use self::layout::{Feature, LIGHT_QUEUE_PREFIX, Layout, Use};
use crate::{Error, ErrorKind, Options, Result};

/// Each repair has a directory in `saved`, whose name is this prefix followed by the repair's number.
pub(crate) const SAVED_REPAIR_PREFIX: &str = "repair-";
/// The file in `config` that holds the groups' positions. A broker with `enableLmq` keeps all positions in
/// [`LMQ_POSITIONS`] instead.
pub(crate) const POSITIONS: &str = "consumerOffset.json";
pub(crate) const LMQ_POSITIONS: &str = "lmqConsumerOffset.json";
/// The path of the file that records when the wall clock has jumped, relative to the store's root.
pub(crate) const CLOCK: &str = "mqsilo/clock";
pub(crate) const LOST_MESSAGES: &str = "mqsilo/lost";

/// Locates the files and directories of one store.
#[derive(Clone, Debug)]
pub(crate) struct Paths {
    pub(crate) root: PathBuf,
    pub(crate) layout: Layout,
    /// The log's directories, if a broker's configuration names them. New segments go to the first.
    pub(crate) log_dirs: Vec<PathBuf>,
}

impl Paths {
    /// Makes `root` absolute, because files are opened long after the store is, and the working directory may change in
    /// between.
    pub(crate) fn new(root: &Path) -> Self {
        let root = std::path::absolute(root).unwrap_or_else(|_| root.to_owned());
        Self { root, layout: Layout::default(), log_dirs: Vec::new() }
    }

    pub(crate) fn log(&self) -> PathBuf {
        let dir = self.log_dirs.first().map(PathBuf::as_path).or(self.layout.log_dir());
        dir.map_or_else(|| self.root.join("commitlog"), Path::to_owned)
    }

    /// Returns the log's directories other than the one that takes new segments.
    pub(crate) fn other_log_dirs(&self) -> Vec<PathBuf> {
        self.log_dirs.iter().skip(1).cloned().collect()
    }

    /// Returns every directory of the log, starting with the one that takes new segments.
    pub(crate) fn all_log_dirs(&self) -> Vec<PathBuf> {
        [vec![self.log()], self.other_log_dirs()].concat()
    }

    /// Returns the path of the newest segment in the directory that takes new segments. Callers use that file's owner
    /// and permissions as a model for the files that they create.
    pub(crate) fn last_segment(&self) -> Result<Option<PathBuf>> {
        let log = SegmentDir::new(self.log(), "");
        Ok(log.list()?.files.last().map(|file| log.file_path(file.base)))
    }

    pub(crate) fn queues(&self) -> PathBuf {
        self.root.join("consumequeue")
    }

    pub(crate) fn queue(&self, topic: &str, queue_id: u32) -> PathBuf {
        self.queues().join(topic).join(queue_id.to_string())
    }

    pub(crate) fn index(&self) -> PathBuf {
        self.root.join("index")
    }

    pub(crate) fn timer_log(&self) -> PathBuf {
        self.root.join("timerlog")
    }

    pub(crate) fn config(&self) -> PathBuf {
        self.root.join("config")
    }

    pub(crate) fn positions(&self) -> PathBuf {
        self.config().join(self.positions_name())
    }

    pub(crate) fn positions_name(&self) -> &'static str {
        if self.layout.has(Feature::LmqPositions) { LMQ_POSITIONS } else { POSITIONS }
    }

    pub(crate) fn checkpoint(&self) -> PathBuf {
        self.root.join("checkpoint")
    }

    pub(crate) fn abort(&self) -> PathBuf {
        self.root.join("abort")
    }

    pub(crate) fn lock(&self) -> PathBuf {
        self.root.join("lock")
    }

    /// Returns the directory for all of mqsilo's own files. They are kept apart because RocketMQ refuses to start if it
    /// finds an unknown file in one of its directories.
    pub(crate) fn own(&self) -> PathBuf {
        self.root.join("mqsilo")
    }

    pub(crate) fn state(&self) -> PathBuf {
        self.own().join("state")
    }

    pub(crate) fn deletions_copy(&self) -> PathBuf {
        self.own().join("deletions-copy")
    }

    /// Returns the directory of a cluster node's files. While it exists, the store belongs to that node.
    pub(crate) fn cluster(&self) -> PathBuf {
        self.own().join("cluster")
    }

    pub(crate) fn clock(&self) -> PathBuf {
        self.root.join(CLOCK)
    }

    pub(crate) fn position_journal(&self) -> PathBuf {
        self.own().join("positions")
    }

    pub(crate) fn position_copy(&self) -> PathBuf {
        self.own().join("positions-copy")
    }

    /// Returns the path of an empty marker file that is created when consumer group positions are first saved. If the
    /// positions file and its backup copy are both lost, the marker shows that the store did have groups.
    pub(crate) fn has_groups(&self) -> PathBuf {
        self.own().join("has-groups")
    }

    /// Returns the path of the record of the messages that repairs could not restore.
    pub(crate) fn lost_messages(&self) -> PathBuf {
        self.root.join(LOST_MESSAGES)
    }

    pub(crate) fn filters(&self) -> PathBuf {
        self.own().join("filters")
    }

    pub(crate) fn log_dirs_record(&self) -> PathBuf {
        self.own().join("log-paths")
    }

    /// Returns the directory in which recovery and repair keep the data that they have replaced.
    pub(crate) fn saved(&self) -> PathBuf {
        self.own().join("saved")
    }

    pub(crate) fn staging(&self) -> PathBuf {
        self.own().join("staging")
    }

    /// Returns the directory in which a repair builds new files. While it exists, the repair is unfinished.
    pub(crate) fn repair(&self) -> PathBuf {
        self.own().join("repair")
    }

    /// Returns the directory in which the queues are copied into smaller files to fit a disk budget.
    pub(crate) fn resizing(&self) -> PathBuf {
        self.own().join("resizing")
    }

    /// Returns the path of an empty file that is recreated, and so gets a new inode, whenever a repair replaces the
    /// files inside one of the store's directories. That directory keeps its own inode, so a process that has the store
    /// open read-only could not detect the repair otherwise.
    pub(crate) fn refilled(&self) -> PathBuf {
        self.own().join("refilled")
    }

    /// Recreates the marker file [`refilled`](Self::refilled). A process that has this store open read-only and polls
    /// it for changes notices the new file, and reopens the store.
    pub(crate) fn notify_readers(&self) -> Result<()> {
        Ok(fs::replace(&self.refilled(), &self.staging(), b"")?)
    }

    /// Returns the directory that holds a repair's new queues once they are complete.
    pub(crate) fn repaired_queues(&self) -> PathBuf {
        self.repair().join("finished-queues")
    }

    /// Completes an interrupted repair's replacement of the `consumequeue` directory. If the repair had moved the old
    /// directory away but not yet moved the new one into place, this function does the latter. The queues cannot simply
    /// be rebuilt from the log instead, because the log alone does not always show each message's queue offset.
    pub(crate) fn finish_queue_swap(&self) -> Result<()> {
        if fs::exists(&self.repaired_queues())? && !fs::exists(&self.queues())? {
            // Ignore a rename that is impossible because it involves a mount point or another file system. For the same
            // reason the repair cannot have moved an old `consumequeue` directory away, so the store never had one.
            tree::try_rename(&self.repaired_queues(), &self.queues())?;
        }
        Ok(())
    }

    /// Returns the directory in which a restore or a snapshot builds the store, before moving it into the root.
    pub(crate) fn unfinished(&self) -> PathBuf {
        self.root.join("mqsilo-unfinished")
    }

    /// Returns true if a restore or a snapshot into this directory has begun, and has not yet moved its log into place.
    pub(crate) fn is_unfinished(&self) -> Result<bool> {
        Ok(fs::is_dir(&self.unfinished())? && !fs::is_dir(&self.log())?)
    }

    /// Fails if a restore or a snapshot into this directory was interrupted. Without this check, opening the directory
    /// would create an empty store in it.
    pub(crate) fn check_is_finished(&self) -> Result<()> {
        if self.is_unfinished()? {
            let cause = "a restore or a snapshot into this directory has not finished; run it again, or empty the \
                         directory to start without those messages";
            return Err(Error::in_file(ErrorKind::Locked, &self.root, cause));
        }
        Ok(())
    }

    pub(crate) fn is_store(&self) -> Result<bool> {
        for dir in self.other_log_dirs() {
            if fs::is_dir(&dir)? {
                return Ok(true);
            }
        }
        Ok(fs::is_dir(&self.log())? || fs::metadata(&self.state())?.is_some())
    }

    pub(crate) fn check_is_store(&self) -> Result<()> {
        if self.is_store()? {
            return Ok(());
        }
        self.layout.check(Use::Write)?;
        let cause = "there is no store here: a store is the directory that holds `commitlog`";
        Err(Error::in_file(ErrorKind::NotFound, &self.root, cause))
    }

    pub(crate) fn check_can_be_written(&self, options: &Options) -> Result<()> {
        if !options.is_member && fs::exists(&self.cluster())? {
            let cause = "this store is a member of a cluster, and only its node may change it; write through the \
                         cluster, or stop the node and run `mqsilo cluster detach`";
            return Err(Error::in_file(ErrorKind::Locked, &self.root, cause));
        }
        self.layout.check(Use::Write)?;
        for dir in &self.log_dirs {
            // If the store were opened without this directory, the segments in it would be treated as lost.
            if !fs::is_dir(dir)? && self.is_store()? {
                let cause = "this path of the log is missing; mount its disk, or create it if it has no segments";
                return Err(Error::in_file(ErrorKind::NotFound, dir, cause));
            }
        }
        let mut parts = vec![self.log(), self.queues(), self.index(), self.config(), self.own()];
        for dir in self.all_log_dirs() {
            if fs::is_dir(&dir)? {
                parts.extend(SegmentDir::new(dir, "").list()?.empty);
            }
        }
        for part in parts {
            if part.is_symlink() && fs::metadata(&part)?.is_none() {
                let cause = "this link leads nowhere; mount its disk, or remove the link if that is lost";
                return Err(Error::in_file(ErrorKind::NotFound, &part, cause));
            }
        }
        Ok(())
    }

    /// Fails if the root is inside the log, queue or index directory of another store, for example because of a
    /// mistyped path. A new store there would keep RocketMQ from starting.
    pub(crate) fn check_is_not_nested(&self) -> Result<()> {
        let root = self.root.canonicalize().unwrap_or_else(|_| self.root.clone());
        for (inner, outer) in root.ancestors().zip(root.ancestors().skip(1).map(Self::new)) {
            // The `lock` file distinguishes a store from an unrelated directory that happens to contain a `commitlog`.
            if [outer.log(), outer.queues(), outer.index()].iter().any(|dir| dir == inner)
                && fs::is_dir(&outer.log())?
                && fs::is_file(&outer.lock())?
            {
                let cause = format!("this is a part of the store {}; name that directory", outer.root.display());
                return Err(Error::in_file(ErrorKind::InvalidInput, &self.root, cause));
            }
        }
        Ok(())
    }

    /// Fails if the root holds the settings of a cluster or of a node. The cluster would never see what is written to a
    /// new store there.
    pub(crate) fn check_is_not_cluster_settings(&self, options: &Options) -> Result<()> {
        for name in ["node.json", "cluster.json"].into_iter().filter(|_| !options.is_member) {
            let bytes = fs::read(&self.root.join(name), 1 << 20).ok().flatten().unwrap_or_default();
            let text = String::from_utf8_lossy(&bytes);
            if ["\"cluster\"", "\"nodes\"", "\"tls\""].iter().all(|key| text.contains(key)) {
                let cause = format!("this holds a cluster's {name}, and is not a store; write through a node");
                return Err(Error::in_file(ErrorKind::InvalidInput, &self.root, cause));
            }
        }
        Ok(())
    }

    /// Fails if `dir`, the destination of a copy of the store, is inside the store, where it would become part of what
    /// is being copied. A destination within `mqsilo/cluster`, which holds a cluster node's files, is allowed.
    pub(crate) fn check_is_outside(&self, dir: &Path) -> Result<()> {
        let real = |path: &Path| {
            let path = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
            let existing = |start: &Path| Some(start.canonicalize().ok()?.join(path.strip_prefix(start).ok()?));
            path.ancestors().find_map(existing).unwrap_or(path.clone())
        };
        let place = real(dir);
        if self.all_log_dirs().iter().chain([&self.root]).any(|own| place.starts_with(real(own)))
            && !place.starts_with(real(&self.cluster()))
        {
            let cause = format!("this lies in the store {}; name a place outside it", self.root.display());
            return Err(Error::in_file(ErrorKind::InvalidInput, dir, cause));
        }
        Ok(())
    }

    /// Returns the names of the topics that have a directory. If `only` is given, other topics are left out.
    pub(crate) fn list_topics(&self, only: Option<&BTreeSet<String>>) -> Result<Vec<String>> {
        let mut topics = Vec::new();
        if only.is_none() && fs::is_dir(&self.queues())? {
            let dirs = fs::list(&self.queues())?.into_iter().filter(|entry| entry.is_dir);
            topics.extend(dirs.filter_map(|dir| dir.name().map(str::to_owned)));
        }
        for topic in only.into_iter().flatten().filter(|topic| is_safe_topic(topic)) {
            topics.extend(fs::is_dir(&self.queues().join(topic))?.then(|| topic.clone()));
        }
        topics.retain(|topic| topic != "lost+found");
        Ok(topics)
    }

    /// Returns the topic and id of each queue that has a directory. If `only` is given, other topics are left out.
    pub(crate) fn list_queues(&self, only: Option<&BTreeSet<String>>) -> Result<Vec<(String, u32)>> {
        let mut queues = Vec::new();
        for name in self.list_topics(only)? {
            if self.layout.has(Feature::LightQueues) && name.starts_with(LIGHT_QUEUE_PREFIX) {
                continue;
            }
            for queue in fs::list(&self.queues().join(&name))?.iter().filter(|queue| queue.is_dir) {
                let id = queue.name().and_then(|name| name.parse::<u32>().ok().filter(|id| id.to_string() == name));
                queues.extend(id.map(|id| (name.clone(), id)));
            }
        }
        Ok(queues)
    }
}

/// Returns true if a topic name, read from a file or given by a user, is safe to use as the name of a directory.
pub(crate) fn is_safe_topic(name: &str) -> bool {
    !["", ".", ".."].contains(&name) && !name.contains(['/', '\0']) && name.len() <= usize::from(u8::MAX)
}

/// Syncs these directories. One that does not exist is skipped.
pub(crate) fn sync_dirs(dirs: impl IntoIterator<Item = PathBuf>) -> Result<()> {
    let mut unsynced = fs::Unsynced::default();
    dirs.into_iter().for_each(|dir| unsynced.add_dir(dir));
    Ok(unsynced.sync()?)
}

/// Returns a file's modification time, or `None` if the file is missing or its file system keeps no such time.
pub(crate) fn modified_time(path: &Path) -> Result<Option<SystemTime>> {
    Ok(fs::metadata(path)?.and_then(|file| file.modified().ok()))
}

/// Returns, in order, the non-empty files in `dir` that are named by an offset, as log and queue files are.
pub(crate) fn segment_files(dir: impl Into<PathBuf>) -> Result<Vec<SegmentFile>> {
    Ok(SegmentDir::new(dir, "").list()?.files)
}

/// Identifies a directory or a file, whatever path leads to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Identity {
    device: u64,
    pub(crate) inode: u64,
    /// The creation time, if the file system keeps one. An inode number alone is soon reused.
    pub(crate) created: Option<SystemTime>,
}

impl Identity {
    /// Returns the identity of what `path` leads to, or `None` if nothing is there.
    pub(crate) fn of(path: &Path) -> Result<Option<Self>> {
        Ok(fs::metadata(path)?.map(|found| Self {
            device: found.dev(),
            inode: found.ino(),
            created: found.created().ok(),
        }))
    }

    /// Returns true if both paths lead to the same existing directory or file.
    pub(crate) fn are_same(first: &Path, second: &Path) -> Result<bool> {
        let first = Self::of(first)?;
        Ok(first.is_some() && first == Self::of(second)?)
    }
}
