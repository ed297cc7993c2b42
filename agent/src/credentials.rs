//! What a client shows a server, and whom it trusts to vouch for one.
//!
//! Files are read anew for each connection, so rotating them needs no restart. No error and no
//! `Debug` output here holds a token or a line of a file. The command line connects with this too.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use tonic::metadata::AsciiMetadataValue;
use tonic::service::Interceptor;
use tonic::transport::{Endpoint, Uri};
use tonic::{Request, Status};

use crate::error::{Problem, SetupError};

const MAX_FILE_BYTES: u64 = 1 << 20;

/// Where a client's token and certificates come from.
#[derive(Clone, Debug, Default)]
pub struct Credentials {
    /// The token, if the server wants one.
    pub token: Option<Token>,
    /// The authorities to trust in place of the system's.
    pub ca_file: Option<PathBuf>,
    /// The client's certificate chain, for mutual TLS.
    pub cert_file: Option<PathBuf>,
    /// That certificate's key.
    pub key_file: Option<PathBuf>,
}

/// A token, or where to find it.
#[derive(Clone)]
pub enum Token {
    /// The secret itself.
    Text(String),
    /// A file that holds only the secret.
    File(PathBuf),
}

impl std::fmt::Debug for Token {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Text(_) => f.write_str("(secret)"),
            Self::File(path) => path.fmt(f),
        }
    }
}

/// Puts the token, if there is one, on each request.
#[derive(Clone, Debug, Default)]
pub struct Bearer(Option<AsciiMetadataValue>);

impl Interceptor for Bearer {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if let Some(value) = &self.0 {
            request.metadata_mut().insert("authorization", value.clone());
        }
        Ok(request)
    }
}

impl Credentials {
    /// Whether [`Self::prepare`] reads files for this server, and so may block.
    pub(crate) fn reads_files(&self, server: &Uri) -> bool {
        is_tls(server) || matches!(self.token, Some(Token::File(_)))
    }

    /// Finds the mistakes that no later connection would get past.
    pub(crate) fn check(&self, server: &Endpoint) -> Result<(), SetupError> {
        // The system's certificates are slow to read, and are none of these settings.
        match self.names_certificates() || !cfg!(feature = "tls") {
            true => self.prepare(server.clone()).map(drop),
            false => self.bearer().map(drop),
        }
    }

    /// Reads the files, and sets up one connection to `server` with them.
    pub fn prepare(&self, server: Endpoint) -> Result<(Endpoint, Bearer), SetupError> {
        let server = match is_tls(server.uri()) {
            true => self.secure(server)?,
            false if self.names_certificates() => {
                return Err(Problem::NotTls(server.uri().clone()).into());
            }
            false => server,
        };
        Ok((server, self.bearer()?))
    }

    fn names_certificates(&self) -> bool {
        self.ca_file.is_some() || self.cert_file.is_some() || self.key_file.is_some()
    }

    fn bearer(&self) -> Result<Bearer, SetupError> {
        let (text, origin) = match &self.token {
            None => return Ok(Bearer(None)),
            Some(Token::Text(text)) => (text.clone(), "the token".to_owned()),
            Some(Token::File(path)) => {
                (read("token", path)?, format!("the token in {}", path.display()))
            }
        };
        let text = text.trim();
        let printable = !text.is_empty() && text.bytes().all(|byte| matches!(byte, b' '..=b'~'));
        let value = format!("Bearer {text}").parse().ok().filter(|_| printable);
        let mut value: AsciiMetadataValue = value.ok_or(Problem::Token(origin))?;
        value.set_sensitive(true);
        Ok(Bearer(Some(value)))
    }

    #[cfg(not(feature = "tls"))]
    fn secure(&self, _: Endpoint) -> Result<Endpoint, SetupError> {
        Err(Problem::Tls("an https server needs the feature `tls` of fuseboard-agent".into())
            .into())
    }

    #[cfg(feature = "tls")]
    fn secure(&self, server: Endpoint) -> Result<Endpoint, SetupError> {
        use tonic::transport::{Certificate, ClientTlsConfig, Identity};

        let config = match &self.ca_file {
            None => ClientTlsConfig::new().with_native_roots(),
            Some(path) => ClientTlsConfig::new().ca_certificate(Certificate::from_pem(pem(
                "CA",
                path,
                "CERTIFICATE",
            )?)),
        };
        let config = match (&self.cert_file, &self.key_file) {
            (None, None) => config,
            (Some(cert), Some(key)) => config.identity(Identity::from_pem(
                pem("certificate", cert, "CERTIFICATE")?,
                pem("key", key, "PRIVATE KEY")?,
            )),
            _ => {
                let why = "a client certificate needs both a certificate file and a key file";
                return Err(Problem::Tls(why.into()).into());
            }
        };
        server.tls_config(config).map_err(|error| {
            let files = [&self.ca_file, &self.cert_file, &self.key_file].into_iter().flatten();
            let files: Vec<_> = files.map(|path| path.display().to_string()).collect();
            let why = fuseboard_core::cause::root_cause(&error);
            Problem::Tls(match files.is_empty() {
                true => why,
                false => format!("{why}; check {}", files.join(", ")),
            })
            .into()
        })
    }
}

fn is_tls(server: &Uri) -> bool {
    server.scheme_str() == Some("https")
}

#[cfg(feature = "tls")]
fn pem(what: &'static str, path: &Path, section: &str) -> Result<String, Problem> {
    let text = read(what, path)?;
    let why = match text.contains(&format!("{section}-----")) {
        true if !text.contains("ENCRYPTED PRIVATE KEY-----") => return Ok(text),
        true => "its key is encrypted".to_owned(),
        false => format!("it holds no PEM {}", section.to_lowercase()),
    };
    Err(Problem::File { what, path: path.to_owned(), why })
}

fn read(what: &'static str, path: &Path) -> Result<String, Problem> {
    let problem = |why: String| Problem::File { what, path: path.to_owned(), why };
    let mut text = String::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_string(&mut text))
        .map_err(|error| problem(error.to_string()))?;
    if text.len() as u64 > MAX_FILE_BYTES {
        return Err(problem(format!("it is longer than {} MiB", MAX_FILE_BYTES >> 20)));
    }
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}
