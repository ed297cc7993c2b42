//! How to reach the etcd that a cluster shares.

use std::fmt;
use std::time::Duration;

use http::Uri;
use tonic::transport::{Certificate, Channel, ClientTlsConfig, Endpoint, Identity};

use crate::StoreError;

/// The etcd of a cluster, version 3.4 or later.
///
/// ```
/// # use fuseboard::{Etcd, Options};
/// let etcd = Etcd::new(["http://etcd-1:2379", "http://etcd-2:2379"])?.prefix("staging/");
/// let options = Options::cluster(etcd).advertise("http://fuseboard-1:7117");
/// # Ok::<(), fuseboard::EtcdError>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct Etcd {
    urls: Vec<Uri>,
    ca: Option<Certificate>,
    identity: Option<Identity>,
    pub(super) login: Option<(String, String)>,
    pub(super) prefix: String,
    pub(super) lease: Duration,
}

/// Why etcd's URLs cannot be used. It does not quote them, since they may hold a password.
#[derive(Debug, thiserror::Error)]
#[error("etcd needs one URL or more, each http://HOST:PORT or https://HOST:PORT, without a user")]
#[non_exhaustive]
pub struct EtcdError;

impl Etcd {
    /// The client URLs of its members.
    pub fn new(urls: impl IntoIterator<Item = impl AsRef<str>>) -> Result<Self, EtcdError> {
        let urls: Option<Vec<_>> = urls.into_iter().map(|url| origin(url.as_ref())).collect();
        Ok(Self {
            urls: urls.filter(|urls| !urls.is_empty()).ok_or(EtcdError)?,
            ca: None,
            identity: None,
            login: None,
            prefix: "fuseboard/".into(),
            lease: Duration::from_secs(3),
        })
    }

    /// Logs in as this user, who must be able to read and write all keys under the prefix.
    pub fn password(self, user: impl Into<String>, password: impl Into<String>) -> Self {
        Self { login: Some((user.into(), password.into())), ..self }
    }

    /// Trusts these PEM authorities, in place of the system's.
    pub fn ca(self, pem: impl AsRef<[u8]>) -> Self {
        Self { ca: Some(Certificate::from_pem(pem)), ..self }
    }

    /// Shows this PEM certificate to etcd.
    pub fn identity(self, cert: impl AsRef<[u8]>, key: impl AsRef<[u8]>) -> Self {
        Self { identity: Some(Identity::from_pem(cert, key)), ..self }
    }

    /// What all of the cluster's keys begin with, by default `fuseboard/`.
    pub fn prefix(self, prefix: impl Into<String>) -> Self {
        Self { prefix: format!("{}/", prefix.into().trim_end_matches('/')), ..self }
    }

    /// How long a silent server keeps its namespaces, by default 3 s. etcd counts whole seconds.
    pub fn lease(self, lease: Duration) -> Self {
        Self { lease, ..self }
    }

    pub(super) fn members(&self) -> Result<Vec<(Uri, Channel)>, StoreError> {
        let member = |url: &Uri| {
            let mut endpoint = Endpoint::from(url.clone()).connect_timeout(Duration::from_secs(1));
            if url.scheme_str() == Some("https") {
                let mut tls = match &self.ca {
                    Some(ca) => ClientTlsConfig::new().ca_certificate(ca.clone()),
                    None => ClientTlsConfig::new().with_native_roots(),
                };
                if let Some(identity) = &self.identity {
                    tls = tls.identity(identity.clone());
                }
                let unusable = "etcd's CA, certificate or key is not usable PEM";
                endpoint =
                    endpoint.tls_config(tls).map_err(|_| StoreError::Failed(unusable.into()))?;
            } else if self.ca.is_some() || self.identity.is_some() {
                return Err(StoreError::Failed(format!(
                    "{url} is not https, but has certificates"
                )));
            }
            // etcd hangs up on a client that pings more often than every 5 s.
            let endpoint = endpoint.http2_keep_alive_interval(Duration::from_secs(10));
            Ok((url.clone(), endpoint.keep_alive_timeout(Duration::from_secs(5)).connect_lazy()))
        };
        self.urls.iter().map(member).collect()
    }
}

/// `http://HOST:PORT` or `https://HOST:PORT`, and nothing more.
pub(crate) fn origin(text: &str) -> Option<Uri> {
    let url: Uri = text.trim().parse().ok()?;
    let plain = matches!(url.scheme_str()?, "http" | "https")
        && !url.authority()?.as_str().contains('@')
        && url.path_and_query()? == "/";
    plain.then_some(url)
}

impl fmt::Debug for Etcd {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut shown = f.debug_struct("Etcd");
        shown.field("urls", &self.urls).field("prefix", &self.prefix).finish_non_exhaustive()
    }
}
