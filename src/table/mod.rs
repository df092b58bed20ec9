//! The glue to DataFusion: the table, its plan node, and the session's hooks.

mod exec;
mod format;
mod functions;
mod location;
#[cfg(feature = "proto")]
mod proto;
mod provider;
mod run;
mod session;
mod source;
mod split;
mod statistics;
mod stock;

pub use exec::HybridScanExec;
pub use functions::register_metadata_functions;
pub use location::parse_location;
#[cfg(feature = "proto")]
pub use proto::HybridScanCodec;
pub use provider::HybridTable;
pub use session::HybridScanExt;
pub use split::{PrunedScan, RowGroupPart};
