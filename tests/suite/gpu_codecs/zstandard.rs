//! zstd on the device.

use zstd::zstd_safe::CParameter;

use super::*;

const ZSTD: Codec = Codec::Zstd;
const MAGIC: [u8; 4] = [0x28, 0xb5, 0x2f, 0xfd];
const RAW: usize = 0;
const RUN: usize = 1;
const COMPRESSED: usize = 2;
const TREELESS: usize = 3;

fn compressed(plain: Vec<u8>, level: i32, parameters: &[CParameter]) -> Case {
    let mut compressor = zstd::bulk::Compressor::new(level).unwrap();
    for &parameter in parameters {
        compressor.set_parameter(parameter).unwrap();
    }
    let stored = compressor.compress(&plain).unwrap();
    Case { stored, plain }
}

/// Blocks of 1 KiB, which often reuse the tables of earlier ones.
fn small_blocks(plain: Vec<u8>, level: i32) -> Case {
    let parameters = [CParameter::WindowLog(10), CParameter::ContentSizeFlag(false)];
    compressed(plain, level, &parameters)
}

/// A frame with a window of 1 MiB and no optional field. A block is its kind, size and body.
fn frame(blocks: &[(usize, usize, &[u8])]) -> Vec<u8> {
    let mut stored = [&MAGIC[..], &[0, 10 << 3]].concat();
    for (index, &(kind, size, body)) in blocks.iter().enumerate() {
        let header = size << 3 | kind << 1 | usize::from(index + 1 == blocks.len());
        stored.extend(&header.to_le_bytes()[..3]);
        stored.extend(body);
    }
    stored
}

fn block(body: &[u8]) -> (usize, usize, &[u8]) {
    (COMPRESSED, body.len(), body)
}

/// A backward stream of values and their widths, in the order that they are read.
fn backward_bits(fields: impl IntoIterator<Item = (usize, usize)>) -> Vec<u8> {
    let mut bits = vec![1];
    for (value, width) in fields {
        bits.extend((0..width).rev().map(|bit| (value >> bit & 1) as u8));
    }
    let byte = |bits: &[u8]| bits.iter().fold(0, |byte, bit| byte << 1 | bit);
    bits.rchunks(8).map(byte).collect()
}

/// A block whose sequences all have the same three codes, and a run for literals. Each takes
/// `literals`, which is below 16, and copies 3 bytes. The offsets are as coded.
fn one_code_block(literals: usize, offsets: &[usize], repeats_tables: bool) -> Vec<u8> {
    let (count, code) = (offsets.len(), offsets[0].ilog2() as usize);
    let header = (literals * count + 1) << 4 | 3 << 2 | RUN;
    let mut body = [&header.to_le_bytes()[..3], &[count as u8]].concat();
    match count {
        ..128 => body.push(count as u8),
        128..0x7f00 => body.extend((count as u16 | 0x8000).to_be_bytes()),
        _ => body.extend(&((count - 0x7f00) << 8 | 0xff).to_le_bytes()[..3]),
    }
    if repeats_tables {
        body.push(0b1111_1100);
    } else {
        body.extend([0b0101_0100, literals as u8, code as u8, 0]);
    }
    body.extend(backward_bits(offsets.iter().map(|&value| (value, code))));
    body
}

/// A block of only literals, in one stream. `tree` is empty to reuse the last one.
fn huffman_block(tree: &[u8], codes: &[(usize, usize)]) -> Vec<u8> {
    let stored = [tree, &backward_bits(codes.iter().copied())].concat();
    let kind = if tree.is_empty() { TREELESS } else { COMPRESSED };
    let header = stored.len() << 14 | codes.len() << 4 | kind;
    [&header.to_le_bytes()[..3], &stored, &[0]].concat()
}

fn built_cases(rng: &mut Rng) -> Vec<Case> {
    let history = noise(rng, 2000);
    let history = (RAW, history.len(), &history[..]);
    let mut offsets = |count, range: std::ops::Range<usize>| {
        Vec::from_iter(iter::repeat_with(|| rng.usize(range.clone())).take(count))
    };
    let far = one_code_block(1, &offsets(130, 1024..2000), false);
    let far_again = one_code_block(1, &offsets(5, 1024..2000), true);
    let mut frames = vec![
        frame(&[(RAW, 0, b""), (RUN, 700, b"r"), (RUN, 0, b"s"), history]),
        frame(&[history, block(&far), (RUN, 3, b"r"), block(&far_again)]),
    ];
    // Without literals, each repeat code means the next one, and 3 means the latest less one.
    for (literals, repeats) in [(0, 1..2), (0, 2..4), (2, 1..2), (2, 2..4)] {
        let repeats = one_code_block(literals, &offsets(100, repeats), false);
        frames.push(frame(&[history, block(&far), block(&repeats)]));
    }

    // Weights written directly. The codes of the first tree are 1, 00 and 01.
    let codes = [(1, 1), (0, 2), (1, 2)];
    let mixed = Vec::from_iter(offsets(900, 0..3).into_iter().map(|i| codes[i]));
    let even = Vec::from_iter(offsets(1000, 0..8).into_iter().map(|code| (code, 3)));
    // Among zeros a misplaced reader never falls into step, so the lanes correct each other.
    let stubborn = Vec::from_iter((0..1000).map(|i| (usize::from(i % 900 == 5), 3)));
    frames.push(frame(&[
        block(&huffman_block(&[129, 0x21], &mixed)),
        block(&huffman_block(&[], &mixed[..7])),
        block(&huffman_block(&[134, 0x11, 0x11, 0x11, 0x10], &even)),
        block(&huffman_block(&[131, 0x11, 0x11], &stubborn)),
    ]));
    Vec::from_iter(frames.into_iter().map(|stored| Case::built(ZSTD, stored)))
}

#[test]
fn agrees_with_the_crate() {
    agrees_on_every_shape_and_size(ZSTD);
}

#[test]
fn agrees_at_every_level() {
    let rng = &mut Rng::with_seed(10);
    let mut cases = Vec::new();
    for level in [-50, -5, -1].into_iter().chain(1..=22) {
        for shape in SHAPES {
            let len = rng.usize(..12 * KIB);
            cases.push(compressed(shape(rng, len), level, &[]));
        }
        cases.push(small_blocks(patchwork(rng, 20 * KIB), level));
    }
    Device::new().assert_decodes(ZSTD, &cases);
}

#[test]
fn decodes_full_blocks_and_long_sequences() {
    let rng = &mut Rng::with_seed(11);
    let mut cases = Vec::from(SHAPES.map(|shape| compressed(shape(rng, 270 * KIB), 9, &[])));
    cases.push(compressed(sorted_integers(rng, 270 * KIB), 19, &[]));
    let mut doubled = Vec::new();
    for log in 2..18 {
        doubled.extend(noise(rng, (1 << log) - (1 << log) / 4).repeat(2));
    }
    cases.push(compressed(doubled, 19, &[]));
    let many = one_code_block(0, &vec![1; 0x7f00 + 300], false);
    cases.push(Case::built(ZSTD, frame(&[(RAW, 4, b"abcd"), block(&many)])));
    Device::new().assert_decodes(ZSTD, &cases);
}

#[test]
fn decodes_the_modes_that_compressors_seldom_choose() {
    Device::new().assert_decodes(ZSTD, &built_cases(&mut Rng::with_seed(12)));
}

fn several_frames(rng: &mut Rng, lens: impl Iterator<Item = usize>) -> Case {
    let mut stored = Vec::new();
    for (index, len) in lens.enumerate() {
        let parameters =
            [CParameter::ChecksumFlag(index % 5 != 4), CParameter::ContentSizeFlag(rng.bool())];
        stored.extend(compressed(text(rng, len), 3, &parameters).stored);
        if index % 3 == 0 {
            let skipped = rng.u8(..9);
            stored.extend([0x50 + rng.u8(..16), 0x2a, 0x4d, 0x18, skipped, 0, 0, 0]);
            stored.extend(noise(rng, skipped.into()));
        }
    }
    Case::built(ZSTD, stored)
}

#[test]
fn decodes_several_frames_and_checks_their_sums() {
    let rng = &mut Rng::with_seed(13);
    let cases =
        [several_frames(rng, 0..70), several_frames(rng, [5003, 5000, 256, 70_000].into_iter())];
    Device::new().assert_decodes(ZSTD, &cases);
}

#[test]
fn reads_every_width_of_header_field() {
    let cases = [0, 1, 2, 3].map(|code| {
        let size = if code == 1 { 44_u64 } else { 300 }.to_le_bytes();
        let mut stored = frame(&[(RUN, 300, b"r")]);
        stored[4] = (code << 6 | code) as u8;
        let no_dictionary = vec![0; [0, 1, 2, 4][code]];
        stored.splice(6..6, [&no_dictionary, &size[..[0, 2, 4, 8][code]]].concat());
        Case::built(ZSTD, stored)
    });
    Device::new().assert_decodes(ZSTD, &cases);
}

#[test]
fn names_each_fault() {
    let mut device = Device::new();
    let mut refuses = |stored: &[u8], len, why| device.assert_refuses(ZSTD, stored, len, why);
    let plain = frame(&[(RAW, 3, b"abc")]);
    refuses(&plain[1..], 3, "frame header");
    refuses(&plain[..plain.len() - 1], 3, "cut short");
    refuses(&[&plain[..], &[0]].concat(), 3, "cut short");
    refuses(&[&MAGIC, &[1, 0, 9][..], &plain[6..]].concat(), 3, "dictionary");
    refuses(&frame(&[(3, 0, b"")]), 1, "block header");
    let too_large = 128 * KIB + 1;
    refuses(&frame(&[(RUN, too_large, b"r")]), too_large, "block header");

    let mut summed = compressed(b"abc".to_vec(), 3, &[CParameter::ChecksumFlag(true)]).stored;
    *summed.last_mut().unwrap() ^= 1;
    refuses(&summed, 3, "checksum");

    // Nothing carries over from one frame to the next.
    let first = frame(&[
        block(&huffman_block(&[129, 0x21], &[(1, 1); 20])),
        block(&one_code_block(1, &[1], false)),
    ]);
    for (body, why) in [
        (huffman_block(&[], &[(1, 1); 4]), "literals"),
        (one_code_block(1, &[1], true), "sequences"),
        (one_code_block(1, &[5], false), "a match starts outside"),
    ] {
        refuses(&[&first[..], &frame(&[block(&body)])].concat(), 100, why);
    }
    for offset in [3, u32::MAX as usize] {
        let body = one_code_block(0, &[offset], false);
        let stored = frame(&[(RAW, 3, b"abc"), block(&body)]);
        refuses(&stored, 7, "a match starts outside");
    }
}

#[test]
fn damage_gives_an_error_or_the_same_bytes() {
    let rng = &mut Rng::with_seed(14);
    let mut cases = small_cases(ZSTD);
    cases.extend([text, sorted_integers].map(|shape| small_blocks(shape(rng, 3000), 19)));
    cases.push(several_frames(rng, [200, 0, 300].into_iter()));
    cases.extend(built_cases(rng).split_off(4));
    survives_damage(ZSTD, &cases, 5000);
}

/// Blocks of a few bytes, of every kind, that lean on the tables and offsets of the first two.
fn tiny_blocks(rng: &mut Rng, count: usize) -> Case {
    let history = noise(rng, 4000);
    let tree = huffman_block(&[129, 0x21], &[(1, 1); 3]);
    let (far, tables) = (one_code_block(1, &[3000; 3], false), one_code_block(0, &[2], false));
    let treeless = huffman_block(&[], &[(0, 2), (1, 1)]);
    let (third, less_one) = (one_code_block(0, &[2], true), one_code_block(0, &[3, 3], true));
    let tiny = [
        (RAW, 0, &b""[..]),
        (RAW, 1, b"a"),
        (RUN, 2, b"r"),
        block(&treeless),
        block(&third),
        block(&less_one),
    ];
    let mut blocks = vec![(RAW, 4000, &history[..]), block(&tree), block(&far), block(&tables)];
    blocks.extend(iter::repeat_with(|| tiny[rng.usize(..tiny.len())]).take(count));
    Case::built(ZSTD, frame(&blocks))
}

#[test]
fn the_work_for_tiny_blocks_is_in_proportion_to_their_number() {
    const BLOCKS: u64 = 1500;
    let test = "zstandard::the_work_for_tiny_blocks_is_in_proportion_to_their_number";
    let Some(stats) = statistics(test, |device| {
        device.assert_decodes(ZSTD, &[tiny_blocks(&mut Rng::with_seed(18), BLOCKS as usize)]);
    }) else {
        return;
    };
    // A block finds the tables it repeats without a search through those before it.
    assert_spread(&stats, "zstd_literals", 0.5, 400);
    assert_spread(&stats, "zstd_sequences", 0.5, 1000);
    assert_spread(&stats, "zstd_execute", 0.5, 100 * BLOCKS);
}

#[test]
fn a_page_takes_no_more_memory_than_its_sizes_justify() {
    let mut device = Device::new();
    let shortest = frame(&vec![(RUN, 1, &b"r"[..]); 300]);
    device.assert_decodes(ZSTD, &[Case::built(ZSTD, shortest)]);
    device.assert_refuses(ZSTD, &frame(&vec![(RUN, 128 * KIB, &b"r"[..]); 300]), 1000, "size");
    let many = one_code_block(0, &vec![1; 40_000], false);
    device.assert_refuses(ZSTD, &frame(&vec![block(&many); 300]), 1000, "size");
}

#[test]
fn the_first_faulty_block_is_the_one_reported() {
    let mut device = Device::new();
    let far = one_code_block(1, &[100], false);
    let spare_bit = huffman_block(&[129, 0x21], &[(3, 2)]);
    let mut unread = one_code_block(1, &[1], false);
    unread.push(1);
    let faults = [(far, "a match starts outside"), (spare_bit, "literals"), (unread, "sequences")];
    for (first, why) in &faults {
        for (second, _) in &faults {
            device.assert_refuses(ZSTD, &frame(&[block(first), block(second)]), 100, why);
        }
    }
}

/// A block of `count` equal sequences, with these codes of literal length, offset and match length.
/// Their `bits` extra bits are zeros, and the block has `literals` literals.
fn wide_block(literals: usize, count: u16, codes: [u8; 3], bits: usize) -> Vec<u8> {
    let header = (literals << 4 | 3 << 2 | RUN).to_le_bytes();
    let stream = backward_bits(iter::repeat_n((0, 1), usize::from(count) * bits));
    [&header[..3], b"r", &(count | 0x8000).to_be_bytes(), &[0b0101_0100], &codes, &stream].concat()
}

#[test]
fn a_block_may_not_make_more_than_its_frame_allows() {
    let mut device = Device::new();
    let history = (RAW, 8, &b"abcdefgh"[..]);
    // Matches of 65,539 bytes, which come to nearly 2 GiB.
    let stored = frame(&[history, block(&wide_block(0, 0x7eff, [0, 0, 52], 16))]);
    device.assert_refuses(ZSTD, &stored, 1024 * KIB, "block header");

    // One match of 1,027 bytes is sound, until the window is 1 KiB.
    let mut case = Case::built(ZSTD, frame(&[history, block(&wide_block(0, 1, [0, 0, 46], 10))]));
    device.assert_decodes(ZSTD, &[case.clone()]);
    case.stored[5] = 0;
    device.assert_refuses(ZSTD, &case.stored, case.plain.len(), "block header");
}

#[test]
fn sequences_of_many_bits_are_read_to_the_end_of_their_stream() {
    let mut device = Device::new();
    for offset_code in 16..32 {
        // 64 literals and a match of 131 bytes take 6 and 7 extra bits.
        let body = wide_block(64 * 300, 300, [25, offset_code, 43], 13 + usize::from(offset_code));
        // Offsets are checked only if the whole stream has been found sound.
        device.assert_refuses(ZSTD, &frame(&[block(&body)]), 195 * 300, "a match starts outside");
    }
}

/// Decodes a page of 1 MiB at level 3. `one_warp` is the longest thread of a kernel that decodes
/// the same page from start to end with one warp, measured at commit 4fbf26e.
fn takes_a_quarter_of_one_warp(test: &str, shape: Shape, one_warp: u64) -> Option<Stats> {
    let stats = statistics(&format!("zstandard::{test}"), |device| {
        let plain = shape(&mut Rng::with_seed(17), 1024 * KIB);
        device.assert_decodes(ZSTD, &[Case::compressed(ZSTD, plain)]);
    })?;
    assert!(stats.checks && stats.kernels.values().all(|kernel| kernel.launches == 1));
    let longest: u64 = stats.kernels.values().map(|kernel| kernel.longest_thread).sum();
    assert!(longest <= one_warp / 4, "{:?}", stats.kernels);

    // The page has eight or more blocks. They share warps, and no lane has more than one.
    let sequences = &stats.kernels["zstd_sequences"];
    assert!(sequences.warps <= 2, "{sequences:?}");
    assert!(sequences.work >= 7 * sequences.longest_thread, "{sequences:?}");
    assert!(stats.kernels["zstd_execute"].lane_utilisation >= 0.8);
    Some(stats)
}

#[test]
fn a_large_page_of_text_is_spread() {
    takes_a_quarter_of_one_warp("a_large_page_of_text_is_spread", text, 1_088_886);
}

#[test]
fn a_large_page_of_sorted_integers_is_spread() {
    let test = "a_large_page_of_sorted_integers_is_spread";
    takes_a_quarter_of_one_warp(test, sorted_integers, 1_296_427);
}

#[test]
fn a_large_page_of_random_integers_is_spread() {
    let test = "a_large_page_of_random_integers_is_spread";
    if let Some(stats) = takes_a_quarter_of_one_warp(test, random_integers, 687_370) {
        assert_eq!(stats.kernels["zstd_literals"].warps, 8);
    }
}

#[test]
fn all_lanes_decode_huffman_streams() {
    let Some(stats) = statistics("zstandard::all_lanes_decode_huffman_streams", |device| {
        let rng = &mut Rng::with_seed(16);
        let six_bits = filled(128 * KIB, |out| out.push(rng.u8(..64)));
        let cases = [skewed(rng, 128 * KIB), six_bits].map(|plain| compressed(plain, 1, &[]));
        device.assert_decodes(ZSTD, &cases);
    }) else {
        return;
    };
    assert_spread(&stats, "zstd_literals", 0.8, 22_000);
}
