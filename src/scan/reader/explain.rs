//! What a file's indexes hold, and what they would skip.

use std::collections::BTreeSet;
use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch};
use arrow::compute::cast;
use arrow::datatypes::DataType;
use datafusion::common::ScalarValue;

use super::FileReader;
use crate::decode::cpu::CpuDecoder;
use crate::decode::{Column, RowMask};
use crate::filter::{Conjunct, Form, Leaf, keys_of};
use crate::metadata::{Zones, table_of};
use crate::prune::{self, Verdict};
use crate::scan::file::ScanFile;
use crate::scan::pages::Pages;
use crate::scan::slice::{Binding, SliceScan};
use crate::{Error, Result};

#[derive(Clone, Copy)]
enum Stage {
    Statistics,
    PageIndex,
    BloomFilters,
    Dictionaries,
}

/// What one stage does to the whole file.
#[derive(Default)]
pub(crate) struct Outcome {
    name: &'static str,
    groups: u64,
    rows: u64,
    left: u64,
    notes: BTreeSet<String>,
}

pub(crate) fn stage_table(outcomes: &[Outcome]) -> Result<RecordBatch> {
    table_of! { || outcomes.iter(),
        "stage": StringArray = |stage| Some(stage.name),
        "row_groups_skipped": UInt64Array = |stage| Some(stage.groups),
        "rows_skipped": UInt64Array = |stage| Some(stage.rows),
        "rows_left": UInt64Array = |stage| Some(stage.left),
        "obstacles": StringArray = |stage| Some(Vec::from_iter(stage.notes.iter().cloned()).join("; ")),
    }
}

impl FileReader {
    /// Reads the whole page index, so that [`FileMetadata::describe_pages`] can show it.
    ///
    /// [`FileMetadata::describe_pages`]: crate::FileMetadata::describe_pages
    pub async fn load_page_index(&self) -> Result<()> {
        let wanted = self
            .metadata
            .chunks()
            .flat_map(|(group, leaf)| [(group, leaf, false), (group, leaf, true)]);
        self.metadata.load_indexes(&self.source(), wanted.collect()).await
    }

    /// For each row group, whether its bloom filter for the leaf `column`, a dotted path, may hold
    /// `value`: `None` if it has none, or if writers disagree on how such a value is hashed.
    ///
    /// ```
    /// # use datafusion_hybrid_scan::object_store::{ObjectStoreExt, memory::InMemory};
    /// # use datafusion_hybrid_scan::*;
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// # let store = std::sync::Arc::new(InMemory::new());
    /// # store.put(&"a".into(), doc_file().into()).await?;
    /// let reader = FileReader::open(store, &"a".into(), ReadOptions::new()).await?;
    /// assert_eq!(reader.probe_bloom_filters("id", 300.into()).await?[1], Some(true));
    ///
    /// let stages = reader.with_options(|all| all.with_sql_filter("id = 300"))?.explain_pruning().await?;
    /// println!("{}", arrow::util::pretty::pretty_format_batches(&[stages])?);
    /// # Ok(())
    /// # }
    /// ```
    pub async fn probe_bloom_filters(
        &self,
        column: &str,
        value: ScalarValue,
    ) -> Result<Vec<Option<bool>>> {
        let (leaf, data_type) = self.metadata.leaf(column)?;
        // A cast may round a number, and the answer would then be about another.
        let is_exact = |stored: &ScalarValue| {
            let given = value.data_type();
            !given.is_numeric() || stored.cast_to(&given).is_ok_and(|back| back == value)
        };
        let stored = value.cast_to(&data_type).ok();
        let Some(stored) = stored.filter(|stored| !stored.is_null() && is_exact(stored)) else {
            return Err(Error::InvalidArgument(format!(
                "{value} is not a value of {column}, which is {data_type}"
            )));
        };
        let (stored, leaves) =
            (stored.to_array()?, self.metadata.parquet().file_metadata().schema_descr());
        let probes = match keys_of(&stored) {
            Some(keys) => Column::new(&leaves.column(leaf), &data_type)
                .and_then(|column| prune::physical_bytes(&column, keys[0]?)),
            None => cast(&stored, &DataType::Binary)
                .ok()
                .map(|bytes| vec![bytes.as_binary::<i32>().value(0).to_vec()]),
        };
        let (source, mut answers) = (self.source(), Vec::new());
        for group in 0..self.metadata.num_row_groups() {
            let filter = self.metadata.load_bloom(&source, group, leaf).await?;
            answers.push(
                filter
                    .zip(probes.as_ref())
                    .map(|(filter, probes)| prune::might_contain(&filter, probes)),
            );
        }
        Ok(answers)
    }

    /// What each pruning stage skips for the reader's filter, in the order that a scan applies
    /// them, and what stops a stage from skipping more. It decodes no data page.
    pub async fn explain_pruning(&self) -> Result<RecordBatch> {
        self.load_page_index().await?;
        let (query, metadata) = (self.request.query(&[], true, false, 1)?, &self.metadata);
        let file = Arc::new(ScanFile::new(
            self.source(),
            Arc::clone(metadata),
            query.plan(metadata, &[])?,
        ));
        let stages = [
            (Stage::Statistics, "statistics"),
            (Stage::PageIndex, "page index"),
            (Stage::BloomFilters, "bloom filters"),
            (Stage::Dictionaries, "dictionaries"),
        ];
        let mut outcomes = stages.map(|(_, name)| Outcome { name, ..Outcome::default() });
        for group in (0..metadata.num_row_groups()).filter(|&group| metadata.rows(group) > 0) {
            let all = RowMask::filled(metadata.rows(group) as usize, true);
            let mut slice =
                SliceScan::new(Pages::new(Arc::clone(&file), group, 0), all, Vec::new());
            for ((stage, _), Outcome { groups, rows, left, notes, .. }) in
                stages.iter().zip(&mut outcomes)
            {
                let before = slice.mask.count() as u64;
                for step in file.plan.fixed.iter().filter(|_| before > 0) {
                    let conjunct = &*step.conjunct;
                    let is_ruled_out = match stage {
                        Stage::Statistics => {
                            prune::by_statistics(conjunct, metadata, &[group])[0] == Verdict::None
                        }
                        Stage::PageIndex => {
                            slice.prune_pages(std::slice::from_ref(step)) > 0 && !slice.mask.any()
                        }
                        Stage::BloomFilters => slice.fails_bloom_filters(conjunct, true).await?,
                        Stage::Dictionaries => {
                            let mut decoder = CpuDecoder::new(&query.metrics.decode);
                            matches!(
                                slice.bind(conjunct, 0, false, &mut decoder).await?,
                                Binding::Settled(false)
                            )
                        }
                    };
                    if is_ruled_out {
                        slice.settle(&query, false);
                        break;
                    }
                    if conjunct.node.leaves().is_empty() && !conjunct.inputs().is_empty() {
                        notes.insert(format!("cannot judge {}", conjunct.residual.exprs[0]));
                    }
                    notes.extend(
                        conjunct
                            .node
                            .leaves()
                            .into_iter()
                            .filter_map(|leaf| self.obstacle(*stage, conjunct, leaf, group)),
                    );
                }
                let after = slice.mask.count() as u64;
                *groups += u64::from(before > 0 && after == 0);
                *rows += before - after;
                *left += after;
            }
        }
        stage_table(&outcomes)
    }

    /// Why a stage can say nothing of a leaf in a row group.
    fn obstacle(
        &self,
        stage: Stage,
        conjunct: &Conjunct,
        leaf: &Leaf,
        group: usize,
    ) -> Option<String> {
        let (metadata, input) = (&self.metadata, &conjunct.inputs()[leaf.input]);
        let (position, data_type) = (input.leaves[0], input.field.data_type());
        let (chunk, name) = (metadata.chunk(group, position), input.field.name());
        let zones = match stage {
            Stage::Statistics => Zones::of_row_groups(metadata, position, data_type, &[group]),
            Stage::PageIndex => match Zones::of_pages(metadata, position, data_type, group) {
                Some(zones) if zones.rows.len() > 1 => zones,
                Some(_) => return Some(format!("{name} has one page a row group")),
                None => return Some(format!("{name} has no page index")),
            },
            Stage::BloomFilters if prune::bloom_probes(conjunct, leaf).is_none() => {
                return Some(format!("{name} is not tested by = or a short IN"));
            }
            Stage::BloomFilters => {
                return chunk
                    .bloom_filter_offset()
                    .is_none()
                    .then(|| format!("{name} has no bloom filter"));
            }
            Stage::Dictionaries => {
                let has_codes =
                    chunk.encodings().any(|encoding| encoding.to_string().ends_with("DICTIONARY"));
                return match metadata.is_all_codes(group, position) {
                    _ if !has_codes => Some(format!("{name} has no dictionary")),
                    Some(false) => Some(format!("{name} outgrew its dictionary")),
                    _ => None,
                };
            }
        };
        let reason = match &leaf.form {
            Form::Expr(expr) if expr.pruning.is_none() => {
                "is inside an expression that bounds say nothing of"
            }
            _ if zones.min.null_count() == zones.rows.len() => "has no usable bounds",
            _ if zones.nan.contains(&true) => "has no NaN count, so only a closed range is pruned",
            _ if prune::is_unanchored(leaf) => "is matched by a pattern with no prefix",
            _ => "has bounds that allow matches",
        };
        Some(format!("{name} {reason}"))
    }
}
