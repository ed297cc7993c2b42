//! Whom a pool trusts, and which certificate it shows.

use std::fmt;
use std::sync::Arc;

use http::Uri;
use tokio::net::TcpStream;
use tokio::sync::OnceCell;
use tokio::task::spawn_blocking;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{PrivateKeyDer, ServerName, TrustAnchor};
use tokio_rustls::rustls::sign::{CertifiedKey, SingleCertAndKey};
use tokio_rustls::rustls::{ClientConfig, RootCertStore};
use tower::BoxError;

use super::socket::Transport;
use crate::error::{Problem, SetupError};
use crate::trust;

/// How a channel speaks TLS. By default it trusts the system's authorities, and shows no certificate.
///
/// ```no_run
/// # fn example(agent: &fuseboard_agent::Agent) -> Result<(), Box<dyn std::error::Error>> {
/// use fuseboard_agent::layer::{ClientTls, HttpChannel};
///
/// let tls = ClientTls::new().ca(std::fs::read("ca.pem")?)?;
/// let channel: HttpChannel = agent.discover("stock")?.http_channel_with(tls);
/// # Ok(()) }
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct ClientTls {
    authorities: Vec<TrustAnchor<'static>>,
    also_system: bool,
    identity: Option<Arc<CertifiedKey>>,
}

impl ClientTls {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Trusts the CA certificates in this PEM text, in place of the system's. Each call adds more.
    pub fn ca(mut self, pem: impl AsRef<[u8]>) -> Result<Self, SetupError> {
        self.authorities.extend(trust::roots(pem.as_ref()).map_err(Problem::Tls)?.roots);
        Ok(self)
    }

    /// Trusts the system's authorities beside those of [`Self::ca`].
    pub fn system_roots(self) -> Self {
        Self { also_system: true, ..self }
    }

    /// Shows this certificate chain to servers that ask for one. Both are PEM text.
    pub fn identity(
        self,
        cert: impl AsRef<[u8]>,
        key: impl AsRef<[u8]>,
    ) -> Result<Self, SetupError> {
        let chain = trust::certificates(cert.as_ref()).map_err(Problem::Tls)?;
        let key = PrivateKeyDer::from_pem_slice(key.as_ref())
            .map_err(|_| Problem::Tls("the key is no PEM private key, or is encrypted".into()))?;
        let identity = CertifiedKey::from_der(chain, key, &trust::provider())
            .map_err(|why| Problem::Tls(format!("the key does not fit the certificate: {why}")))?;
        Ok(Self { identity: Some(Arc::new(identity)), ..self })
    }

    fn roots<'a>(&self, system: impl FnOnce() -> &'a [TrustAnchor<'static>]) -> RootCertStore {
        let system = (self.also_system || self.authorities.is_empty()).then(system);
        system.into_iter().flatten().chain(&self.authorities).cloned().collect()
    }

    fn config(self) -> Result<TlsConnector, BoxError> {
        let roots = self.roots(|| &trust::system_roots().roots);
        let config = ClientConfig::builder_with_provider(trust::provider())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots);
        let config = match self.identity {
            Some(it) => config.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(it))),
            None => config.with_no_client_auth(),
        };
        Ok(Arc::new(config).into())
    }
}

impl fmt::Debug for ClientTls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ClientTls").finish_non_exhaustive()
    }
}

/// It reads the system's authorities at its first connection, and off the caller's runtime.
#[derive(Clone)]
pub(super) struct Handshaker(Arc<(ClientTls, OnceCell<TlsConnector>)>);

impl Handshaker {
    pub(super) fn new(tls: ClientTls) -> Self {
        Self(Arc::new((tls, OnceCell::new())))
    }

    pub(super) async fn connect(
        &self,
        origin: &Uri,
        tcp: TcpStream,
        alpn: &[&[u8]],
    ) -> Result<TlsStream<TcpStream>, BoxError> {
        let (tls, connector) = &*self.0;
        let load = async || {
            let tls = tls.clone();
            spawn_blocking(move || tls.config()).await?
        };
        let connector = connector.get_or_try_init(load).await?;
        let host = origin.host().unwrap_or_default().trim_matches(['[', ']']);
        let alpn = alpn.iter().map(|protocol| protocol.to_vec()).collect();
        Ok(connector.with_alpn(alpn).connect(ServerName::try_from(host.to_owned())?, tcp).await?)
    }
}

impl Transport for TlsStream<TcpStream> {
    fn tcp(&self) -> &TcpStream {
        self.get_ref().0
    }
}

#[cfg(test)]
mod tests {
    use tokio_rustls::rustls::pki_types::Der;

    use super::*;

    #[test]
    fn a_named_authority_replaces_those_of_the_system() {
        let anchor = |name: &'static [u8]| TrustAnchor {
            subject: Der::from_slice(name),
            subject_public_key_info: Der::from_slice(name),
            name_constraints: None,
        };
        let (system, own) = ([anchor(b"public")], anchor(b"own"));
        let trusted = |tls: ClientTls| tls.roots(|| &system).roots;
        let named = ClientTls { authorities: vec![own.clone()], ..ClientTls::new() };
        assert_eq!(trusted(ClientTls::new()), system);
        assert_eq!(trusted(named.clone().system_roots()), [system[0].clone(), own.clone()]);
        assert_eq!(trusted(named), [own]);
    }
}
