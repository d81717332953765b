use std::path::PathBuf;
use std::thread;
use std::time::Duration;

use mqsilo::Options;
use mqsilo_cluster::{Config, Node, Role};

use crate::interrupt::{CHECK_EVERY, Interrupt};
use crate::open::FileSizes;
use crate::output::{Output, json_name, report};
use crate::retention::Limits;
use crate::time;

/// Run a node that has no application, until Ctrl-C
#[derive(clap::Args)]
#[command(
    after_help = "The limits become the cluster's if a majority of the nodes asks for the same, and no node for others."
)]
pub struct Run {
    /// The node's directory
    dir: PathBuf,
    /// Listen on this address instead of the one in node.json
    #[arg(long, value_name = "ADDRESS")]
    listen: Option<String>,
    /// For how long to trust a silent leader; give every node the same value [default: 600ms]
    #[arg(long, value_name = "TIME", value_parser = time::parse_duration)]
    election_timeout: Option<Duration>,
    #[command(flatten)]
    limits: Limits,
    #[command(flatten)]
    sizes: FileSizes,
}

impl Run {
    pub fn run(self, timeout: Option<Duration>, out: &mut Output) -> anyhow::Result<()> {
        let options = self.sizes.added_to(Options::new()).retention(self.limits.retention());
        let config = self.listen.into_iter().fold(Config::read(&self.dir)?.options(options), Config::listen);
        let config = self.election_timeout.into_iter().fold(config, Config::election_timeout);
        let node = Node::start(timeout.into_iter().fold(config, Config::timeout))?;
        let interrupt = Interrupt::catch()?;
        let (mut shown, mut warned) = (None, Vec::new());
        while interrupt.signal().is_none() && node.failure().is_none() {
            let status = node.status();
            let lost = status.lost.iter().map(|cause| format!("{cause}; this node gets the data from the others"));
            // The line below already shows that a node waits or has no leader.
            let is_active = status.role != Role::Waiting && status.leader.is_some();
            let current = status.problems.iter().chain(&status.warnings).filter(|_| is_active).cloned();
            let warnings = Vec::from_iter(lost.chain(current));
            // The numbers in a lasting problem can change all the time.
            let kind_of = |warning: &String| warning.replace(|it: char| it.is_ascii_digit(), "");
            warnings.iter().filter(|it| !warned.contains(&kind_of(it))).for_each(report::warning);
            warned = warnings.iter().map(kind_of).collect();
            if shown.replace((status.role, status.leader)) != shown {
                // A failure to print is only a warning, because it must not stop the node.
                print(&status, out).and_then(|()| out.flush()).unwrap_or_else(report::warning);
            }
            thread::sleep(CHECK_EVERY);
        }
        Ok(node.shutdown()?)
    }
}

fn print(status: &mqsilo_cluster::Status, out: &mut Output) -> anyhow::Result<()> {
    if out.wants_json() {
        return out.json_line(status);
    }
    let leader = status.leader.map_or("no leader is known".to_owned(), |leader| format!("node {leader} leads"));
    out.line(format_args!("node {}: {}; {leader}", status.node, json_name(&status.role)));
    Ok(())
}
