//! `fuseboard backup` and `restore`: all that a running server or cluster stores, in one file.

use std::path::PathBuf;

use anyhow::{Context, anyhow, ensure};
use fuseboard_proto::v1::{ExportRequest, ListNamespacesRequest, RestoreRequest};
use serde::Serialize;
use serde_json::json;
use tonic::Response;

use crate::cli::backup_file::{BackupReader, BackupWriter};
use crate::cli::connection::{CommonOptions, Connection, RequestError, who};
use crate::cli::output;
use crate::words::count;

#[derive(clap::Args)]
#[command(mut_arg("namespace", all_by_default))]
#[command(after_help = "Examples:
  fuseboard backup nightly.backup
  fuseboard backup billing.backup --namespace billing")]
pub(crate) struct BackupArgs {
    /// The file to write; an earlier backup there is replaced once the new one is whole
    file: PathBuf,
    #[command(flatten)]
    common: CommonOptions,
}

#[derive(clap::Args)]
#[command(mut_arg("namespace", all_by_default))]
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
    common: CommonOptions,
}

/// Makes a missing `--namespace` mean every namespace.
fn all_by_default(namespace: clap::Arg) -> clap::Arg {
    namespace.help("Only this namespace, instead of all").default_value(None)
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
    let server = args.common.connect().await?;
    let mut names = stored_namespaces(&server).await?;
    if let Some(only) = &args.common.client.namespace {
        names.retain(|name| name == only);
        ensure!(!names.is_empty(), "the server has nothing in the namespace `{only}`");
    }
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
    args.common.output.print(&json!({"namespaces": entries, "bytes": bytes}), || {
        describe(&entries, "Saved", &format!("to {}", args.file.display()))
    })
}

pub(crate) async fn restore(args: RestoreArgs) -> anyhow::Result<()> {
    let file = args.file.display().to_string();
    let unreadable = || format!("cannot restore from {file}");
    let mut backup = BackupReader::open(&args.file).with_context(unreadable)?;
    let mut sections = backup.sections.clone();
    if let Some(only) = &args.common.client.namespace {
        sections.retain(|section| section.namespace == *only);
        ensure!(!sections.is_empty(), "{file} has nothing in the namespace `{only}`");
    }
    let mut entries: Vec<_> = (sections.iter())
        .map(|it| Entry { name: it.namespace.clone(), records: it.records, revision: None })
        .collect();

    if !args.dry_run {
        let server = args.common.connect().await?;
        let mut others = stored_namespaces(&server).await?;
        for (done, section) in sections.iter().enumerate() {
            let failed = || stopped_at(&section.namespace, &entries[..done]);
            let parts = backup.read(section).with_context(unreadable).with_context(failed)?;
            let revision = send(&server, parts, &args).await.with_context(failed)?;
            entries[done].revision = Some(revision);
            others.retain(|name| *name != section.namespace);
        }
        if args.common.client.namespace.is_none() && !others.is_empty() {
            output::warnf!("not in the backup, and unchanged: `{}`", others.join("`, `"));
        }
    }
    args.common.output.print(&json!({"namespaces": entries, "dry_run": args.dry_run}), || {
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
    let response = server.backups().restore(tokio_stream::iter(parts)).await;
    match response.map_err(|status| server.failure(&status)) {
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
