use std::path::PathBuf;

use serde_json::json;

use crate::help::help;
use crate::open;
use crate::output::{Output, counted};
use crate::status::Status;

/// Send a work queue's dead letters back to its workers
#[derive(clap::Args)]
#[command(after_help = help!("redrive"))]
pub struct Redrive {
    /// The store's directory
    #[arg(value_parser = crate::node_dir::store_parser())]
    store: PathBuf,
    /// The work queue's group
    #[arg(long, value_name = "NAME")]
    group: String,
}

impl Redrive {
    pub fn run(self, out: &mut Output) -> anyhow::Result<Status> {
        let store = open::existing(&self.store)?;
        let jobs = mqsilo_workqueue::redrive(&store, &self.group)?;
        store.close()?;
        if out.wants_json() {
            out.json_line(&json!({ "group": self.group, "jobs": jobs }))?;
        } else {
            out.line(format_args!("sent back {}", counted(jobs, "dead letter")));
        }
        Ok(Status::Done)
    }
}
