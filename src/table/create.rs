//! From what a caller or a `CREATE EXTERNAL TABLE` declares to a table.

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use async_trait::async_trait;
use datafusion::catalog::{Session, TableProvider, TableProviderFactory};
use datafusion::common::config::TableParquetOptions;
use datafusion::common::{Result, TableReference, plan_err};
use datafusion::datasource::listing::{
    ListingOptions, ListingTable, ListingTableConfig, ListingTableUrl,
};
use datafusion::execution::SessionState;
use datafusion::logical_expr::CreateExternalTable;

use super::HybridTable;
use super::listed::Listed;
use super::provider::parquet_options;
use super::stock::type_name;
use crate::Error;
use crate::files::{
    Choice, Finder, Inferred, PartitionColumns, Partitions, Unreadable, parse_location,
};
use crate::stores::with_own_store;

/// What is said of a table. The rest is inferred from its files.
pub(super) struct Declaration {
    pub locations: Vec<String>,
    pub choice: Choice,
    /// With one, nothing is inferred.
    pub schema: Option<SchemaRef>,
    pub partitions: PartitionColumns,
    /// The format, which is Parquet, and the sort order.
    pub listing: ListingOptions,
    pub name: Option<TableReference>,
}

impl Declaration {
    pub fn finder(&self, state: &dyn Session) -> Result<Arc<Finder>> {
        let locations = self.locations.iter().map(|location| {
            let location = parse_location(location)?;
            Ok(self.name.iter().cloned().fold(location, ListingTableUrl::with_table_ref))
        });
        let locations = locations.collect::<Result<_>>()?;
        Finder::try_new(state, locations, self.choice.clone(), self.parquet())
    }

    fn parquet(&self) -> TableParquetOptions {
        parquet_options(&*self.listing.format).cloned().unwrap_or_default()
    }

    /// The Delta table at the location, if it is one. Its log says what its columns are, so with
    /// declared ones it is left to the listing, which refuses it.
    pub async fn delta_table(
        &self,
        state: &dyn Session,
        finder: &Finder,
    ) -> Result<Option<HybridTable>> {
        if self.schema.is_some() || !matches!(self.partitions, PartitionColumns::Inferred) {
            return Ok(None);
        }
        let Some((root, version)) = finder.delta_table().await? else {
            return Ok(None);
        };
        open_delta(state, root, version, self.parquet()).await.map(Some)
    }

    /// The table, and what was skipped of it.
    pub async fn resolve(
        self,
        state: &dyn Session,
        finder: &Arc<Finder>,
        unreadable: Unreadable,
    ) -> Result<(Listed, Vec<(String, Error)>)> {
        let infers_keys = state.config_options().execution.listing_table_factory_infer_partitions;
        let inferred = match (self.schema, self.partitions) {
            (Some(schema), PartitionColumns::Typed(partitions)) => {
                Inferred::declared(schema, partitions)
            }
            (Some(schema), _) => Inferred::declared(schema, Vec::new()),
            (None, PartitionColumns::Inferred) if !infers_keys => {
                finder.infer(PartitionColumns::Typed(Vec::new()), unreadable).await?
            }
            (None, partitions) => finder.infer(partitions, unreadable).await?,
        };
        let Inferred { schema, partitions, findings, skipped } = inferred;
        let config = ListingTableConfig::new_with_multi_paths(finder.locations.clone())
            .with_listing_options(self.listing.with_table_partition_cols(partitions))
            .with_schema(schema);
        Ok((
            Listed { stock: ListingTable::try_new(config)?, choice: self.choice, findings },
            skipped,
        ))
    }
}

#[cfg(feature = "delta")]
async fn open_delta(
    state: &dyn Session,
    root: ListingTableUrl,
    version: Option<u64>,
    options: TableParquetOptions,
) -> Result<HybridTable> {
    let delta = super::delta::DeltaTable::open(state, root, version, &options).await?;
    Ok(HybridTable { files: super::provider::Files::Delta(Arc::new(delta)), options })
}

#[cfg(not(feature = "delta"))]
async fn open_delta(
    _: &dyn Session,
    root: ListingTableUrl,
    _: Option<u64>,
    _: TableParquetOptions,
) -> Result<HybridTable> {
    plan_err!("{root} is a Delta table, and this build lacks the `delta` feature that reads those")
}

/// Makes the Parquet tables of `CREATE EXTERNAL TABLE`, in place of the session's earlier factory.
#[derive(Debug)]
pub(super) struct HybridTableFactory(pub Arc<dyn TableProviderFactory>);

#[async_trait]
impl TableProviderFactory for HybridTableFactory {
    async fn create(
        &self,
        state: &dyn Session,
        command: &CreateExternalTable,
    ) -> Result<Arc<dyn TableProvider>> {
        // A program's own factory goes on making its tables. So does DataFusion's for streams.
        let is_stock =
            matches!(type_name(&self.0).as_str(), "DefaultTableFactory" | "ListingTableFactory");
        let formats = state
            .as_any()
            .downcast_ref::<SessionState>()
            .filter(|_| is_stock && !command.unbounded);
        let own = formats.map(|_| with_own_store(state.runtime_env(), command)).transpose()?;
        let command = own.as_ref().unwrap_or(command);
        let format = formats.and_then(|state| state.get_file_format_factory(&command.file_type));
        let format = format.map(|format| format.create(state, &command.options)).transpose()?;
        let Some(format) = format.filter(|format| parquet_options(&**format).is_some()) else {
            return self.0.create(state, command).await;
        };
        let (keys, declared) = (&command.table_partition_cols, command.schema.inner());
        let schema = (!declared.fields().is_empty()).then(|| Arc::clone(declared));
        let typed =
            |key: &String| Ok((key.clone(), declared.field_with_name(key)?.data_type().clone()));
        let declaration = Declaration {
            locations: command.locations.clone(),
            name: Some(command.name.clone()),
            choice: Choice::Parquet,
            partitions: match &schema {
                Some(_) => PartitionColumns::Typed(keys.iter().map(typed).collect::<Result<_>>()?),
                None if keys.is_empty() => PartitionColumns::Inferred,
                None => PartitionColumns::Named(keys.clone()),
            },
            schema,
            listing: ListingOptions::new(format)
                .with_file_extension("")
                .with_file_sort_order(command.order_exprs.clone()),
        };
        let finder = declaration.finder(state)?;
        if let Some(table) = declaration.delta_table(state, &finder).await? {
            return Ok(Arc::new(table));
        }
        if declaration.schema.is_some() && !keys.is_empty() {
            finder.check_keys(keys, finder.list(&Partitions::default()).await?.iter())?;
        }
        let (mut listed, _) = declaration.resolve(state, &finder, Unreadable::Fail).await?;
        let (sorted, schema) = (command.order_exprs.iter().flatten(), listed.stock.schema());
        let mut columns = sorted.flat_map(|key| key.expr.column_refs());
        if let Some(column) = columns.find(|column| schema.fields().find(&column.name).is_none()) {
            return plan_err!("Column {column} is not in schema");
        }
        listed.stock = (listed.stock.with_definition(command.definition.clone()))
            .with_constraints(command.constraints.clone())
            .with_column_defaults(command.column_defaults.clone());
        Ok(Arc::new(HybridTable::of_listed(listed)))
    }
}
