//! What a caller has set on a stock `ParquetSource`, taken over or refused.

use std::fmt::{self, Debug, Write};
use std::sync::Arc;

use datafusion::common::{Result, not_impl_err};
use datafusion::datasource::physical_plan::parquet::DefaultParquetFileReaderFactory;
use datafusion::datasource::physical_plan::{FileSource, ParquetSource};
use object_store::memory::InMemory;

use super::source::HybridSource;

/// The hybrid source that reads what `stock` would.
pub(super) fn convert(stock: &ParquetSource) -> Result<Arc<dyn FileSource>> {
    refuse_hidden_settings(stock)?;
    // The stock planner gives every scan this factory. It reads from the session's store and caches
    // footers there, as we do without it.
    let is_planners = |factory: &&Arc<_>| type_name(factory) == "CachedParquetFileReaderFactory";
    let readers = stock.parquet_file_reader_factory().filter(|factory| !is_planners(factory));
    let source =
        HybridSource::new(stock.table_schema().clone(), stock.table_parquet_options().clone());
    Ok(source.with(|spec| {
        spec.predicate = stock.filter();
        spec.readers = readers.cloned();
        if let Some(projection) = stock.projection() {
            spec.projection = projection.clone();
        }
    }))
}

/// A `ParquetSource` has no getters for these two, so they can be neither used nor seen but in its
/// `Debug` form. To go on without them would read the files in another way than the caller meant.
fn refuse_hidden_settings(stock: &ParquetSource) -> Result<()> {
    // A factory can print a whole cache.
    let quiet = DefaultParquetFileReaderFactory::new(Arc::new(InMemory::new()));
    let printed = format!("{:?}", stock.clone().with_parquet_file_reader_factory(Arc::new(quiet)));
    if !printed.contains("schema_provider: None") {
        return not_impl_err!(
            "a hybrid scan cannot take a ParquetSource's schema provider: \
             give each PartitionedFile its arrow_schema instead"
        );
    }
    let is_registered = stock.table_parquet_options().crypto.factory_id.is_some();
    if printed.contains("encryption_factory: Some(") && !is_registered {
        return not_impl_err!(
            "a hybrid scan cannot take a ParquetSource's encryption factory: \
             register it with the RuntimeEnv, and name it in crypto.factory_id"
        );
    }
    Ok(())
}

/// The first word of a value's `Debug` form, which is the name of a struct that derives it.
pub(super) fn type_name(value: &dyn Debug) -> String {
    struct FirstWord(String);
    impl Write for FirstWord {
        fn write_str(&mut self, text: &str) -> fmt::Result {
            self.0.push_str(text);
            Err(fmt::Error)
        }
    }
    let mut word = FirstWord(String::new());
    let _stopped_early = write!(word, "{value:?}");
    word.0
}
