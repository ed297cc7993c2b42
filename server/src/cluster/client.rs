//! Calls to etcd. It stays with one member until that fails, and logs in again when it must.

use std::sync::atomic::{AtomicI64, AtomicU64, AtomicUsize, Ordering};
use std::time::Duration;

use bytes::Bytes;
use http::Uri;
use http::uri::PathAndQuery;
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};
use tonic::metadata::AsciiMetadataValue;
use tonic::transport::Channel;
use tonic::{Request, Status};
use tonic_prost::ProstCodec;

use super::Etcd;
use super::failure::{Failure, Kind};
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
    /// `None` until it has logged in. An etcd with authentication off gives no token.
    token: Mutex<Option<Option<AsciiMetadataValue>>>,
    trouble: Mutex<Option<String>>,
    /// What to tell the operator, from a refusal for lack of space until a lease is granted again.
    full: watch::Sender<Option<String>>,
    /// etcd's revision at the latest read.
    revision: AtomicI64,
    /// The bytes of all the writes that etcd has taken from this server.
    written: AtomicU64,
    prefix: String,
    /// A write that went to a leader as it died is never answered. Waiting for longer than the lease
    /// would make that slower to mend than the death of this server.
    write_limit: Duration,
}

impl Client {
    pub(crate) fn new(etcd: &Etcd) -> Result<Self, StoreError> {
        Ok(Self {
            members: etcd.members()?,
            current: AtomicUsize::new(0),
            login: etcd.login.clone().map(|(name, password)| wire::Login { name, password }),
            token: Mutex::default(),
            trouble: Mutex::default(),
            full: watch::Sender::default(),
            revision: AtomicI64::new(0),
            written: AtomicU64::new(0),
            prefix: etcd.prefix.clone(),
            write_limit: etcd.lease.clamp(READ_LIMIT, PATIENCE),
        })
    }

    /// Why the latest call failed, unless etcd refused it. The lease's renewals keep this current.
    pub(super) fn trouble(&self) -> Option<String> {
        self.trouble.lock().clone()
    }

    /// Says so, and what to do, if etcd is at its quota.
    pub(super) fn full(&self) -> Option<String> {
        self.full.borrow().clone()
    }

    /// Resolves once etcd is not at its quota.
    pub(super) fn until_room(&self) -> impl Future<Output = ()> + use<> {
        let mut full = self.full.subscribe();
        async move { drop(full.wait_for(Option::is_none).await) }
    }

    pub(super) fn written(&self) -> u64 {
        self.written.load(Ordering::Relaxed)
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
        let (range_end, limit) = (self.end_of(prefix), limit.try_into().unwrap_or(0));
        self.range(wire::Range { key, range_end, limit, ..Default::default() }).await
    }

    fn end_of(&self, prefix: &str) -> Bytes {
        // No text holds this byte.
        [&self.key(prefix)[..], &[0xff]].concat().into()
    }

    /// Whether etcd holds a key outside the prefix.
    pub(super) async fn has_other_keys(&self) -> Result<bool, Failure> {
        // To etcd this is the first key, and as the end of a range it is no end.
        let edge = Bytes::from_static(&[0]);
        for (key, range_end) in [(edge.clone(), self.key("")), (self.end_of(""), edge)] {
            let first = wire::Range { key, range_end, limit: 1, keys_only: true, revision: 0 };
            if !self.range(first).await?.kvs.is_empty() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub(super) async fn latest_revision(&self) -> Result<i64, Failure> {
        let found = self.range(wire::Range { key: self.key(""), ..Default::default() }).await?;
        Ok(found.header.unwrap_or_default().revision)
    }

    /// Whether no compaction has passed this revision.
    pub(super) async fn keeps(&self, revision: i64) -> Result<bool, Failure> {
        match self.range(wire::Range { key: self.key(""), revision, ..Default::default() }).await {
            Err(failure) if failure.kind == Kind::NoSuchRevision => Ok(false),
            found => found.map(|_| true),
        }
    }

    /// Drops the values that had been replaced by this revision, under every prefix.
    pub(super) async fn compact(&self, revision: i64) -> Result<(), Failure> {
        match self.persist("/etcdserverpb.KV/Compact", wire::Compact { revision }, true).await {
            Err(failure) if failure.kind != Kind::NoSuchRevision => Err(failure),
            Ok(((), _)) | Err(_) => Ok(()),
        }
    }

    async fn range(&self, range: wire::Range) -> Result<wire::Found, Failure> {
        let found: wire::Found = self.persist("/etcdserverpb.KV/Range", range, true).await?.0;
        self.revision.store(found.header.unwrap_or_default().revision, Ordering::Relaxed);
        Ok(found)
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
        let bytes = txn.encoded_len() as u64;
        let done: wire::Done = self.persist("/etcdserverpb.KV/Txn", txn, false).await?.0;
        self.written.fetch_add(bytes, Ordering::Relaxed);
        Ok(done.header.filter(|_| done.succeeded).map(|header| header.revision))
    }

    /// Also returns a time no later than the lease's start.
    pub(super) async fn grant(&self, lease: Duration) -> Result<(wire::Lease, Instant), Failure> {
        let ttl = lease.as_secs_f64().ceil() as i64;
        let granted =
            self.persist("/etcdserverpb.Lease/LeaseGrant", wire::Grant { ttl }, true).await?;
        if self.full.send_replace(None).is_some() {
            tracing::info!("etcd takes writes again");
        }
        Ok(granted)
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

    /// Tries until its timeouts ends. A call that is not `repeatable` is never sent after a try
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
        // A refused certificate shows on some tries only as a closed connection.
        let mut tls = None;
        loop {
            let sent = Instant::now();
            let failure = match self.attempt(path, question.clone(), limit).await {
                Ok(answer) => return Ok((answer, sent)),
                Err(failure) => failure,
            };
            if !failure.kind.is_retryable() || failure.in_doubt && !repeatable {
                return Err(failure);
            }
            if failure.kind == Kind::Tls {
                tls = Some(failure.clone());
            }
            if began.elapsed() >= PATIENCE {
                return Err(tls.unwrap_or(failure));
            }
            sleep(PAUSE).await;
        }
    }

    async fn attempt<A: Message + Default + 'static>(
        &self,
        path: &'static str,
        question: impl Message + 'static,
        limit: Duration,
    ) -> Result<A, Failure> {
        let mut request = Request::new(question);
        if let Some(token) = self.token().await? {
            request.metadata_mut().insert("token", token);
        }
        self.send(path, request, limit).await
    }

    async fn token(&self) -> Result<Option<AsciiMetadataValue>, Failure> {
        let Some(login) = &self.login else { return Ok(None) };
        if let Some(token) = self.token.lock().clone() {
            return Ok(token);
        }
        let login = Request::new(login.clone());
        let token = match self.send("/etcdserverpb.Auth/Authenticate", login, PATIENCE).await {
            Ok(wire::LoggedIn { token }) => token.parse().ok(),
            Err(failure) if failure.kind == Kind::AuthOff => {
                tracing::warn!("etcd has authentication off, so the user and password are unused");
                None
            }
            Err(failure) => return Err(Failure { in_doubt: false, ..failure }),
        };
        *self.token.lock() = Some(token.clone());
        Ok(token)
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

        let mut failure = Failure::new(url, &status, self.login.is_some());
        let unreachable = matches!(failure.kind, Kind::Unavailable | Kind::Tls);
        if unreachable {
            let _ =
                self.current.compare_exchange(turn, turn + 1, Ordering::Relaxed, Ordering::Relaxed);
        } else if failure.kind == Kind::StaleToken {
            *self.token.lock() = None;
        } else if failure.kind == Kind::NoSpace {
            failure.why = quota_advice(url, self.revision.load(Ordering::Relaxed));
            if self.full.send_replace(Some(failure.why.clone())).is_none() {
                tracing::error!("{}", failure.why);
            }
        }
        *self.trouble.lock() = unreachable.then(|| failure.why.clone());
        Err(failure)
    }
}

fn quota_advice(url: &Uri, revision: i64) -> String {
    format!(
        "etcd at {url} is at its quota, and takes no writes; reads and backups still work. To make \
         room, run `etcdctl compact --physical {revision}`, `etcdctl defrag --cluster` and then \
         `etcdctl alarm disarm`. If it is still full, raise etcd's --quota-backend-bytes"
    )
}
