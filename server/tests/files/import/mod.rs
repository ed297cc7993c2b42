//! `fuseboard import`: the examples, the rules that they leave out, and bad input.

mod conformance;
mod rules;
mod spring;

use std::fs;
use std::process::Command;

use fuseboard_core::policy::PolicySet;

/// The policies and the warnings, or else the error. Whatever is printed must pass `check`.
fn import(name: &str, bytes: &[u8], options: &[&str]) -> Result<(PolicySet, String), String> {
    let folder = tempfile::tempdir().expect("a folder");
    fs::write(folder.path().join(name), bytes).expect("a file");
    let output = Command::new(env!("CARGO_BIN_EXE_fuseboard"))
        .args(["import", name])
        .args(options)
        .current_dir(&folder)
        .output()
        .expect("the binary");
    let [result, notes] =
        [output.stdout, output.stderr].map(|it| String::from_utf8(it).expect("text"));
    if !output.status.success() {
        assert_eq!((output.status.code(), result.as_str()), (Some(1), ""), "{notes}");
        return Err(notes);
    }
    if !options.contains(&"json") {
        let comments = Vec::from_iter(result.lines().filter_map(|line| line.strip_prefix("# ")));
        assert_eq!(comments, Vec::from_iter(notes.lines()), "the file repeats each warning");
    }
    crate::run("check -", &[("stdin", result.as_bytes())]).expect("a result that passes");
    Ok((PolicySet::parse(&result, name).expect("policies"), notes))
}
