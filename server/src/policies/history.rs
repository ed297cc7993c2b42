//! Earlier revisions, read from the store.

use std::sync::Arc;

use fuseboard_proto::v1::{self, HistoryRequest, HistoryResponse};
use prost::Message;
use tokio::task::spawn_blocking;
use tonic::Status;

use super::Published;
use crate::namespace::Namespace;
use crate::request::{self, PAGE_BYTES, task_failure, unreadable};
use crate::store::revisions::Log;
use crate::store::stored;

/// One page, from the latest revision or the request's token downwards.
pub(super) async fn page(
    namespace: &Namespace,
    request: &HistoryRequest,
) -> Result<HistoryResponse, Status> {
    let latest = namespace.published().revision.number();
    let first = match request.page_token.as_str() {
        "" => latest,
        token => token
            .parse()
            .map_err(|_| Status::invalid_argument("page_token: no earlier page gave this"))?,
    };
    let (mut page, mut bytes) = (HistoryResponse::default(), 0);
    let mut number = latest.min(first);
    while number > 0
        && let Some(about) =
            Log::about(namespace.context.store(), number).await.map_err(unreadable)?
    {
        if page.revisions.len() == request::page_length(request.page_size) || bytes >= PAGE_BYTES {
            page.next_page_token = number.to_string();
            break;
        }
        bytes += about.encoded_len();
        number = about.follows.unwrap_or(number).min(number - 1);
        page.revisions.push(info(about));
    }
    Ok(page)
}

/// The whole of revision `number`.
pub(super) async fn read(namespace: &Namespace, number: u64) -> Result<Arc<Published>, Status> {
    let (store, latest) = (namespace.context.store(), namespace.published());
    let namespace = &*namespace.name;
    let head = latest.revision.number();
    match number {
        0 => return Ok(Arc::default()),
        _ if number == head => return Ok(latest),
        _ if number > head => {
            return Err(request::not_found(
                format!("there is no revision {number}: {head} is the latest"),
                namespace,
            ));
        }
        _ => {}
    }
    let read = Log::read(store, number).await;
    // Asked afterwards, since a write may trim the revision while it is being read.
    if Log::about(store, number).await.map_err(unreadable)?.is_none() {
        return Err(request::not_found(format!("revision {number} is no longer kept"), namespace));
    }
    let ((_, content), namespace) = (read.map_err(unreadable)?, namespace.to_owned());
    let loaded = spawn_blocking(move || Published::load(&namespace, number, content));
    loaded.await.map_err(task_failure)?.map(Arc::new).map_err(unreadable)
}

fn info(about: stored::Revision) -> v1::RevisionInfo {
    let change = |stored::revision::Change { name, alert, kind }| v1::revision_info::Change {
        name,
        alert,
        kind,
    };
    v1::RevisionInfo {
        revision: about.number,
        at: about.at,
        who: about.who,
        message: about.message,
        owner: about.owner,
        rolled_back_to: about.rolled_back_to,
        changes: about.changes.into_iter().map(change).collect(),
        change_count: about.change_count,
    }
}
