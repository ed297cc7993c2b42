//! The `Alerts` service.

use std::ops::Bound;

use fuseboard_core::alerts::Subject;
use fuseboard_proto::v1::{self, alerts_server::Alerts};
use prost::Message;
use tonic::{Request, Response, Status};

use super::message;
use crate::request::{self, Scope, scoped};

pub(crate) struct AlertsService;

#[tonic::async_trait]
impl Alerts for AlertsService {
    async fn list(
        &self,
        request: Request<v1::ListAlertsRequest>,
    ) -> Result<Response<v1::ListAlertsResponse>, Status> {
        let (Scope { namespace, .. }, request) = scoped(request)?;
        let after = match request.page_token.split_once('\0') {
            Some((rule, resource)) => {
                Bound::Excluded(Subject { rule: rule.into(), resource: resource.into() })
            }
            None if request.page_token.is_empty() => Bound::Unbounded,
            None => return Err(Status::invalid_argument("page_token: no list of alerts gave it")),
        };
        let receivers = namespace.context.outbox.statuses();
        let mut page = v1::ListAlertsResponse { receivers, ..Default::default() };
        namespace.with_state(|state, _| {
            page.rules = state.published.revision.alerts().len() as u32;
            let mut rest =
                state.alerts.monitor.incidents().range((after, Bound::Unbounded)).peekable();
            let more = request::fill_page(&mut rest, request.page_size, |(subject, incident)| {
                let incident = state.alerts.describe(subject, incident);
                let bytes = incident.encoded_len();
                page.incidents.push(incident);
                bytes
            });
            if let Some(last) = page.incidents.last().filter(|_| more) {
                page.next_page_token = format!("{}\0{}", last.rule, last.resource);
            }
        });
        Ok(Response::new(page))
    }

    async fn test(
        &self,
        request: Request<v1::TestReceiverRequest>,
    ) -> Result<Response<v1::TestReceiverResponse>, Status> {
        let (Scope { namespace, .. }, request) = scoped(request)?;
        let name = request::name("receiver", &request.receiver)?;
        let receiver = namespace.context.outbox.receiver(name).map_err(Status::not_found)?;
        receiver.post(&message::test(receiver.kind, &namespace.name)).await.map_err(|failure| {
            Status::failed_precondition(format!(
                "`{name}` did not take the message: {}",
                failure.why
            ))
        })?;
        Ok(Response::new(v1::TestReceiverResponse {}))
    }
}
