//! Keeps etcd under its quota. etcd keeps every replaced value until somebody compacts it, and by
//! default nobody does.
//!
//! A compaction drops the history of all keys, which another program may rely on. So a server
//! compacts only an etcd that holds no other keys, and otherwise checks that somebody else does.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::Cluster;
use super::failure::{Failure, Kind};

pub(super) const TICK: Duration = Duration::from_secs(1);
const COMPACT_EVERY: Duration = Duration::from_mins(1);
/// Writing this much triggers a compaction early.
const COMPACT_AFTER_BYTES: u64 = 4 << 20;
/// An etcd that compacts itself every hour keeps up to two hours.
const OVERDUE_AFTER: Duration = Duration::from_hours(3);
/// One that keeps a number of revisions may keep them for longer.
const OVERDUE_AFTER_REVISIONS: i64 = 10_000;
/// An eighth of the default quota, however soon.
const OVERDUE_AFTER_BYTES: u64 = 256 << 20;

/// A point in etcd's history.
#[derive(Clone, Copy)]
pub(super) struct Checkpoint {
    pub(super) revision: i64,
    pub(super) at: Instant,
    /// The bytes that this server had written by then.
    pub(super) written: u64,
}

impl Checkpoint {
    /// Whether a compaction should have passed this point by `now`.
    pub(super) fn is_overdue(&self, now: &Self) -> bool {
        now.written - self.written >= OVERDUE_AFTER_BYTES
            || now.at - self.at >= OVERDUE_AFTER
                && now.revision - self.revision >= OVERDUE_AFTER_REVISIONS
    }
}

/// The point that somebody else's next compaction should pass.
#[derive(Clone, Copy)]
enum Expected {
    /// Nobody else has been seen to compact beyond this revision, so it is overdue at once.
    First(i64),
    Next(Checkpoint),
}

impl Cluster {
    /// Compacts etcd or reports that nobody does, and finds out when it fills or has room again.
    pub(super) async fn run_compaction(&self) {
        let (mut checked, mut expected) = (None, Expected::First(1));
        loop {
            let due = checked.is_none_or(|(at, written): (Instant, u64)| {
                at.elapsed() >= COMPACT_EVERY
                    || self.client.written() - written >= COMPACT_AFTER_BYTES
            });
            let began = (Instant::now(), self.client.written());
            // The session reports an etcd that is away.
            if due && self.compact_or_warn(&mut expected).await.is_ok() {
                checked = Some(began);
            } else if self.not_compacted.lock().is_some() {
                let _ = self.check_history(&mut expected, None).await;
            }
            // At its quota etcd grants no lease, and asking for one takes no permission.
            if (checked == Some(began) || self.client.quota_error().is_some())
                && let Ok((probe, _)) = self.client.grant(TICK).await
            {
                self.client.revoke(probe.id).await;
            }
            sleep(TICK).await;
        }
    }

    async fn compact_or_warn(&self, expected: &mut Expected) -> Result<(), Failure> {
        let compacted = async {
            // Before the look for other keys, so that one written since loses no history.
            let revision = self.previous_revision().await?;
            let alone = !self.client.has_foreign_keys().await?;
            if alone {
                self.client.compact(revision).await?;
                *expected = Expected::First(revision);
            }
            Ok::<_, Failure>(alone)
        };
        let reason = match compacted.await {
            Ok(true) => {
                *self.not_compacted.lock() = None;
                return Ok(());
            }
            Ok(false) => "it holds keys outside --etcd-prefix",
            Err(failure) if failure.kind == Kind::Refused => {
                "its user may not read all of etcd, or compact it"
            }
            Err(failure) => return Err(failure),
        };
        self.check_history(expected, Some(reason)).await
    }

    /// Clears the warning if somebody else compacts. If not, it raises one for `reason`, which is
    /// why this server does not.
    async fn check_history(
        &self,
        expected: &mut Expected,
        reason: Option<&str>,
    ) -> Result<(), Failure> {
        let revision = self.previous_revision().await?;
        let now = Checkpoint { revision, at: Instant::now(), written: self.client.written() };
        let (revision, overdue) = match *expected {
            Expected::First(revision) => (revision, true),
            Expected::Next(checkpoint) => (checkpoint.revision, checkpoint.is_overdue(&now)),
        };
        if !self.client.has_revision(revision).await? {
            *expected = Expected::Next(now);
            *self.not_compacted.lock() = None;
        } else if let Some(reason) = reason.filter(|_| overdue) {
            let warning = format!(
                "etcd is not being compacted, so it will reach its quota and refuse writes. \
                 Fuseboard does not compact it, because {reason}. Run etcd with \
                 --auto-compaction-retention=1h; this warning ends at its next compaction"
            );
            if self.not_compacted.lock().replace(warning.clone()).is_none() {
                tracing::warn!("{warning}");
            }
        }
        Ok(())
    }

    /// The revision before the latest. etcd refuses to compact to a revision twice, so the latest
    /// is left for the command that the error at the quota advises.
    async fn previous_revision(&self) -> Result<i64, Failure> {
        Ok((self.client.latest_revision().await? - 1).max(1))
    }
}
