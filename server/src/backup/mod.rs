//! The `Backups` service: a namespace's records as they are stored, out and in.

mod restore;

use std::sync::Arc;

use fuseboard_proto::v1::backup_part::Record;
use fuseboard_proto::v1::backups_server::Backups;
use fuseboard_proto::v1::{self, BackupPart};
use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream};
use tonic::{Request, Response, Status, Streaming};

use crate::access::Caller;
use crate::namespace::Directory;
use crate::request::{self, fill_page, scoped};
use crate::store::FORMAT;

pub(crate) struct BackupsService(pub(crate) Arc<Directory>);

#[tonic::async_trait]
impl Backups for BackupsService {
    type ExportStream = BoxStream<'static, Result<BackupPart, Status>>;

    async fn list(
        &self,
        request: Request<v1::ListNamespacesRequest>,
    ) -> Result<Response<v1::ListNamespacesResponse>, Status> {
        let caller = request.extensions().get::<Arc<Caller>>().ok_or_else(request::unchecked)?;
        let mut namespaces = self.0.coordinator.namespaces().await.map_err(request::unreadable)?;
        namespaces.retain(|name| caller.may_enter(name));
        Ok(Response::new(v1::ListNamespacesResponse { namespaces }))
    }

    async fn export(
        &self,
        request: Request<v1::ExportRequest>,
    ) -> Result<Response<Self::ExportStream>, Status> {
        // It is read whole, so that a slow client holds up no write.
        let records = scoped(request)?.0.namespace.write(|namespace, guard| async move {
            // A store that is full needs its backup most, and holds all that was acknowledged.
            if let Err(error) = namespace.save_states(&guard).await {
                let namespace = &*namespace.name;
                tracing::warn!(namespace, %error, "a backup lacks the latest states and instances");
            }
            let records =
                namespace.context.store().entries("").await.map_err(request::unreadable)?;
            // After a restore or under a new owner, these are no longer the namespace's records.
            if namespace.context.stopping.is_cancelled() {
                Err(request::stopping())
            } else {
                Ok(records)
            }
        });
        let (mut records, mut more) = (records.await?.into_iter().peekable(), true);
        let parts = std::iter::from_fn(move || {
            more.then_some(())?;
            let mut part = BackupPart { format: FORMAT, ..BackupPart::default() };
            more = fill_page(&mut records, 0, |(key, value)| {
                prost::Message::encoded_len(
                    part.records.push_mut(Record { key, value: value.into() }),
                )
            });
            Some(Ok(BackupPart { last: !more, ..part }))
        });
        Ok(Response::new(stream::iter(parts).boxed()))
    }

    async fn restore(
        &self,
        request: Request<Streaming<v1::RestoreRequest>>,
    ) -> Result<Response<v1::RestoreResponse>, Status> {
        let (scope, messages) = scoped(request)?;
        let (name, writes) =
            (Arc::clone(&scope.namespace.name), scope.namespace.context.writes.clone());
        // To its end even if the client hangs up, or the spare side would stay filled.
        let restored = writes.spawn(restore::run(scope, Arc::clone(&self.0), messages));
        let revision = restored.await.map_err(request::task_failure)??;
        // The answer waits until the namespace is served. It is restored even if that fails.
        let _ = self.0.open(&name).await;
        Ok(Response::new(v1::RestoreResponse { revision }))
    }
}
