//! What the services' requests have in common: names, who and why, pages, and failures as statuses.

use std::sync::Arc;

use fuseboard_core::name;
use http::{HeaderMap, StatusCode};
use tonic::{Code, Request, Status};

use crate::StoreError;
use crate::access::Caller;
use crate::namespace::Namespace;

pub(crate) const MAX_PAGE_SIZE: usize = 1_000;
/// A page ends with the item that passes this, which keeps it under gRPC's usual cap of 4 MiB.
pub(crate) const PAGE_BYTES: usize = 1 << 20;
pub(crate) const MAX_MESSAGE_BYTES: usize = 1_000;

/// A field that must hold a name.
pub(crate) fn name<'a>(field: &str, text: &'a str) -> Result<&'a str, Status> {
    name::check(text).map_err(|error| Status::invalid_argument(format!("{field}: {error}")))?;
    Ok(text)
}

/// A field that holds a name, or is empty and means `default`.
pub(crate) fn name_or<'a>(field: &str, text: &'a str, default: &'a str) -> Result<&'a str, Status> {
    if text.is_empty() { Ok(default) } else { name(field, text) }
}

pub(crate) fn namespace(text: &str) -> Result<&str, Status> {
    name_or("namespace", text, name::DEFAULT_NAMESPACE)
}

/// What the gate found out about a request: the one namespace that it may touch, and who sent it.
#[derive(Clone)]
pub(crate) struct Scope {
    pub(crate) namespace: Arc<Namespace>,
    pub(crate) caller: Arc<Caller>,
}

pub(crate) fn scoped<T>(mut request: Request<T>) -> Result<(Scope, T), Status> {
    Ok((request.extensions_mut().remove().ok_or_else(unchecked)?, request.into_inner()))
}

pub(crate) fn unchecked() -> Status {
    Status::internal("the request did not pass the access check")
}

impl Scope {
    /// A call to a service from within the server, on behalf of the same caller.
    pub(crate) fn request<T>(&self, message: T) -> Request<T> {
        let mut request = Request::new(message);
        request.extensions_mut().insert(self.clone());
        request
    }

    /// `who` is only what the client says, so the name of its token or certificate goes with it.
    pub(crate) fn author(&self, who: &str, message: &str) -> Result<Author, Status> {
        let mut author = Author::new(who, message)?;
        if let Some(name) = self.caller.name() {
            author.who = format!("{} ({name})", author.who).trim_start().to_owned();
        }
        Ok(author)
    }
}

/// Who made a change, and why.
#[derive(Clone, Debug)]
pub(crate) struct Author {
    pub(crate) who: String,
    pub(crate) message: String,
}

impl Author {
    fn new(who: &str, message: &str) -> Result<Self, Status> {
        let refuse = |why| Err(Status::invalid_argument(format!("message: {why}")));
        let message = message.trim().replace("\r\n", "\n");
        if message.len() > MAX_MESSAGE_BYTES {
            let found = message.len();
            return refuse(format!("at most {MAX_MESSAGE_BYTES} bytes, and this is {found}"));
        }
        if let Some(found) =
            message.chars().find(|&c| !name::is_printable(c) && !"\n\t".contains(c))
        {
            return refuse(format!("it must be printable, and holds {found:?}"));
        }
        Ok(Self { who: name_or("who", who.trim(), "")?.to_owned(), message })
    }
}

/// The most items on a page, for a request's `page_size`.
pub(crate) fn page_length(page_size: u32) -> usize {
    if page_size == 0 { MAX_PAGE_SIZE } else { MAX_PAGE_SIZE.min(page_size as usize) }
}

/// Says what is missing and where, since the usual cause is the wrong namespace.
pub(crate) fn not_found(what: impl std::fmt::Display, namespace: &str) -> Status {
    Status::not_found(format!("{what} in the namespace `{namespace}`"))
}

/// Fills one page. `keep` takes an item and returns its size. The result is true if any are left.
pub(crate) fn fill_page<T>(
    items: &mut std::iter::Peekable<impl Iterator<Item = T>>,
    page_size: u32,
    mut keep: impl FnMut(T) -> usize,
) -> bool {
    let mut bytes = 0;
    for item in items.by_ref().take(page_length(page_size)) {
        bytes += keep(item);
        if bytes >= PAGE_BYTES {
            break;
        }
    }
    items.peek().is_some()
}

pub(crate) fn store_failure(error: StoreError) -> Status {
    tracing::error!(%error, "a change could not be stored");
    Status::unavailable(error.to_string())
}

pub(crate) fn unreadable(error: StoreError) -> Status {
    Status::unavailable(error.to_string())
}

pub(crate) fn task_failure(error: tokio::task::JoinError) -> Status {
    Status::internal(error.to_string())
}

pub(crate) fn stopping() -> Status {
    Status::unavailable("the server is stopping, or reloading the namespace")
}

/// What ends a gRPC stream with this status.
pub(crate) fn trailers(status: Status) -> HeaderMap {
    let mut trailers = status.into_http::<()>().into_parts().0.headers;
    trailers.remove(http::header::CONTENT_TYPE);
    trailers
}

/// How a route that is not gRPC tells of this status.
pub(crate) fn http_status(status: &Status) -> StatusCode {
    match status.code() {
        Code::InvalidArgument | Code::FailedPrecondition => StatusCode::BAD_REQUEST,
        Code::Unauthenticated => StatusCode::UNAUTHORIZED,
        Code::PermissionDenied => StatusCode::FORBIDDEN,
        Code::NotFound => StatusCode::NOT_FOUND,
        Code::DeadlineExceeded => StatusCode::REQUEST_TIMEOUT,
        Code::ResourceExhausted => StatusCode::TOO_MANY_REQUESTS,
        Code::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        _ => StatusCode::INTERNAL_SERVER_ERROR,
    }
}
