//! Lets the directory of a cluster's node stand for that node's store, also in a build without `cluster`.

use std::path::{Path, PathBuf};

use clap::builder::{PathBufValueParser, TypedValueParser};
use segment::fs;

use crate::output::report;

const MAX_SETTINGS_BYTES: u64 = 1 << 20;

/// The parts of `node.json` that tell it from another program's file of that name, and say where the store is.
#[derive(serde::Deserialize)]
struct NodeFile {
    #[serde(rename = "cluster")]
    _cluster: String,
    node: u32,
    store: PathBuf,
}

/// Returns the parser for an argument that names a store.
pub fn store_parser() -> impl TypedValueParser<Value = PathBuf> {
    PathBufValueParser::new().try_map(|path| store_of(&path))
}

/// Returns the store of the node whose directory is `path`, or else `path` itself. Fails if the node has no store yet,
/// because a store that a command created there would not be the cluster's.
pub fn store_of(path: &Path) -> anyhow::Result<PathBuf> {
    let settings = fs::read(&path.join("node.json"), MAX_SETTINGS_BYTES).ok().flatten().unwrap_or_default();
    let settings = settings.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&settings);
    let Ok(NodeFile { node, store, .. }) = serde_json::from_slice(settings) else { return Ok(path.to_owned()) };
    let store = path.join(store);
    let has_store = |dir: &Path| dir.join("commitlog").is_dir();
    anyhow::ensure!(has_store(&store), "node {node} of a cluster has no store in {} yet", store.display());
    if has_store(path) && store != path {
        let path = path.display();
        report::warning(format_args!("{path} also holds a store that is not the cluster's; move it away to read it"));
    }
    Ok(store)
}
