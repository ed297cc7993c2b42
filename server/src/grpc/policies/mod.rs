//! The `Policies` service. A write is planned by `core`, stored, and only then published.

mod forecast;
mod read;
mod write;

use std::sync::Arc;

use fuseboard_core::policy::PolicyError;
use fuseboard_core::policy::keys;
use fuseboard_core::revision::{DEFAULT_OWNER, Edit, Edits};
use fuseboard_proto::v1;
use fuseboard_proto::v1::policies_server::Policies;
use tonic::{Request, Response, Status};
use write::{Write, WriteResult};

use crate::access::rules;
use crate::grpc::{Reply, Scope, scoped};
use crate::{policies, request};

pub(crate) struct PoliciesService;

#[tonic::async_trait]
impl Policies for PoliciesService {
    async fn apply(&self, request: Request<v1::ApplyRequest>) -> Reply<v1::ApplyResponse> {
        let (scope, request) = scoped(request)?;
        if !request.dry_run {
            scope.caller.check_role(rules::APPLY)?;
        }
        Ok(Response::new(apply(scope, request, None).await?.0))
    }

    async fn suggest(&self, request: Request<v1::SuggestRequest>) -> Reply<v1::SuggestResponse> {
        let (Scope { namespace, .. }, request) = scoped(request)?;
        let scope =
            request::name_or("resource", &request.resource, fuseboard_core::name::ALL)?.to_owned();
        let suggested = tokio::task::spawn_blocking(move || forecast::suggest(&namespace, &scope));
        suggested.await.map(Response::new).map_err(request::task_failure)
    }

    async fn accept(&self, request: Request<v1::AcceptRequest>) -> Reply<v1::AcceptResponse> {
        let (scope, request) = scoped(request)?;
        let author = scope.author(&request.who, &request.message)?;
        let revision = write::accept(scope.namespace, author).await?;
        Ok(Response::new(v1::AcceptResponse { revision }))
    }

    async fn get(&self, request: Request<v1::GetRequest>) -> Reply<v1::GetResponse> {
        let (scope, request) = scoped(request)?;
        let published = match request.revision {
            Some(number) => read::revision(&scope.namespace, number).await?,
            None => scope.namespace.published(),
        };
        read::policy_page(&published.revision, &request).map(Response::new)
    }

    async fn delete(&self, request: Request<v1::DeleteRequest>) -> Reply<v1::DeleteResponse> {
        let (scope, request) = scoped(request)?;
        let name = request::name("name", &request.name)?.to_owned();
        let author = scope.author(&request.who, &request.message)?;
        let mut edit = blank_edit(&request.owner, request.take_over, request.expected_revision)?;
        if request.alert {
            edit.alerts.push((name, None));
        } else {
            edit.policies.push((name, None));
        }
        let write = Write { edit, back_to: None, canary: None, dry_run: false, author };
        let revision = write::run(scope.namespace, write).await?.answer.revision;
        Ok(Response::new(v1::DeleteResponse { revision }))
    }

    async fn history(&self, request: Request<v1::HistoryRequest>) -> Reply<v1::HistoryResponse> {
        let (scope, request) = scoped(request)?;
        read::history_page(&scope.namespace, &request).await.map(Response::new)
    }

    async fn rollback(&self, request: Request<v1::RollbackRequest>) -> Reply<v1::RollbackResponse> {
        let (scope, request) = scoped(request)?;
        if !request.dry_run {
            scope.caller.check_role(rules::ROLL_BACK)?;
        }
        // Left out, it would read as 0 and delete all that the owner has.
        let target =
            request.revision.ok_or_else(|| Status::invalid_argument("revision: it is required"))?;
        let write = Write {
            edit: blank_edit(&request.owner, request.take_over, request.expected_revision)?,
            author: scope.author(&request.who, &request.message)?,
            back_to: Some(read::revision(&scope.namespace, target).await?),
            canary: None,
            dry_run: request.dry_run,
        };
        let WriteResult { answer, other_owners, .. } = write::run(scope.namespace, write).await?;
        Ok(Response::new(v1::RollbackResponse { result: Some(answer), other_owners }))
    }
}

/// Applies a change, or with the settings of a `canary`, begins its rollout.
pub(super) async fn apply(
    scope: Scope,
    request: v1::ApplyRequest,
    canary: Option<v1::Rollout>,
) -> Result<(v1::ApplyResponse, Option<v1::Rollout>), Status> {
    let mut edit = blank_edit(&request.owner, request.take_over, request.expected_revision)?;
    let author = scope.author(&request.who, &request.message)?;
    edit.policies = edits("policies", request.policies, &edit.owner)?;
    edit.alerts = edits("alerts", request.alerts, &edit.owner)?;
    edit.prune = request.prune;
    let (latest, unknown) = (scope.namespace.published(), keys::unknown_to(&request.capabilities));
    for (name, after) in edit.policies.iter().filter(|_| !unknown.is_empty()) {
        if let Some((before, after)) = latest.revision.set().get(name).zip(after.as_ref())
            && let Some(key) = keys::dropped_unseen(before, &after.value, &unknown)
        {
            return Err(Status::invalid_argument(format!(
                "this would remove `{key}` from the policy `{name}`, and your client is too old to know that key; \
                 upgrade the command, or list `policy.{key}` in the request's capabilities"
            )));
        }
    }
    let write = Write { edit, back_to: None, canary, dry_run: request.dry_run, author };
    let WriteResult { answer, rollout, .. } = write::run(scope.namespace, write).await?;
    Ok((answer, rollout))
}

fn blank_edit(owner: &str, take_over: bool, expected: Option<u64>) -> Result<Edit, Status> {
    let owner = request::name_or("owner", owner, DEFAULT_OWNER)?.into();
    Ok(Edit { owner, take_over, expected, ..Edit::default() })
}

fn edits<W, T>(
    section: &str,
    wire: impl IntoIterator<Item = (String, W)>,
    owner: &Arc<str>,
) -> Result<Edits<T>, Status>
where
    W: prost::Message + TryInto<T, Error = PolicyError>,
{
    let read = |(name, wire): (String, W)| match policies::entry(wire, Arc::clone(owner)) {
        Ok(entry) => Ok((name, Some(entry))),
        Err(error) => Err(write::refusal(error.within(&name).within(section).into())),
    };
    wire.into_iter().map(read).collect()
}
