//! A restore fills the namespace's spare side, proves that it loads, and only then turns to it.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use fuseboard_proto::v1::{BackupPart, RestoreRequest};
use tokio::time::timeout;
use tonic::{Status, Streaming};

use crate::StoreError;
use crate::alerts::Outbox;
use crate::namespace::{Directory, Namespace, NamespaceContext, load, timeline};
use crate::request::{self, Author, Scope, store_failure};
use crate::store::{Batch, FORMAT, Op, Store, stored};

/// More than a namespace holds at all its limits.
const MAX_BYTES: usize = 1 << 30;
const MAX_KEY_BYTES: usize = 1_024;
const NEXT_PART_WITHIN: Duration = Duration::from_secs(60);

/// Returns the new revision.
pub(super) async fn run(
    scope: Scope,
    directory: Arc<Directory>,
    mut messages: Streaming<RestoreRequest>,
) -> Result<u64, Status> {
    let (namespace, context) = (&scope.namespace, &scope.namespace.context);
    let _only = namespace.restoring.try_lock().map_err(|_| {
        Status::aborted(format!("another restore of `{}` is under way", namespace.name))
    })?;
    let first = next(context, &mut messages).await?;
    let author = scope.author(&first.who, &first.message)?;
    let spare = context.store.spare();
    let prepared = async {
        spare.clear().await.map_err(store_failure)?;
        fill(context, &spare, first.part.unwrap_or_default(), &mut messages).await?;
        let guard = namespace.lock_writes().await;
        let revision =
            append_revision(namespace, &spare, author).await.map_err(|error| match error {
                StoreError::Damaged(why) => damaged(why),
                other => store_failure(other),
            })?;
        directory.coordinator.raise_epoch().await.map_err(store_failure)?;
        Ok::<_, Status>((guard, revision))
    };
    let (_guard, revision) = match prepared.await {
        Ok(prepared) => prepared,
        Err(status) => {
            // The next restore clears what this leaves.
            let _ = spare.clear().await;
            return Err(status);
        }
    };
    let switched = context.store.turn().await;
    directory.reload(namespace);
    switched.map_err(store_failure)?;
    tracing::info!(namespace = &*namespace.name, revision, "restored from a backup");
    if let Err(error) = context.store.clear().await {
        tracing::warn!(namespace = &*namespace.name, %error, "the replaced records stay on disk");
    }
    Ok(revision)
}

async fn next(
    context: &NamespaceContext,
    messages: &mut Streaming<RestoreRequest>,
) -> Result<RestoreRequest, Status> {
    let next = context.stopping.run_until_cancelled(timeout(NEXT_PART_WITHIN, messages.message()));
    let next = next.await.ok_or_else(request::stopping)?.unwrap_or(Ok(None))?;
    next.ok_or_else(|| damaged("it ends before its last part"))
}

async fn fill(
    context: &NamespaceContext,
    spare: &dyn Store,
    mut part: BackupPart,
    messages: &mut Streaming<RestoreRequest>,
) -> Result<(), Status> {
    let (mut bytes, mut previous) = (0, String::new());
    loop {
        match part.format {
            FORMAT => {}
            0 => return Err(damaged("a part names no format")),
            newer => {
                return Err(Status::failed_precondition(format!(
                    "the backup is in format {newer}, and this server reads format {FORMAT}; upgrade it"
                )));
            }
        }
        let mut ops = Vec::new();
        for record in part.records {
            if record.key <= previous || record.key.len() > MAX_KEY_BYTES {
                return Err(damaged("a key is out of order, or too long"));
            }
            previous.clone_from(&record.key);
            bytes += record.key.len() + record.value.len();
            let op = Op::Put(record.key, record.value.into());
            Batch::new(vec![op.clone()]).map_err(|_| damaged("a record is too large"))?;
            ops.push(op);
        }
        if bytes > MAX_BYTES {
            let why = format!("a namespace's backup is at most {} MiB", MAX_BYTES >> 20);
            return Err(Status::resource_exhausted(why));
        }
        spare.write_all(ops).await.map_err(store_failure)?;
        if part.last {
            return Ok(());
        }
        part = next(context, messages).await?.part.unwrap_or_default();
    }
}

/// Loads what was filled in, and makes its policies a revision above both its own and today's.
async fn append_revision(
    namespace: &Arc<Namespace>,
    spare: &dyn Store,
    author: Author,
) -> Result<u64, StoreError> {
    Outbox::new(&namespace.name, &Default::default(), 0).load(spare).await?;
    let (mut log, state) = load::read(&namespace.context, &namespace.name, spare).await?;
    let restored = state.published.revision.number();
    let number = restored.max(namespace.published().revision.number());
    let number = (number < u64::MAX / 2).then(|| number + 1);
    let number = number.ok_or_else(|| StoreError::Damaged("its revision is absurd".into()))?;
    let message = format!("restored from a backup of revision {restored}");
    let about = stored::Revision {
        number,
        at: Some(SystemTime::now().into()),
        who: author.who,
        message: if author.message.is_empty() {
            message
        } else {
            format!("{message}: {}", author.message)
        },
        follows: Some(restored),
        ..stored::Revision::default()
    };
    let timeline = timeline::record(&namespace.with_state(|state, _| state.restarted_timeline()));
    log.append(spare, about, state.published.content(), Some(timeline)).await?;
    Ok(number)
}

fn damaged(why: impl std::fmt::Display) -> Status {
    Status::invalid_argument(format!("the backup is damaged, and nothing was changed: {why}"))
}
