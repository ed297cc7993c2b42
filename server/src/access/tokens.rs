//! Tokens and their roles. Only a digest of each secret is kept, so none can leak from here.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use aws_lc_rs::digest::{SHA256, digest};
use base64::prelude::{BASE64_STANDARD, Engine};
use fuseboard_core::name;
use http::HeaderMap;
use tokio_util::sync::CancellationToken;
use tonic::Status;

use super::AccessError;

const MIN_SECRET_CHARS: usize = 16;

/// What a token's holder may do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Role {
    /// An agent's stream and the registry, and nothing else.
    Agent,
    /// Reads everything but backups.
    Viewer,
    /// Also forces, resets, overrides and tests receivers.
    Operator,
    /// Does all.
    Admin,
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Agent => "agent",
            Self::Viewer => "viewer",
            Self::Operator => "operator",
            Self::Admin => "admin",
        })
    }
}

impl FromStr for Role {
    type Err = AccessError;

    fn from_str(text: &str) -> Result<Self, AccessError> {
        let mut all = [Self::Agent, Self::Viewer, Self::Operator, Self::Admin].into_iter();
        all.find(|role| role.to_string().eq_ignore_ascii_case(text.trim()))
            .ok_or_else(|| AccessError("a role is agent, viewer, operator or admin".into()))
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Digest([u8; 32]);

impl Digest {
    fn of(secret: &[u8]) -> Self {
        let mut bytes = [0; 32];
        bytes.copy_from_slice(digest(&SHA256, secret.trim_ascii()).as_ref());
        Self(bytes)
    }
}

/// A secret, and what its holder may do where.
#[derive(Clone, PartialEq, Eq)]
pub struct Token {
    pub(super) name: String,
    pub(super) digest: Digest,
    role: Role,
    namespaces: BTreeSet<String>,
    services: BTreeSet<String>,
}

impl Token {
    /// `name` goes into the record of each change. The namespace `"*"` stands for all. A secret is
    /// at least 16 printable ASCII characters without spaces.
    pub fn new(
        name: impl Into<String>,
        secret: impl AsRef<str>,
        role: Role,
        namespaces: impl IntoIterator<Item = impl Into<String>>,
    ) -> Result<Self, AccessError> {
        let (name, secret) = (name.into(), secret.as_ref().trim());
        let namespaces: BTreeSet<String> = namespaces.into_iter().map(Into::into).collect();
        name::check(&name).map_err(|why| AccessError(format!("name: {why}")))?;
        (namespaces.iter().try_for_each(|namespace| name::check(namespace)))
            .map_err(|why| AccessError(format!("namespaces: {why}")))?;
        if namespaces.is_empty() {
            return Err(AccessError("namespaces: name at least one, or \"*\" for all".into()));
        }
        if secret.len() < MIN_SECRET_CHARS || !secret.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(AccessError(format!(
                "a token is at least {MIN_SECRET_CHARS} printable ASCII characters, without spaces"
            )));
        }
        let services = [name::ALL.to_owned()].into();
        Ok(Self { name, digest: Digest::of(secret.as_bytes()), role, namespaces, services })
    }

    /// Limits the services that the holder may speak as, register, drain or cancel. `"*"` stands
    /// for all, which is the default. Case is ignored, as Eureka ignores it.
    pub fn services(
        self,
        services: impl IntoIterator<Item = impl Into<String>>,
    ) -> Result<Self, AccessError> {
        let services: BTreeSet<String> = services.into_iter().map(Into::into).collect();
        (services.iter().try_for_each(|service| name::check(service)))
            .map_err(|why| AccessError(format!("services: {why}")))?;
        if services.is_empty() {
            return Err(AccessError("services: name at least one, or \"*\" for all".into()));
        }
        Ok(Self { services, ..self })
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Token").field("name", &self.name).finish_non_exhaustive()
    }
}

/// Whoever made a request. On a server without tokens, that is an admin of every namespace.
pub(crate) struct Caller {
    pub(super) token: Option<Token>,
    pub(crate) revoked: CancellationToken,
}

impl Caller {
    pub(super) fn new(token: Option<Token>) -> Self {
        Self { token, revoked: CancellationToken::new() }
    }

    pub(crate) fn name(&self) -> Option<&str> {
        self.token.as_ref().map(|token| &*token.name)
    }

    pub(crate) fn role(&self) -> Role {
        self.token.as_ref().map_or(Role::Admin, |token| token.role)
    }

    pub(crate) fn may_enter(&self, namespace: &str) -> bool {
        self.token.as_ref().is_none_or(|Token { namespaces, .. }| {
            namespaces.contains(name::ALL) || namespaces.contains(namespace)
        })
    }

    /// Refuses a caller whose token names its services, and not this one.
    pub(crate) fn check_service(&self, service: &str) -> Result<(), Status> {
        let Some(Token { name, services, .. }) = &self.token else { return Ok(()) };
        if services.iter().any(|own| own == name::ALL || own.eq_ignore_ascii_case(service)) {
            return Ok(());
        }
        Err(Status::permission_denied(format!(
            "the token `{name}` is not for the service `{}`",
            service.escape_debug()
        )))
    }
}

/// The secret that a request carries as a bearer token, or as the password of HTTP basic.
pub(super) fn presented(headers: &HeaderMap) -> Option<Digest> {
    let (scheme, rest) =
        headers.get(http::header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    if scheme.eq_ignore_ascii_case("basic") {
        let pair = BASE64_STANDARD.decode(rest.trim()).ok()?;
        return pair.splitn(2, |&byte| byte == b':').nth(1).map(Digest::of);
    }
    scheme.eq_ignore_ascii_case("bearer").then(|| Digest::of(rest.as_bytes()))
}
