//! The servers that an agent knows, and which of them it tries next.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use tonic::transport::{Channel, Endpoint, Uri};

use crate::credentials::{Bearer, Credentials};
use crate::error::{Problem, SetupError};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_LEARNED: usize = 64;

#[derive(Clone)]
pub(crate) struct Servers {
    configured: Vec<Uri>,
    /// The cluster's other servers, as the last of them listed them.
    learned: Vec<Uri>,
    /// Those not yet tried in this round.
    round: VecDeque<Uri>,
    /// Whether this round is the first after a stream ended.
    failing_over: bool,
    keepalive: (Duration, Duration),
    credentials: Arc<Credentials>,
    #[cfg(feature = "simulation")]
    connector: Option<crate::simulation::Connector>,
}

impl Servers {
    /// `list` has commas between its addresses.
    pub(crate) fn new(
        list: &str,
        keepalive: (Duration, Duration),
        credentials: Credentials,
    ) -> Result<Self, SetupError> {
        let configured: Vec<_> = list.split(',').map(parse).collect::<Result<_, _>>()?;
        configured.iter().try_for_each(|url| credentials.check(&url.clone().into()))?;
        Ok(Self {
            configured,
            learned: Vec::new(),
            round: VecDeque::new(),
            failing_over: false,
            keepalive,
            credentials: Arc::new(credentials),
            #[cfg(feature = "simulation")]
            connector: None,
        })
    }

    #[cfg(feature = "simulation")]
    pub(crate) fn through(self, connector: crate::simulation::Connector) -> Self {
        Self { connector: Some(connector), ..self }
    }

    pub(super) fn channel(&self, endpoint: &Endpoint) -> Channel {
        #[cfg(feature = "simulation")]
        if let Some(connector) = self.connector {
            return crate::simulation::channel(endpoint, connector);
        }
        endpoint.connect_lazy()
    }

    /// The configured addresses, the same in whatever order they were given.
    pub(super) fn identity(&self) -> String {
        let mut urls: Vec<_> = self.configured.iter().map(Uri::to_string).collect();
        urls.sort();
        urls.join(",")
    }

    fn all(&self) -> impl Iterator<Item = Uri> {
        self.configured.iter().chain(&self.learned).cloned()
    }

    pub(super) fn next(&mut self) -> Option<Uri> {
        if self.round.is_empty() {
            (self.round, self.failing_over) = (self.all().collect(), false);
        }
        self.round.pop_front()
    }

    /// Begins a round in which the server whose stream has ended comes last.
    pub(super) fn lost(&mut self, server: &Uri) {
        self.round = self.all().filter(|other| other != server).chain([server.clone()]).collect();
        self.failing_over = true;
    }

    /// How long the server that is being tried may stay silent, if less than usual. The one that a
    /// cluster has just lost may be paused, and must not hold up the failover. Later rounds are
    /// patient, so that busy servers are not left for ever.
    pub(super) fn answer_timeout(&self) -> Option<Duration> {
        (self.failing_over && !self.round.is_empty()).then_some(self.keepalive.1)
    }

    /// Takes the list that `from` sent. Another scheme is ignored, so TLS is never given up.
    pub(super) fn learn(&mut self, from: &Uri, urls: &[String]) {
        if urls.is_empty() {
            return;
        }
        self.learned.clear();
        for url in urls.iter().take(MAX_LEARNED).filter_map(|url| parse(url).ok()) {
            if url.scheme() == from.scheme() && !self.all().any(|known| known == url) {
                self.learned.push(url);
            }
        }
    }

    /// What one connection to `server` needs, from the files as they are now.
    pub(super) async fn prepare(&self, server: &Uri) -> Result<(Endpoint, Bearer), String> {
        let (interval, timeout) = self.keepalive;
        let endpoint = Endpoint::from(server.clone())
            .connect_timeout(CONNECT_TIMEOUT)
            .http2_keep_alive_interval(interval)
            .keep_alive_timeout(timeout)
            .keep_alive_while_idle(true);
        let credentials = Arc::clone(&self.credentials);
        let prepare = move || credentials.prepare(endpoint).map_err(|error| error.to_string());
        match self.credentials.reads_files(server) {
            true => {
                tokio::task::spawn_blocking(prepare).await.map_err(|error| error.to_string())?
            }
            false => prepare(),
        }
    }
}

fn parse(address: &str) -> Result<Uri, SetupError> {
    let address = address.trim();
    if let Some((_, host)) = address.rsplit_once('@') {
        let why = "a token cannot be part of it";
        return Err(Problem::Server { address: format!("…@{host}"), why }.into());
    }
    let problem = |why| Problem::Server { address: address.to_owned(), why };
    let url =
        if address.contains("://") { address.to_owned() } else { format!("http://{address}") };
    let url: Uri = url.parse().map_err(|_| problem("it is not a URL"))?;
    match url.scheme_str() {
        Some("http" | "https") => Ok(url),
        _ => Err(problem("its scheme is neither http nor https").into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn servers(list: &str) -> Servers {
        Servers::new(list, Default::default(), Credentials::default()).unwrap()
    }

    fn hosts(servers: &mut Servers, count: usize) -> String {
        (0..count).map(|_| servers.next().unwrap().host().unwrap().to_owned()).collect()
    }

    #[test]
    fn learned_servers_follow_the_configured_ones_and_the_lost_one_comes_last() {
        let mut servers = servers("a:1, b:1");
        let first = servers.next().unwrap();
        let list =
            ["http://c:1", "http://b:1/", "https://x:1", "no url", "http://c:1", "http://d:1"];
        servers.learn(&first, &list.map(String::from));
        servers.learn(&first, &[]);
        servers.lost(&first);
        assert_eq!((&*hosts(&mut servers, 3), servers.answer_timeout().is_some()), ("bcd", true));
        assert_eq!((&*hosts(&mut servers, 2), servers.answer_timeout()), ("aa", None));

        servers.learn(&first, &["http://e:1".into()]);
        servers.lost(&first);
        assert_eq!(hosts(&mut servers, 3), "bea");
    }

    #[test]
    fn the_learned_list_is_bounded() {
        let mut servers = servers("a:1");
        let first = servers.next().unwrap();
        servers.learn(&first, &(1..1_000).map(|n| format!("http://b:{n}")).collect::<Vec<_>>());
        assert_eq!(servers.all().count(), 1 + MAX_LEARNED);
    }
}
