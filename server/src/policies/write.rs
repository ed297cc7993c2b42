//! The path of a write: plan, store, publish, and then trim the history.

use std::sync::Arc;
use std::time::SystemTime;

use fuseboard_core::link::Timeline;
use fuseboard_core::revision::{Edit, Revision, WriteError};
use fuseboard_proto::v1::ApplyResponse;
use tokio::task::spawn_blocking;
use tonic::{Code, Status};

use super::{Published, changes};
use crate::namespace::{Namespace, WriteGuard, timeline};
use crate::request::{self, Author, store_failure, task_failure};
use crate::store::revisions::Retention;
use crate::store::stored;

const MAX_OTHER_OWNERS: usize = 100;

/// A write, as it was asked for.
pub(super) struct Write {
    pub(super) edit: Edit,
    /// For a rollback, the revision that gives the edit its policies and alert rules.
    pub(super) back_to: Option<Arc<Published>>,
    pub(super) dry_run: bool,
    pub(super) author: Author,
}

pub(super) struct Outcome {
    pub(super) answer: ApplyResponse,
    /// Those whose entries a rollback left different from its target.
    pub(super) other_owners: Vec<String>,
}

/// Validating thousands of policies takes too long for a thread that also serves agents.
pub(super) async fn plan(
    namespace: &Namespace,
    Write { mut edit, back_to, dry_run, .. }: Write,
) -> Result<(Outcome, Option<Revision>), Status> {
    let (latest, outbox) = (namespace.published(), Arc::clone(&namespace.context.outbox));
    let planned = spawn_blocking(move || {
        let (latest, target) = (&latest.revision, back_to.as_ref().map(|it| &it.revision));
        if let Some(target) = target {
            edit = Edit {
                expected: edit.expected,
                ..latest.rollback(target, edit.owner, edit.take_over)
            };
        }
        let alerts = edit.alerts.clone();
        let plan = latest.plan(edit)?;
        for (name, entry) in &alerts {
            entry.iter().try_for_each(|entry| outbox.check(name, &entry.value))?;
        }
        let next = plan.next.as_ref().unwrap_or(latest);
        let mut answer = changes::answer(latest, &plan, target.is_some());
        if dry_run {
            changes::add_resolved(&mut answer, latest, next);
        }
        let others = target.into_iter().flat_map(|target| next.owners_differing_from(target));
        let other_owners = others.take(MAX_OTHER_OWNERS).map(|it| it.to_string()).collect();
        Ok((Outcome { answer, other_owners }, plan.next))
    });
    planned.await.map_err(task_failure)?.map_err(|error| match error {
        WriteError::Missing(..) => request::not_found(error, &namespace.name),
        _ => refusal(error),
    })
}

/// Makes the write.
pub(super) async fn commit(namespace: Arc<Namespace>, write: Write) -> Result<Outcome, Status> {
    let author = write.author.clone();
    let owner = write.edit.owner.to_string();
    let rolled_back_to = write.back_to.as_ref().map(|target| target.revision.number());
    let write = namespace.write(move |namespace, mut log| async move {
        let (mut outcome, next) = plan(&namespace, write).await?;
        let Some(next) = next else { return Ok(outcome) };
        outcome.answer.revision = next.number();
        let about = stored::Revision { owner, rolled_back_to, ..changes::record(&outcome.answer) };
        let timeline = namespace.with_state(|state, _| state.extended_timeline());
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
    let (store, record) = (namespace.context.store(), timeline::record(&timeline));
    log.append(store, about, next.content(), Some(record)).await.map_err(store_failure)?;
    namespace.with_state(|state, now| {
        state.timeline = timeline;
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
