//! What went wrong between a command and its server, in words that say what to try.

use std::error::Error;

use fuseboard_core::cause::root_cause;
use tonic::{Code, Status};

/// Why a request has no result.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Failure {
    /// The request may have been carried out even so, and may succeed later.
    #[error("{0}")]
    Unsettled(String),
    #[error("{why}")]
    Refused { code: Code, why: String },
}

impl Failure {
    /// Tells the server's own answers from those that the transport made up.
    pub(super) fn new(address: &str, status: &Status) -> Self {
        let (code, why) = (status.code(), reason(status));
        let advice = match code {
            _ if status.source().is_some() => return Self::lost(address, &why),
            Code::Unavailable => {
                return Self::Unsettled(format!("the server at {address} is unavailable: {why}"));
            }
            Code::Unauthenticated => {
                "\nGive a token that it knows in FUSEBOARD_TOKEN, or with --token-file."
            }
            Code::PermissionDenied => {
                "\nUse a token that may, or name another namespace with --namespace."
            }
            _ => "",
        };
        Self::Refused { code, why: why + advice }
    }

    pub(super) fn lost(address: &str, why: &str) -> Self {
        Self::Unsettled(format!("lost the server at {address}: {why}"))
    }
}

pub(super) fn reason(status: &Status) -> String {
    match status.source() {
        Some(source) => root_cause(source),
        None if status.message().is_empty() => status.code().description().to_owned(),
        None => status.message().to_owned(),
    }
}

/// What to try when no server was reached. The transport tells its causes apart only in words.
pub(super) fn advice(failures: &str) -> &'static str {
    let said = |words| failures.contains(words);
    if said("UnknownIssuer") || said("BadSignature") {
        "Name the authority that signed its certificate with --ca-file or FUSEBOARD_CA_FILE."
    } else if said("CaUsedAsEndEntity") {
        "Its certificate is an authority's. Give it one with basicConstraints CA:FALSE."
    } else if said("invalid peer certificate") {
        "Its certificate must be current, and name the host in --server."
    } else if said("corrupt message") {
        "If it has no TLS, write its address with http://."
    } else if !said("no gRPC health check") && !said("fatal alert") {
        "Start one with `fuseboard serve`, or name yours with --server or FUSEBOARD_SERVER."
    } else if said("https://") {
        "If it has mutual TLS, give a certificate that it trusts with --cert-file and --key-file."
    } else {
        "If it has TLS, write its address with https://."
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_server_that_answers_is_not_called_lost() {
        let said = |status| Failure::new("there", &status).to_string();
        let own = Status::unavailable("the disk is full");
        assert_eq!(said(own), "the server at there is unavailable: the disk is full");
        let broken = Status::from_error(std::io::Error::other("reset").into());
        assert_eq!(said(broken), "lost the server at there: reset");
    }
}
