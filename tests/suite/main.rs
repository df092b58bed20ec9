//! The integration tests, in one binary because each takes long to link.

mod aggregates;
mod answers;
mod cli;
mod common;
mod corpus;
mod corruption;
mod costs;
mod differential;
mod emulator;
mod faults;
mod final_aggregates;
mod folders;
mod footers;
mod format;
mod fuzz;
mod gpu_codecs;
mod gpu_decoder;
mod gpu_start;
mod gpu_traffic;
mod joins;
mod load;
mod logged;
mod mapping;
mod memory;
mod nested;
mod pipeline;
mod planner;
mod proto;
mod reader;
mod settings;
mod sql;
mod stores;
mod tables;
#[cfg(feature = "cli")]
mod tpch;
mod variants;
