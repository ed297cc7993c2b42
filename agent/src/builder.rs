//! An agent's settings, from code and from the environment.

use std::path::PathBuf;
use std::time::Duration;

use fuseboard_core::name::DEFAULT_NAMESPACE;
use tokio::runtime::Handle;

use crate::Agent;
use crate::clock::Clock;
use crate::credentials::{Credentials, Token};
use crate::error::{Problem, SetupError, check_name};
use crate::link::{CacheLocation, LinkConfig, Servers};

const DEFAULT_SERVER: &str = "http://127.0.0.1:7117";

/// Sets up an [`Agent`]. What is set here wins over the `FUSEBOARD_*` variables.
#[derive(Clone, Debug)]
#[must_use = "call `start` to get the agent"]
pub struct Builder {
    service: String,
    servers: Vec<String>,
    credentials: Credentials,
    only_these_credentials: bool,
    namespace: Option<String>,
    instance: Option<String>,
    zone: Option<String>,
    defaults: Option<String>,
    cache: Option<CacheLocation>,
    keepalive: (Duration, Duration),
    runtime: Option<Handle>,
    #[cfg(feature = "simulation")]
    connector: Option<crate::simulation::Connector>,
}

impl Agent {
    /// Starts setting up an agent for the service of this name.
    pub fn builder(service: impl Into<String>) -> Builder {
        Builder {
            service: service.into(),
            servers: Vec::new(),
            credentials: Credentials::default(),
            only_these_credentials: false,
            namespace: None,
            instance: None,
            zone: None,
            defaults: None,
            cache: None,
            keepalive: (Duration::from_secs(4), Duration::from_secs(3)),
            runtime: None,
            #[cfg(feature = "simulation")]
            connector: None,
        }
    }
}

impl Builder {
    /// Adds a server, or several with commas between them. They are tried in turn, and after them
    /// the others of their cluster. An `https` server needs the feature `tls`.
    ///
    /// The default is `FUSEBOARD_SERVER`, or else `http://127.0.0.1:7117`.
    pub fn server(mut self, url: impl Into<String>) -> Self {
        self.servers.push(url.into());
        self
    }

    /// The token to show the server. The default is the file that `FUSEBOARD_TOKEN_FILE` names, or
    /// else `FUSEBOARD_TOKEN`, or else none.
    pub fn token(mut self, token: impl Into<String>) -> Self {
        self.credentials.token = Some(Token::Text(token.into()));
        self
    }

    /// A file that holds the token, in place of [`Self::token`]. It is read for each connection.
    pub fn token_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.credentials.token = Some(Token::File(path.into()));
        self
    }

    /// A PEM file of the CA certificates that verify an `https` server, read for each connection.
    /// The default is `FUSEBOARD_CA_FILE`, or else the system's authorities.
    pub fn ca_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.credentials.ca_file = Some(path.into());
        self
    }

    /// PEM files of a certificate and its key for mutual TLS, read for each connection. The defaults
    /// are `FUSEBOARD_CERT_FILE` and `FUSEBOARD_KEY_FILE`, or else none.
    pub fn cert_files(mut self, cert: impl Into<PathBuf>, key: impl Into<PathBuf>) -> Self {
        self.credentials.cert_file = Some(cert.into());
        self.credentials.key_file = Some(key.into());
        self
    }

    /// Takes all credentials as given, and none from the environment.
    #[doc(hidden)]
    pub fn credentials(mut self, credentials: Credentials) -> Self {
        (self.credentials, self.only_these_credentials) = (credentials, true);
        self
    }

    /// The namespace to join. The default is `FUSEBOARD_NAMESPACE`, or else `default`.
    pub fn namespace(mut self, namespace: impl Into<String>) -> Self {
        self.namespace = Some(namespace.into());
        self
    }

    /// What operators see this process as. The default is `FUSEBOARD_INSTANCE`, or else the host's
    /// name and the process id.
    pub fn instance(mut self, instance: impl Into<String>) -> Self {
        self.instance = Some(instance.into());
        self
    }

    /// Where this process runs. Its instances register with this zone, and its calls prefer it. The
    /// default is `FUSEBOARD_ZONE`, or else none.
    pub fn zone(mut self, zone: impl Into<String>) -> Self {
        self.zone = Some(zone.into());
        self
    }

    /// The text of a policy file that holds until the server says otherwise, key by key.
    pub fn defaults(mut self, policy_file: impl Into<String>) -> Self {
        self.defaults = Some(policy_file.into());
        self
    }

    /// Keeps the cache in this folder, in a file for each server, namespace and service. A restart
    /// without the server begins from the policies, forces, shares and instances there.
    ///
    /// The default is `FUSEBOARD_CACHE_DIR`, or else `fuseboard` in the user's cache folder.
    pub fn cache_dir(mut self, path: impl Into<PathBuf>) -> Self {
        self.cache = Some(CacheLocation::Folder(Some(path.into())));
        self
    }

    /// Keeps the cache in this very file, as `FUSEBOARD_CACHE_FILE` does.
    pub fn cache_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.cache = Some(CacheLocation::File(path.into()));
        self
    }

    /// Reads and writes no cache, as `off` in either variable does.
    pub fn no_cache(mut self) -> Self {
        self.cache = Some(CacheLocation::Off);
        self
    }

    /// Pings a silent server after `interval`, and gives it up after `timeout` more. The defaults
    /// are 4 s and 3 s.
    pub fn keepalive(mut self, interval: Duration, timeout: Duration) -> Self {
        let sane =
            |time: Duration| time.clamp(Duration::from_millis(10), Duration::from_secs(3_600));
        self.keepalive = (sane(interval), sane(timeout));
        self
    }

    /// Runs the link to the server on this runtime, which needs I/O and time. By default it runs on
    /// one background thread that all agents of the process share.
    pub fn runtime(mut self, runtime: Handle) -> Self {
        self.runtime = Some(runtime);
        self
    }

    /// Reaches servers through `connector`, and follows tokio's clock.
    #[cfg(feature = "simulation")]
    #[doc(hidden)]
    pub fn simulated(mut self, connector: crate::simulation::Connector) -> Self {
        self.connector = Some(connector);
        self
    }

    /// Starts the agent. It returns at once, server or no server.
    pub fn start(self) -> Result<Agent, SetupError> {
        let namespace = self.namespace.clone().or_else(|| variable("FUSEBOARD_NAMESPACE"));
        let namespace = namespace.unwrap_or_else(|| DEFAULT_NAMESPACE.to_owned());
        let instance = self.instance.clone().or_else(|| variable("FUSEBOARD_INSTANCE"));
        check_name("namespace", &namespace)?;
        instance.iter().try_for_each(|instance| check_name("instance", instance))?;
        let zone = self.zone.clone().or_else(|| variable("FUSEBOARD_ZONE"));
        zone.iter().try_for_each(|zone| check_name("zone", zone))?;
        let (servers, clock) = (self.servers()?, Clock::real as fn() -> Clock);
        #[cfg(feature = "simulation")]
        let (servers, clock) = match self.connector {
            Some(connector) => (servers.through(connector), Clock::tokio as _),
            None => (servers, clock),
        };
        let location = self.cache.unwrap_or_else(cache_location);
        let cache_file = location.path(&servers, &namespace, &self.service);
        let agent = Agent::new(self.service, self.defaults.as_deref(), clock(), zone)?;
        let agent_state = std::sync::Arc::clone(agent.state());
        let config = LinkConfig { agent: agent_state, namespace, instance, servers, cache_file };
        config.start(self.runtime).map_err(Problem::Thread)?;
        Ok(agent)
    }

    fn servers(&self) -> Result<Servers, SetupError> {
        let list = match self.servers.as_slice() {
            [] => variable("FUSEBOARD_SERVER").unwrap_or_else(|| DEFAULT_SERVER.to_owned()),
            servers => servers.join(","),
        };
        let mut credentials = self.credentials.clone();
        if !self.only_these_credentials {
            let file = |name| variable(name).map(PathBuf::from);
            credentials = Credentials {
                token: (credentials.token)
                    .or_else(|| file("FUSEBOARD_TOKEN_FILE").map(Token::File))
                    .or_else(|| variable("FUSEBOARD_TOKEN").map(Token::Text)),
                ca_file: credentials.ca_file.or_else(|| file("FUSEBOARD_CA_FILE")),
                cert_file: credentials.cert_file.or_else(|| file("FUSEBOARD_CERT_FILE")),
                key_file: credentials.key_file.or_else(|| file("FUSEBOARD_KEY_FILE")),
            };
        }
        Servers::new(&list, self.keepalive, credentials)
    }
}

fn cache_location() -> CacheLocation {
    let (file, folder) = (variable("FUSEBOARD_CACHE_FILE"), variable("FUSEBOARD_CACHE_DIR"));
    if file.iter().chain(&folder).any(|path| path.eq_ignore_ascii_case("off")) {
        return CacheLocation::Off;
    }
    file.map_or(CacheLocation::Folder(folder.map(Into::into)), |it| CacheLocation::File(it.into()))
}

fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}
