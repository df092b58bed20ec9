//! Encoded pages to a row mask. The argument is the sparseness of the rows still wanted: one in so
//! many. Throughput counts all the chunk's rows.

use std::sync::Arc;

use datafusion_hybrid_scan::internals::decode::cpu::{CpuDecoder, test_dictionary};
use datafusion_hybrid_scan::internals::decode::{
    Chunk, ColumnTest, Decoder, KeySet, Pattern, Program, Test,
};
use divan::Bencher;
use divan::counter::ItemsCount;
use futures::executor::block_on;
use parquet::basic::Encoding;

use crate::column::{ROWS, chunk, integers, nullable_integers, sentences, slice};

const ONE_IN: [u32; 2] = [1, 100];

/// Tests the codes if there is a dictionary, as a scan does, and otherwise the values.
fn filter(bencher: Bencher, chunk: Chunk, test: Test, one_in: u32) {
    let codes = chunk.is_all_codes().then(|| Arc::new(test_dictionary(&chunk, &test).unwrap()));
    let test = codes.is_none().then(|| Arc::new(test));
    let program = Program::Column(ColumnTest { column: 0, null_passes: false, test, codes });
    let (work, counters) = (vec![(slice(chunk, one_in), program)], Arc::default());
    (bencher.counter(ItemsCount::new(ROWS)).with_inputs(|| work.clone()))
        .bench_local_values(|work| block_on(CpuDecoder::new(&counters).filter(work)).unwrap());
}

fn below(limit: i128) -> Test {
    Test::Keys(KeySet::new(vec![(0, limit - 1)]))
}

fn multiples(step: i128, count: i128) -> Test {
    Test::Keys(KeySet::new((0..count).map(|nth| (nth * step, nth * step)).collect())).indexed()
}

#[divan::bench(args = ONE_IN)]
fn dictionary_codes(bencher: Bencher, one_in: u32) {
    filter(bencher, chunk(integers(2500), Encoding::RLE_DICTIONARY), below(250), one_in);
}

#[divan::bench(args = ONE_IN)]
fn dictionary_one_code(bencher: Bencher, one_in: u32) {
    filter(bencher, chunk(integers(2500), Encoding::RLE_DICTIONARY), below(1), one_in);
}

#[divan::bench(args = ONE_IN)]
fn dictionary_codes_with_nulls(bencher: Bencher, one_in: u32) {
    filter(bencher, chunk(nullable_integers(2500), Encoding::RLE_DICTIONARY), below(250), one_in);
}

#[divan::bench(args = ONE_IN)]
fn plain_range(bencher: Bencher, one_in: u32) {
    filter(bencher, chunk(integers(1_000_000), Encoding::PLAIN), below(100_000), one_in);
}

#[divan::bench(args = ONE_IN)]
fn plain_set(bencher: Bencher, one_in: u32) {
    filter(bencher, chunk(integers(1_000_000), Encoding::PLAIN), multiples(9973, 100), one_in);
}

#[divan::bench(args = ONE_IN)]
fn delta_range(bencher: Bencher, one_in: u32) {
    let chunk = chunk(integers(1_000_000), Encoding::DELTA_BINARY_PACKED);
    filter(bencher, chunk, below(100_000), one_in);
}

#[divan::bench(args = ONE_IN)]
fn like(bencher: Bencher, one_in: u32) {
    let middle = vec![b"special requests".to_vec()];
    let pattern = Pattern { prefix: Vec::new(), middle, suffix: Vec::new(), negated: false };
    filter(bencher, chunk(sentences(), Encoding::PLAIN), Test::Like(pattern), one_in);
}
