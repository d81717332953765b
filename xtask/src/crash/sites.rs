//! The lines of the libraries that ask the system for a sync.

use std::collections::BTreeSet;
use std::panic::Location;

use anyhow::Result;

use super::image::Image;
use crate::workspace;

const LIBRARIES: [&str; 5] = ["segment", "commitlog", "consumequeue", "indexfile", "store"];
const CALLS: [&str; 3] = [".sync(", "sync_dir(", ".run_sync("];

/// Syncing one of these makes no call of its own: it leads to other sites, or is the seam standing in for one.
const INDIRECT_RECEIVERS: [&str; 6] = ["self", "log", "syncer", "index", "unsynced", "observer"];

const STARTS_OF_TESTS: [&str; 2] = ["#[cfg(test)]", "#[cfg(all(test, not(miri)))]"];

/// Its syncs are for links and other file systems, which the simulated disk does not have.
const OUT_OF_REACH: &str = "crates/segment/src/placing.rs";

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Site {
    file: String,
    line: u32,
}

impl Site {
    pub fn of(caller: &Location<'_>) -> Self {
        Self { file: caller.file().to_owned(), line: caller.line() }
    }

    pub fn is_in_repair(&self) -> bool {
        self.file.contains("/repair/")
    }

    /// Reads the source, so that a site which no workload reaches is known too.
    pub fn all() -> Result<BTreeSet<Self>> {
        let mut sites = BTreeSet::new();
        for dir in LIBRARIES.map(|library| format!("crates/{library}/src")) {
            for (path, source) in Image::read(&workspace::root().join(&dir))?.files_in("") {
                let file = format!("{dir}/{}", path.display());
                sites.extend(
                    lines_in(str::from_utf8(source)?).into_iter().map(|line| Self { file: file.clone(), line }),
                );
            }
        }
        sites.retain(|site| site.file != OUT_OF_REACH);
        Ok(sites)
    }
}

impl std::fmt::Display for Site {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}:{}", self.file, self.line)
    }
}

/// A `#[track_caller]` function only passes its caller's sync on.
fn lines_in(source: &str) -> Vec<u32> {
    let (mut lines, mut is_announced, mut passes_on) = (Vec::new(), false, false);
    for (number, line) in (1..).zip(source.lines().take_while(|line| !STARTS_OF_TESTS.contains(line))) {
        let code = line.split("//").next().unwrap_or_default().trim();
        if code == "#[track_caller]" {
            is_announced = true;
        } else if code.starts_with("fn ") || code.contains(" fn ") {
            passes_on = std::mem::take(&mut is_announced);
        } else if !passes_on && CALLS.iter().any(|call| code.match_indices(call).any(|(at, _)| is_direct(&code[..at])))
        {
            lines.push(number);
        }
    }
    lines
}

fn is_direct(before_call: &str) -> bool {
    let receiver = before_call.trim_end_matches(['(', ')']).rsplit(|c: char| !c.is_alphanumeric()).next();
    !INDIRECT_RECEIVERS.contains(&receiver.unwrap_or_default())
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_direct_syncs_outside_comments_and_forwarding_functions_are_sites() {
        let source = "#[track_caller]\npub fn sync() {\nmap.sync(all)\n}\nfn save() {\n// file.sync()\nfile.sync()?;\n\
                      self.log().sync()?;\nfs::sync_dir(dir)\n}";
        assert_eq!(super::lines_in(source), [7, 9]);
    }
}
