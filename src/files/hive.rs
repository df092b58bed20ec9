//! Hive partitions: folders named `key=value`.

use std::borrow::Cow;
use std::collections::HashMap;
use std::sync::Arc;

use arrow::array::{AsArray, RecordBatch, new_null_array};
use arrow::datatypes::{DataType, FieldRef, Fields, Schema};
use datafusion::catalog::Session;
use datafusion::common::tree_node::TreeNode;
use datafusion::common::{DFSchema, ScalarValue};
use datafusion::datasource::listing::ListingTableUrl;
use datafusion::datasource::listing::helpers::expr_applicable_for_cols;
use datafusion::datasource::physical_plan::wrap_partition_type_in_dict;
use datafusion::logical_expr::Expr;
use datafusion::logical_expr::expr_rewriter::unnormalize_col;
use datafusion::logical_expr::utils::split_conjunction;
use datafusion::physical_expr::PhysicalExprRef;
use object_store::path::Path;
use percent_encoding::percent_decode_str;

use super::{Finder, Found};
use crate::{Error, Result};

/// Folders whose values are tested at once. Text has keys of 16 bits.
const TESTED_AT_ONCE: usize = 8192;

/// A folder's key, and its value as it is written.
type Pair<'a> = (Cow<'a, str>, &'a str);

/// Writers escape different characters, but all with `%`.
fn unescape(text: &str) -> Cow<'_, str> {
    percent_decode_str(text).decode_utf8().unwrap_or(Cow::Borrowed(text))
}

fn pairs(folders: &str) -> impl DoubleEndedIterator<Item = Pair<'_>> {
    let named = folders.split('/').filter_map(|folder| folder.split_once('='));
    named.filter(|(key, _)| !key.is_empty()).map(|(key, value)| (unescape(key), value))
}

/// The folders on the way to a file, on either side of its location's own.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Folders<'a> {
    above: &'a str,
    below: &'a str,
}

impl<'a> Folders<'a> {
    fn of(location: &ListingTableUrl, folder: &'a str) -> Self {
        let (above, below) = folder.split_at(location.prefix().as_ref().len().min(folder.len()));
        Self { above, below }
    }

    pub fn keys_above(self) -> impl Iterator<Item = Cow<'a, str>> {
        pairs(self.above).map(|(key, _)| key)
    }

    pub fn keys_below(self) -> impl Iterator<Item = Cow<'a, str>> {
        pairs(self.below).map(|(key, _)| key)
    }

    fn value_below(self, key: &str) -> Option<&'a str> {
        pairs(self.below).find(|pair| pair.0 == key).map(|pair| pair.1)
    }

    /// The value as it is written, from the folder with this key that is nearest to the location.
    pub fn value(self, key: &str) -> Option<&'a str> {
        self.value_below(key)
            .or_else(|| pairs(self.above).rfind(|pair| pair.0 == key).map(|pair| pair.1))
    }
}

impl Finder {
    pub(super) fn folders<'a>(&self, file: &'a Found) -> Folders<'a> {
        let (folder, _) = file.stored.meta.location.as_ref().rsplit_once('/').unwrap_or_default();
        Folders::of(&self.locations[file.location], folder)
    }

    /// The type for a key with these values: the `stored` one if the files have the column too and
    /// it fits, or else one that prints every value back unchanged, or else text.
    pub(super) fn partition_type(&self, written: &[&str], stored: Option<&DataType>) -> DataType {
        let values = || written.iter().filter(|written| !is_null(written, &self.null_name));
        let parsed = |written: &str, data_type| parse(written, data_type, &self.null_name).ok();
        if let Some(stored) = stored.filter(|stored| !stored.is_nested() && !stored.is_null())
            && values().all(|written| parsed(written, stored).is_some())
        {
            return stored.clone();
        }
        let prints_back = |data_type: &&DataType| {
            let is_same = |written: &&str| {
                parse(written, data_type, "")
                    .is_ok_and(|value| !value.is_null() && value.to_string() == unescape(written))
            };
            values().next().is_some() && values().all(is_same)
        };
        let typed = [DataType::Int64, DataType::Date32, DataType::Boolean];
        typed
            .iter()
            .find(prints_back)
            .cloned()
            .unwrap_or_else(|| wrap_partition_type_in_dict(DataType::Utf8))
    }
}

/// The name is compared as it is written, since DuckDB escapes a string that equals it.
fn is_null(written: &str, null_name: &str) -> bool {
    !null_name.is_empty() && written == null_name
}

fn parse(written: &str, data_type: &DataType, null_name: &str) -> Result<ScalarValue> {
    if is_null(written, null_name) {
        return Ok(ScalarValue::try_new_null(data_type)?);
    }
    match ScalarValue::try_from_string(unescape(written).into_owned(), data_type) {
        // Other spellings of null, for a type that has no such value.
        Err(_) if matches!(written, "" | "NULL") => Ok(ScalarValue::try_new_null(data_type)?),
        value => Ok(value?),
    }
}

/// A table's partition columns, and a query's filters on them.
#[derive(Default)]
pub(crate) struct Partitions {
    columns: Fields,
    /// Each conjunct, and the positions of its columns.
    filters: Vec<(PhysicalExprRef, Vec<usize>)>,
    null_name: String,
}

/// The values of a folder, by column. One that is not known yet is `None`.
type Values = Vec<Option<ScalarValue>>;

impl Partitions {
    /// Whether a filter can be applied, once and for all, to the values of these columns.
    pub fn decide(columns: &[&str], filter: &Expr) -> bool {
        let asks_more = |expr: &Expr| {
            use Expr::*;
            Ok(matches!(
                expr,
                Exists(_)
                    | InSubquery(_)
                    | ScalarSubquery(_)
                    | SetComparison(_)
                    | OuterReferenceColumn(..)
            ))
        };
        !columns.is_empty()
            && expr_applicable_for_cols(columns, filter)
            && matches!(filter.exists(asks_more), Ok(false))
    }

    /// `filters` are some that `columns` [decide](Self::decide).
    pub fn try_new(state: &dyn Session, columns: Fields, filters: &[&Expr]) -> Result<Self> {
        let schema = DFSchema::try_from(Schema::new(columns.clone()))?;
        let plan = |filter: &Expr| {
            let used = filter.column_refs().into_iter().filter_map(|used| columns.find(&used.name));
            let used = used.map(|(position, _)| position).collect();
            let filter = unnormalize_col(filter.clone());
            Ok((state.create_physical_expr(filter, &schema)?, used))
        };
        let conjuncts = filters.iter().flat_map(|filter| split_conjunction(filter));
        let null_name =
            state.config_options().execution.listing_table_hive_default_partition_name.clone();
        Ok(Self { filters: conjuncts.map(plan).collect::<Result<_>>()?, columns, null_name })
    }

    /// Whether a filter waits for the value of a folder below this one.
    pub(super) fn may_prune_below(&self, location: &ListingTableUrl, folder: &Path) -> bool {
        let folders = Folders::of(location, folder.as_ref());
        let mut used = self.filters.iter().flat_map(|(_, used)| used);
        used.any(|&column| folders.value_below(self.columns[column].name()).is_none())
    }

    /// Drops the folders that a filter rules out. One that cannot be judged is left for its files.
    pub(super) fn prune_folders(&self, location: &ListingTableUrl, folders: &mut Vec<Path>) {
        if self.filters.is_empty() {
            return;
        }
        let mut parser = Parser::new(self);
        let values = Vec::from_iter(folders.iter().map(|folder| {
            let folders = Folders::of(location, folder.as_ref());
            let value = |column: usize| {
                parser.parse(column, folders.value_below(self.columns[column].name())?).ok()
            };
            Vec::from_iter((0..self.columns.len()).map(value))
        }));
        if let Ok(passes) = self.test(&values) {
            let mut passes = passes.into_iter();
            folders.retain(|_| passes.next() == Some(true));
        }
    }

    /// Those of `files` that pass the filters, and the values of each. A key that its path lacks is null.
    pub fn apply(
        &self,
        finder: &Finder,
        files: &[Found],
    ) -> Result<(Vec<Found>, Vec<Vec<ScalarValue>>)> {
        if self.columns.is_empty() {
            let values = vec![Vec::new(); files.len()];
            return Ok((files.to_vec(), values));
        }
        let (mut parser, mut values, mut counts) = (Parser::new(self), Vec::new(), Vec::new());
        for neighbours in files.chunk_by(|a, b| finder.folders(a) == finder.folders(b)) {
            let (folders, name) =
                (finder.folders(&neighbours[0]), &neighbours[0].stored.meta.location);
            let value = |(column, field): (usize, &FieldRef)| {
                let (key, data_type) = (field.name(), field.data_type());
                let misfit = |written| {
                    Error::file(
                        name.as_ref(),
                        format!(
                            "its folder {key}={written} is not of the column's type, {data_type}"
                        ),
                    )
                };
                Ok(Some(match folders.value(key) {
                    Some(written) => parser.parse(column, written).map_err(|_| misfit(written))?,
                    None => ScalarValue::try_new_null(data_type)?,
                }))
            };
            values.push(self.columns.iter().enumerate().map(value).collect::<Result<Values>>()?);
            counts.push(neighbours.len());
        }
        let (passes, mut files, mut kept) =
            (self.test(&values)?, files.iter(), (Vec::new(), Vec::new()));
        for ((values, count), passes) in values.into_iter().zip(counts).zip(passes) {
            let values = Vec::from_iter(values.into_iter().flatten());
            kept.extend(
                files
                    .by_ref()
                    .take(count)
                    .filter(|_| passes)
                    .map(|file| (file.clone(), values.clone())),
            );
        }
        Ok(kept)
    }

    /// Whether each folder passes every conjunct whose columns are known for it. A conjunct sees only
    /// the folders that those before it have left, since one may guard the next.
    pub fn test(&self, folders: &[Values]) -> Result<Vec<bool>> {
        let (mut passes, schema) =
            (vec![true; folders.len()], Arc::new(Schema::new(self.columns.clone())));
        for (filter, used) in &self.filters {
            let is_judged = |&row: &usize| {
                passes[row] && used.iter().all(|&column| folders[row][column].is_some())
            };
            for rows in Vec::from_iter((0..folders.len()).filter(is_judged)).chunks(TESTED_AT_ONCE)
            {
                let array = |(column, field): (usize, &FieldRef)| match used.contains(&column) {
                    true => ScalarValue::iter_to_array(
                        rows.iter().filter_map(|&row| folders[row][column].clone()),
                    ),
                    false => Ok(new_null_array(field.data_type(), rows.len())),
                };
                let arrays =
                    self.columns.iter().enumerate().map(array).collect::<Result<_, _>>()?;
                let results =
                    filter.evaluate(&RecordBatch::try_new(Arc::clone(&schema), arrays)?)?;
                let results =
                    arrow::compute::cast(&results.into_array(rows.len())?, &DataType::Boolean)?;
                for (&row, result) in rows.iter().zip(results.as_boolean()) {
                    passes[row] = result == Some(true);
                }
            }
        }
        Ok(passes)
    }
}

/// Parses each distinct value of a column once.
struct Parser<'a> {
    partitions: &'a Partitions,
    known: HashMap<(usize, &'a str), ScalarValue>,
}

impl<'a> Parser<'a> {
    fn new(partitions: &'a Partitions) -> Self {
        Self { partitions, known: HashMap::new() }
    }

    fn parse(&mut self, column: usize, written: &'a str) -> Result<ScalarValue> {
        if let Some(known) = self.known.get(&(column, written)) {
            return Ok(known.clone());
        }
        let Partitions { columns, null_name, .. } = self.partitions;
        let value = parse(written, columns[column].data_type(), null_name)?;
        self.known.insert((column, written), value.clone());
        Ok(value)
    }
}
