//! A simulated file system that promises no more than POSIX: a file's sync does not cover its name, and the entries of
//! a directory reach the disk one by one, in any order, until it is synced.

use std::ffi::OsString;
use std::path::Path;
use std::sync::Arc;

use fastrand::Rng;

use super::history::{History, Loss};
use super::image::Image;

/// Names a file or directory, whatever its path.
pub type Inode = usize;

const ROOT: Inode = 0;

/// Clones share what has not changed, so one can be kept of every moment.
#[derive(Clone)]
pub struct Disk(Vec<Arc<Node>>);

#[derive(Clone)]
enum Node {
    File(History),
    Dir(Vec<Entry>),
}

#[derive(Clone)]
struct Entry {
    name: OsString,
    /// What the name has stood for since the directory's last sync. The last is what the cache holds.
    versions: Vec<Option<Inode>>,
}

impl Entry {
    fn cached(&self) -> Option<Inode> {
        *self.versions.last()?
    }
}

impl Disk {
    /// A disk on which all of `image` is durable.
    pub fn holding(image: &Image) -> Self {
        let mut disk = Self(vec![Arc::new(Node::Dir(Vec::new()))]);
        for (path, content) in &image.0 {
            disk.create(path, content.clone());
        }
        disk.sync_all();
        disk
    }

    /// What a process sees, and so what a kill leaves.
    pub fn cached(&self) -> Image {
        self.after(&mut |_| Loss::Nothing, &mut Rng::with_seed(0))
    }

    /// What a power cut leaves if nothing unsynced got through.
    pub fn synced(&self) -> Image {
        self.after(&mut |_| Loss::All, &mut Rng::with_seed(0))
    }

    /// One of the states that a power cut can leave.
    pub fn after_power_cut(&self, rng: &mut Rng) -> Image {
        // Many faults need nearly all to survive, or nearly nothing, which independent choices would seldom give.
        let (usual, exceptions_in) = (Loss::random(rng), [1, 2, 6][rng.usize(..3)]);
        self.after(&mut |rng| if rng.usize(..exceptions_in) == 0 { Loss::random(rng) } else { usual }, rng)
    }

    fn after(&self, choose: &mut dyn FnMut(&mut Rng) -> Loss, rng: &mut Rng) -> Image {
        let (mut image, mut pending) = (Image::default(), vec![(ROOT, std::path::PathBuf::new())]);
        while let Some((inode, path)) = pending.pop() {
            let loss = choose(rng);
            let content = match &*self.0[inode] {
                Node::File(history) => Some(history.after_power_cut(loss, rng)),
                Node::Dir(entries) => {
                    for Entry { name, versions } in entries {
                        pending.extend(versions[loss.pick(0..versions.len(), rng)].map(|it| (it, path.join(name))));
                    }
                    None
                }
            };
            if inode != ROOT {
                image.0.insert(path, content);
            }
        }
        image
    }

    pub fn find(&self, path: &Path) -> Option<Inode> {
        path.iter().try_fold(ROOT, |dir, name| match &*self.0[dir] {
            Node::Dir(entries) => entries.iter().find(|entry| entry.name == name)?.cached(),
            Node::File(_) => None,
        })
    }

    pub fn file(&self, inode: Inode) -> Option<&History> {
        if let Node::File(history) = &*self.0[inode] { Some(history) } else { None }
    }

    pub fn file_mut(&mut self, inode: Inode) -> Option<&mut History> {
        if let Node::File(history) = Arc::make_mut(&mut self.0[inode]) { Some(history) } else { None }
    }

    /// Adds a file, or a directory for `None`.
    pub fn create(&mut self, path: &Path, content: Option<Arc<[u8]>>) {
        self.0.push(Arc::new(content.map_or(Node::Dir(Vec::new()), |bytes| Node::File(History::durable(bytes)))));
        self.link(path, Some(self.0.len() - 1));
    }

    pub fn rename(&mut self, from: &Path, to: &Path) {
        self.link(to, self.find(from));
        self.remove(from);
    }

    pub fn remove(&mut self, path: &Path) {
        self.link(path, None);
    }

    pub fn link(&mut self, path: &Path, target: Option<Inode>) {
        let place = path.parent().and_then(|parent| self.find(parent)).zip(path.file_name());
        let (dir, name) = place.expect("every directory was made under observation");
        let Node::Dir(entries) = Arc::make_mut(&mut self.0[dir]) else { return };
        match entries.iter_mut().find(|entry| entry.name == name) {
            Some(entry) => entry.versions.push(target),
            None => entries.push(Entry { name: name.to_owned(), versions: vec![None, target] }),
        }
    }

    /// Makes all of a file's bytes durable, or a directory's entries.
    pub fn sync(&mut self, inode: Inode) {
        match Arc::make_mut(&mut self.0[inode]) {
            Node::File(history) => history.sync(&(0..u64::MAX)),
            Node::Dir(entries) => entries.retain_mut(|entry| {
                entry.versions.drain(..entry.versions.len() - 1);
                entry.cached().is_some()
            }),
        }
    }

    pub fn sync_all(&mut self) {
        self.inodes().for_each(|inode| self.sync(inode));
    }

    pub fn inodes(&self) -> std::ops::Range<Inode> {
        0..self.0.len()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn listings(disk: &Disk) -> Vec<String> {
        let names = |image: Image| image.0.keys().map(|path| path.display().to_string()).collect::<String>();
        let cuts = (0..200).map(|seed| names(disk.after_power_cut(&mut Rng::with_seed(seed))));
        cuts.collect::<BTreeSet<_>>().into_iter().collect()
    }

    #[test]
    fn a_rename_can_leave_either_name_both_or_none_until_the_directory_is_synced() {
        let mut disk = Disk::holding(&Image([("a".into(), Some([1].into()))].into()));
        disk.rename(Path::new("a"), Path::new("b"));
        assert_eq!(listings(&disk), ["", "a", "ab", "b"]);
        disk.sync(ROOT);
        assert_eq!(listings(&disk), ["b"]);
    }
}
