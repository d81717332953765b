//! Mutual TLS between nodes. Each cluster has its own certificate authority, and anyone with a certificate from that
//! authority is fully trusted, until the node to which it belongs is removed.

use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use mqsilo::{Error, Result};
use rcgen::{BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair};
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, UnixTime};
use rustls::server::{ParsedCertificate, WebPkiClientVerifier};
use rustls::time_provider::TimeProvider;
use rustls::version::TLS13;
use rustls::{ClientConfig, CommonState, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector};
use twox_hash::XxHash3_64;

use crate::config;
use crate::error::invalid;

/// The DNS name in every node's certificate. It is fixed so that certificates do not depend on the nodes' addresses.
pub(crate) const SERVER_NAME: &str = "node.mqsilo.invalid";
const FILES: [&str; 3] = ["ca.pem", "node.pem", "node.key"];

pub(crate) struct Authority {
    params: CertificateParams,
    key: KeyPair,
}

/// A node's TLS credentials in PEM format: the authority's certificate, the node's certificate and the node's private
/// key.
pub(crate) struct Credentials([Vec<u8>; 3]);

impl Authority {
    pub(crate) fn new_key() -> Result<String> {
        Ok(KeyPair::generate().map_err(unusable)?.serialize_pem())
    }

    pub(crate) fn with_key(cluster: &str, pem: &[u8]) -> Result<Self> {
        let mut params = CertificateParams::default();
        params.distinguished_name.push(DnType::CommonName, format!("mqsilo cluster {cluster}"));
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        Ok(Self { params, key: KeyPair::from_pem(&String::from_utf8_lossy(pem)).map_err(unusable)? })
    }

    /// Generates a key and a certificate signed by this authority. The certificates effectively never expire, because
    /// expiry would stop the cluster.
    pub(crate) fn issue(&self) -> Result<Credentials> {
        let issue = || {
            let key = KeyPair::generate()?;
            let mut params = CertificateParams::new([SERVER_NAME.to_owned()])?;
            params.distinguished_name.push(DnType::CommonName, "mqsilo node");
            params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
            let own = params.signed_by(&key, &Issuer::from_params(&self.params, &self.key))?;
            Ok::<_, rcgen::Error>([self.params.self_signed(&self.key)?.pem(), own.pem(), key.serialize_pem()])
        };
        Ok(Credentials(issue().map_err(unusable)?.map(String::into_bytes)))
    }
}

impl Credentials {
    pub(crate) fn read(dir: &Path) -> Result<Self> {
        let [authority, own, key] = FILES.map(|name| config::read(&dir.join(name), "copy the node's whole directory"));
        let credentials = Self([authority?, own?, key?]);
        credentials.acceptor().map_err(|cause| invalid(format_args!("{}: {cause}", dir.display())))?;
        Ok(credentials)
    }

    pub(crate) fn files(&self) -> impl Iterator<Item = (&str, &Vec<u8>)> {
        FILES.into_iter().zip(&self.0)
    }

    /// Returns the fingerprint of the node's public key.
    pub(crate) fn key(&self) -> Option<u64> {
        key_in(self.parse().ok()?.1.first()?)
    }

    pub(crate) fn connector(&self) -> Result<TlsConnector> {
        let (roots, chain, key) = self.parse()?;
        let builder =
            ClientConfig::builder_with_details(provider(), Arc::new(FixedTime)).with_protocol_versions(&[&TLS13]);
        let config =
            builder.and_then(|builder| builder.with_root_certificates(roots).with_client_auth_cert(chain, key));
        Ok(Arc::new(config.map_err(unusable)?).into())
    }

    pub(crate) fn acceptor(&self) -> Result<TlsAcceptor> {
        let (roots, chain, key) = self.parse()?;
        let verifier =
            WebPkiClientVerifier::builder_with_provider(roots.into(), provider()).build().map_err(unusable)?;
        let builder =
            ServerConfig::builder_with_details(provider(), Arc::new(FixedTime)).with_protocol_versions(&[&TLS13]);
        let config =
            builder.and_then(|builder| builder.with_client_cert_verifier(verifier).with_single_cert(chain, key));
        Ok(Arc::new(config.map_err(unusable)?).into())
    }

    fn parse(&self) -> Result<(RootCertStore, Vec<CertificateDer<'static>>, PrivateKeyDer<'static>)> {
        // Discard the PEM parser's errors, because they quote the offending line, which may be part of the private key.
        let no_pem =
            |number: usize| move |_| unusable(format_args!("{} is not what PEM should hold there", FILES[number]));
        let [authority, own, key] = self.0.each_ref().map(|pem| pem.strip_prefix("\u{feff}".as_bytes()).unwrap_or(pem));
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_slice(authority).map_err(no_pem(0))?).map_err(unusable)?;
        let chain = vec![CertificateDer::from_pem_slice(own).map_err(no_pem(1))?];
        Ok((roots, chain, PrivateKeyDer::from_pem_slice(key).map_err(no_pem(2))?))
    }
}

/// Returns the fingerprint of the public key at the other end of a connection.
pub(crate) fn key_of_peer(connection: &CommonState) -> Option<u64> {
    key_in(connection.peer_certificates()?.first()?)
}

/// Hashes the public key and not the whole certificate, whose signature its holder could alter without invalidating it.
/// The hash need not resist collisions, because it only ever denies access.
fn key_in(certificate: &CertificateDer<'_>) -> Option<u64> {
    Some(XxHash3_64::oneshot(&ParsedCertificate::try_from(certificate).ok()?.subject_public_key_info()))
}

/// A time at which all of a cluster's certificates are valid. They never expire, so checking them against the real
/// clock would only lock out a node whose clock is wrong.
#[derive(Debug)]
struct FixedTime;

impl TimeProvider for FixedTime {
    fn current_time(&self) -> Option<UnixTime> {
        Some(UnixTime::since_unix_epoch(Duration::from_secs(1_700_000_000)))
    }
}

#[allow(deprecated, reason = "ring has no post-quantum key exchange, but the other provider takes minutes to build")]
fn provider() -> Arc<CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

fn unusable(cause: impl Display) -> Error {
    invalid(format_args!("the certificates cannot be used: {cause}"))
}
