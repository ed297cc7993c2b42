//! `fuseboard import`: prints the policies that behave as a Resilience4j or Hystrix file does.

use std::path::PathBuf;

use anyhow::Context;
use fuseboard_core::policy::MAX_BYTES;

use super::output::{self, Format, Output, Safe};
use super::{input, policy_files};
use fuseboard::import::{self, Environment, Syntax};

const EXAMPLES: &str = "\
Examples:
  fuseboard import application.yml > policies.yaml
  fuseboard import application.yml --profile prod -o json
  cat application.properties application-prod.properties | fuseboard import - --syntax properties";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Args {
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

pub(crate) fn run(args: Args) -> anyhow::Result<()> {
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
        output::warn(Safe(&warning));
        comments += &format!("# warning: {}\n", Safe(&warning));
    }
    match args.output.format {
        Format::Json => args.output.print(&file, String::new),
        Format::Table | Format::Yaml => output::print(comments + &output::yaml(&file)?),
    }
}
