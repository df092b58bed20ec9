//! Partial aggregation: rows are *folded* into states, which DataFusion's final aggregate merges.
//!
//! ```text
//! batch ─ formulas ─▶ keys ── groups ─▶ slots ─┐
//!                  └▶ words ───────────────────┴─ states ─▶ flush ─▶ batch of keys and states
//! ```
//!
//! A final aggregate takes any number of states for one group. So the table is simply *flushed*
//! whenever it stops suiting the rows or memory is short, and nothing is ever moved within it.

mod combinations;
mod device;
mod distinct;
mod folder;
mod groups;
mod hashed;
mod keys;
mod pieces;
mod plan;
mod runs;
mod spec;
mod states;
mod stock;

pub(crate) use device::{DeviceFold, SliceFold};
pub(crate) use folder::{FoldMetrics, Folder};
pub(crate) use pieces::Pieces;
pub(crate) use plan::FoldPlan;
pub(crate) use spec::Folding;
