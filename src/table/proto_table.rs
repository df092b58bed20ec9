//! Serialization of tables, within logical plans.

use std::sync::Arc;

use arrow::datatypes::SchemaRef;
use datafusion::catalog::TableProvider;
use datafusion::common::{Result, TableReference, not_impl_err};
use datafusion::datasource::file_format::parquet::ParquetFormat;
use datafusion::datasource::listing::{ListingTable, ListingTableConfig};
use datafusion::datasource::physical_plan::FileGroup;
use datafusion::datasource::{provider_as_source, source_as_provider};
use datafusion::execution::TaskContext;
use datafusion::logical_expr::{Extension, LogicalPlan, LogicalPlanBuilder};
use datafusion_proto::bytes;
use datafusion_proto::logical_plan::LogicalExtensionCodec;
use prost::Message;

use super::given::Given;
use super::listed::Listed;
use super::proto::malformed;
use super::provider::Files;
use super::{HybridScanCodec, HybridScanExec, HybridTable};
use crate::files::{Choice, Conflict, Findings};

#[derive(Clone, Message)]
struct Table {
    /// A logical plan that scans the stock table.
    #[prost(bytes, tag = 1)]
    listed: Vec<u8>,
    /// Or else a physical plan that scans the given files.
    #[prost(bytes, tag = 2)]
    given: Vec<u8>,
    /// The kind of a listed table's [`Choice`], and the ending that it has.
    #[prost(uint32, tag = 3)]
    choice: u32,
    #[prost(string, tag = 4)]
    ending: String,
    /// The column, the file and the cause of each conflict in turn.
    #[prost(string, repeated, tag = 5)]
    conflicts: Vec<String>,
    #[prost(string, repeated, tag = 6)]
    left_out: Vec<String>,
    #[prost(string, repeated, tag = 7)]
    named: Vec<String>,
    /// With one, `given` has no files, and carries only the Parquet settings.
    #[prost(message, optional, tag = 8)]
    delta: Option<Delta>,
}

#[derive(Clone, Message)]
struct Delta {
    #[prost(string, tag = 1)]
    root: String,
    #[prost(uint64, optional, tag = 2)]
    version: Option<u64>,
    #[prost(string, repeated, tag = 3)]
    keys: Vec<String>,
}

impl Delta {
    #[cfg(feature = "delta")]
    fn restore(self, schema: SchemaRef) -> Result<Files> {
        use datafusion::datasource::listing::ListingTableUrl;
        let Self { root, version, keys } = self;
        let root = ListingTableUrl::try_new(url::Url::parse(&root).map_err(malformed)?, None)?;
        let table =
            super::delta::DeltaTable { root, version, schema, keys, last: Default::default() };
        Ok(Files::Delta(Arc::new(table)))
    }

    #[cfg(not(feature = "delta"))]
    fn restore(self, _: SchemaRef) -> Result<Files> {
        not_impl_err!("{} is a Delta table, and this build lacks the `delta` feature", self.root)
    }
}

impl Table {
    fn describe(&mut self, listed: &Listed) {
        (self.choice, self.ending) = match &listed.choice {
            Choice::Parquet => (0, String::new()),
            Choice::Ending(ending) => (1, ending.clone()),
            Choice::Stock(ending) => (2, ending.clone()),
        };
        let conflicts = listed.findings.conflicts.iter().cloned();
        self.conflicts = conflicts.flat_map(|own| [own.column, own.file, own.cause]).collect();
        let Findings { left_out, named, .. } = &listed.findings;
        [self.left_out, self.named] =
            [left_out, named].map(|paths| paths.iter().map(ToString::to_string).collect());
    }

    fn restore(self, stock: ListingTable) -> Result<Listed> {
        let choice = match self.choice {
            0 => Choice::Parquet,
            1 => Choice::Ending(self.ending),
            _ => Choice::Stock(self.ending),
        };
        let conflict = |[column, file, cause]: [String; 3]| Conflict { column, file, cause };
        let conflicts = self.conflicts.as_chunks().0.iter().cloned().map(conflict).collect();
        let paths = |paths: &[String]| {
            paths.iter().map(object_store::path::Path::parse).collect::<Result<_, _>>()
        };
        let findings =
            Findings { conflicts, left_out: paths(&self.left_out)?, named: paths(&self.named)? };
        Ok(Listed { stock, choice, findings })
    }
}

impl LogicalExtensionCodec for HybridScanCodec {
    fn try_decode(&self, _: &[u8], _: &[LogicalPlan], _: &TaskContext) -> Result<Extension> {
        not_impl_err!("HybridScanCodec decodes no logical node")
    }

    fn try_encode(&self, _: &Extension, _: &mut Vec<u8>) -> Result<()> {
        not_impl_err!("HybridScanCodec encodes no logical node")
    }

    fn try_encode_table_provider(
        &self,
        name: &TableReference,
        provider: Arc<dyn TableProvider>,
        buf: &mut Vec<u8>,
    ) -> Result<()> {
        let Some(table) = provider.downcast_ref::<HybridTable>() else {
            return not_impl_err!("HybridScanCodec does not encode the table {name}");
        };
        let mut message = Table::default();
        let encode = |given: Given| {
            let scan = Arc::new(given.into_scan(&table.options, 1, None, None)?);
            bytes::physical_plan_to_bytes_with_extension_codec(scan, self)
        };
        match &table.files {
            Files::Listed(listed) => {
                message.describe(listed);
                let mut options = listed.stock.options().clone();
                options.format = Arc::new(ParquetFormat::new().with_options(table.options.clone()));
                let config =
                    ListingTableConfig::new_with_multi_paths(listed.stock.table_paths().clone());
                let stock = ListingTable::try_new(
                    config.with_listing_options(options).with_schema(table.schema()),
                )?;
                let plan = LogicalPlanBuilder::scan(
                    name.clone(),
                    provider_as_source(Arc::new(stock)),
                    None,
                )?
                .build()?;
                message.listed = bytes::logical_plan_to_bytes(&plan)?.into();
            }
            Files::Given(given) => message.given = encode(Given::clone(given))?.into(),
            #[cfg(feature = "delta")]
            Files::Delta(delta) => {
                let (store, schema) = (delta.root.object_store(), table.schema().into());
                message.given = encode(Given { store, schema, files: Vec::new() })?.into();
                let (root, keys) = (delta.root.get_url().to_string(), delta.keys.clone());
                message.delta = Some(Delta { root, version: delta.version, keys });
            }
        }
        buf.extend(message.encode_to_vec());
        Ok(())
    }

    fn try_decode_table_provider(
        &self,
        buf: &[u8],
        _: &TableReference,
        schema: SchemaRef,
        ctx: &TaskContext,
    ) -> Result<Arc<dyn TableProvider>> {
        let mut message = Table::decode(buf).map_err(malformed)?;
        let delta = message.delta.take();
        let table = if message.listed.is_empty() {
            let plan =
                bytes::physical_plan_from_bytes_with_extension_codec(&message.given, ctx, self)?;
            plan.downcast_ref::<HybridScanExec>().map(|scan| {
                let (config, spec) = (scan.config(), &scan.source().spec);
                let files = config.file_groups.iter().flat_map(FileGroup::iter).cloned().collect();
                HybridTable::from_files(config.object_store_url.clone(), spec.table.clone(), files)
                    .with_parquet_options(spec.parquet.clone())
            })
        } else if let LogicalPlan::TableScan(scan) =
            bytes::logical_plan_from_bytes(&message.listed, ctx)?
        {
            let stock = source_as_provider(&scan.source)?.downcast_ref::<ListingTable>().cloned();
            stock.map(|stock| message.restore(stock)).transpose()?.map(HybridTable::of_listed)
        } else {
            None
        };
        let mut table = table.ok_or_else(|| malformed("it holds no table"))?;
        if let Some(delta) = delta {
            table.files = delta.restore(schema)?;
        }
        Ok(Arc::new(table))
    }
}
