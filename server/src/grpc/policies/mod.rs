//! The `Policies` service. A write is planned by `core`, stored, and only then published.

mod read;
mod write;

use std::sync::Arc;

use fuseboard_core::policy::PolicyError;
use fuseboard_core::revision::{DEFAULT_OWNER, Edit, Edits};
use fuseboard_proto::v1;
use fuseboard_proto::v1::policies_server::Policies;
use tonic::{Request, Response, Status};
use write::{Write, WriteResult};

use crate::access::rules;
use crate::grpc::{Scope, scoped};
use crate::{policies, request};

pub(crate) struct PoliciesService;

async fn write(scope: Scope, write: Write) -> Result<WriteResult, Status> {
    let Scope { namespace, .. } = scope;
    if write.dry_run {
        Ok(write::plan(&namespace, write).await?.0)
    } else {
        write::commit(namespace, write).await
    }
}

#[tonic::async_trait]
impl Policies for PoliciesService {
    async fn apply(
        &self,
        request: Request<v1::ApplyRequest>,
    ) -> Result<Response<v1::ApplyResponse>, Status> {
        let (scope, request) = scoped(request)?;
        if !request.dry_run {
            scope.caller.check_role(rules::APPLY)?;
        }
        let owner = request::name_or("owner", &request.owner, DEFAULT_OWNER)?.into();
        let author = scope.author(&request.who, &request.message)?;
        let edit = Edit {
            expected: request.expected_revision,
            policies: edits("policies", request.policies, &owner)?,
            alerts: edits("alerts", request.alerts, &owner)?,
            owner,
            take_over: request.take_over,
            prune: request.prune,
        };
        let write = Write { edit, back_to: None, dry_run: request.dry_run, author };
        Ok(Response::new(self::write(scope, write).await?.answer))
    }

    async fn accept(
        &self,
        request: Request<v1::AcceptRequest>,
    ) -> Result<Response<v1::AcceptResponse>, Status> {
        let (scope, request) = scoped(request)?;
        let author = scope.author(&request.who, &request.message)?;
        let revision = write::accept(scope.namespace, author).await?;
        Ok(Response::new(v1::AcceptResponse { revision }))
    }

    async fn get(
        &self,
        request: Request<v1::GetRequest>,
    ) -> Result<Response<v1::GetResponse>, Status> {
        let (scope, request) = scoped(request)?;
        let published = match request.revision {
            Some(number) => read::revision(&scope.namespace, number).await?,
            None => scope.namespace.published(),
        };
        read::policy_page(&published.revision, &request).map(Response::new)
    }

    async fn delete(
        &self,
        request: Request<v1::DeleteRequest>,
    ) -> Result<Response<v1::DeleteResponse>, Status> {
        let (scope, request) = scoped(request)?;
        let name = request::name("name", &request.name)?.to_owned();
        let author = scope.author(&request.who, &request.message)?;
        let mut edit = blank_edit(&request.owner, request.take_over, request.expected_revision)?;
        if request.alert {
            edit.alerts.push((name, None));
        } else {
            edit.policies.push((name, None));
        }
        let write = Write { edit, back_to: None, dry_run: false, author };
        let revision = self::write(scope, write).await?.answer.revision;
        Ok(Response::new(v1::DeleteResponse { revision }))
    }

    async fn history(
        &self,
        request: Request<v1::HistoryRequest>,
    ) -> Result<Response<v1::HistoryResponse>, Status> {
        let (scope, request) = scoped(request)?;
        read::history_page(&scope.namespace, &request).await.map(Response::new)
    }

    async fn rollback(
        &self,
        request: Request<v1::RollbackRequest>,
    ) -> Result<Response<v1::RollbackResponse>, Status> {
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
            dry_run: request.dry_run,
        };
        let WriteResult { answer, other_owners } = self::write(scope, write).await?;
        Ok(Response::new(v1::RollbackResponse { result: Some(answer), other_owners }))
    }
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
