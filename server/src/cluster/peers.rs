//! Carries a request to the server that owns its namespace, with the client's own token.
//!
//! A client's certificate cannot be shown again, so it travels in a header. The owner believes that
//! header only from a connection with the very certificate that a server of the cluster serves.

use std::collections::HashMap;
use std::error::Error;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use axum::body::Body;
use axum::extract::Request;
use axum::response::Response;
use base64::prelude::{BASE64_STANDARD, Engine};
use fuseboard_core::cause::root_cause;
use http::{HeaderMap, HeaderValue, Uri, Version, header};
use hyper::client::conn::http2::{Builder, SendRequest};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use parking_lot::Mutex;
use rustls::pki_types::CertificateDer;
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_util::sync::CancellationToken;
use tonic::Status;
use tower::BoxError;

use super::Cluster;
use super::view::View;
use crate::access::Authenticator;
use crate::transport::{PeerCertificate, Socket};
use crate::{Tls, request};

const FORWARDED: &str = "fuseboard-forwarded";
/// The forwarding server's URL, a space, and the client's certificate in Base64.
const CLIENT_CERTIFICATE: &str = "fuseboard-client-certificate";
/// A connection takes 1,024 streams, so these hold more than a server's agents.
const CONNECTIONS: usize = 32;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(1);
const KEEPALIVE: Duration = Duration::from_secs(5);
const STREAM_WINDOW: u32 = 256 << 10;
/// More than all its streams can leave unread, so that no slow agent holds up another.
const CONNECTION_WINDOW: u32 = 1 << 30;

pub(crate) fn is_forwarded(request: &Request) -> bool {
    request.headers().contains_key(FORWARDED)
}

impl Cluster {
    /// Tells the owner whose request this server is about to forward.
    pub(crate) fn attach_certificate(
        &self,
        headers: &mut HeaderMap,
        client: &PeerCertificate,
    ) -> Result<(), Status> {
        let value = format!("{} {}", self.url, BASE64_STANDARD.encode(&*client.0));
        let value =
            HeaderValue::try_from(value).map_err(|why| Status::internal(why.to_string()))?;
        headers.insert(CLIENT_CERTIFICATE, value);
        Ok(())
    }

    /// The client's certificate, for a request that came on a connection with the certificate `peer`.
    pub(crate) async fn client_certificate(
        &self,
        request: &mut Request,
        peer: Option<PeerCertificate>,
    ) -> Result<Option<PeerCertificate>, Status> {
        // It is taken out of every request, so that no client's own is ever passed on.
        let attached = request.headers_mut().remove(CLIENT_CERTIFICATE);
        if !is_forwarded(request) {
            return Ok(peer);
        }
        let (Some(attached), Some(peer)) = (attached, peer) else { return Ok(None) };
        let foreign = || Status::unauthenticated("only a server of the cluster may forward");
        let (url, client) =
            attached.to_str().ok().and_then(|text| text.split_once(' ')).ok_or_else(foreign)?;
        let is_member = || self.view.borrow().servers.contains_key(url);
        if !is_member() {
            self.refresh().await.map_err(|why| request::unreadable(why.into()))?;
        }
        let unreachable = |why| {
            Status::unavailable(format!("cannot check {url}, which forwarded the request: {why}"))
        };
        if !is_member() || !self.peers.serves(url, &peer.0).await.map_err(unreachable)? {
            return Err(foreign());
        }
        let client = BASE64_STANDARD.decode(client).map_err(|_| foreign())?;
        Ok(Some(PeerCertificate(Arc::new(client.into()))))
    }
}

/// A connection, and the settings with which this server opened it.
type Connection = Arc<tokio::sync::Mutex<Option<(SendRequest<Body>, Option<Tls>)>>>;

pub(super) struct Peers {
    authenticator: Arc<Authenticator>,
    connections: Mutex<HashMap<(String, usize), Connection>>,
    /// The certificate that each server showed when it was last asked.
    certificates: Mutex<HashMap<String, Option<CertificateDer<'static>>>>,
    next: AtomicUsize,
}

impl Peers {
    pub(super) fn new(authenticator: Arc<Authenticator>) -> Self {
        Self {
            authenticator,
            connections: Mutex::default(),
            certificates: Mutex::default(),
            next: AtomicUsize::new(0),
        }
    }

    /// An open connection to a server.
    pub(super) async fn connection(&self, url: &str) -> Result<SendRequest<Body>, BoxError> {
        let key = (url.to_owned(), self.next.fetch_add(1, Ordering::Relaxed) % CONNECTIONS);
        let connection = Arc::clone(self.connections.lock().entry(key).or_default());
        let connected = async {
            let mut connection = connection.lock().await;
            // After a rotation, the peer would refuse a connection made with the old certificate.
            let tls = self.authenticator.tls();
            let current = |old: &Tls| tls.as_ref().is_some_and(|tls| tls.shares_identity(old));
            Ok(match &*connection {
                Some((open, old)) if !open.is_closed() && old.as_ref().is_none_or(current) => {
                    open.clone()
                }
                _ => connection.insert((connect(url, tls.as_ref()).await?, tls)).0.clone(),
            })
        };
        timeout(CONNECT_TIMEOUT, connected).await.map_err(|_| "it does not answer")?
    }

    pub(super) fn retain_members(&self, view: &View) {
        self.connections.lock().retain(|(url, _), _| view.servers.contains_key(url));
        self.certificates.lock().retain(|url, _| view.servers.contains_key(url));
    }

    /// Whether the server at `url` serves this certificate.
    async fn serves(&self, url: &str, certificate: &CertificateDer<'_>) -> Result<bool, BoxError> {
        if self.certificates.lock().get(url).and_then(Option::as_ref) == Some(certificate) {
            return Ok(true);
        }
        let tls = self.authenticator.tls();
        let opened = timeout(CONNECT_TIMEOUT, open_socket(url, tls.as_ref())).await;
        let (_, shown) = opened.map_err(|_| "it does not answer")??;
        let same = shown.as_ref() == Some(certificate);
        self.certificates.lock().insert(url.to_owned(), shown);
        Ok(same)
    }
}

/// A socket to another server, and the certificate that it showed.
async fn open_socket(
    url: &str,
    tls: Option<&Tls>,
) -> Result<(Box<dyn Socket>, Option<CertificateDer<'static>>), BoxError> {
    let url: Uri = url.parse()?;
    let host = url.host().unwrap_or_default().trim_matches(['[', ']']);
    let port = url.port_u16().unwrap_or(if tls.is_some() { 443 } else { 80 });
    let tcp = TcpStream::connect((host, port)).await?;
    tcp.set_nodelay(true)?;
    // This server's own settings decide, so no entry in etcd can have tokens sent in the clear.
    let Some(tls) = tls else { return Ok((Box::new(tcp), None)) };
    let connector = TlsConnector::from(Arc::new(tls.client()?));
    let socket = connector.connect(host.to_owned().try_into()?, tcp).await?;
    let shown = socket.get_ref().1.peer_certificates().and_then(<[_]>::first).cloned();
    Ok((Box::new(socket), shown))
}

async fn connect(url: &str, tls: Option<&Tls>) -> Result<SendRequest<Body>, BoxError> {
    let (socket, _) = open_socket(url, tls).await?;
    let (sender, connection) = Builder::new(TokioExecutor::new())
        .timer(TokioTimer::new())
        .keep_alive_interval(KEEPALIVE)
        .keep_alive_timeout(KEEPALIVE)
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .handshake(TokioIo::new(socket))
        .await?;
    tokio::spawn(connection);
    Ok(sender)
}

/// Another server, ready for one request.
pub(crate) struct Peer {
    pub(super) url: String,
    pub(super) sender: SendRequest<Body>,
    pub(super) view: watch::Receiver<View>,
    pub(super) stopping: CancellationToken,
}

impl Peer {
    pub(crate) async fn forward(mut self, mut request: Request) -> Result<Response, Status> {
        let lost = |why: &(dyn Error + 'static)| {
            let why = root_cause(why);
            Status::unavailable(format!(
                "no answer from the namespace's owner, {}: {why}",
                self.url
            ))
        };
        let path = request.uri().path_and_query().map_or("/", |path| path.as_str());
        *request.uri_mut() =
            format!("{}{path}", self.url).parse::<Uri>().map_err(|why| lost(&why))?;
        *request.version_mut() = Version::HTTP_2;
        // They were checked here, and name this server.
        request.headers_mut().remove(header::HOST);
        request.headers_mut().remove(header::ORIGIN);
        request.headers_mut().insert(FORWARDED, HeaderValue::from_static("1"));
        let mut response = self.sender.send_request(request).await.map_err(|why| lost(&why))?;
        *response.version_mut() = Version::default();
        Ok(response.map(Body::new))
    }

    /// Resolves once this is not the server to ask. One that is paused would never say so itself.
    pub(crate) fn moved(&self, namespace: &str) -> impl Future<Output = Status> + use<> {
        let (mut view, stopping) = (self.view.clone(), self.stopping.child_token());
        let (url, namespace) = (self.url.clone(), namespace.to_owned());
        async move {
            let moved = view.wait_for(|view| match view.owners.get(&namespace) {
                Some(owner) => owner.url != url,
                None => !view.servers.contains_key(&url),
            });
            if stopping.run_until_cancelled(moved).await.is_none() {
                return request::stopping();
            }
            Status::unavailable(format!("{url} no longer owns `{namespace}`"))
        }
    }
}
