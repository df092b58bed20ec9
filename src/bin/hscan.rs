//! `hscan`: SQL on Parquet files, through the hybrid scan.

use std::process::ExitCode;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() -> ExitCode {
    datafusion_hybrid_scan::cli::main(std::env::args_os()).into()
}
