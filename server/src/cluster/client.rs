//! Calls to etcd. It stays with one member until that fails, and logs in again when it must.

use std::error::Error;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use bytes::Bytes;
use fuseboard_core::cause;
use http::Uri;
use http::uri::PathAndQuery;
use parking_lot::Mutex;
use prost::Message;
use tokio::time::{Instant, sleep, timeout};
use tonic::metadata::AsciiMetadataValue;
use tonic::transport::Channel;
use tonic::{Code, Request, Status};
use tonic_prost::ProstCodec;

use super::Etcd;
use super::wire::{self, KeyValue, txn};
use crate::StoreError;

/// For a read, whose next try may go to another member.
pub(super) const READ_LIMIT: Duration = Duration::from_secs(2);
/// For a login, and for all the tries of any call. It spans an election.
const PATIENCE: Duration = Duration::from_secs(5);
const PAUSE: Duration = Duration::from_millis(50);
const MAX_ANSWER_BYTES: usize = 128 << 20;

pub(crate) struct Client {
    members: Vec<(Uri, Channel)>,
    current: AtomicUsize,
    login: Option<wire::Login>,
    token: Mutex<Option<AsciiMetadataValue>>,
    trouble: Mutex<Option<String>>,
    prefix: String,
    /// A write that went to a leader as it died is never answered. Waiting for longer than the lease
    /// would make that slower to mend than the death of this server.
    write_limit: Duration,
}

/// Why a call has no answer.
pub(super) struct Failure {
    pub(super) why: String,
    /// Another try, or another member, may do better.
    passing: bool,
    /// The call may have taken effect, or may yet.
    pub(super) in_doubt: bool,
}

impl From<Failure> for StoreError {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure.why)
    }
}

impl Client {
    pub(crate) fn new(etcd: &Etcd) -> Result<Self, StoreError> {
        Ok(Self {
            members: etcd.members()?,
            current: AtomicUsize::new(0),
            login: etcd.login.clone().map(|(name, password)| wire::Login { name, password }),
            token: Mutex::default(),
            trouble: Mutex::default(),
            prefix: etcd.prefix.clone(),
            write_limit: etcd.lease.clamp(READ_LIMIT, PATIENCE),
        })
    }

    /// Why the latest call failed, unless etcd refused it. The lease's renewals keep this current.
    pub(super) fn trouble(&self) -> Option<String> {
        self.trouble.lock().clone()
    }

    pub(super) fn key(&self, key: &str) -> Bytes {
        format!("{}{key}", self.prefix).into()
    }

    /// A found key, without the prefix.
    pub(super) fn name(&self, found: &KeyValue) -> String {
        String::from_utf8_lossy(found.key.get(self.prefix.len()..).unwrap_or_default()).into()
    }

    pub(super) fn put(&self, key: &str, value: impl Into<Bytes>, lease: i64) -> txn::Op {
        let put = txn::Put { key: self.key(key), value: value.into(), lease };
        txn::Op { kind: Some(txn::op::Kind::Put(put)) }
    }

    pub(super) fn delete(&self, key: &str) -> txn::Op {
        txn::Op { kind: Some(txn::op::Kind::Delete(txn::Delete { key: self.key(key) })) }
    }

    pub(super) async fn get(&self, key: &str) -> Result<Option<KeyValue>, Failure> {
        Ok(self.range(wire::Range { key: self.key(key), ..Default::default() }).await?.kvs.pop())
    }

    /// Up to `limit` keys that start with `prefix` and sort after `after`.
    pub(super) async fn under(
        &self,
        prefix: &str,
        after: &str,
        limit: usize,
    ) -> Result<wire::Found, Failure> {
        let key = self.key(prefix).max(self.key(&format!("{after}\0")));
        // No text holds this byte.
        let range_end = [&self.key(prefix)[..], &[0xff]].concat().into();
        self.range(wire::Range { key, range_end, limit: limit.try_into().unwrap_or(0) }).await
    }

    async fn range(&self, range: wire::Range) -> Result<wire::Found, Failure> {
        Ok(self.persist("/etcdserverpb.KV/Range", range, true).await?.0)
    }

    /// Does `ops` if `key` last changed at `revision`, which is 0 if it is absent. Returns the
    /// revision that this made, or `None` if the key was not so.
    pub(super) async fn write_if(
        &self,
        (key, revision): (&str, i64),
        ops: Vec<txn::Op>,
    ) -> Result<Option<i64>, Failure> {
        let target = txn::compare::Target::Mod.into();
        let compare =
            vec![txn::Compare { target, key: self.key(key), mod_revision: Some(revision) }];
        let txn = wire::Txn { compare, success: ops };
        let done: wire::Done = self.persist("/etcdserverpb.KV/Txn", txn, false).await?.0;
        Ok(done.header.filter(|_| done.succeeded).map(|header| header.revision))
    }

    /// Also returns a time no later than the lease's start.
    pub(super) async fn grant(&self, lease: Duration) -> Result<(wire::Lease, Instant), Failure> {
        let ttl = lease.as_secs_f64().ceil() as i64;
        self.persist("/etcdserverpb.Lease/LeaseGrant", wire::Grant { ttl }, true).await
    }

    /// One try. etcd's call is a stream, which a single message may open and end.
    pub(super) async fn renew(&self, id: i64, limit: Duration) -> Result<wire::Lease, Failure> {
        self.attempt("/etcdserverpb.Lease/LeaseKeepAlive", wire::LeaseId { id }, limit).await
    }

    /// One try, since the lease ends by itself otherwise.
    pub(super) async fn revoke(&self, id: i64) {
        let revoked =
            self.attempt("/etcdserverpb.Lease/LeaseRevoke", wire::LeaseId { id }, READ_LIMIT);
        let _: Result<wire::Lease, _> = revoked.await;
    }

    /// Tries until its patience ends. A call that is not `repeatable` is never sent after a try
    /// that is in doubt, which could land after later writes. Returns the answer, and when its try
    /// began.
    async fn persist<A: Message + Default + 'static>(
        &self,
        path: &'static str,
        question: impl Message + Clone + 'static,
        repeatable: bool,
    ) -> Result<(A, Instant), Failure> {
        let (began, limit) =
            (Instant::now(), if repeatable { READ_LIMIT } else { self.write_limit });
        loop {
            let sent = Instant::now();
            match self.attempt(path, question.clone(), limit).await {
                Err(Failure { passing: true, in_doubt, .. })
                    if (repeatable || !in_doubt) && began.elapsed() < PATIENCE =>
                {
                    sleep(PAUSE).await;
                }
                answer => return answer.map(|answer| (answer, sent)),
            }
        }
    }

    async fn attempt<A: Message + Default + 'static>(
        &self,
        path: &'static str,
        question: impl Message + 'static,
        limit: Duration,
    ) -> Result<A, Failure> {
        let mut request = Request::new(question);
        let mut token = self.token.lock().clone();
        if let Some(login) = self.login.clone().filter(|_| token.is_none()) {
            let asked = self.send("/etcdserverpb.Auth/Authenticate", Request::new(login), PATIENCE);
            let answer: wire::LoggedIn =
                asked.await.map_err(|it| Failure { in_doubt: false, ..it })?;
            token = answer.token.parse().ok();
            self.token.lock().clone_from(&token);
        }
        if let Some(token) = token {
            request.metadata_mut().insert("token", token);
        }
        self.send(path, request, limit).await
    }

    async fn send<A: Message + Default + 'static>(
        &self,
        path: &'static str,
        mut request: Request<impl Message + 'static>,
        limit: Duration,
    ) -> Result<A, Failure> {
        // A member that is cut off from its leader then says so, and does not wait for one.
        request.metadata_mut().insert("hasleader", AsciiMetadataValue::from_static("true"));
        let turn = self.current.load(Ordering::Relaxed);
        let (url, channel) = &self.members[turn % self.members.len()];
        let mut grpc =
            tonic::client::Grpc::new(channel.clone()).max_decoding_message_size(MAX_ANSWER_BYTES);
        let call = async {
            grpc.ready().await.map_err(|error| Status::from_error(error.into()))?;
            grpc.unary(request, PathAndQuery::from_static(path), ProstCodec::default()).await
        };
        let silence = |_| Err(Status::unavailable(format!("no answer within {limit:.1?}")));
        let status = match timeout(limit, call).await.unwrap_or_else(silence) {
            Ok(answer) => {
                *self.trouble.lock() = None;
                return Ok(answer.into_inner());
            }
            Err(status) => status,
        };

        let causes = || cause::causes(&status).skip(1);
        let stale_token = status.code() == Code::Unauthenticated
            || ["revision in header is old", "auth store is old"]
                .iter()
                .any(|it| status.message().ends_with(it));
        let unsent = causes().any(<dyn Error>::is::<tonic::ConnectError>)
            || status.message().ends_with("no leader");
        let refused = stale_token
            || causes().next().is_none()
                && matches!(
                    status.code(),
                    Code::InvalidArgument
                        | Code::NotFound
                        | Code::PermissionDenied
                        | Code::FailedPrecondition
                        | Code::ResourceExhausted
                );
        if stale_token {
            *self.token.lock() = None;
        } else if !refused {
            let _ =
                self.current.compare_exchange(turn, turn + 1, Ordering::Relaxed, Ordering::Relaxed);
        }
        let why = causes().last().map_or(status.message().to_owned(), ToString::to_string);
        let why = format!("etcd at {url}: {why}");
        *self.trouble.lock() = (!refused).then(|| why.clone());
        Err(Failure { why, passing: stale_token || !refused, in_doubt: !refused && !unsent })
    }
}
