//! Hop-by-hop headers, and features that the proxy cannot forward (RFC 9110, section 7.6.1).

use http::header::{
    CONNECTION, CONTENT_LENGTH, CONTENT_TYPE, COOKIE, EXPECT, HOST, PROXY_AUTHENTICATE,
    PROXY_AUTHORIZATION, TE, TRANSFER_ENCODING, UPGRADE,
};
use http::{HeaderMap, HeaderName, HeaderValue, Method, Request, Version};
use hyper::body::{Body, Incoming};

static HOP_BY_HOP: [HeaderName; 8] = [
    CONNECTION,
    HeaderName::from_static("keep-alive"),
    HeaderName::from_static("proxy-connection"),
    PROXY_AUTHENTICATE,
    PROXY_AUTHORIZATION,
    TE,
    TRANSFER_ENCODING,
    UPGRADE,
];

/// What the request asks for that the proxy cannot do.
pub(super) fn unsupported(request: &Request<Incoming>) -> Option<&'static str> {
    // curl and Java's clients offer these with ordinary requests, and go on without them.
    let optional = |protocol: &str| protocol == "h2c" || protocol.starts_with("tls/");
    if request.method() == Method::CONNECT {
        Some("CONNECT tunnels")
    } else if tokens(request.headers(), UPGRADE).any(|protocol| !optional(&protocol)) {
        Some("WebSocket or other upgraded connections")
    } else if tokens(request.headers(), TRANSFER_ENCODING).any(|coding| coding != "chunked") {
        Some("transfer codings other than chunked")
    } else {
        None
    }
}

/// False for gRPC-Web, which is plain HTTP, with its status in the body.
pub(super) fn is_grpc(request: &Request<Incoming>) -> bool {
    request.version() == Version::HTTP_2
        && tokens(request.headers(), CONTENT_TYPE)
            .any(|kind| kind.split(['+', ';']).next() == Some("application/grpc"))
}

/// Makes a caller's request fit for either version of HTTP.
pub(super) fn prepare(request: &mut Request<Incoming>) {
    let unknown_length =
        !request.body().is_end_stream() && request.body().size_hint().exact().is_none();
    // The client takes this to mean whichever version the connection speaks.
    *request.version_mut() = Version::HTTP_11;
    let headers = request.headers_mut();
    let takes_trailers = tokens(headers, TE).any(|coding| coding == "trailers");
    strip_hop_by_hop(headers);
    headers.remove(HOST);
    // hyper sends `100 Continue` itself when the proxy reads the body.
    headers.remove(EXPECT);
    if takes_trailers {
        headers.insert(TE, HeaderValue::from_static("trailers"));
    }
    if unknown_length {
        // Without it hyper drops the body of a GET. Over HTTP/2 hyper removes it again.
        headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
    }
    join_cookies(headers);
}

pub(super) fn strip_hop_by_hop(headers: &mut HeaderMap) {
    // Beside a transfer coding, a length does not describe the body.
    if headers.contains_key(TRANSFER_ENCODING) {
        headers.remove(CONTENT_LENGTH);
    }
    for name in tokens(headers, CONNECTION).collect::<Vec<_>>() {
        headers.remove(name);
    }
    // Comparing the few names that are there costs less than hashing all those that might be.
    while let Some(name) = headers.keys().find(|name| HOP_BY_HOP.contains(name)).cloned() {
        headers.remove(name);
    }
}

/// HTTP/2 may split the header, and HTTP/1.1 allows only one (RFC 9113, section 8.2.3).
fn join_cookies(headers: &mut HeaderMap) {
    let cookies: Vec<_> = headers.get_all(COOKIE).iter().map(HeaderValue::as_bytes).collect();
    if cookies.len() > 1
        && let Ok(joined) = HeaderValue::from_bytes(&cookies.join(&b"; "[..]))
    {
        headers.insert(COOKIE, joined);
    }
}

/// The members of a header that is a list, in lower case.
fn tokens(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = String> {
    let lines = headers.get_all(name).into_iter().filter_map(|value| value.to_str().ok());
    let members = lines.flat_map(|line| line.split(',')).map(str::trim);
    members.filter(|member| !member.is_empty()).map(str::to_ascii_lowercase)
}
