//! A policy file: what `apply` reads and `get` prints.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::rc::Rc;
use std::sync::Arc;

use super::section::{Section, check_count, section};
use super::value::Value;
use super::yaml::Node;
use super::{AlertRule, MAX_ERRORS, Policy, PolicyError, PolicySet, yaml};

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
        let (file, errors) = Self::read_documents(text, origin, 1);
        errors.into_iter().next().map_or(Ok(file), Err)
    }

    /// As [`Self::parse`], but goes on after an error. Gives the file without its faulty keys, and
    /// up to [`MAX_ERRORS`] errors. Only text that is not YAML or JSON ends the reading.
    pub fn parse_all(text: &str, origin: &str) -> (Self, Vec<PolicyError>) {
        Self::read_documents(text, origin, MAX_ERRORS)
    }

    fn read_documents(text: &str, origin: &str, most: usize) -> (Self, Vec<PolicyError>) {
        let (mut whole, mut errors) = (Self::default(), Vec::new());
        let roots = yaml::parse(text, &mut errors).unwrap_or_else(|error| {
            errors.push(error);
            Vec::new()
        });
        for root in roots.iter().filter(|root| !root.is_null()) {
            let (part, mut found) = Self::read_document(root, most.saturating_sub(errors.len()));
            found.extend(whole.absorb(part, |_, _| "an earlier document".to_owned()));
            errors.extend(found.into_iter().take(most).map(|error| {
                let line = root.follow(error.path()).map_or(root.line, |(_, line)| line);
                error.on_line(line)
            }));
        }
        (whole, errors.into_iter().take(most).map(|error| error.in_file(origin)).collect())
    }

    /// Takes out each faulty key and reads again, until the rest is valid or `most` are found.
    fn read_document(root: &Rc<Node>, most: usize) -> (Self, Vec<PolicyError>) {
        let (mut rest, mut errors) = (Some(Rc::clone(root)), Vec::<PolicyError>::new());
        while let Some(node) = rest.filter(|_| errors.len() < most) {
            let error = match Self::read(&node, &()).and_then(|it| it.check(&()).map(|()| it)) {
                Ok(part) => return (part, errors),
                Err(error) => error,
            };
            let path = error.path();
            rest = node.without(path);
            // An alert's keys are required, so it lacks whichever was taken out.
            let follows = path.first().is_some_and(|section| section == "alerts")
                && errors.iter().any(|earlier| earlier.path().starts_with(path));
            if !follows {
                errors.push(error);
            }
        }
        (Self::default(), errors)
    }

    /// Adds the policies and alert rules of `part`. Each name that is here already is an error,
    /// which has what `first` answers for the section and the name: where it was first defined.
    #[must_use]
    pub fn absorb(&mut self, part: Self, first: impl Fn(&str, &str) -> String) -> Vec<PolicyError> {
        let mut errors = absorb_named(&mut self.policies, part.policies, "policies", &first);
        errors.extend(absorb_named(&mut self.alerts, part.alerts, "alerts", &first));
        errors
    }

    /// The policies as a whole namespace. [`PolicyError::locator`] adds a line to an error.
    pub fn to_set(&self) -> Result<PolicySet, PolicyError> {
        let shared = |(name, policy): (&String, &Policy)| (name.clone(), Arc::new(policy.clone()));
        PolicySet::new(self.policies.iter().map(shared).collect())
    }
}

fn absorb_named<T>(
    whole: &mut BTreeMap<String, T>,
    part: BTreeMap<String, T>,
    section: &str,
    first: impl Fn(&str, &str) -> String,
) -> Vec<PolicyError> {
    let (mut errors, had_room) = (Vec::new(), check_count(whole.len()).is_ok());
    for (name, value) in part {
        match whole.entry(name) {
            Entry::Vacant(place) => {
                place.insert(value);
            }
            Entry::Occupied(taken) => {
                let message = format!("already defined in {}", first(section, taken.key()));
                errors.push(PolicyError::new(message).within(taken.key()));
            }
        }
    }
    errors.extend(check_count(whole.len()).err().filter(|_| had_room));
    errors.into_iter().map(|error| error.within(section)).collect()
}

impl PolicySet {
    /// The policies of a file that must be complete by itself. Every error has its file and line.
    pub fn parse(text: &str, origin: &str) -> Result<Self, PolicyError> {
        PolicyFile::parse(text, origin)?
            .to_set()
            .map_err(|error| PolicyError::locator(text, origin)(error))
    }
}

impl PolicyError {
    /// A function that adds the file and line of the key at fault, to each error whose policy
    /// `text` defines.
    pub fn locator(text: &str, origin: &str) -> impl Fn(Self) -> Self {
        let documents = yaml::parse(text, &mut Vec::new()).unwrap_or_default();
        move |error: Self| match documents.iter().filter_map(|it| it.follow(error.path())).max() {
            // Two keys deep is the policy itself: `policies.NAME`.
            Some((depth, line)) if depth >= 2 => error.on_line(line).in_file(origin),
            _ => error,
        }
    }
}
