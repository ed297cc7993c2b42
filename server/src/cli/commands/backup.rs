//! `fuseboard backup` and `restore`: all that a running server or cluster stores, in one file.

use std::path::PathBuf;

use anyhow::{Context, anyhow, ensure};
use clap::parser::ValueSource;
use clap::{ArgMatches, Command};
use fuseboard_proto::v1::{ExportRequest, ListNamespacesRequest, RestoreRequest};
use serde::Serialize;
use serde_json::json;
use tonic::Response;

use crate::cli::backup_file::{BackupReader, BackupWriter};
use crate::cli::connection::{ConnectOptions, Connection, RequestError, who};
use crate::cli::output::{self, Output, count};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  fuseboard backup nightly.backup
  fuseboard backup billing.backup --namespace billing")]
pub(crate) struct BackupArgs {
    /// The file to write; an earlier backup there is replaced once the new one is whole
    file: PathBuf,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    filter: NamespaceFilter,
}

#[derive(clap::Args)]
#[command(after_help = "Examples:
  fuseboard restore nightly.backup --dry-run
  fuseboard restore nightly.backup --namespace billing --message 'Undo the migration'")]
pub(crate) struct RestoreArgs {
    /// A file from `fuseboard backup`
    file: PathBuf,
    /// Check the file and list its namespaces, without a server
    #[arg(long)]
    dry_run: bool,
    /// Why, stored with each namespace's new revision
    #[arg(long, short, value_name = "TEXT")]
    message: Option<String>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    filter: NamespaceFilter,
}

/// The usual options of a server, where no `--namespace` means every namespace.
struct NamespaceFilter {
    target: ConnectOptions,
    only: Option<String>,
}

impl NamespaceFilter {
    /// Keeps what was asked for, of the namespaces that `source` has.
    fn retain<T>(
        &self,
        all: &mut Vec<T>,
        name: fn(&T) -> &str,
        source: &str,
    ) -> anyhow::Result<()> {
        if let Some(only) = &self.only {
            all.retain(|it| name(it) == only);
            ensure!(!all.is_empty(), "{source} has nothing in the namespace `{only}`");
        }
        Ok(())
    }
}

impl clap::Args for NamespaceFilter {
    fn augment_args(command: Command) -> Command {
        ConnectOptions::augment_args(command).mut_arg("namespace", |namespace| {
            namespace.help("Only this namespace, instead of all").hide_default_value(true)
        })
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl clap::FromArgMatches for NamespaceFilter {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let named = matches.value_source("namespace") != Some(ValueSource::DefaultValue);
        let only = matches.get_one::<String>("namespace").filter(|_| named).cloned();
        Ok(Self { target: ConnectOptions::from_arg_matches(matches)?, only })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|filter| *self = filter)
    }
}

/// One namespace in a result.
#[derive(Serialize)]
struct Entry {
    name: String,
    records: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    revision: Option<u64>,
}

fn describe(entries: &[Entry], verb: &str, place: &str) -> String {
    let lines = entries.iter().map(|Entry { name, records, revision }| {
        let revision = revision.map(|it| format!(", now revision {it}")).unwrap_or_default();
        format!("{}: {}{revision}\n", output::Escaped(name), count(*records, "record", "records"))
    });
    let total = count(entries.len(), "namespace", "namespaces");
    format!("{}{verb} {total} {place}.", lines.collect::<String>())
}

async fn stored_namespaces(server: &Connection) -> Result<Vec<String>, RequestError> {
    Ok(server.read(server.backups().list(ListNamespacesRequest {})).await?.namespaces)
}

pub(crate) async fn backup(args: BackupArgs) -> anyhow::Result<()> {
    let unwritable = || format!("cannot write {}", args.file.display());
    let mut writer = BackupWriter::create(&args.file).with_context(unwritable)?;
    let server = args.filter.target.connect().await?;
    let mut names = stored_namespaces(&server).await?;
    args.filter.retain(&mut names, |name| name, "the server")?;
    // A wrong address or token must not replace a good backup with an empty one.
    ensure!(!names.is_empty(), "{} has nothing stored, so no backup was written", server.address);

    let mut entries = Vec::new();
    for name in names {
        let failed = || format!("cannot export `{name}`, so no backup was written");
        let request = ExportRequest { namespace: name.clone() };
        let mut parts = server.read(server.backups().export(request)).await.with_context(failed)?;
        let (mut records, mut last) = (0, false);
        while !last {
            let part = server.read(async { parts.message().await.map(Response::new) }).await;
            let part = part.with_context(failed)?.context("it ended early").with_context(failed)?;
            (records, last) = (records + part.records.len(), part.last);
            writer.push(&name, part).with_context(unwritable)?;
        }
        entries.push(Entry { name, records, revision: None });
    }
    let bytes = writer.finish().with_context(unwritable)?;
    args.output.print(&json!({"namespaces": entries, "bytes": bytes}), || {
        describe(&entries, "Saved", &format!("to {}", args.file.display()))
    })
}

pub(crate) async fn restore(args: RestoreArgs) -> anyhow::Result<()> {
    let file = args.file.display().to_string();
    let unreadable = || format!("cannot restore from {file}");
    let mut backup = BackupReader::open(&args.file).with_context(unreadable)?;
    let mut sections = backup.sections.clone();
    args.filter.retain(&mut sections, |section| &section.namespace, &file)?;
    let mut entries: Vec<_> = (sections.iter())
        .map(|it| Entry { name: it.namespace.clone(), records: it.records, revision: None })
        .collect();

    if !args.dry_run {
        let server = args.filter.target.connect().await?;
        let mut others = stored_namespaces(&server).await?;
        for (done, section) in sections.iter().enumerate() {
            let failed = || stopped_at(&section.namespace, &entries[..done]);
            let parts = backup.read(section).with_context(unreadable).with_context(failed)?;
            let revision = send(&server, parts, &args).await.with_context(failed)?;
            entries[done].revision = Some(revision);
            others.retain(|name| *name != section.namespace);
        }
        if args.filter.only.is_none() && !others.is_empty() {
            output::warn(format_args!(
                "not in the backup, and unchanged: `{}`",
                others.join("`, `")
            ));
        }
    }
    args.output.print(&json!({"namespaces": entries, "dry_run": args.dry_run}), || {
        let verb = if args.dry_run { "Would restore" } else { "Restored" };
        describe(&entries, verb, &format!("from {file}"))
    })
}

/// It has no time limit, since a namespace can be large. The connection's pings notice a lost server.
async fn send(
    server: &Connection,
    mut parts: Vec<RestoreRequest>,
    args: &RestoreArgs,
) -> anyhow::Result<u64> {
    if let Some(first) = parts.first_mut() {
        (first.who, first.message) = (who(), args.message.clone().unwrap_or_default());
    }
    match server
        .backups()
        .restore(tokio_stream::iter(parts))
        .await
        .map_err(|it| server.failure(&it))
    {
        Ok(response) => Ok(response.into_inner().revision),
        Err(lost @ RequestError::Indeterminate(_)) => {
            Err(anyhow!("{lost}\nIt may have been restored even so. Restoring again is safe."))
        }
        Err(refused) => Err(refused.into()),
    }
}

fn stopped_at(namespace: &str, done: &[Entry]) -> String {
    let done: Vec<_> = done.iter().map(|entry| &*entry.name).collect();
    match done.is_empty() {
        true => format!("cannot restore `{namespace}`"),
        false => format!("restored `{}`, but cannot restore `{namespace}`", done.join("`, `")),
    }
}
