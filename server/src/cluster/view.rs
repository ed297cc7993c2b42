//! The servers and owners that etcd lists. Each key lasts only as long as its server's lease.
//!
//! A watch only signals that they changed, and they are then read in full. It is never resumed from
//! a revision, so neither a compaction nor a restored snapshot can make it miss a change.

use std::collections::BTreeMap;
use std::time::Duration;

use fuseboard_core::placement;
use tokio::sync::Notify;
use tokio::time::sleep;

use super::failure::Failure;
use super::{Client, Cluster, RETRY_INTERVAL};

/// The least time between reactions to changes, so that a burst is handled together.
pub(super) const DEBOUNCE: Duration = Duration::from_millis(50);
const ALL: &str = "cluster/";
/// Followed by the server's URL.
pub(super) const SERVER: &str = "cluster/server/";
/// Followed by the namespace. The value is the owner's URL.
pub(super) const OWNER: &str = "cluster/owner/";

#[derive(Default)]
pub(super) struct View {
    /// etcd's revision when it was read.
    pub(super) revision: i64,
    /// Each with its lease.
    pub(super) servers: BTreeMap<String, i64>,
    pub(super) owners: BTreeMap<String, Owner>,
}

#[derive(PartialEq)]
pub(super) struct Owner {
    pub(super) url: String,
    pub(super) lease: i64,
}

impl View {
    async fn read(client: &Client) -> Result<Self, Failure> {
        let found = client.range_prefix(ALL, "", usize::MAX).await?;
        let mut view =
            Self { revision: found.header.unwrap_or_default().revision, ..Self::default() };
        for found in found.kvs {
            let key = client.name(&found);
            if let Some(url) = key.strip_prefix(SERVER) {
                view.servers.insert(url.to_owned(), found.lease);
            } else if let Some(namespace) = key.strip_prefix(OWNER) {
                let url = String::from_utf8_lossy(&found.value).into();
                view.owners.insert(namespace.to_owned(), Owner { url, lease: found.lease });
            }
        }
        Ok(view)
    }

    /// The server that owns a namespace, or else the one that should take it.
    pub(super) fn assignee(&self, namespace: &str) -> Option<&str> {
        let owner = self.owners.get(namespace).map(|owner| &*owner.url);
        owner.or_else(|| placement::preferred(namespace, self.servers.keys().map(String::as_str)))
    }

    /// A namespace that this server should give up.
    pub(super) fn handover(&self, me: &str) -> Option<String> {
        let owners: Vec<_> = self.owners.iter().map(|(name, it)| (&**name, &*it.url)).collect();
        let servers: Vec<_> = self.servers.keys().map(String::as_str).collect();
        placement::handover(me, &owners, &servers).map(str::to_owned)
    }
}

impl Cluster {
    /// Keeps the view current, and never returns.
    pub(super) async fn watch_view(&self) -> String {
        let changed = Notify::new();
        let watch = async {
            loop {
                self.client.watch(ALL, &changed).await;
                // etcd checks a token only as a watch begins. The read replaces an expired one.
                changed.notify_one();
                sleep(RETRY_INTERVAL).await;
            }
        };
        let read = async {
            loop {
                changed.notified().await;
                while self.refresh().await.is_err() {
                    sleep(RETRY_INTERVAL).await;
                }
                sleep(DEBOUNCE).await;
            }
        };
        tokio::select! { never = watch => never, never = read => never }
    }

    pub(super) async fn refresh(&self) -> Result<(), Failure> {
        let known = self.view.borrow().revision;
        let new = View::read(&self.client).await?;
        self.view.send_if_modified(|old| {
            // Of two reads that overlap, the later may finish first.
            if old.revision != known && old.revision > new.revision {
                return false;
            }
            let changed = (&old.servers, &old.owners) != (&new.servers, &new.owners);
            if changed {
                self.peers.retain_members(&new);
                self.server.servers.send_replace(new.servers.keys().cloned().collect());
            }
            *old = new;
            changed
        });
        Ok(())
    }
}
