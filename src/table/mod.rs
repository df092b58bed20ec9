//! The glue to DataFusion: the table, its plan node, and the session's hooks.

pub(crate) mod by_location;
#[cfg(feature = "proto")]
mod carrier;
mod columns;
mod create;
#[cfg(feature = "delta")]
mod delta;
mod exec;
mod functions;
mod given;
mod groups;
mod listed;
mod narrow;
#[cfg(feature = "proto")]
mod proto;
#[cfg(feature = "proto")]
mod proto_table;
mod provider;
mod run;
mod session;
mod source;
mod split;
mod statistics;
mod stock;
mod take;

pub use by_location::enable_file_tables;
#[cfg(feature = "proto")]
pub(crate) use carrier::Carrier;
pub use exec::HybridScanExec;
pub use functions::register_metadata_functions;
pub use narrow::NarrowWideTables;
#[cfg(feature = "proto")]
pub use proto::HybridScanCodec;
pub use provider::HybridTable;
pub use session::HybridScanExt;
pub use split::{PrunedScan, RowGroupPart};
pub use take::Shuffle;
