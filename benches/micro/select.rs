//! Encoded pages to Arrow arrays of one row in so many. Throughput counts all the chunk's rows.

use std::sync::Arc;

use datafusion_hybrid_scan::internals::decode::Decoder;
use datafusion_hybrid_scan::internals::decode::cpu::CpuDecoder;
use divan::counter::ItemsCount;
use divan::{Bencher, black_box};
use futures::executor::block_on;
use parquet::basic::Encoding::*;

use crate::column::{ROWS, chunk, floats, integers, nullable_integers, sentences, slice};

macro_rules! selections {
    ($($name:ident: $values:expr, $encoding:expr;)*) => {$(
        #[divan::bench(args = [1, 2, 1000])]
        fn $name(bencher: Bencher, one_in: u32) {
            select(bencher, slice(chunk($values, $encoding), one_in));
        }
    )*};
}

selections! {
    dictionary: integers(2500), RLE_DICTIONARY;
    dictionary_with_nulls: nullable_integers(2500), RLE_DICTIONARY;
    plain: integers(1_000_000), PLAIN;
    plain_with_nulls: nullable_integers(1_000_000), PLAIN;
    plain_strings: sentences(), PLAIN;
    delta: integers(1_000_000), DELTA_BINARY_PACKED;
    delta_length_strings: sentences(), DELTA_LENGTH_BYTE_ARRAY;
    delta_strings: sentences(), DELTA_BYTE_ARRAY;
    byte_stream_split: floats(), BYTE_STREAM_SPLIT;
}

fn select(bencher: Bencher, slice: datafusion_hybrid_scan::internals::decode::Slice) {
    let (rows, counters) =
        (Vec::from_iter(slice.mask.iter().map(|row| row as u32)), Arc::default());
    let read = |slices| {
        let mut readers = block_on(CpuDecoder::new(&counters).select(slices)).unwrap();
        for batch in rows.chunks(8192) {
            black_box(readers[0][0].read(batch).unwrap());
        }
    };
    (bencher.counter(ItemsCount::new(ROWS)).with_inputs(|| vec![slice.clone()]))
        .bench_local_values(read);
}
