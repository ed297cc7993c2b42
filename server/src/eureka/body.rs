//! Bodies as bytes: JSON or XML, plain or gzipped.

use std::io::{self, BufWriter, Read, Write};

use axum::body::{Body, HttpBody, to_bytes};
use axum::response::{AppendHeaders, IntoResponse, Response};
use bytes::Bytes;
use flate2::Compression;
use flate2::read::GzDecoder;
use flate2::write::GzEncoder;
use http::{HeaderMap, HeaderName, header};
use serde_json::Value;
use tonic::Status;

use super::outgoing::Document;
use super::{Refusal, xml};

/// The largest request body, before and after it is unzipped.
pub(super) const MAX_BYTES: usize = 64 << 10;

/// A request's body, in the shape of Eureka's JSON whichever form it came in.
pub(super) async fn read(headers: &HeaderMap, body: Body) -> Result<Value, Refusal> {
    if body.size_hint().lower() > MAX_BYTES as u64 {
        return Err(Refusal::TooLarge);
    }
    // The only other cause is a client that has hung up, and reads no answer.
    let mut bytes = to_bytes(body, MAX_BYTES).await.map_err(|_| Refusal::TooLarge)?;
    if header_has(headers, header::CONTENT_ENCODING, "gzip") {
        let mut plain = Vec::new();
        (GzDecoder::new(&*bytes).take(MAX_BYTES as u64 + 1).read_to_end(&mut plain))
            .map_err(|why| Refusal::Invalid(format!("the body is not gzip: {why}")))?;
        if plain.len() > MAX_BYTES {
            return Err(Refusal::TooLarge);
        }
        bytes = plain.into();
    }
    let (text, encoding, malformed) = encoding_rs::UTF_8.decode(&bytes);
    let read = if malformed {
        Err(format!("the body is not valid {}", encoding.name()))
    } else if header_has(headers, header::CONTENT_TYPE, "json") {
        serde_json::from_str(&text).map_err(|why| format!("the body is not JSON: {why}"))
    } else {
        xml::read(&text).map_err(|why| format!("the body is not XML: {why}"))
    };
    read.map_err(Refusal::Invalid)
}

/// Whether a header holds a word, in an item that `q=0` does not rule out.
fn header_has(headers: &HeaderMap, name: HeaderName, word: &str) -> bool {
    let values = headers.get_all(name).into_iter().filter_map(|value| value.to_str().ok());
    values.flat_map(|value| value.split(',')).map(str::to_ascii_lowercase).any(|item| {
        let weight = item.split_once("q=").and_then(|(_, weight)| weight.trim().parse().ok());
        item.contains(word) && weight != Some(0.0)
    })
}

/// The form in which a client wants its answer.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Encoding {
    json: bool,
    gzip: bool,
}

impl Encoding {
    pub(super) fn accepted(headers: &HeaderMap) -> Self {
        Self {
            json: header_has(headers, header::ACCEPT, "json"),
            gzip: header_has(headers, header::ACCEPT_ENCODING, "gzip"),
        }
    }

    pub(super) fn encode(self, document: &Document) -> Result<Bytes, Status> {
        let mut bytes = Vec::new();
        let written = if self.gzip {
            let mut zipper = GzEncoder::new(&mut bytes, Compression::fast());
            self.write(document, &mut zipper).and_then(|()| zipper.try_finish())
        } else {
            self.write(document, &mut bytes)
        };
        written.map_err(|error| Status::internal(error.to_string()))?;
        Ok(bytes.into_boxed_slice().into())
    }

    fn write(self, document: &Document, out: &mut dyn Write) -> io::Result<()> {
        let mut out = BufWriter::new(out);
        if self.json {
            serde_json::to_writer(&mut out, document)?;
        } else {
            xml::write(&mut out, document)?;
        }
        out.flush()
    }

    pub(super) fn response(self, encoded: Body) -> Response {
        let media_type = if self.json { "application/json" } else { "application/xml" };
        let always =
            [(header::CONTENT_TYPE, media_type), (header::VARY, "accept, accept-encoding")];
        let zipped = AppendHeaders(self.gzip.then_some((header::CONTENT_ENCODING, "gzip")));
        (always, zipped, encoded).into_response()
    }
}
