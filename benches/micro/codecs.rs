//! Decompressing a page whole and in part. Throughput counts the whole page in every case.

use bytes::Bytes;
use datafusion_hybrid_scan::internals::decode::{Codec, PageHeader, snappy};
use divan::counter::{BytesCount, ItemsCount};
use divan::{Bencher, black_box};
use fastrand::Rng;
use parquet::basic::Encoding;

use crate::column::{chunk, integers, sentence};

const PAGE: usize = 1 << 20;

#[derive(Clone, Copy, Debug)]
enum Content {
    /// 64-bit numbers that use three bytes, which make Snappy's shortest tags.
    Prices,
    Text,
}

const CONTENTS: [Content; 2] = [Content::Prices, Content::Text];

impl Content {
    fn page(self) -> Vec<u8> {
        let mut rng = Rng::with_seed(6);
        let value = || match self {
            Self::Prices => rng.u64(..10_000_000).to_le_bytes().to_vec(),
            Self::Text => sentence(&mut rng).into_bytes(),
        };
        std::iter::repeat_with(value).flatten().take(PAGE).collect()
    }

    fn snappy(self) -> Vec<u8> {
        snap::raw::Encoder::new().compress_vec(&self.page()).unwrap()
    }
}

fn per_page<'a, 'b>(bencher: Bencher<'a, 'b>) -> Bencher<'a, 'b> {
    bencher.counter(BytesCount::new(PAGE))
}

fn snappy_prefix(bencher: Bencher, content: Content, want: usize) {
    let (stored, mut out) = (content.snappy(), vec![0; snappy::capacity(PAGE, want)]);
    per_page(bencher).bench_local(|| snappy::decompress(&stored, &mut out, PAGE, want).unwrap());
}

#[divan::bench(args = CONTENTS)]
fn snappy_whole(bencher: Bencher, content: Content) {
    snappy_prefix(bencher, content, PAGE);
}

#[divan::bench(args = CONTENTS)]
fn snappy_whole_by_snap(bencher: Bencher, content: Content) {
    let (stored, mut out) = (content.snappy(), vec![0; PAGE]);
    let mut decoder = snap::raw::Decoder::new();
    per_page(bencher).bench_local(|| decoder.decompress(&stored, &mut out).unwrap());
}

#[divan::bench(args = CONTENTS)]
fn snappy_first_quarter(bencher: Bencher, content: Content) {
    snappy_prefix(bencher, content, PAGE / 4);
}

/// `count` evenly spread values.
#[divan::bench(args = [1, 16, 128])]
fn snappy_extract(bencher: Bencher, count: u32) {
    let (stored, step) = (Content::Prices.snappy(), PAGE as u32 / 8 / count);
    let indices = Vec::from_iter((0..count).map(|nth| nth * step + step / 2));
    let mut out = vec![0; indices.len() * 8];
    per_page(bencher)
        .bench_local(|| snappy::extract(&stored, PAGE, 0, 8, &indices, &mut out).unwrap());
}

#[divan::bench(args = [10, 50, 100])]
fn zstd_first_percent(bencher: Bencher, percent: usize) {
    let stored = Bytes::from(zstd::bulk::compress(&Content::Prices.page(), 3).unwrap());
    let want = PAGE * percent / 100;
    per_page(bencher).bench_local(|| {
        black_box(Codec::Zstd.decompress(stored.clone(), PAGE, want).unwrap());
    });
}

#[divan::bench]
fn zstd_whole_by_the_crate(bencher: Bencher) {
    let stored = zstd::bulk::compress(&Content::Prices.page(), 3).unwrap();
    let (mut decoder, mut out) = (zstd::bulk::Decompressor::new().unwrap(), vec![0; PAGE]);
    per_page(bencher).bench_local(|| decoder.decompress_to_buffer(&stored, &mut out[..]).unwrap());
}

#[divan::bench]
fn page_headers(bencher: Bencher) {
    let pages = chunk(integers(1000), Encoding::RLE_DICTIONARY).pages;
    bencher.counter(ItemsCount::new(pages.len())).bench_local(|| {
        for page in &pages {
            black_box(PageHeader::parse(black_box(&page.raw)).unwrap());
        }
    });
}
