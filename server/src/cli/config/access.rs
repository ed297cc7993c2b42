//! The keys `tokens`, `certificates` and `tls`.

use std::io::{self, ErrorKind};

use anyhow::{Context, anyhow, bail};
use fuseboard::{Access, CertificateRole, Role, Tls, Token};
use serde_json::Value;

use super::Files;
use super::fields::{Fields, variable};

/// Stands in for a secret while the rest of its entry is checked.
const NO_SECRET: &str = "not-the-secret-of-any-token";

/// The key `tokens`, with the secrets that its files held at one time.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Tokens {
    pub(super) written: Option<Value>,
    entries: Vec<Result<Token, Revoked>>,
}

/// A token whose file holds no secret.
#[derive(Clone, PartialEq)]
struct Revoked {
    why: String,
    /// The file is missing or empty, as opposed to wrong.
    removed: bool,
}

impl Tokens {
    pub(super) fn read(written: Option<Value>, files: &mut Files) -> anyhow::Result<Self> {
        let Some(value) = &written else { return Ok(Self::default()) };
        // An empty list reads as "nobody may", and would mean that anybody may.
        let list = value.as_array().filter(|list| !list.is_empty());
        let list = list.context("tokens: expected a list of one token or more")?;
        let read = |(number, entry): (usize, &Value)| {
            let place = format!("tokens[{number}]");
            let token = token(entry.clone(), files).with_context(|| place.clone())?;
            Ok(token.map_err(|it| Revoked { why: format!("{place}: {}", it.why), ..it }))
        };
        let entries = (1..).zip(list).map(read).collect::<anyhow::Result<_>>()?;
        Ok(Self { written, entries })
    }

    /// A token that was revoked must not keep a server from restarting, but a mistake should.
    pub(super) fn check_at_start(&self) -> anyhow::Result<()> {
        let none_left = self.entries.iter().all(Result::is_err);
        let mistake = self.revoked().find(|revoked| none_left || !revoked.removed);
        mistake.map_or(Ok(()), |revoked| Err(anyhow!("{}", revoked.why)))
    }

    pub(super) fn add_to(&self, mut access: Access) -> anyhow::Result<Access> {
        for (number, entry) in (1..).zip(&self.entries) {
            access = match entry {
                Ok(token) => {
                    access.token(token.clone()).with_context(|| format!("tokens[{number}]"))?
                }
                Err(_) => access.require_tokens(),
            };
        }
        Ok(access)
    }

    pub(super) fn log_revoked(&self) {
        self.revoked().for_each(|Revoked { why, .. }| tracing::warn!(why, "a token is revoked"));
    }

    fn revoked(&self) -> impl Iterator<Item = &Revoked> {
        self.entries.iter().filter_map(|entry| entry.as_ref().err())
    }
}

fn token(entry: Value, files: &mut Files) -> anyhow::Result<Result<Token, Revoked>> {
    let keys = ["name", "token", "token_file", "token_env", "role", "namespaces", "services"];
    let entry = Fields::new(entry, &keys)?;
    let name = entry.required("name")?;
    let with = |secret: &str| {
        let (role, namespaces, services) = rights(&entry)?;
        anyhow::Ok(Token::new(name, secret, role, namespaces)?.services(services)?)
    };
    let path = match (entry.text("token")?, entry.text("token_file")?, entry.text("token_env")?) {
        (Some(secret), None, None) => return with(secret).map(Ok),
        (None, None, Some(name)) => return with(&variable("token_env", name)?).map(Ok),
        (None, Some(path), None) => path,
        _ => bail!("give exactly one of `token`, `token_file` and `token_env`"),
    };
    with(NO_SECRET)?;
    let revoked =
        |why: anyhow::Error, removed| Revoked { why: format!("token_file: {why:#}"), removed };
    Ok(match files.read(path) {
        Ok(secret) if secret.trim().is_empty() => Err(revoked(anyhow!("{path} is empty"), true)),
        Ok(secret) => with(&secret).map_err(|why| revoked(why, false)),
        Err(why) => match why.downcast_ref().map(io::Error::kind) {
            Some(ErrorKind::NotFound) => Err(revoked(why, true)),
            Some(ErrorKind::PermissionDenied) | None => Err(revoked(why, false)),
            // A lack of descriptors, for one, says nothing of the file.
            Some(_) => return Err(why.context("token_file")),
        },
    })
}

/// An entry's role, namespaces and services.
fn rights(entry: &Fields) -> anyhow::Result<(Role, Vec<&str>, Vec<&str>)> {
    let services = entry.0.contains_key("services").then(|| entry.names("services")).transpose()?;
    let role = entry.required("role")?.parse()?;
    Ok((role, entry.names("namespaces")?, services.unwrap_or_else(|| vec!["*"])))
}

pub(super) fn with_certificates(mut access: Access, value: &Value) -> anyhow::Result<Access> {
    let list = value.as_array().context("certificates: expected a list")?;
    for (number, entry) in (1..).zip(list) {
        let add = || {
            let entry = Fields::new(entry.clone(), &["name", "role", "namespaces", "services"])?;
            let (role, namespaces, services) = rights(&entry)?;
            let role = CertificateRole::new(entry.required("name")?, role, namespaces)?;
            anyhow::Ok(access.certificate(role.services(services)?)?)
        };
        access = add().with_context(|| format!("certificates[{number}]"))?;
    }
    Ok(access)
}

pub(super) fn tls(value: Value, files: &mut Files) -> anyhow::Result<Tls> {
    let paths = Fields::new(value, &["cert", "key", "client_ca", "peer_ca"])?;
    let cert = files.read(paths.required("cert")?).context("cert")?;
    let key = files.read(paths.required("key")?).context("key")?;
    let mut tls = Tls::new(cert, key)?;
    if let Some(path) = paths.text("client_ca")? {
        tls = tls.client_ca(files.read(path).context("client_ca")?)?;
    }
    if let Some(path) = paths.text("peer_ca")? {
        tls = tls.peer_ca(files.read(path).context("peer_ca")?)?;
    }
    Ok(tls)
}
