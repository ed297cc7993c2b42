//! `fuseboard check` and `import`: validate and convert policy files, without a server.

use std::path::PathBuf;

use anyhow::Context;
use fuseboard::import::{self, Environment, Syntax};
use fuseboard_core::policy::{Extent, MAX_BYTES};

use crate::cli::output::{self, Escaped, Format, Output};
use crate::cli::policy_files::{Sources, Strictness};
use crate::cli::{input, policy_files};
use crate::words::count;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  fuseboard check policies/
  fuseboard check billing.yaml --partial")]
pub(crate) struct CheckArgs {
    /// Policy files, folders of them, or - for standard input
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// The files are only a part of a namespace, and may inherit required keys from the rest
    #[arg(long)]
    partial: bool,
    #[command(flatten)]
    strictness: Strictness,
    #[command(flatten)]
    output: Output,
}

pub(crate) fn check(args: CheckArgs) -> anyhow::Result<()> {
    let sources = Sources::read(&args.paths)?;
    let extent = if args.partial { Extent::Part } else { Extent::Whole };
    sources.check(extent, args.strictness.strict)?;
    let file = sources.merged;
    args.output.print(&file, || {
        let policies = count(file.policies.len(), "policy", "policies");
        format!("ok: {policies}, {}", count(file.alerts.len(), "alert", "alerts"))
    })
}

#[derive(clap::Args)]
#[command(after_help = "Examples:
  fuseboard import application.yml > policies.yaml
  fuseboard import application.yml --profile prod -o json
  cat application.properties application-prod.properties | fuseboard import - --syntax properties")]
pub(crate) struct ImportArgs {
    /// A Spring YAML or .properties file of up to 2 MiB, or - for standard input
    file: PathBuf,
    /// How the file is written [default: properties if its name ends so, else yaml]
    #[arg(long, value_enum, ignore_case = true)]
    syntax: Option<Syntax>,
    #[command(flatten)]
    environment: Environment,
    #[command(flatten)]
    output: Output,
}

pub(crate) fn import(args: ImportArgs) -> anyhow::Result<()> {
    let input = input::read(&args.file, "a file to import", MAX_BYTES)?;
    let syntax = args.syntax.unwrap_or(match args.file.extension() {
        Some(ending) if ending.eq_ignore_ascii_case("properties") => Syntax::Properties,
        _ => Syntax::Yaml,
    });
    let (file, warnings) = import::convert(&input.text, &input.origin, syntax, &args.environment)?;
    policy_files::check_size(&file)
        .and_then(|()| Ok(file.to_set()?))
        .with_context(|| format!("{} does not fit in one namespace", input.origin))?;
    // The file outlives the terminal, so it repeats what was left out.
    let mut comments = String::new();
    for warning in warnings {
        output::warn(Escaped(&warning));
        comments += &format!("# warning: {}\n", Escaped(&warning));
    }
    match args.output.format {
        Format::Json => args.output.print(&file, String::new),
        Format::Table | Format::Yaml => output::print(comments + &output::yaml(&file)?),
    }
}
