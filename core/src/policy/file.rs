//! A policy file: what `apply` reads and `get` prints.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::error::Checked;
use super::section::{Section, check_count, section};
use super::value::Value;
use super::{AlertRule, Policy, PolicyError, PolicySet, yaml};

section! {
    /// Policies and alert rules by name. Serializing one gives a text that [`Self::parse`] takes.
    PolicyFile {
        /// The policies, unmerged.
        policies: BTreeMap<String, Policy> = (),
        /// The alert rules.
        alerts: BTreeMap<String, AlertRule> = (),
    }
}

impl Section for PolicyFile {
    const ALWAYS: &str = "policies";
}

impl PolicyFile {
    /// Reads YAML or JSON, and checks each value. Errors name the file as `origin`.
    ///
    /// A file may be only a part of a namespace, so merged results are left to [`PolicySet`].
    pub fn parse(text: &str, origin: &str) -> Result<Self, PolicyError> {
        Self::read_documents(text).map_err(|error| error.in_file(origin))
    }

    fn read_documents(text: &str) -> Checked<Self> {
        let mut whole = Self::default();
        for root in yaml::parse(text)?.iter().filter(|root| !root.is_null()) {
            let place = |error: PolicyError| {
                let line = root.follow(error.path()).map_or(root.line, |(_, line)| line);
                error.on_line(line)
            };
            let part = Self::read(root, &()).map_err(place)?;
            part.check(&()).map_err(place)?;
            whole.absorb(part, |_, _| "an earlier document".to_owned()).map_err(place)?;
        }
        Ok(whole)
    }

    /// Adds the policies and alert rules of `part`. If a name is here already, the error says so
    /// with what `first` answers for the section and the name: where it was first defined.
    pub fn absorb(
        &mut self,
        part: Self,
        first: impl Fn(&str, &str) -> String,
    ) -> Result<(), PolicyError> {
        let policy = part.policies.keys().find(|name| self.policies.contains_key(*name));
        let alert = part.alerts.keys().find(|name| self.alerts.contains_key(*name));
        if let Some((section, name)) = Some("policies").zip(policy).or(Some("alerts").zip(alert)) {
            let message = format!("already defined in {}", first(section, name));
            return Err(PolicyError::new(message).within(name).within(section));
        }
        self.policies.extend(part.policies);
        self.alerts.extend(part.alerts);
        check_count(self.policies.len()).map_err(|e| e.within("policies"))?;
        check_count(self.alerts.len()).map_err(|e| e.within("alerts"))
    }

    /// The policies as a whole namespace. [`PolicyError::locate`] adds a line to an error.
    pub fn to_set(&self) -> Result<PolicySet, PolicyError> {
        let shared = |(name, policy): (&String, &Policy)| (name.clone(), Arc::new(policy.clone()));
        PolicySet::new(self.policies.iter().map(shared).collect())
    }
}

impl PolicySet {
    /// The policies of a file that must be complete by itself. Every error has its file and line.
    pub fn parse(text: &str, origin: &str) -> Result<Self, PolicyError> {
        PolicyFile::parse(text, origin)?.to_set().map_err(|error| error.locate(text, origin))
    }
}

impl PolicyError {
    /// Adds the file and line of the key at fault, if `text` is the file that defines its policy.
    #[must_use]
    pub fn locate(self, text: &str, origin: &str) -> Self {
        let documents = yaml::parse(text).unwrap_or_default();
        match documents.iter().filter_map(|root| root.follow(self.path())).max() {
            // Two keys deep is the policy itself: `policies.NAME`.
            Some((depth, line)) if depth >= 2 => self.on_line(line).in_file(origin),
            _ => self,
        }
    }
}
