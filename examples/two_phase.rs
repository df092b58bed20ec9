//! A two-phase read in which the caller does all the I/O, here with `std::fs`.

mod data;

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;

use bytes::Bytes;
use data::Result;
use datafusion_hybrid_scan::arrow::util::pretty::pretty_format_batches;
use datafusion_hybrid_scan::{Buffers, Columns, FileMetadata, HybridScanReader, ReadOptions};

struct Storage {
    file: File,
    bytes_read: usize,
}

impl Storage {
    fn read(&mut self, range: &Range<u64>) -> Result<Bytes> {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        self.file.seek(SeekFrom::Start(range.start))?;
        self.file.read_exact(&mut bytes)?;
        self.bytes_read += bytes.len();
        Ok(bytes.into())
    }

    fn fetch(&mut self, ranges: Vec<Range<u64>>) -> Result<Buffers> {
        let parts = ranges.iter().map(|range| self.read(range)).collect::<Result<Vec<_>>>()?;
        Ok(Buffers::try_new(&ranges, parts)?)
    }
}

fn main() -> Result {
    let folder = tempfile::tempdir()?;
    let file = File::open(data::write_orders(folder.path())?)?;
    let size = file.metadata()?.len();
    let mut storage = Storage { file, bytes_read: 0 };

    let footer_len = FileMetadata::footer_len("orders", &storage.read(&(size - 8..size))?)?;
    let metadata = FileMetadata::from_footer("orders", storage.read(&(size - footer_len..size))?)?;
    if let Some(range) = metadata.page_index_range() {
        metadata.setup_page_index(&storage.read(&range)?)?;
    }
    let options =
        ReadOptions::new().with_sql_filter("id BETWEEN 60000 AND 60019 AND city = 'Lima'");
    let reader = HybridScanReader::try_new(metadata.into(), options)?;

    let groups = reader.filter_row_groups_with_stats(&reader.all_row_groups())?;
    let dictionaries = storage.fetch(reader.dictionary_page_ranges(&groups)?)?;
    let groups = reader.filter_row_groups_with_dictionary_pages(&groups, &dictionaries)?;
    let mut mask = reader.row_mask_with_page_index_stats(&groups)?;

    // The filter's columns narrow the mask, which then names fewer pages of the others.
    let pages = storage.fetch(reader.page_ranges(Columns::Filter, &groups, &mask)?)?;
    let filtered = reader.materialize_filter_columns(&groups, &pages, &mut mask)?;
    let pages = storage.fetch(reader.page_ranges(Columns::Payload, &groups, &mask)?)?;
    let payload = reader.materialize_payload_columns(&groups, &pages, &mask)?;

    println!("{}\n{}", pretty_format_batches(&[filtered])?, pretty_format_batches(&[payload])?);
    println!("read {} of {size} bytes", storage.bytes_read);
    Ok(())
}
