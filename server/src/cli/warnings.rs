//! What the server says is wrong with itself or its agents.

use fuseboard_proto::v1::WarningsRequest;
use tonic::Code;

use super::connection::Connection;
use super::failure::Failure;
use super::output;

/// Prints the warnings to standard error, and returns them.
pub(super) async fn show(server: &Connection) -> Vec<String> {
    let request = WarningsRequest { namespace: server.namespace.clone() };
    let warnings = match server.read(server.states().warnings(request)).await {
        Ok(answer) => answer.warnings,
        Err(Failure::Refused { code: Code::Unimplemented, .. }) => Vec::new(),
        Err(error) => vec![format!("cannot read the server's warnings: {error}")],
    };
    warnings.iter().for_each(|warning| output::warn(output::Safe(warning)));
    warnings
}
