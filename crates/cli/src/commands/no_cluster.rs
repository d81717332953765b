//! Replaces the `cluster` subcommand in a build without that feature, and tells the user how to enable it.

use std::ffi::OsString;
use std::path::Path;

use mqsilo::{Pruned, Retention, Store};

use crate::output::Output;
use crate::status::Status;

const MISSING: &str = "this mqsilo was built without `cluster`; install it with `--features cluster`";

#[derive(clap::Args)]
#[command(hide = true, disable_help_flag = true)]
pub struct Cluster {
    #[arg(allow_hyphen_values = true)]
    _ignored: Vec<OsString>,
}

impl Cluster {
    pub fn run(self, _: &mut Output) -> anyhow::Result<Status> {
        anyhow::bail!(MISSING)
    }
}

pub fn prune(_: &Path, _: &Store, _: &Retention) -> anyhow::Result<Pruned> {
    anyhow::bail!(MISSING)
}
