//! The `fuseboard` command: the server, and everything that operates it.

mod cli;
mod import;
mod proxy;
mod transport;
mod trust;

use std::process::ExitCode;

/// The system's allocator costs the proxy a tenth of its throughput.
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    cli::main()
}
