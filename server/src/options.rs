//! How a server is set up.

use std::collections::BTreeMap;
use std::fmt;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use crate::transport::Timeouts;
use crate::{Access, Etcd, Receiver, cluster};

/// The settings of a [`Server`](crate::Server).
///
/// ```
/// let options = fuseboard::Options::new("data").listen("127.0.0.1:7200".parse()?).max_agents(500);
/// # Ok::<(), std::net::AddrParseError>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Options {
    pub(crate) storage: Storage,
    pub(crate) access: Access,
    pub(crate) insecure: bool,
    pub(crate) allowed_hosts: Vec<String>,
    advertise: Option<String>,
    idle_timeout: Duration,
    pub(crate) listen: SocketAddr,
    pub(crate) keepalive_interval: Duration,
    pub(crate) keepalive_timeout: Duration,
    pub(crate) max_agents: usize,
    pub(crate) self_preservation: Duration,
    pub(crate) receivers: BTreeMap<String, Receiver>,
}

/// Where a server keeps its data.
#[derive(Clone, Debug)]
pub(crate) enum Storage {
    Folder(PathBuf),
    Cluster(Box<Etcd>),
}

impl fmt::Display for Storage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Folder(path) => path.display().fmt(f),
            Self::Cluster(etcd) => write!(f, "{etcd:?}"),
        }
    }
}

impl Options {
    /// A server that keeps its data in this folder, which is made if it is missing.
    pub fn new(data_dir: impl Into<PathBuf>) -> Self {
        Self::at(Storage::Folder(data_dir.into()))
    }

    /// One server of the cluster that keeps its data in this etcd.
    pub fn cluster(etcd: Etcd) -> Self {
        Self::at(Storage::Cluster(Box::new(etcd)))
    }

    fn at(storage: Storage) -> Self {
        Self {
            storage,
            access: Access::default(),
            insecure: false,
            allowed_hosts: Vec::new(),
            advertise: None,
            idle_timeout: Duration::from_secs(60),
            listen: (Ipv4Addr::LOCALHOST, 7117).into(),
            keepalive_interval: Duration::from_secs(10),
            keepalive_timeout: Duration::from_secs(5),
            max_agents: 20_000,
            self_preservation: Duration::from_secs(15 * 60),
            receivers: BTreeMap::new(),
        }
    }

    /// The address to serve on, by default `127.0.0.1:7117`. Port 0 picks a free one.
    pub fn listen(self, listen: SocketAddr) -> Self {
        Self { listen, ..self }
    }

    /// The URL at which a cluster's other servers and its agents reach this server. The default is
    /// made from the address that it listens on.
    pub fn advertise(self, url: impl Into<String>) -> Self {
        Self { advertise: Some(url.into()), ..self }
    }

    /// The tokens and certificates to start with.
    pub fn access(self, access: Access) -> Self {
        Self { access, ..self }
    }

    /// Listens beyond loopback even without TLS, so that tokens cross the network as plain text, or
    /// without tokens or mutual TLS, so that whoever can connect can change every policy.
    pub fn insecure(self) -> Self {
        Self { insecure: true, ..self }
    }

    /// Adds a name, without a port, by which browsers, scrapers and Eureka clients may call the
    /// server, beside `localhost`, any IP address and the name that it advertises.
    ///
    /// A server on loopback refuses other names, against DNS rebinding. One that listens beyond
    /// loopback does so once it has been given a name.
    pub fn allow_host(mut self, name: impl Into<String>) -> Self {
        self.allowed_hosts.push(name.into());
        self
    }

    pub(crate) fn is_loopback(&self) -> bool {
        self.listen.ip().to_canonical().is_loopback()
    }

    pub(crate) fn answers_as(&self, name: &str) -> bool {
        let is = |own: &str| own.eq_ignore_ascii_case(name);
        let advertised = || self.advertise.as_deref().and_then(cluster::origin);
        is("localhost")
            || self.allowed_hosts.iter().any(|own| is(own))
            || advertised().is_some_and(|url| url.host().is_some_and(is))
    }

    /// Closes a connection that has had no call for this long, by default a minute.
    pub fn idle_timeout(self, idle_timeout: Duration) -> Self {
        Self { idle_timeout, ..self }
    }

    /// Pings a connection that has been silent for `interval` (10 s by default), and closes it if
    /// no answer comes within `timeout` (5 s). An agent also has their sum to say hello.
    pub fn keepalive(self, interval: Duration, timeout: Duration) -> Self {
        Self { keepalive_interval: interval, keepalive_timeout: timeout, ..self }
    }

    /// Adds a receiver that alert rules can name in `notify`, in place of any of that name.
    pub fn receiver(mut self, name: impl Into<String>, receiver: Receiver) -> Self {
        self.receivers.insert(name.into(), receiver);
        self
    }

    /// The longest that the registry keeps instances past their leases while so many are late that
    /// the network may be to blame. The default is 15 minutes, and zero turns it off.
    pub fn self_preservation(self, limit: Duration) -> Self {
        Self { self_preservation: limit, ..self }
    }

    /// The URL to advertise for a server that listens at `addr`, or why there is none.
    pub(crate) fn advertised(&self, addr: SocketAddr) -> Result<String, String> {
        let scheme = if self.access.has_tls() { "https" } else { "http" };
        match &self.advertise {
            None if addr.ip().is_unspecified() => {
                Err(format!("nobody can call {addr}; give the URL to advertise"))
            }
            None => Ok(format!("{scheme}://{addr}")),
            Some(url) => (cluster::origin(url).filter(|url| url.scheme_str() == Some(scheme)))
                .map(|url| url.to_string().trim_end_matches('/').to_owned())
                .ok_or_else(|| format!("write its URL as {scheme}://HOST:PORT")),
        }
    }

    pub(crate) fn timeouts(&self) -> Timeouts {
        Timeouts {
            keepalive_interval: self.keepalive_interval,
            keepalive_timeout: self.keepalive_timeout,
            idle: self.idle_timeout,
            grace: Duration::from_secs(2),
        }
    }

    /// The most agents connected at once, by default 20,000.
    pub fn max_agents(self, max_agents: usize) -> Self {
        Self { max_agents, ..self }
    }
}
