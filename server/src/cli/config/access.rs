//! The keys `tokens`, `certificates` and `tls`.

use std::io::{self, ErrorKind};

use anyhow::{Context, anyhow, bail, ensure};
use fuseboard::{Access, CertificateRole, Role, Tls, Token};
use serde_json::{Map, Value};

use super::fields::{Fields, Files, variable};

/// Stands in for a secret while the rest of its entry is checked.
const PLACEHOLDER_SECRET: &str = "not-the-secret-of-any-token";

/// The key `tokens`. A token works only while its own entry and secret are there and right.
#[derive(Clone, Default, PartialEq)]
pub(super) struct Tokens {
    /// Once true it stays so, or removing the last token would let everybody in.
    required: bool,
    /// Each entry as it is written, and its token.
    entries: Vec<(Value, Result<Token, Revoked>)>,
}

/// Why an entry gives no token.
#[derive(Clone, PartialEq)]
struct Revoked {
    why: String,
    cause: Cause,
}

#[derive(Clone, Copy, PartialEq)]
enum Cause {
    /// Its file is missing or empty.
    Removed,
    /// The entry or its file has a mistake.
    Invalid,
    /// An I/O error that is not the file's fault, such as too many open files.
    Transient,
}

impl Revoked {
    fn new(why: &anyhow::Error, cause: Cause) -> Self {
        Self { why: format!("{why:#}"), cause }
    }
}

impl Tokens {
    /// Reads the tokens again. `self` has those in use.
    pub(super) fn reload(
        &self,
        written: Option<&Value>,
        files: &mut Files,
        errors: &mut Vec<anyhow::Error>,
    ) -> Self {
        let required = self.required || written.is_some();
        let list = written.and_then(Value::as_array).map_or(&[][..], Vec::as_slice);
        if required && list.is_empty() {
            errors.push(anyhow!(match written {
                Some(_) => "tokens: expected a list of one token or more",
                None => "every token is revoked; serving without tokens needs a restart",
            }));
        }
        let mut entries = Vec::new();
        for entry in list {
            let mut read = token(entry.clone(), files)
                .unwrap_or_else(|why| Err(Revoked::new(&why, Cause::Invalid)));
            // A transient error must not revoke a token whose entry has not changed.
            if let Err(Revoked { why, cause: Cause::Transient }) = &read
                && let Some((_, Ok(last))) = self.entries.iter().find(|(it, _)| it == entry)
            {
                errors.push(anyhow!("tokens[{}]: {why}", entries.len() + 1));
                read = Ok(last.clone());
            }
            entries.push((entry.clone(), read));
        }
        // Of two with the same secret, the one in force stays, so that a copy changes no rights.
        let mut reads: Vec<_> = entries.iter_mut().map(|(_, read)| read).collect();
        reads.sort_by_cached_key(|read| !self.entries.iter().any(|(_, last)| last == &**read));
        let mut accepted = Access::default();
        for read in reads {
            match read.clone().map(|token| accepted.clone().token(token)) {
                Ok(Ok(more)) => accepted = more,
                Ok(Err(why)) => *read = Err(Revoked::new(&why.into(), Cause::Invalid)),
                Err(_) => {}
            }
        }
        Self { required, entries }
    }

    /// A token that was revoked must not keep a server from restarting, but a mistake should.
    pub(super) fn check_at_start(&self) -> anyhow::Result<()> {
        let none_left = self.entries.iter().all(|(_, read)| read.is_err());
        let error = (self.revoked().find(|(_, cause)| *cause != Cause::Removed))
            .or_else(|| self.revoked().find(|_| none_left));
        error.map_or(Ok(()), |(why, _)| Err(anyhow!(why)))
    }

    pub(super) fn add_to(&self, access: Access) -> anyhow::Result<Access> {
        let access = if self.required { access.require_tokens() } else { access };
        let mut tokens = self.entries.iter().filter_map(|(_, read)| read.clone().ok());
        Ok(tokens.try_fold(access, Access::token)?)
    }

    pub(super) fn log_revoked(&self) {
        self.revoked().for_each(|(why, _)| tracing::warn!(why, "a token is revoked"));
    }

    fn revoked(&self) -> impl Iterator<Item = (String, Cause)> {
        (1..).zip(&self.entries).filter_map(|(number, (_, read))| {
            let Revoked { why, cause } = read.as_ref().err()?;
            Some((format!("tokens[{number}]: {why}"), *cause))
        })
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
    with(PLACEHOLDER_SECRET)?;
    let (why, cause) = match files.read(path) {
        Ok(secret) if secret.trim().is_empty() => (anyhow!("{path} is empty"), Cause::Removed),
        Ok(secret) => return with(&secret).context("token_file").map(Ok),
        Err(why) => match why.downcast_ref().map(io::Error::kind) {
            Some(ErrorKind::NotFound | ErrorKind::NotADirectory) => (why, Cause::Removed),
            Some(ErrorKind::PermissionDenied | ErrorKind::IsADirectory) | None => {
                (why, Cause::Invalid)
            }
            Some(_) => (why, Cause::Transient),
        },
    };
    Ok(Err(Revoked::new(&why.context("token_file"), cause)))
}

/// An entry's role, namespaces and services.
fn rights(entry: &Fields) -> anyhow::Result<(Role, Vec<&str>, Vec<&str>)> {
    let services = entry.0.contains_key("services").then(|| entry.names("services")).transpose()?;
    let role = entry.required("role")?.parse()?;
    Ok((role, entry.names("namespaces")?, services.unwrap_or_else(|| vec!["*"])))
}

/// The keys `tls` and `certificates`, which change together: a new authority needs its roles.
pub(super) fn read(root: &Map<String, Value>, files: &mut Files) -> anyhow::Result<Access> {
    let mut access = Access::default();
    if let Some(value) = root.get("certificates") {
        let mutual = root.get("tls").is_some_and(|tls| tls.get("client_ca").is_some());
        ensure!(mutual, "certificates: no client shows one without `tls.client_ca`");
        access = with_certificates(access, value)?;
    }
    if let Some(value) = root.get("tls") {
        access = access.tls(tls(value.clone(), files).context("tls")?);
    }
    Ok(access)
}

fn with_certificates(mut access: Access, value: &Value) -> anyhow::Result<Access> {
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

fn tls(value: Value, files: &mut Files) -> anyhow::Result<Tls> {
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
