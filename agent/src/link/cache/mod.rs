//! The file from which an agent restarts without its server: where it is, and when it is written.
//!
//! It is only ever a help: one that cannot be read or written costs a warning, never a call.

mod file;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use etcetera::BaseStrategy;
use fuseboard_core::Time;
use fuseboard_core::placement::stable_hash;
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::task::{JoinHandle, spawn_blocking};

use self::file::{Saved, Written};
use super::{AgentState, Servers};

/// Instances and shares can change all the time, and are saved no more often than this.
const SAVE_GAP: Duration = Duration::from_secs(1);
/// The wait while another process is writing the same file.
const BUSY_WAIT: Duration = Duration::from_millis(100);

/// Where an agent keeps its cache.
#[derive(Clone, Debug)]
pub(crate) enum Location {
    Off,
    File(PathBuf),
    /// A folder with a file for each server, namespace and service. `None` is the user's own.
    Folder(Option<PathBuf>),
}

impl Location {
    pub(crate) fn path(self, servers: &Servers, namespace: &str, service: &str) -> Option<PathBuf> {
        let users = || {
            let base = etcetera::choose_base_strategy();
            let base = base.inspect_err(|why| tracing::warn!("running without a cache: {why}"));
            Some(base.ok()?.cache_dir().join("fuseboard"))
        };
        let folder = match self {
            Self::Off => return None,
            Self::File(path) => return Some(path),
            Self::Folder(folder) => folder.or_else(users)?,
        };
        let hint: String = service.chars().filter(char::is_ascii_alphanumeric).take(40).collect();
        let hash = stable_hash(&[&servers.identity(), namespace, service]);
        Some(folder.join(format!("{hint}-{hash:016x}.cache")))
    }
}

pub(super) struct Cache {
    namespace: String,
    latest: watch::Sender<Arc<Saved>>,
    writer: JoinHandle<()>,
    /// When the next save is due.
    pub(super) due: Time,
    /// The earliest time for a save that is not urgent.
    rested_at: Time,
}

/// Puts what the file holds in force.
pub(super) fn load(path: &Path, namespace: &str, agent: &AgentState) {
    let load = |saved: Saved| saved.load(&agent.guards, &agent.directory, unix_time());
    match file::read(path, namespace).and_then(|saved| saved.map(load).transpose()) {
        Ok(session) => *agent.session.lock() = session.unwrap_or_default(),
        Err(why) => tracing::warn!(?path, "starting without the cache file: {why}"),
    }
}

impl Cache {
    pub(super) fn new(path: PathBuf, namespace: &str, runtime: &Handle) -> Self {
        let (latest, changes) = watch::channel(Arc::default());
        let writer = runtime.spawn(write_changes(path, changes));
        Self {
            namespace: namespace.to_owned(),
            latest,
            writer,
            due: Time::NEVER,
            rested_at: Time::ZERO,
        }
    }

    /// Notes a change of instances or shares.
    pub(super) fn save_soon(&mut self) {
        self.due = self.due.min(self.rested_at);
    }

    /// Saves a change that is waiting, if its time has come by `now`.
    pub(super) fn save_if_due(&mut self, agent: &AgentState, now: Time) {
        if self.due <= now && self.due != Time::NEVER {
            self.rested_at = agent.guards.now() + SAVE_GAP;
            self.save(agent);
        }
    }

    pub(super) fn save(&mut self, agent: &AgentState) {
        self.due = Time::NEVER;
        let AgentState { guards, directory, session, .. } = agent;
        if let Some(saved) =
            Saved::capture(&self.namespace, &session.lock(), guards, directory, unix_time())
        {
            self.latest.send_replace(Arc::new(saved));
        }
    }

    /// Waits for the last write.
    pub(super) async fn close(self) {
        drop(self.latest);
        let _ = self.writer.await;
    }
}

async fn write_changes(path: PathBuf, mut changes: watch::Receiver<Arc<Saved>>) {
    let mut warned = false;
    while changes.changed().await.is_ok() {
        loop {
            let (target, saved) = (path.clone(), Arc::clone(&changes.borrow_and_update()));
            match spawn_blocking(move || file::write(&target, &saved)).await {
                Ok(Ok(Written::Busy)) => tokio::time::sleep(BUSY_WAIT).await,
                Ok(Err(why)) if !std::mem::replace(&mut warned, true) => {
                    tracing::warn!(?path, "the cache file cannot be written: {why}");
                    break;
                }
                _ => break,
            }
        }
    }
}

fn unix_time() -> Duration {
    std::time::SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default()
}
