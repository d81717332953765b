//! Snapshots: each must contain every stored message and every group's current position.

use anyhow::{Result, ensure};

use super::{Feature, jobs};
use crate::crash::together::world::World;

#[derive(Debug)]
pub struct Snapshots;

impl Feature for Snapshots {
    fn step(&mut self, world: &mut World) -> Result<()> {
        let dir = world.dir().with_file_name("snapshot");
        if world.rng.u8(..8) > 0 {
            return Ok(());
        }
        // A crash may have left the previous snapshot in place.
        segment::fs::remove_dir_all(&dir)?;
        if world.call("a snapshot", |store| store.snapshot(&dir))?.is_ok() {
            let copy = world.options().read_only(true).open(&dir)?;
            world.model.compare_with(&copy)?;
            let (copied, own) = (copy.stats()?.groups, world.store()?.stats()?.groups);
            ensure!(copied == own, "the snapshot has the groups {copied:?}, and its store {own:?}");
            ensure!(jobs::stored(&copy)? == jobs::stored(&*world.store()?)?, "the snapshot has other jobs");
            world.count("snapshots");
        }
        Ok(segment::fs::remove_dir_all(&dir)?)
    }
}
