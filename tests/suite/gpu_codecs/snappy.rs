//! Snappy on the device.

use super::*;

const SNAPPY: Codec = Codec::Snappy;

#[derive(Default)]
struct Stream {
    tags: Vec<u8>,
    len: usize,
}

impl Stream {
    /// `extra` bytes after the tag hold the length.
    fn literal(&mut self, extra: usize, bytes: &[u8]) -> &mut Self {
        let code = bytes.len() - 1;
        let in_tag = if extra == 0 { code } else { 59 + extra };
        self.tags.push((in_tag as u8) << 2);
        self.tags.extend(&code.to_le_bytes()[..extra]);
        self.tags.extend(bytes);
        self.len += bytes.len();
        self
    }

    /// `extra` bytes after the tag hold the offset.
    fn copy(&mut self, extra: usize, offset: usize, len: usize) -> &mut Self {
        self.tags.push(match extra {
            1 => (offset >> 8 << 5) | ((len - 4) << 2) | 1,
            2 => ((len - 1) << 2) | 2,
            _ => ((len - 1) << 2) | 3,
        } as u8);
        self.tags.extend(&offset.to_le_bytes()[..extra]);
        self.len += len;
        self
    }

    fn finish(&self) -> Vec<u8> {
        let (mut stored, mut len) = (Vec::new(), self.len);
        while len >= 0x80 {
            stored.push(len as u8 | 0x80);
            len >>= 7;
        }
        stored.push(len as u8);
        stored.extend(&self.tags);
        stored
    }
}

/// Unlike a compressor's, these tags pay no heed to the 64 KiB marks.
fn every_tag_form(rng: &mut Rng, len: usize) -> Case {
    let mut stream = Stream::default();
    stream.literal(0, b"x");
    while stream.len < len {
        let reach = stream.len.min(1 << rng.u8(..18));
        let offset = rng.usize(1..=reach);
        match rng.usize(..12) {
            extra @ 0..5 => {
                let longest = rng.choice([4, 4, [60, 256, 700, 700, 700][extra]]);
                let len = rng.usize(1..=longest.unwrap());
                stream.literal(extra, &noise(rng, len))
            }
            5..8 => stream.copy(1, offset.min(2047), rng.usize(4..12)),
            8..10 => stream.copy(2, offset.min(65_535), rng.usize(1..=64)),
            _ => stream.copy(4, offset, rng.usize(1..=64)),
        };
    }
    Case::built(SNAPPY, stream.finish())
}

#[test]
fn agrees_with_the_crate() {
    agrees_on_every_shape_and_size(SNAPPY);
}

#[test]
fn decodes_every_tag_form() {
    let rng = &mut Rng::with_seed(4);
    let cases = [10, 300, 30_000, 200_000].map(|len| every_tag_form(rng, len));
    Device::new().assert_decodes(SNAPPY, &cases);
}

#[test]
fn a_page_whose_fragments_do_not_stand_alone_is_decoded_whole() {
    let block = noise(&mut Rng::with_seed(5), 64 * KIB);
    let (mut reaches_back, mut straddles) = (Stream::default(), Stream::default());
    reaches_back.literal(2, &block).copy(2, 1, 10);
    straddles.literal(2, &block[1..]).copy(2, 100, 10);
    let cases = [reaches_back, straddles].map(|s| Case::built(SNAPPY, s.finish()));
    Device::new().assert_decodes(SNAPPY, &cases);
}

#[test]
fn a_literal_is_shared_by_the_fragments_that_it_crosses() {
    let test = "snappy::a_literal_is_shared_by_the_fragments_that_it_crosses";
    let Some(stats) = statistics(test, |device| {
        let mut stream = Stream::default();
        stream.literal(0, b"x").literal(3, &noise(&mut Rng::with_seed(19), 250 * KIB));
        stream.copy(2, 1000, 64).literal(0, b"y");
        device.assert_decodes(SNAPPY, &[Case::built(SNAPPY, stream.finish())]);
    }) else {
        return;
    };
    assert_spread(&stats, "snappy_decode", 0.8, 1_200);
    assert_spread(&stats, "snappy_redo", 0.8, 10);
}

#[test]
fn the_longest_tags_may_start_at_any_byte_around_the_end_of_a_span() {
    let rng = &mut Rng::with_seed(20);
    let cases = (8 * KIB - 80..8 * KIB).map(|len| {
        let mut stream = Stream::default();
        stream.literal(2, &noise(rng, len)).copy(4, 7, 64).literal(0, &noise(rng, 60));
        stream.literal(4, b"z").copy(1, 9, 4);
        Case::built(SNAPPY, stream.finish())
    });
    Device::new().assert_decodes(SNAPPY, &Vec::from_iter(cases));
}

#[test]
fn a_window_may_be_full_of_the_shortest_tags() {
    let mut stream = Stream::default();
    for byte in noise(&mut Rng::with_seed(21), 5000) {
        // A guess from the wrong byte also finds only tags of two bytes, and so stays wrong.
        stream.literal(0, &[byte & !3 | 1]).copy(1, 1, 4 + usize::from(byte % 8));
    }
    Device::new().assert_decodes(SNAPPY, &[Case::built(SNAPPY, stream.finish())]);
}

#[test]
fn names_each_fault() {
    let mut device = Device::new();
    for offset in [0, 4, u32::MAX as usize] {
        let mut stream = Stream::default();
        stream.literal(0, b"abc").copy(4, offset, 4);
        device.assert_refuses(SNAPPY, &stream.finish(), 7, "a match starts outside");
    }
    device.assert_refuses(SNAPPY, b"\x02\x04a", 2, "cut short");
    device.assert_refuses(SNAPPY, b"\x01\xfc\xff\xff\xff\xffa", 1, "cut short");
    device.assert_refuses(SNAPPY, b"\x01\x00a\x00b", 1, "size");
    device.assert_refuses(SNAPPY, b"\x01\x04ab", 1, "size");
}

#[test]
fn damage_gives_an_error_or_the_same_bytes() {
    let rng = &mut Rng::with_seed(6);
    let mut cases = small_cases(SNAPPY);
    cases.push(every_tag_form(rng, 1500));
    survives_damage(SNAPPY, &cases, 1000);
    survives_damage(SNAPPY, &[Case::compressed(SNAPPY, runs(rng, 130 * KIB))], 30);
}

#[test]
fn a_4_mb_page_is_spread_over_many_warps() {
    let test = "snappy::a_4_mb_page_is_spread_over_many_warps";
    let Some(stats) = statistics(test, |device| {
        let plain = text(&mut Rng::with_seed(7), 4096 * KIB);
        device.assert_decodes(SNAPPY, &[Case::compressed(SNAPPY, plain)]);
    }) else {
        return;
    };
    assert_eq!(stats.kernels["snappy_decode"].warps, 64);
    assert_spread(&stats, "snappy_probe", 0.8, 2_000);
    // Room to parse again three of the 185 spans, whose first tag was guessed wrongly.
    assert_spread(&stats, "snappy_stitch", 0.8, 5_000);
    assert_spread(&stats, "snappy_decode", 0.8, 25_000);
    assert_spread(&stats, "snappy_redo", 0.8, 10);
}
