//! Tokens. Only a digest of each secret is kept, so none can leak from here.

use std::fmt;

use aws_lc_rs::digest::{SHA256, digest};
use base64::prelude::{BASE64_STANDARD, Engine};
use http::HeaderMap;

use super::caller::Grant;
use super::{AccessError, Role};

const MIN_SECRET_CHARS: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Digest([u8; 32]);

impl fmt::Debug for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Digest").finish_non_exhaustive()
    }
}

impl Digest {
    fn of(secret: &[u8]) -> Self {
        let mut bytes = [0; 32];
        bytes.copy_from_slice(digest(&SHA256, secret.trim_ascii()).as_ref());
        Self(bytes)
    }
}

/// A secret, and what its holder may do where.
///
/// ```
/// # use fuseboard::{Role, Token};
/// # let secret = "read-from-a-secret-store";
/// let token = Token::new("shop", secret, Role::Agent, ["production"])?.services(["shop"])?;
/// # Ok::<(), fuseboard::AccessError>(())
/// ```
#[derive(Clone, PartialEq, Eq)]
pub struct Token {
    pub(super) digest: Digest,
    pub(super) grant: Grant,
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
        let (grant, secret) = (Grant::new(name.into(), role, namespaces)?, secret.as_ref().trim());
        if secret.len() < MIN_SECRET_CHARS || !secret.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(AccessError(format!(
                "a token is at least {MIN_SECRET_CHARS} printable ASCII characters, without spaces"
            )));
        }
        Ok(Self { digest: Digest::of(secret.as_bytes()), grant })
    }

    /// Limits the services that an agent may speak as, register, drain or cancel. `"*"` stands for
    /// all, which is the default. Case is ignored, as Eureka ignores it.
    pub fn services(
        self,
        services: impl IntoIterator<Item = impl Into<String>>,
    ) -> Result<Self, AccessError> {
        Ok(Self { grant: self.grant.services(services)?, ..self })
    }
}

impl fmt::Debug for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Token").field("name", &self.grant.name).finish_non_exhaustive()
    }
}

/// The secret that a request carries as a bearer token, or as the password of HTTP basic.
pub(super) fn digest_from_headers(headers: &HeaderMap) -> Option<Digest> {
    let (scheme, rest) =
        headers.get(http::header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    if scheme.eq_ignore_ascii_case("basic") {
        let pair = BASE64_STANDARD.decode(rest.trim()).ok()?;
        return pair.splitn(2, |&byte| byte == b':').nth(1).map(Digest::of);
    }
    scheme.eq_ignore_ascii_case("bearer").then(|| Digest::of(rest.as_bytes()))
}
