//! The key `receivers`.

use anyhow::{Context, bail, ensure};
use fuseboard::Receiver;
use fuseboard_core::name;
use serde_json::Value;

use super::fields::{Fields, Files, mapping, redacted, variable};

const FORMS: &str = "a receiver is either `{ slack: URL }`, `{ webhook: URL }` or `{ alertmanager: URL }`, \
     and may have `headers`";

/// A receiver that fails keeps the settings that it has in `last`.
pub(super) fn read(
    value: Value,
    last: &[(String, Receiver)],
    files: &mut Files,
    errors: &mut Vec<anyhow::Error>,
) -> Vec<(String, Receiver)> {
    let Ok(written) = mapping(value).map_err(|why| errors.push(why.context("receivers"))) else {
        return last.to_vec();
    };
    let mut all = Vec::new();
    for (name, value) in written {
        match name::check(&name).map_err(Into::into).and_then(|_| receiver(value, files)) {
            Ok(receiver) => all.push((name, receiver)),
            Err(why) => {
                errors.push(why.context(format!("receivers.{}", redacted(&name))));
                all.extend(last.iter().find(|(known, _)| *known == name).cloned());
            }
        }
    }
    all
}

fn receiver(value: Value, files: &mut Files) -> anyhow::Result<Receiver> {
    let mut keys = mapping(value).ok().context(FORMS)?;
    let headers = keys.remove("headers");
    let mut keys = keys.into_iter();
    let (Some((kind, url)), None) = (keys.next(), keys.next()) else { bail!(FORMS) };
    let new = match &*kind {
        "slack" => Receiver::slack,
        "webhook" => Receiver::webhook,
        "alertmanager" => Receiver::alertmanager,
        _ => bail!(FORMS),
    };
    let mut receiver = new(&secret(url, files).context(kind)?)?;
    let headers = mapping(headers.unwrap_or_default()).context("headers")?;
    // A header is not named: a missing colon makes its secret a part of the name.
    for (number, (name, value)) in (1..).zip(headers) {
        let place = || format!("headers[{number}]");
        let value = secret(value, files).with_context(place)?;
        receiver = receiver.header(&name, &value).with_context(place)?;
    }
    Ok(receiver)
}

/// Text as it stands, or from `{ file: PATH }` or `{ env: NAME }`, behind an optional `prefix`.
fn secret(value: Value, files: &mut Files) -> anyhow::Result<String> {
    let (prefix, text) = match value {
        Value::String(text) => (None, text),
        Value::Object(_) => {
            let source = Fields::new(value, &["file", "env", "prefix"])?;
            let text = match (source.text("file")?, source.text("env")?) {
                (Some(path), None) => files.read(path)?,
                (None, Some(name)) => variable("env", name)?,
                _ => bail!("give exactly one of `file` and `env`"),
            };
            (source.text("prefix")?.map(str::to_owned), text)
        }
        _ => bail!("expected text in quotes, `{{ file: PATH }}` or `{{ env: NAME }}`"),
    };
    let text = text.trim();
    ensure!(!text.is_empty(), "it is empty");
    ensure!(!text.contains('\n'), "it must be one line");
    Ok(prefix.unwrap_or_default() + text)
}
