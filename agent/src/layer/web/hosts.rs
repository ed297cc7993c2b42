//! Chooses between an instance's host name and its fallback address. The name is looked up before
//! the request is sent, since a request whose connection fails cannot always be sent again.

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::net::lookup_host;
use tokio::sync::OnceCell;
use tokio::time::{Instant, timeout_at};

use crate::registry::Instance;

const LOOKUP_TIMEOUT: Duration = Duration::from_millis(500);

/// At most one lookup for each listed instance, by host name.
#[derive(Default)]
pub(super) struct Hosts(Mutex<HashMap<String, Arc<Lookup>>>);

struct Lookup {
    resolves: OnceCell<bool>,
    /// Shared, so that calls with a shorter timeout do not each start the wait again.
    deadline: Instant,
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
        let new = || {
            Arc::new(Lookup {
                resolves: OnceCell::new(),
                deadline: Instant::now() + LOOKUP_TIMEOUT,
            })
        };
        let lookup =
            Arc::clone(self.0.lock().entry(instance.host().to_owned()).or_insert_with(new));
        let look_up = || async {
            let found =
                timeout_at(lookup.deadline, lookup_host((instance.host(), instance.port()))).await;
            // A certificate is usually for the name, so with TLS a slow resolver is worth the wait.
            found.map_or(instance.is_tls(), |found| found.is_ok())
        };
        *lookup.resolves.get_or_init(look_up).await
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
