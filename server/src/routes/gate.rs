//! The one place where a request is let in: who it is from, whether they may, and who answers it.
//!
//! Handlers get their namespace from here and never from the request, so they can touch only the
//! one that was checked.

use std::sync::Arc;
use std::time::Duration;

use axum::extract::{Request, State};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use http::{StatusCode, header};
use tokio::time::{sleep, timeout};
use tonic::Status;

use super::cut::{cut_request, cut_response};
use super::{admission, naming};
use crate::access::rules::{self, Naming, Rule};
use crate::access::{Caller, Doorman};
use crate::cluster::{Cluster, Peer, is_forwarded};
use crate::namespace::{Directory, Namespace};
use crate::request::{self, Scope};

/// How long a request waits for its namespace to have an owner, which spans a failover.
const OWNER_WAIT: Duration = Duration::from_secs(6);
const OWNER_POLL: Duration = Duration::from_millis(50);
/// A client that never finishes its request cannot hold its connection for longer.
const ANSWER_WITHIN: Duration = Duration::from_secs(60);
const RESTORE_WITHIN: Duration = Duration::from_mins(30);

pub(crate) struct Gate {
    pub(crate) doorman: Arc<Doorman>,
    pub(crate) directory: Arc<Directory>,
    pub(crate) cluster: Option<Arc<Cluster>>,
    pub(crate) hello_within: Duration,
}

enum Owner {
    Here(Arc<Namespace>),
    There(Peer),
}

pub(super) async fn guard(State(gate): State<Arc<Gate>>, request: Request, next: Next) -> Response {
    let (grpc, path) = (admission::is_grpc(&request), request.uri().path());
    let rule = if grpc { rules::for_grpc(path) } else { rules::for_http(request.method(), path) };
    let limit =
        if path == "/fuseboard.v1.Backups/Restore" { RESTORE_WITHIN } else { ANSWER_WITHIN };
    let answer = match rule {
        Some(rule) => timeout(limit, gate.answer(rule, grpc, request, next)).await,
        None if grpc => Ok(Err(Status::unimplemented("this server has no such call"))),
        None => Ok(Err(Status::not_found("This is a Fuseboard server. Its dashboard is at /."))),
    };
    let late = |_| Err(Status::deadline_exceeded(format!("the request took over {limit:?}")));
    match answer.unwrap_or_else(late) {
        Ok(response) => response,
        Err(status) if grpc => status.into_http(),
        Err(status) => match request::http_status(&status) {
            code @ StatusCode::UNAUTHORIZED => {
                let challenge = [(header::WWW_AUTHENTICATE, "Basic realm=\"Fuseboard\"")];
                (code, challenge, format!("{}\n", status.message())).into_response()
            }
            code => (code, format!("{}\n", status.message())).into_response(),
        },
    }
}

impl Gate {
    async fn answer(
        &self,
        rule: Rule,
        grpc: bool,
        mut request: Request,
        next: Next,
    ) -> Result<Response, Status> {
        let Rule::For(roles, naming) = rule else { return Ok(next.run(request).await) };
        let caller = self.doorman.identify(request.headers())?;
        if !roles.contains(&caller.role()) {
            let needed: Vec<_> = roles.iter().map(ToString::to_string).collect();
            let (role, needed) = (caller.role(), needed.join(" or "));
            return Err(denial(&caller, format!("has the role {role}, and this needs {needed}")));
        }
        // Both ways, since a client that has stopped reading can still send.
        request = cut_request(request, revocation(&caller));
        let response = if naming == Naming::Nowhere {
            request.extensions_mut().insert(Arc::clone(&caller));
            next.run(request).await
        } else {
            let named = naming::read(naming, &mut request, self.hello_within);
            let stopping = &self.directory.common.stopping;
            let named =
                stopping.run_until_cancelled(named).await.ok_or_else(request::stopping)??;
            let name = request::namespace(&named)?;
            if !caller.may_enter(name) {
                return Err(denial(&caller, format!("is not for the namespace `{name}`")));
            }
            match self.owner(name, is_forwarded(&request)).await? {
                Owner::Here(namespace) => {
                    request
                        .extensions_mut()
                        .insert(Scope { namespace, caller: Arc::clone(&caller) });
                    next.run(request).await
                }
                Owner::There(peer) => {
                    let (moved, still_moved) = (peer.moved(name), peer.moved(name));
                    let response = tokio::select! {
                        response = peer.forward(request) => response?,
                        status = moved => return Err(status),
                    };
                    if grpc { cut_response(response, still_moved) } else { response }
                }
            }
        };
        Ok(if grpc { cut_response(response, revocation(&caller)) } else { response })
    }

    async fn owner(&self, name: &str, forwarded: bool) -> Result<Owner, Status> {
        if let Some(namespace) = self.directory.find(name) {
            return Ok(Owner::Here(namespace));
        }
        let mut why = None;
        let search = async {
            loop {
                let elsewhere = match &self.cluster {
                    Some(cluster) => cluster.other_owner(name, forwarded).await,
                    None => Ok(None),
                };
                match elsewhere {
                    Ok(Some(_)) if forwarded => {
                        return Err(Status::unavailable(format!("`{name}` has moved; try again")));
                    }
                    Ok(Some(peer)) => return Ok(Owner::There(peer)),
                    Ok(None) => {
                        why = None;
                        if let Some(namespace) = self.directory.open(name).await? {
                            return Ok(Owner::Here(namespace));
                        }
                    }
                    Err(trouble) => why = Some(trouble),
                }
                let pause = self.directory.common.stopping.run_until_cancelled(sleep(OWNER_POLL));
                pause.await.ok_or_else(request::stopping)?;
            }
        };
        let found = timeout(OWNER_WAIT, search).await;
        found.map_err(|_| {
            let why = self.cluster.as_ref().and_then(|cluster| cluster.trouble()).or(why);
            let why = why.as_deref().unwrap_or("it is being loaded");
            Status::unavailable(format!("no server can serve `{name}` now: {why}"))
        })?
    }
}

fn denial(caller: &Caller, why: String) -> Status {
    Status::permission_denied(format!("the token `{}` {why}", caller.name().unwrap_or_default()))
}

fn revocation(caller: &Caller) -> impl Future<Output = Status> + use<> {
    // A token of its own, or every stream of a fleet would be polled under one lock.
    let revoked = caller.revoked.child_token();
    async move {
        revoked.cancelled().await;
        Status::unauthenticated("the token has been revoked or changed")
    }
}
