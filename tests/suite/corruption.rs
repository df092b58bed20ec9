//! A damaged file gives an error that says where the damage is: no panic, hang or huge allocation.

use std::time::{Duration, Instant};

use datafusion_hybrid_scan::Device;

use crate::common::{self, DEVICES};
use crate::format::build::*;
use crate::format::thrift::{Value, fields, list, varint, zigzag};
use crate::format::{NAME, Scan};

const WHOLE: &str = "SELECT * FROM t";
const IN_CHUNK: &str = "row group 0, column x";

/// Checks that a query fails, with an error that names the file and has each of `parts`.
async fn refuses(device: Device, case: &str, file: &[u8], sql: &str, parts: &[&str]) {
    let answer = async { Scan::open(device, file).await?.query(sql).await };
    let error = match answer.await {
        Ok(answer) => panic!("{case}: {sql} on {device} gave {} rows", answer.num_rows()),
        Err(error) => error.to_string(),
    };
    let is_named = parts.iter().chain([&NAME]).all(|part| error.contains(part));
    assert!(is_named, "{case}: {sql} on {device}: {error}");
}

/// A page of a list column, which the CPU leaves to arrow-rs, with one value in each row.
fn in_list(rows: u64, payload: Vec<u8>) -> Vec<u8> {
    [prefixed(repeated(1, rows, 0)), prefixed(repeated(1, rows, 1)), payload].concat()
}

#[tokio::test]
async fn truncated_and_foreign_files() {
    let file = File::new(INT32, [Page::plain(0..500)]).bytes();
    let ends = [1, 4, 8, 12, 1000, file.len() - 9, file.len() - 1];
    let mut cases = Vec::from(ends.map(|end| file[..end].to_vec()));
    cases.extend([&b"id,x\n1,2\n3,4\n5,6\n"[..], b"PAR1PAR1", b"PAR1\0\0\0\0PAR1"].map(Vec::from));
    // The footer is whole, but the pages are not all there.
    cases.push([&file[..100], &file[3000..]].concat());
    for (case, file) in cases.iter().enumerate() {
        for device in DEVICES {
            refuses(device, &case.to_string(), file, WHOLE, &[]).await;
        }
    }
}

#[tokio::test]
async fn skipping_a_list_whose_repetition_levels_run_out() {
    for levels in [Vec::new(), repeated(1, 3, 0), [repeated(1, 3, 0), vec![0, 0]].concat()] {
        let payload = [prefixed(levels), prefixed(repeated(1, 8, 1)), ints(0..8)].concat();
        let file = File::new(INT32, [Page::v1(8, PLAIN, payload)]).list(8).bytes();
        for device in DEVICES {
            let sql = "SELECT x FROM t WHERE file_row_index() = 7";
            refuses(device, "levels", &file, sql, &[IN_CHUNK]).await;
        }
    }
}

#[tokio::test]
async fn bad_checksums() {
    let bad = |page: Page| page.header(fields![4 => 1]);
    let (dictionary, codes) = (Page::dictionary(8, ints(0..8)), Page::codes(8, 3, packed(3, 0..8)));
    for (case, file) in [
        ("V1", File::new(INT32, [Page::plain(0..2), bad(Page::plain(2..8))])),
        ("V2", File::new(INT32, [bad(Page::v2(8, PLAIN, Vec::new(), ints(0..8)))])),
        ("dictionary", File::new(INT32, [bad(dictionary.clone()), codes.clone()])),
        ("codes", File::new(INT32, [dictionary, bad(codes)])),
        ("list", File::new(INT32, [bad(Page::v1(8, PLAIN, in_list(8, ints(0..8))))]).list(8)),
    ] {
        let filter = if case == "list" { "x[1] = 5" } else { "x = 5" };
        let filtered = format!("SELECT id FROM t WHERE {filter}");
        for sql in [WHOLE, "SELECT x FROM t WHERE id = 5", &filtered] {
            for (device, codec) in DEVICES.into_iter().zip([UNCOMPRESSED, SNAPPY]) {
                let file = file.clone().codec(codec).bytes();
                refuses(device, case, &file, sql, &[IN_CHUNK, "checksum"]).await;
            }
        }
    }
}

#[tokio::test]
async fn invalid_utf8_on_every_path() {
    // These are valid together: "é" is cut in two between them.
    let halves: [&[u8]; 2] = [b"a string too long to be inline \xc3", b"\xa9"];
    for bad in [&[b"\xed\xa0\x80".as_slice()][..], &halves] {
        let mut values = vec![b"fine".as_slice(); 200];
        values[150..150 + bad.len()].copy_from_slice(bad);
        let lengths = Vec::from_iter(values.iter().map(|value| value.len() as i64));
        let lengths_first = [deltas(&lengths, 128, 32), values.concat()].concat();
        let no_prefixes = [deltas(&[0; 200], 128, 32), lengths_first.clone()].concat();
        let codes = [vec![8], packed(8, 0..200)].concat();
        for (encoding, payload) in [
            (PLAIN, strings(&values)),
            (CODES, codes),
            (DELTA_LENGTH, lengths_first),
            (DELTA_BYTES, no_prefixes),
        ] {
            let file = |payload| {
                let dictionary =
                    (encoding == CODES).then(|| Page::dictionary(200, strings(&values)));
                let pages = dictionary.into_iter().chain([Page::v1(200, encoding, payload)]);
                File::new(BYTE_ARRAY, Vec::from_iter(pages)).utf8().codec(SNAPPY)
            };
            let (flat, nested) = (file(payload.clone()), file(in_list(200, payload)).list(200));
            for (file, sql) in [
                (&flat, WHOLE),
                (&flat, "SELECT x FROM t WHERE id = 150"),
                (&flat, "SELECT x FROM t WHERE x <> 'fine'"),
                (&flat, "SELECT id FROM t WHERE upper(x) <> 'FINE'"),
                (&nested, WHOLE),
            ] {
                for device in DEVICES {
                    let case = format!("encoding {encoding}, {bad:?}");
                    refuses(device, &case, &file.bytes(), sql, &[IN_CHUNK]).await;
                }
            }
        }
    }
}

/// Files whose pages claim far more than they hold.
fn absurd_pages() -> Vec<(String, File)> {
    const MOST: i32 = (1 << 29) - 1;
    let mut cases = Vec::new();
    let mut add = |case: &str,
                   physical,
                   dictionary: Option<Page>,
                   encoding,
                   payload: Vec<u8>,
                   header,
                   codec| {
        for is_list in [false, true] {
            let payload = if is_list { in_list(8, payload.clone()) } else { payload.clone() };
            let page = Page::v1(8, encoding, payload).header(Clone::clone(&header));
            let file =
                File::new(physical, Vec::from_iter(dictionary.clone().into_iter().chain([page])));
            let file = if is_list { file.list(8) } else { file };
            cases.push((format!("{case}, codec {codec}, list {is_list}"), file.codec(codec)));
        }
    };
    let codes = [vec![3], packed(3, 0..8)].concat();
    for codec in CODECS {
        // Enough stored bytes that the codec's best ratio cannot rule the claim out.
        let noise = (0..20_000).map(|row| common::noise(row) as i32);
        let huge = fields![2 => i32::MAX];
        add("plain size", INT32, None, PLAIN, ints(noise.clone()), huge.clone(), codec);
        let dictionary = Page::dictionary(20_000, ints(noise)).header(huge);
        add("dictionary size", INT32, Some(dictionary), CODES, codes.clone(), fields![], codec);
    }
    add("stored size", INT32, None, PLAIN, ints(0..8), fields![3 => i32::MAX], SNAPPY);
    add("values", INT32, None, PLAIN, ints(0..8), fields![5 => fields![1 => MOST]], SNAPPY);
    for (physical, entries) in [(INT32, ints(0..8)), (BYTE_ARRAY, strings(["a"; 8]))] {
        let dictionary = Some(Page::dictionary(MOST, entries));
        add("entries", physical, dictionary, CODES, codes.clone(), fields![], SNAPPY);
    }
    let delta = |block, miniblocks, count| {
        [varint(block), varint(miniblocks), varint(count), zigzag(1), vec![0; 40]].concat()
    };
    let lengths = |len| deltas(&[len; 8], 128, 32);
    for (case, physical, encoding, payload) in [
        ("string length", BYTE_ARRAY, PLAIN, ints([i32::MAX; 8])),
        ("miniblocks", INT32, DELTA, delta(1 << 40, 1 << 35, 8)),
        ("length count", BYTE_ARRAY, DELTA_LENGTH, delta(128, 4, 1 << 38)),
        ("prefix count", BYTE_ARRAY, DELTA_BYTES, delta(128, 4, 1 << 38)),
        ("suffix count", BYTE_ARRAY, DELTA_BYTES, [lengths(0), delta(128, 4, 1 << 38)].concat()),
        ("lengths", BYTE_ARRAY, DELTA_LENGTH, lengths(1 << 27)),
        ("suffixes", BYTE_ARRAY, DELTA_BYTES, [lengths(0), lengths(1 << 27)].concat()),
    ] {
        add(case, physical, None, encoding, payload, fields![], UNCOMPRESSED);
    }
    cases
}

/// Files whose footers claim far more than they hold.
fn absurd_footers() -> Vec<(String, Vec<u8>)> {
    let sound = File::new(INT32, [Page::plain(0..8)]);
    let rows = |rows: i64| File { row_group: fields![3 => rows], ..sound.clone() };
    let long_list = || Value::Raw(9, [vec![0xfc], varint(i32::MAX as u64)].concat());
    let wide = File::new(FIXED_BYTES, [Page::plain(0..8)]).element(fields![2 => i32::MAX]);
    let wide_list =
        File { pages: vec![Page::v1(8, PLAIN, in_list(8, ints(0..8)))], ..wide.clone() };
    let root = |children: i32| fields![4 => "schema", 5 => children];
    let leaf = fields![1 => INT32, 3 => 0, 4 => "x"];
    let groups = vec![fields![3 => 0, 4 => "g", 5 => 1]; 100_000];
    let deep = list([vec![root(1)], groups, vec![leaf.clone()]].concat());
    let files = [
        ("many rows", rows(i32::MAX.into())),
        ("too many rows", rows(i64::MAX)),
        ("negative rows", rows(-1)),
        ("chunk length", sound.clone().chunk(fields![7 => i64::MAX])),
        ("chunk of 4 GiB", sound.clone().chunk(fields![7 => 1i64 << 32])),
        ("negative length", sound.clone().chunk(fields![7 => -1i64])),
        ("chunk offset", sound.clone().chunk(fields![9 => i64::MAX])),
        ("value width", wide),
        ("value width in a list", wide_list.list(8)),
        ("schema length", sound.clone().footer(fields![2 => long_list()])),
        ("row groups", sound.clone().footer(fields![4 => long_list()])),
        ("keys", sound.clone().footer(fields![5 => long_list()])),
        ("children", sound.clone().footer(fields![2 => list([root(i32::MAX), leaf])])),
        ("depth", sound.clone().footer(fields![2 => deep])),
    ];
    let mut cases = Vec::from(files.map(|(case, file)| (case.to_owned(), file.bytes())));
    for len in [u32::MAX, 500 << 20] {
        let mut file = sound.bytes();
        let at = file.len() - 8;
        file[at..at + 4].copy_from_slice(&len.to_le_bytes());
        cases.push((format!("footer of {len} bytes"), file));
    }
    cases
}

async fn refuses_absurd_claims(device: Device) {
    // Starting a device is not part of any case's time.
    let sound = File::new(INT32, [Page::plain(0..8)]).bytes();
    Scan::open(device, &sound).await.unwrap().query(WHOLE).await.unwrap();
    let pages = absurd_pages().into_iter().map(|(case, file)| (case, file.bytes(), IN_CHUNK));
    let footers = absurd_footers().into_iter().map(|(case, file)| (case, file, ""));
    for (case, file, place) in pages.chain(footers) {
        // An allocation that fails aborts, and then only this line tells the case.
        eprintln!("{case}");
        let start = Instant::now();
        refuses(device, &case, &file, WHOLE, &[place]).await;
        assert!(start.elapsed() < Duration::from_secs(20), "{case} took {:?}", start.elapsed());
    }
}

#[tokio::test]
async fn absurd_claims_on_the_gpu() {
    refuses_absurd_claims(Device::Gpu).await;
}

#[tokio::test]
async fn absurd_claims_on_the_cpu_within_one_gibibyte() {
    unsafe extern "C" {
        fn setrlimit(resource: i32, limits: *const [u64; 2]) -> i32;
    }
    /// Unlike a limit on addresses, it does not count the large test binary itself.
    const RLIMIT_DATA: i32 = 2;
    if common::child_argument().is_none() {
        common::child("capped", [("RUST_BACKTRACE", "0")]);
        return;
    }
    // SAFETY: on 64-bit Linux, `struct rlimit` is two 64-bit words.
    assert_eq!(unsafe { setrlimit(RLIMIT_DATA, &[1 << 30; 2]) }, 0);
    refuses_absurd_claims(Device::Cpu).await;
}
