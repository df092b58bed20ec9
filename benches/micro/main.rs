//! A benchmark for each mechanism of the CPU decoder, for random access, and for footers.
//!
//! `cargo bench --bench micro [-- FILTER]`. `take` reads the file that `HSCAN_LINEITEM` names.

mod codecs;
mod column;
mod filter;
mod footer;
mod select;
mod take;

/// As in `hscan`, and for both sides of every comparison.
#[cfg(feature = "cli")]
#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

fn main() {
    divan::main();
}
