//! Simulates the faults of a node's machine, with the library in `machine.c`.

use std::fs::{self, File};
use std::net::Ipv4Addr;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::workspace;

/// What is wrong with a machine. By default, nothing is.
#[derive(Clone, Copy, Debug, Default)]
pub struct Machine {
    pub clock_seconds: i64,
    pub sync_millis: i64,
    pub lookup_millis: i64,
    /// The size of the disk, or 0 for no limit.
    pub disk_bytes: i64,
}

/// Builds the library in `dir`. The nodes that run from there are then started with it.
pub fn build_library(dir: &Path) -> Result<()> {
    fs::write(dir.join("machine.c"), include_str!("machine.c"))?;
    workspace::run(
        Command::new("cc").args(["-shared", "-fPIC", "-o", "machine.so", "machine.c", "-ldl"]).current_dir(dir),
    )
}

/// Makes `command` run a node on a simulated machine whose disk holds `data`, if the library has been built in `dir`.
pub fn host(dir: &Path, node: u32, data: &Path, command: &mut Command) -> Result<()> {
    if dir.join("machine.so").exists() {
        if !state_file(dir, node).exists() {
            Machine::default().set(dir, node)?;
        }
        command.env("LD_PRELOAD", dir.join("machine.so")).env("MACHINE_STATE", state_file(dir, node));
        command.env("MACHINE_DISK", data).env("MACHINE_ADDRESS", address_of(node).to_string());
    }
    Ok(())
}

/// Returns the loopback address from which a node connects to the others.
pub fn address_of(node: u32) -> Ipv4Addr {
    Ipv4Addr::from_bits(Ipv4Addr::new(127, 1, 0, 0).to_bits() + node)
}

impl Machine {
    pub fn set(self, dir: &Path, node: u32) -> Result<()> {
        let numbers = [self.clock_seconds, self.sync_millis, self.lookup_millis, self.disk_bytes].map(i64::to_ne_bytes);
        // The node has the file mapped, so it must not be truncated.
        let file = File::options().write(true).create(true).truncate(false).open(state_file(dir, node))?;
        Ok(file.write_all_at(numbers.as_flattened(), 0)?)
    }
}

fn state_file(dir: &Path, node: u32) -> PathBuf {
    dir.join(format!("machine-{node}"))
}
