//! The policy model, from text to the rules that a guard obeys.
#![cfg(test)]

mod lint;
mod manual;
mod merging;
mod reading;

use fuseboard_core::policy::{PolicyFile, PolicySet};

/// The set whose `policies` are these YAML flow entries.
fn set(policies: &str) -> PolicySet {
    PolicySet::parse(&format!("policies: {{{policies}}}"), "f").expect("valid policies")
}

fn refusal(text: &str) -> String {
    PolicyFile::parse(text, "f").expect_err(text).to_string()
}
