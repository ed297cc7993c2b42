//! Authentication by token or client certificate, roles, and the server's TLS settings.

mod caller;
mod certificates;
pub(crate) mod rules;
mod tls;
mod tokens;

use std::collections::HashMap;
use std::sync::Arc;

pub(crate) use caller::Caller;
pub use caller::Role;
use caller::{AuthMethod, Grant};
pub use certificates::CertificateRole;
use http::HeaderMap;
use parking_lot::RwLock;
use rustls::pki_types::CertificateDer;
pub use tls::Tls;
pub use tokens::Token;
use tokens::{Digest, digest_from_headers};
use tokio_util::sync::CancellationToken;
use tonic::Status;

/// Why tokens or certificates cannot be used. It never quotes a secret.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct AccessError(String);

/// A server's tokens and certificates. The default has neither, and lets every caller do all.
///
/// ```
/// # use fuseboard::{Access, Options, Role, Token};
/// # let secret = "read-from-a-secret-store";
/// let access = Access::default().token(Token::new("deploy", secret, Role::Admin, ["*"])?)?;
/// let options = Options::new("data").access(access);
/// # Ok::<(), fuseboard::AccessError>(())
/// ```
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Access {
    tokens: HashMap<Digest, Token>,
    needs_tokens: bool,
    certificates: Vec<CertificateRole>,
    tls: Option<Tls>,
}

impl Access {
    /// Adds a token. With any token, every call but a health check needs one, or a certificate that
    /// has been [given a role](Self::certificate).
    pub fn token(mut self, token: Token) -> Result<Self, AccessError> {
        if let Some(duplicate) = self.tokens.get(&token.digest) {
            let (first, second) = (&duplicate.grant.name, &token.grant.name);
            return Err(AccessError(format!("`{first}` and `{second}` have the same secret")));
        }
        self.tokens.insert(token.digest, token);
        Ok(self.require_tokens())
    }

    /// Asks callers for a token even if there is none, which is how the last one is revoked.
    pub fn require_tokens(self) -> Self {
        Self { needs_tokens: true, ..self }
    }

    /// Gives a role to the client certificates with a name. If several fit, the first added counts.
    /// On a server without tokens, any other certificate is an agent of every namespace.
    pub fn certificate(mut self, role: CertificateRole) -> Result<Self, AccessError> {
        if self.certificates.iter().any(|other| other.0.name == role.0.name) {
            return Err(AccessError(format!("`{}` has a role already", role.0.name)));
        }
        self.certificates.push(role);
        Ok(self)
    }

    /// Serves over TLS, and over nothing else.
    pub fn tls(self, tls: Tls) -> Self {
        Self { tls: Some(tls), ..self }
    }

    /// Whether callers must authenticate.
    pub(crate) fn checks_callers(&self) -> bool {
        self.needs_tokens || self.tls.as_ref().is_some_and(Tls::is_mutual)
    }

    pub(crate) fn has_tls(&self) -> bool {
        self.tls.is_some()
    }

    fn identify(&self, credentials: &Credentials) -> Result<Caller, Status> {
        if !self.checks_callers() {
            let grant = Grant::everywhere(String::new(), Role::Admin);
            return Ok(Caller { method: AuthMethod::None, grant });
        }
        if let Some(digest) = credentials.token.filter(|_| self.needs_tokens) {
            let unknown = || Status::unauthenticated("this server does not know the token");
            let grant = self.tokens.get(&digest).ok_or_else(unknown)?.grant.clone();
            return Ok(Caller { method: AuthMethod::Token, grant });
        }
        let mutual = self.tls.as_ref().is_some_and(Tls::is_mutual);
        let names = credentials.names.as_ref().filter(|_| mutual);
        let grant = names.and_then(|names| {
            let agent = || Grant::everywhere(certificates::display_name(names), Role::Agent);
            certificates::grant(&self.certificates, names)
                .or_else(|| (!self.needs_tokens).then(agent))
        });
        let missing = match self.needs_tokens {
            true => "this server needs a token, as a bearer token or a password",
            false => "this server needs the client's certificate",
        };
        let grant = grant.ok_or_else(|| Status::unauthenticated(missing))?;
        Ok(Caller { method: AuthMethod::Certificate, grant })
    }
}

/// What a request shows to prove who sent it.
pub(crate) struct Credentials {
    token: Option<Digest>,
    /// The names in the client's certificate, if it has one.
    names: Option<Vec<String>>,
}

impl Credentials {
    pub(crate) fn new(headers: &HeaderMap, certificate: Option<&CertificateDer<'_>>) -> Self {
        Self { token: digest_from_headers(headers), names: certificate.map(certificates::names) }
    }
}

/// The access in force, which can be replaced while the server runs.
pub(crate) struct Authenticator(RwLock<Current>);

struct Current {
    access: Access,
    /// Cancelled when `access` is replaced.
    replaced: CancellationToken,
    /// Cancelled when a client CA is removed or first required, to close the open connections.
    distrusted: CancellationToken,
}

impl Authenticator {
    pub(crate) fn new(access: Access) -> Self {
        let (replaced, distrusted) = Default::default();
        let current = Current { access, replaced, distrusted };
        Self(current.into())
    }

    pub(crate) fn replace(&self, access: Access) -> Result<(), AccessError> {
        let mut current = self.0.write();
        let old = &current.access;
        // A file that was saved half-written must not open the server to all.
        let refusal = if old.has_tls() != access.has_tls() {
            "turning TLS on or off needs a restart"
        } else if old.needs_tokens && !access.needs_tokens {
            "removing the last token needs a restart"
        } else if old.checks_callers() && !access.checks_callers() {
            "removing the clients' CA from a server without tokens needs a restart"
        } else {
            current.replace(access);
            return Ok(());
        };
        Err(AccessError(refusal.into()))
    }

    pub(crate) fn tls(&self) -> Option<Tls> {
        self.0.read().access.tls.clone()
    }

    /// The TLS settings for a new connection, and the signal to close it.
    pub(crate) fn handshake(&self) -> Option<(Arc<rustls::ServerConfig>, CancellationToken)> {
        let Current { access, distrusted, .. } = &*self.0.read();
        Some((Arc::clone(&access.tls.as_ref()?.server), distrusted.child_token()))
    }

    pub(crate) fn identify(&self, credentials: &Credentials) -> Result<Caller, Status> {
        self.0.read().access.identify(credentials)
    }

    /// Resolves once these credentials no longer stand for this caller, with the same rights.
    pub(crate) async fn revoked(&self, credentials: &Credentials, caller: &Caller) {
        loop {
            // A child token, so that a fleet's streams do not all contend for one lock.
            let replaced = self.0.read().replaced.child_token();
            if !self.identify(credentials).is_ok_and(|now| now == *caller) {
                return;
            }
            replaced.cancelled().await;
        }
    }
}

impl Current {
    fn replace(&mut self, access: Access) {
        std::mem::take(&mut self.replaced).cancel();
        if let (Some(new), Some(old)) = (&access.tls, &self.access.tls)
            && !new.trusts_all_clients_of(old)
        {
            std::mem::take(&mut self.distrusted).cancel();
        }
        self.access = access;
    }
}
