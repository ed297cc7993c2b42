//! The path of a write: plan, store, publish, and then trim the history.

use std::sync::Arc;
use std::time::SystemTime;

use fuseboard_core::link::Timeline;
use fuseboard_core::revision::{Change, Edit, Entries, Plan, Revision, WriteError};
use fuseboard_proto::v1::{self, ApplyResponse, ChangeKind};
use prost::Message;
use tokio::task::spawn_blocking;
use tonic::{Code, Status};

use crate::namespace::{Namespace, WriteGuard};
use crate::policies::{self, Published};
use crate::request::{self, Author, MAX_PAGE_SIZE, PAGE_BYTES, store_failure, task_failure};
use crate::store::revisions::Retention;
use crate::store::stored;

/// Keeps a revision's record well within one stored value.
const RECORDED_NAMES: usize = 100;
const MAX_OTHER_OWNERS: usize = 100;

/// A write, as it was asked for.
pub(super) struct Write {
    pub(super) edit: Edit,
    /// For a rollback, the revision that gives the edit its policies and alert rules.
    pub(super) back_to: Option<Arc<Published>>,
    pub(super) dry_run: bool,
    pub(super) author: Author,
}

/// The answer, and the owners whose entries a rollback left different from its target.
type WriteResult = (ApplyResponse, Vec<String>);

/// Runs on the blocking pool: validating thousands of policies takes too long for a thread that
/// also serves agents.
async fn plan(
    namespace: &Namespace,
    Write { mut edit, back_to, dry_run, .. }: Write,
) -> Result<(WriteResult, Option<Revision>), Status> {
    let (latest, outbox) = (namespace.published(), Arc::clone(&namespace.context.outbox));
    let planned = spawn_blocking(move || {
        let (latest, target) = (&latest.revision, back_to.as_ref().map(|it| &it.revision));
        if let Some(target) = target {
            let rollback = latest.rollback(target, edit.owner, edit.take_over);
            edit = Edit { expected: edit.expected, ..rollback };
        }
        let alerts = edit.alerts.clone();
        let plan = latest.plan(edit)?;
        for (name, entry) in &alerts {
            entry.iter().try_for_each(|entry| outbox.check(name, &entry.value))?;
        }
        let next = plan.next.as_ref().unwrap_or(latest);
        let mut answer = response(latest, &plan, target.is_some());
        if dry_run {
            add_resolved(&mut answer, latest, next);
        }
        let others = target.into_iter().flat_map(|target| next.owners_differing_from(target));
        let other_owners = others.take(MAX_OTHER_OWNERS).map(|it| it.to_string()).collect();
        Ok(((answer, other_owners), plan.next))
    });
    planned.await.map_err(task_failure)?.map_err(|error| match error {
        WriteError::Missing(..) => request::not_found(error, &namespace.name),
        _ => refusal(error),
    })
}

/// Plans a write. Unless it is a dry run, also stores and publishes it, all under the write lock.
pub(super) async fn run(namespace: Arc<Namespace>, write: Write) -> Result<WriteResult, Status> {
    if write.dry_run {
        return Ok(plan(&namespace, write).await?.0);
    }
    let author = write.author.clone();
    let owner = write.edit.owner.to_string();
    let rolled_back_to = write.back_to.as_ref().map(|target| target.revision.number());
    let write = namespace.write(move |namespace, mut log| async move {
        let (mut outcome, next) = plan(&namespace, write).await?;
        let Some(next) = next else { return Ok(outcome) };
        outcome.0.revision = next.number();
        let about = stored::Revision { owner, rolled_back_to, ..revision_record(&outcome.0) };
        let timeline = namespace.with_state(|state, _| state.policies.extended_timeline());
        publish(&namespace, &mut log, next, (author, about), timeline).await?;
        Ok(outcome)
    });
    write.await
}

/// Makes a revision of the same policies, on a timeline that every agent follows.
pub(super) async fn accept(namespace: Arc<Namespace>, mut author: Author) -> Result<u64, Status> {
    let colon = if author.message.is_empty() { "" } else { ": " };
    author.message = format!("accepted as the current state{colon}{}", author.message);
    let write = namespace.write(move |namespace, mut log| async move {
        let next = namespace.published().revision.repeated();
        let (revision, timeline) =
            (next.number(), namespace.with_state(|state, _| state.restarted_timeline()));
        publish(&namespace, &mut log, next, (author, Default::default()), timeline).await?;
        Ok(revision)
    });
    write.await
}

async fn publish(
    namespace: &Arc<Namespace>,
    log: &mut WriteGuard,
    next: Revision,
    (Author { who, message }, about): (Author, stored::Revision),
    timeline: Timeline,
) -> Result<(), Status> {
    let (revision, next) = (next.number(), Arc::new(Published::new(next)));
    let about = stored::Revision {
        number: revision,
        at: Some(SystemTime::now().into()),
        who: who.clone(),
        message: message.clone(),
        ..about
    };
    let (store, record) = (namespace.context.store(), policies::timeline_record(&timeline));
    log.append(store, about, next.content(), Some(record)).await.map_err(store_failure)?;
    namespace.with_state(|state, now| {
        state.policies.timeline = timeline;
        state.publish(next, now);
    });

    let namespace = &*namespace.name;
    tracing::info!(namespace, revision, who, why = message, "policies changed");
    if let Err(error) = log.trim(store, Retention::DEFAULT).await {
        tracing::warn!(namespace, %error, "old revisions were not removed");
    }
    Ok(())
}

pub(super) fn refusal(error: WriteError) -> Status {
    let code = match error {
        WriteError::Stale { .. } => Code::Aborted,
        WriteError::Owned { .. } => Code::FailedPrecondition,
        WriteError::TooMany(..) | WriteError::TooLarge(_) => Code::ResourceExhausted,
        _ => Code::InvalidArgument,
    };
    Status::new(code, error.to_string())
}

/// The answer for `plan`, made against `latest`. New values are left out if the client sent them.
fn response(latest: &Revision, plan: &Plan, with_values: bool) -> ApplyResponse {
    let next = plan.next.as_ref().unwrap_or(latest);
    // The two wire types have the same fields.
    macro_rules! changes {
        ($section:ident, $wire:ident) => {
            plan.$section.iter().map(|(name, change)| {
                let ([before, after], [old_owner, new_owner]) =
                    sides(name, change, next.$section(), with_values);
                let (name, kind) = (name.clone(), kind(change).into());
                v1::$wire { name, kind, before, after, old_owner, new_owner }
            })
        };
    }
    let policies = changes!(policies, PolicyChange).collect();
    let alerts = changes!(alerts, AlertChange).collect();
    ApplyResponse { revision: latest.number(), policies, alerts, ..ApplyResponse::default() }
}

/// Adds how the resolved policies differ.
fn add_resolved(answer: &mut ApplyResponse, latest: &Revision, next: &Revision) {
    let mut bytes = 0;
    answer.resolved_incomplete = !latest.reach(next, |reached| {
        if answer.resolved.len() == MAX_PAGE_SIZE || bytes >= PAGE_BYTES {
            return false;
        }
        let change = v1::ResolvedChange {
            name: reached.name.to_owned(),
            service: reached.service.unwrap_or_default().to_owned(),
            before: Some((&reached.before).into()),
            after: Some((&reached.after).into()),
        };
        bytes += change.encoded_len();
        answer.resolved.push(change);
        true
    });
}

/// The part of a revision's record that says what it changed.
fn revision_record(answer: &ApplyResponse) -> stored::Revision {
    let policies = answer.policies.iter().map(|it| (&it.name, false, it.kind));
    let alerts = answer.alerts.iter().map(|it| (&it.name, true, it.kind));
    let all = policies.chain(alerts).filter(|&(.., kind)| kind != i32::from(ChangeKind::Unchanged));
    let change_count = all.clone().count() as u32;
    let changes = (all.take(RECORDED_NAMES)).map(|(name, alert, kind)| stored::revision::Change {
        name: name.clone(),
        alert,
        kind,
    });
    stored::Revision { changes: changes.collect(), change_count, ..stored::Revision::default() }
}

fn kind<T>(change: &Change<T>) -> ChangeKind {
    match change {
        Change::Added => ChangeKind::Added,
        Change::Changed(_) => ChangeKind::Changed,
        Change::Unchanged => ChangeKind::Unchanged,
        Change::Deleted(_) => ChangeKind::Deleted,
    }
}

/// The values before and after, and the owners if they differ.
fn sides<'a, T, W: From<&'a T>>(
    name: &str,
    change: &'a Change<T>,
    next: &'a Entries<T>,
    with_values: bool,
) -> ([Option<W>; 2], [String; 2]) {
    let (before, after) = match change {
        Change::Unchanged => (None, None),
        Change::Added => (None, next.get(name)),
        Change::Changed(before) | Change::Deleted(before) => (Some(before), next.get(name)),
    };
    let owners = before.zip(after).filter(|(before, after)| before.owner != after.owner);
    let owners = owners.map(|(before, after)| [before, after].map(|it| it.owner.to_string()));
    let values = [before, after.filter(|_| with_values)];
    (values.map(|side| side.map(|entry| W::from(&entry.value))), owners.unwrap_or_default())
}
