//! Calls to etcd. It stays with one member until that fails, and logs in again when it must.

use std::sync::atomic::{AtomicI64, AtomicU64, Ordering};
use std::time::Duration;

use bytes::Bytes;
use http::Uri;
use http::uri::PathAndQuery;
use parking_lot::Mutex;
use prost::Message;
use tokio::sync::{Notify, mpsc, watch};
use tokio::time::{Instant, sleep, timeout};
use tokio_stream::wrappers::ReceiverStream;
use tonic::client::Grpc;
use tonic::metadata::AsciiMetadataValue;
use tonic::transport::Channel;
use tonic::{Request, Status};
use tonic_prost::ProstCodec;

use super::Etcd;
use super::failure::{Failure, Kind};
use super::wire::{self, KeyValue, txn};
use crate::StoreError;

/// For a read, whose next try may go to another member.
pub(super) const READ_TIMEOUT: Duration = Duration::from_secs(2);
/// For a login, and for all the tries of any call. It spans an election.
const RETRY_DEADLINE: Duration = Duration::from_secs(5);
const RETRY_DELAY: Duration = Duration::from_millis(50);
const MAX_RESPONSE_BYTES: usize = 128 << 20;

pub(crate) struct Client {
    members: Vec<(Uri, Channel)>,
    /// The member in use, modulo their number.
    current: watch::Sender<usize>,
    login: Option<wire::Login>,
    /// `None` until it has logged in. An etcd with authentication off gives no token.
    token: Mutex<Option<Option<AsciiMetadataValue>>>,
    /// Why the latest call got no response.
    last_error: Mutex<Option<String>>,
    /// What to tell the operator, from a refusal for lack of space until a lease is granted again.
    quota_error: watch::Sender<Option<String>>,
    /// etcd's revision at the latest read.
    revision: AtomicI64,
    /// The bytes of all the writes that etcd has taken from this server.
    written: AtomicU64,
    prefix: String,
    /// A write sent to a dying leader is never answered. This is about one lease, so that recovery
    /// from that is no slower than a failover.
    write_timeout: Duration,
}

impl Client {
    pub(crate) fn new(etcd: &Etcd) -> Result<Self, StoreError> {
        Ok(Self {
            members: etcd.members()?,
            current: watch::Sender::new(0),
            login: etcd.login.clone().map(|(name, password)| wire::Login { name, password }),
            token: Mutex::default(),
            last_error: Mutex::default(),
            quota_error: watch::Sender::default(),
            revision: AtomicI64::new(0),
            written: AtomicU64::new(0),
            prefix: etcd.prefix.clone(),
            write_timeout: etcd.lease.clamp(READ_TIMEOUT, RETRY_DEADLINE),
        })
    }

    /// Why the latest call failed, unless etcd refused it. The lease's renewals keep this current.
    pub(super) fn last_error(&self) -> Option<String> {
        self.last_error.lock().clone()
    }

    /// The message for the operator, if etcd is at its quota.
    pub(super) fn quota_error(&self) -> Option<String> {
        self.quota_error.borrow().clone()
    }

    /// Resolves once etcd is not at its quota.
    pub(super) fn until_below_quota(&self) -> impl Future<Output = ()> + use<> {
        let mut quota_error = self.quota_error.subscribe();
        async move { drop(quota_error.wait_for(Option::is_none).await) }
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
    pub(super) async fn range_prefix(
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
        // UTF-8 never contains this byte.
        [&self.key(prefix)[..], &[0xff]].concat().into()
    }

    /// Whether etcd holds a key outside the prefix.
    pub(super) async fn has_foreign_keys(&self) -> Result<bool, Failure> {
        // `\0` is the smallest key. As a range's end, it means unbounded.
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
    pub(super) async fn has_revision(&self, revision: i64) -> Result<bool, Failure> {
        match self.range(wire::Range { key: self.key(""), revision, ..Default::default() }).await {
            Err(failure) if failure.kind == Kind::NoSuchRevision => Ok(false),
            found => found.map(|_| true),
        }
    }

    /// Drops the values that had been replaced by this revision, under every prefix.
    pub(super) async fn compact(&self, revision: i64) -> Result<(), Failure> {
        match self.call("/etcdserverpb.KV/Compact", wire::Compact { revision }, true).await {
            Err(failure) if failure.kind != Kind::NoSuchRevision => Err(failure),
            Ok(((), _)) | Err(_) => Ok(()),
        }
    }

    async fn range(&self, range: wire::Range) -> Result<wire::Found, Failure> {
        let found: wire::Found = self.call("/etcdserverpb.KV/Range", range, true).await?.0;
        self.revision.store(found.header.unwrap_or_default().revision, Ordering::Relaxed);
        Ok(found)
    }

    /// Compare-and-swap: does `ops` if `key` last changed at `revision`, which is 0 for an absent
    /// key. Returns the new revision, or `None` if the comparison failed.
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
        let done: wire::Done = self.call("/etcdserverpb.KV/Txn", txn, false).await?.0;
        self.written.fetch_add(bytes, Ordering::Relaxed);
        Ok(done.header.filter(|_| done.succeeded).map(|header| header.revision))
    }

    /// Notifies `changed` once the watch is in place, and at each later change under `prefix`.
    /// Returns if it fails or is cancelled, or if any call finds the member unreachable: a frozen or
    /// partitioned member's watch is just silent.
    pub(super) async fn watch(&self, prefix: &str, changed: &Notify) {
        let mut current = self.current.subscribe();
        let (_, channel) = &self.members[*current.borrow() % self.members.len()];
        let create = wire::watch::Create { key: self.key(prefix), range_end: self.end_of(prefix) };
        // The request's stream stays open until the sender is dropped.
        let (sender, messages) = mpsc::channel(1);
        let _ = sender.try_send(wire::Watch { create: Some(create) });
        let watch = async {
            let request = request(ReceiverStream::new(messages), self.token().await.ok()?);
            let path = PathAndQuery::from_static("/etcdserverpb.Watch/Watch");
            let mut grpc = Grpc::new(channel.clone());
            grpc.ready().await.ok()?;
            let mut responses = grpc.streaming(request, path, ProstCodec::default()).await.ok()?;
            while let wire::Watched { canceled: false } =
                responses.get_mut().message().await.ok()??
            {
                changed.notify_one();
            }
            Some(())
        };
        tokio::select! {
            _ = watch => {}
            _ = current.changed() => {}
        }
    }

    /// Also returns a time no later than the lease's start.
    pub(super) async fn grant(&self, lease: Duration) -> Result<(wire::Lease, Instant), Failure> {
        let ttl = lease.as_secs_f64().ceil() as i64;
        let granted =
            self.call("/etcdserverpb.Lease/LeaseGrant", wire::Grant { ttl }, true).await?;
        if self.quota_error.send_replace(None).is_some() {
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
            self.attempt("/etcdserverpb.Lease/LeaseRevoke", wire::LeaseId { id }, READ_TIMEOUT);
        let _: Result<wire::Lease, _> = revoked.await;
    }

    /// Retries, and returns the response and when its attempt began. Unless `idempotent`, it stops
    /// at an attempt with an unknown outcome, which could still land after later writes.
    async fn call<A: Message + Default + 'static>(
        &self,
        path: &'static str,
        message: impl Message + Clone + 'static,
        idempotent: bool,
    ) -> Result<(A, Instant), Failure> {
        let (began, limit) =
            (Instant::now(), if idempotent { READ_TIMEOUT } else { self.write_timeout });
        // A refused certificate shows on some tries only as a closed connection.
        let mut tls = None;
        loop {
            let sent = Instant::now();
            let failure = match self.attempt(path, message.clone(), limit).await {
                Ok(answer) => return Ok((answer, sent)),
                Err(failure) => failure,
            };
            let retryable =
                matches!(failure.kind, Kind::Unavailable | Kind::Tls | Kind::StaleToken);
            if !retryable || failure.in_doubt && !idempotent {
                return Err(failure);
            }
            if failure.kind == Kind::Tls {
                tls = Some(failure.clone());
            }
            if began.elapsed() >= RETRY_DEADLINE {
                return Err(tls.unwrap_or(failure));
            }
            sleep(RETRY_DELAY).await;
        }
    }

    async fn attempt<A: Message + Default + 'static>(
        &self,
        path: &'static str,
        message: impl Message + 'static,
        limit: Duration,
    ) -> Result<A, Failure> {
        self.send(path, request(message, self.token().await?), limit).await
    }

    async fn token(&self) -> Result<Option<AsciiMetadataValue>, Failure> {
        let Some(login) = &self.login else { return Ok(None) };
        if let Some(token) = self.token.lock().clone() {
            return Ok(token);
        }
        let login = request(login.clone(), None);
        let token = match self.send("/etcdserverpb.Auth/Authenticate", login, RETRY_DEADLINE).await
        {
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
        request: Request<impl Message + 'static>,
        limit: Duration,
    ) -> Result<A, Failure> {
        let index = *self.current.borrow();
        let (url, channel) = &self.members[index % self.members.len()];
        let mut grpc = Grpc::new(channel.clone()).max_decoding_message_size(MAX_RESPONSE_BYTES);
        let call = async {
            grpc.ready().await.map_err(|error| Status::from_error(error.into()))?;
            grpc.unary(request, PathAndQuery::from_static(path), ProstCodec::default()).await
        };
        let timed_out = |_| Err(Status::unavailable(format!("no answer within {limit:.1?}")));
        let status = match timeout(limit, call).await.unwrap_or_else(timed_out) {
            Ok(answer) => {
                *self.last_error.lock() = None;
                return Ok(answer.into_inner());
            }
            Err(status) => status,
        };

        let mut failure = Failure::new(url, &status, self.login.is_some());
        let unreachable = matches!(failure.kind, Kind::Unavailable | Kind::Tls);
        if unreachable {
            // Of several calls that fail on one member, only the first moves on.
            self.current.send_if_modified(|current| {
                let first = *current == index;
                *current += usize::from(first);
                first
            });
        } else if failure.kind == Kind::StaleToken {
            *self.token.lock() = None;
        } else if failure.kind == Kind::NoSpace {
            failure.why = quota_advice(url, self.revision.load(Ordering::Relaxed));
            if self.quota_error.send_replace(Some(failure.why.clone())).is_none() {
                tracing::error!("{}", failure.why);
            }
        }
        *self.last_error.lock() = unreachable.then(|| failure.why.clone());
        Err(failure)
    }
}

fn request<M>(message: M, token: Option<AsciiMetadataValue>) -> Request<M> {
    let mut request = Request::new(message);
    // A member that is cut off from its leader then says so, and does not wait for one.
    request.metadata_mut().insert("hasleader", AsciiMetadataValue::from_static("true"));
    if let Some(token) = token {
        request.metadata_mut().insert("token", token);
    }
    request
}

fn quota_advice(url: &Uri, revision: i64) -> String {
    format!(
        "etcd at {url} is at its quota, and takes no writes; reads and backups still work. To make \
         room, run `etcdctl compact --physical {revision}`, `etcdctl defrag --cluster` and then \
         `etcdctl alarm disarm`. If it is still full, raise etcd's --quota-backend-bytes"
    )
}
