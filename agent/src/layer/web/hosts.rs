//! Chooses between an instance's host name and its fallback address. The name is looked up before
//! the request is sent, since a request whose connection fails cannot always be sent again.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::net::lookup_host;
use tokio::sync::watch;
use tokio::time::timeout;

use crate::registry::Instance;

const LOOKUP_TIMEOUT: Duration = Duration::from_millis(500);

/// At most one lookup for each listed instance, by host name.
#[derive(Default)]
pub(super) struct Hosts(Mutex<HashMap<String, Lookup>>);

/// Whether the name resolves, once that is known.
type Lookup = watch::Receiver<Option<bool>>;

/// It has a task of its own, so that it goes on when the call that started it is cancelled.
fn look_up(instance: Instance) -> Lookup {
    let (resolves, lookup) = watch::channel(None);
    tokio::spawn(async move {
        let found = timeout(LOOKUP_TIMEOUT, lookup_host((instance.host(), instance.port()))).await;
        // A certificate is usually for the name, so with TLS a slow resolver is worth the wait.
        resolves.send_replace(Some(found.map_or(instance.is_tls(), |found| found.is_ok())));
    });
    lookup
}

impl Hosts {
    /// The `HOST:PORT` to call the instance at.
    pub(super) async fn authority(&self, instance: &Instance) -> String {
        match instance.registration().fallback_ip {
            Some(ip) if !self.resolves(instance).await => {
                SocketAddr::new(ip, instance.port()).to_string()
            }
            _ => instance.authority(),
        }
    }

    async fn resolves(&self, instance: &Instance) -> bool {
        let new = || look_up(instance.clone());
        let mut lookup =
            self.0.lock().entry(instance.host().to_owned()).or_insert_with(new).clone();
        // If the task's runtime has stopped, the name is tried, and a failure has it looked up again.
        lookup.wait_for(Option::is_some).await.map_or(true, |resolves| *resolves == Some(true))
    }

    /// Has the next call look the name up again.
    pub(super) fn forget(&self, instance: &Instance) {
        self.0.lock().remove(instance.host());
    }

    pub(super) fn retain(&self, listed: &[Instance]) {
        let listed: HashSet<_> = listed.iter().map(Instance::host).collect();
        self.0.lock().retain(|host, _| listed.contains(host.as_str()));
    }
}
