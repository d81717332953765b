//! Connections between nodes: addresses, certificates, frames, requests and timeouts.

pub(crate) mod addresses;
pub(crate) mod link;
pub(crate) mod timing;
pub(crate) mod tls;
pub(crate) mod wire;
