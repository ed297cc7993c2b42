//! What a failed call to etcd means. Its gRPC codes are too coarse, and differ between versions,
//! so some errors are told by their text, as they are in etcd's own client.

use std::error::Error;

use fuseboard_core::cause;
use http::Uri;
use tonic::{Code, Status};

use crate::StoreError;

/// How rustls's errors begin. HTTP/2 passes on only their text.
const TLS_ERRORS: [&str; 3] =
    ["invalid peer certificate", "received fatal alert", "received corrupt message"];

/// Why a call has no answer.
#[derive(Clone)]
pub(super) struct Failure {
    pub(super) why: String,
    pub(super) kind: Kind,
    /// The call may have taken effect, or may yet.
    pub(super) in_doubt: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Kind {
    /// The member is away, has no leader, or is a learner.
    Unavailable,
    /// One side does not accept the other's certificate, or the member does not speak TLS.
    Tls,
    /// A new login may do better.
    StaleToken,
    /// A login, while authentication is off.
    AuthOff,
    /// etcd is at its quota. The write that crosses it gets this answer, and yet takes effect.
    NoSpace,
    /// The revision has been compacted, or is yet to come.
    NoSuchRevision,
    /// Any other refusal, such as for a wrong password.
    Refused,
}

impl Failure {
    pub(super) fn new(member: &Uri, status: &Status, has_login: bool) -> Self {
        let causes = || cause::causes(status).skip(1);
        let why = causes().last().map_or(status.message().to_owned(), ToString::to_string);
        let says = |ending| status.message().ends_with(ending);
        let learner = says("rpc not supported for learner");
        let kind = match status.code() {
            _ if TLS_ERRORS.iter().any(|start| why.starts_with(start)) => Kind::Tls,
            _ if learner || causes().next().is_some() => Kind::Unavailable,
            Code::Unauthenticated => Kind::StaleToken,
            _ if says("revision in header is old") || says("auth store is old") => Kind::StaleToken,
            // Authentication has been turned on since the login.
            _ if has_login && says("user name is empty") => Kind::StaleToken,
            _ if says("authentication is not enabled") => Kind::AuthOff,
            _ if says("database space exceeded") => Kind::NoSpace,
            Code::OutOfRange => Kind::NoSuchRevision,
            Code::InvalidArgument
            | Code::NotFound
            | Code::PermissionDenied
            | Code::FailedPrecondition
            | Code::ResourceExhausted => Kind::Refused,
            _ => Kind::Unavailable,
        };
        let unsent =
            learner || says("no leader") || causes().any(<dyn Error>::is::<tonic::ConnectError>);
        let in_doubt = matches!(kind, Kind::Unavailable | Kind::Tls) && !unsent;
        Self { why: format!("etcd at {member}: {why}"), kind, in_doubt }
    }
}

impl From<Failure> for StoreError {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure.why)
    }
}

/// Why a server is not in the cluster.
#[derive(Debug, thiserror::Error)]
pub(super) enum JoinError {
    /// It ends when etcd is back, or has room.
    #[error("{0}")]
    Temporary(String),
    /// A setting, or the server's version, must change.
    #[error(transparent)]
    Permanent(#[from] StoreError),
}

impl From<Failure> for JoinError {
    fn from(failure: Failure) -> Self {
        match failure.kind {
            Kind::Tls | Kind::Refused => Self::Permanent(failure.into()),
            _ => Self::Temporary(failure.why),
        }
    }
}

impl From<JoinError> for StoreError {
    fn from(error: JoinError) -> Self {
        match error {
            JoinError::Temporary(why) => Self::Failed(why),
            JoinError::Permanent(error) => error,
        }
    }
}
