//! Where alerts go. The URL and the headers are secrets, so they never leave this file: not in an
//! error, not in a `Debug`, and not in an answer that echoes them.

use std::fmt;
use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use fuseboard_core::cause::root_cause;
use fuseboard_core::protocol;
use reqwest::header::{
    CONTENT_LENGTH, CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue, RETRY_AFTER,
    TRANSFER_ENCODING,
};
use reqwest::{Client, Response, StatusCode, Url, redirect};

const POST_TIMEOUT: Duration = Duration::from_secs(10);
const ALERTMANAGER_PATH: &str = "/api/v2/alerts";

/// A place that alerts are posted to. Alert rules name it in `notify`.
///
/// ```
/// use fuseboard::{Options, Receiver};
///
/// let pager = Receiver::webhook("https://pager.example/hook")?.header("X-Api-Key", "secret")?;
/// let options = Options::new("data").receiver("pager", pager);
/// # Ok::<(), fuseboard::ReceiverError>(())
/// ```
#[derive(Clone)]
pub struct Receiver {
    pub(super) kind: Kind,
    url: Url,
    headers: HeaderMap,
    client: Client,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    Slack,
    Webhook,
    Alertmanager,
}

impl Kind {
    pub(super) fn as_str(self) -> &'static str {
        match self {
            Self::Slack => "slack",
            Self::Webhook => "webhook",
            Self::Alertmanager => "alertmanager",
        }
    }
}

/// Why a receiver cannot be set up. It never quotes the URL or a header.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct ReceiverError(String);

/// Why a receiver did not take a message.
pub(super) struct Failure {
    pub(super) why: String,
    /// The least time before another try, if one could help.
    pub(super) retry_after: Option<Duration>,
}

impl Receiver {
    /// A Slack incoming webhook.
    pub fn slack(url: &str) -> Result<Self, ReceiverError> {
        Self::new(Kind::Slack, url)
    }

    /// A URL that takes alerts as JSON.
    pub fn webhook(url: &str) -> Result<Self, ReceiverError> {
        Self::new(Kind::Webhook, url)
    }

    /// A Prometheus Alertmanager, by its base URL.
    pub fn alertmanager(url: &str) -> Result<Self, ReceiverError> {
        let mut receiver = Self::new(Kind::Alertmanager, url)?;
        let base = receiver.url.path().trim_end_matches('/').trim_end_matches(ALERTMANAGER_PATH);
        receiver.url.set_path(&format!("{base}{ALERTMANAGER_PATH}"));
        Ok(receiver)
    }

    /// Adds a header to every post. Its value is kept secret, as the URL is.
    pub fn header(mut self, name: &str, value: &str) -> Result<Self, ReceiverError> {
        let refuse = |why: &str| ReceiverError(why.into());
        let name = HeaderName::try_from(name)
            .map_err(|_| refuse("a header's name is one word, such as X-Api-Key"))?;
        let mut value = HeaderValue::try_from(value)
            .map_err(|_| refuse("a header's value is one line of printable text"))?;
        value.set_sensitive(true);
        if [CONTENT_LENGTH, TRANSFER_ENCODING].contains(&name) {
            return Err(refuse("this header depends on the message, and cannot be set"));
        }
        match self.headers.try_insert(name, value) {
            Ok(None) => Ok(self),
            Ok(Some(_)) => Err(refuse("this header is given twice")),
            Err(_) => Err(refuse("there are too many headers")),
        }
    }

    /// Whether both would make the same posts.
    pub(super) fn is_same(&self, other: &Self) -> bool {
        (self.kind, &self.url, &self.headers) == (other.kind, &other.url, &other.headers)
    }

    fn new(kind: Kind, url: &str) -> Result<Self, ReceiverError> {
        let url = Url::parse(url).map_err(|why| ReceiverError(format!("not a URL: {why}")))?;
        let mut client = Client::builder()
            .user_agent(concat!("fuseboard/", env!("CARGO_PKG_VERSION")))
            .redirect(redirect::Policy::none())
            .timeout(POST_TIMEOUT);
        match url.scheme() {
            "https" => {}
            // It then works on a system without root certificates.
            "http" => client = client.tls_certs_only([]),
            _ => return Err(ReceiverError("the URL must start with https:// or http://".into())),
        }
        let host = url.host_str().unwrap_or_default().trim_matches(['[', ']']);
        if host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback()) {
            client = client.no_proxy();
        }
        let client = client.build().map_err(|error| ReceiverError(cause(error)))?;
        Ok(Self { kind, url, headers: HeaderMap::new(), client })
    }

    pub(super) async fn post(&self, body: &serde_json::Value) -> Result<(), Failure> {
        let request = self.client.post(self.url.clone()).header(CONTENT_TYPE, "application/json");
        let sent = request.headers(self.headers.clone()).body(body.to_string()).send().await;
        let response =
            sent.map_err(|error| Failure { why: cause(error), retry_after: Some(Duration::ZERO) })?;
        let status = response.status();
        if status.is_success() {
            return Ok(());
        }
        // A secret that is being rotated is refused until the reload that brings the new one.
        let stale_secret = matches!(status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN);
        let retryable = status.is_server_error()
            || stale_secret
            || matches!(status, StatusCode::TOO_MANY_REQUESTS | StatusCode::REQUEST_TIMEOUT);
        let retry_after = retryable.then(|| retry_after(&response).unwrap_or_default());
        let code = self.error_code(response).await.map(|code| format!(" ({code})"));
        Err(Failure {
            why: format!("it answered {status}{}", code.unwrap_or_default()),
            retry_after,
        })
    }

    /// The body, if it is one word such as Slack's `channel_is_archived`.
    async fn error_code(&self, mut response: Response) -> Option<String> {
        let word = String::from_utf8(response.chunk().await.ok()??.into()).ok()?;
        let plain = word.len() <= 50 && word.bytes().all(|c| c.is_ascii_lowercase() || c == b'_');
        let values = self.headers.values().map(|value| String::from_utf8_lossy(value.as_bytes()));
        let mut secrets = values.chain([self.url.as_str().into()]);
        let echoed = secrets.any(|secret| secret.contains(&word) || word.contains(&*secret));
        (plain && !echoed).then_some(word)
    }
}

impl fmt::Debug for Receiver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Receiver").field("kind", &self.kind).finish_non_exhaustive()
    }
}

fn retry_after(response: &Response) -> Option<Duration> {
    let header = response.headers().get(RETRY_AFTER)?.as_bytes();
    protocol::retry_after(header, SystemTime::now(), httpdate::parse_http_date)
}

fn cause(error: reqwest::Error) -> String {
    if error.is_timeout() {
        return format!("no answer within {POST_TIMEOUT:?}");
    }
    root_cause(&error.without_url())
}
