//! Every path against `snap`, on seeded data and on streams that no compressor writes.

use fastrand::Rng;
use itertools::Itertools;

use super::{Fault, Path, capacity, literal_start};

/// Those that this processor can run.
fn paths() -> Vec<Path> {
    match Path::best() {
        Path::Portable => vec![Path::Portable],
        #[cfg(target_arch = "x86_64")]
        Path::Avx2 => vec![Path::Portable, Path::Avx2],
        #[cfg(target_arch = "x86_64")]
        Path::Avx512 => vec![Path::Portable, Path::Avx2, Path::Avx512],
    }
}

fn compress(plain: &[u8]) -> Vec<u8> {
    snap::raw::Encoder::new().compress_vec(plain).unwrap()
}

fn decompress(path: Path, src: &[u8], len: usize, want: usize) -> Result<Vec<u8>, Fault> {
    let room = capacity(len, want);
    let mut out = vec![0xa5; room + 128];
    let written = path.decompress(src, &mut out[64..][..room], len, want);
    assert_eq!([&out[..64], &out[64 + room..]], [[0xa5; 64]; 2]);
    Ok(out[64..][..written?].to_vec())
}

fn extract(
    path: Path,
    src: &[u8],
    len: usize,
    base: usize,
    width: usize,
    indices: &[u32],
) -> Result<Vec<u8>, Fault> {
    let mut out = vec![0xa5; indices.len() * width];
    super::extract::extract(path, src, len, base, width, indices, &mut out).map(|()| out)
}

/// A base, a width, and up to `count` indices within `len` bytes.
fn choose(rng: &mut Rng, len: usize, count: usize) -> (usize, usize, Vec<u32>) {
    let (base, width) = (rng.usize(..=len.min(9)), [1, 4, 7, 8, 12, 16][rng.usize(..6)]);
    let values = (len - base) / width;
    let mut indices: Vec<_> = (0..count.min(values)).map(|_| rng.u32(..values as u32)).collect();
    indices.sort_unstable();
    indices.dedup();
    (base, width, indices)
}

fn gather(plain: &[u8], base: usize, width: usize, indices: &[u32]) -> Vec<u8> {
    let value = |&index: &u32| &plain[base + index as usize * width..][..width];
    indices.iter().flat_map(value).copied().collect()
}

/// Checks the whole stream, some prefixes and some extractions.
fn check(rng: &mut Rng, src: &[u8], plain: &[u8]) {
    let len = plain.len();
    for path in paths() {
        for want in [len, len.saturating_sub(1), rng.usize(..=len), 0] {
            assert!(
                decompress(path, src, len, want).unwrap() == plain[..want],
                "{path:?}, {want} of {len}"
            );
        }
        for count in [1, 6, 500] {
            let (base, width, indices) = choose(rng, len, count);
            let values = extract(path, src, len, base, width, &indices);
            assert_eq!(values, Ok(gather(plain, base, width, &indices)), "{path:?}");
        }
    }
}

const SHAPES: usize = 9;

/// Data that leads to each style of replay, and to detours.
fn shape(rng: &mut Rng, shape: usize, len: usize) -> Vec<u8> {
    let mut plain = Vec::new();
    let mut key = 0u64;
    while plain.len() < len {
        let mut seeded = Rng::with_seed(rng.u64(..200));
        let mut word =
            |longest| (0..seeded.usize(2..longest)).map(|_| seeded.u8(..)).collect::<Vec<_>>();
        key += rng.u64(1..4);
        match shape {
            0 => plain.extend(rng.u64(..10_000_000).to_le_bytes()),
            1 => plain.extend(key.to_le_bytes()),
            2 => plain.extend(key.to_le_bytes().repeat(rng.usize(1..12))),
            3 => plain.extend(word(10)),
            4 => plain.extend(word(30)),
            5 => plain.extend(word(200)),
            6 => plain.extend(word(24).repeat(rng.usize(1..9))),
            7 => plain.extend([0; 64]),
            _ => plain.push(rng.u8(..)),
        }
    }
    plain.truncate(len);
    plain
}

/// A stream written a tag at a time, and what it stands for.
#[derive(Default)]
struct Builder {
    tags: Vec<u8>,
    plain: Vec<u8>,
}

impl Builder {
    /// The length takes `extra` bytes after the first.
    fn literal(&mut self, rng: &mut Rng, len: usize, extra: usize) {
        self.tags.push((if extra == 0 { len - 1 } else { 59 + extra } << 2) as u8);
        self.tags.extend(&(len - 1).to_le_bytes()[..extra]);
        let start = self.plain.len();
        self.plain.extend((0..len).map(|_| rng.u8(..)));
        self.tags.extend(&self.plain[start..]);
    }

    /// The offset takes `extra` bytes. A bad offset makes zeros.
    fn copy(&mut self, len: usize, offset: usize, extra: usize) {
        self.tags.push(match extra {
            1 => (offset >> 8 << 5) | (len - 4) << 2 | 1,
            2 => (len - 1) << 2 | 2,
            _ => (len - 1) << 2 | 3,
        } as u8);
        self.tags.extend(&offset.to_le_bytes()[..extra]);
        for _ in 0..len {
            let from = self.plain.get(self.plain.len().wrapping_sub(offset));
            self.plain.push(from.copied().unwrap_or(0));
        }
    }

    /// Adds tags of every form. Their mix changes now and then, so styles meet tags that they
    /// were not chosen for.
    fn grow(&mut self, rng: &mut Rng, len: usize) {
        let end = self.plain.len() + len;
        while self.plain.len() < end {
            let longest = [1, 8, 16, 32, 64][rng.usize(..5)];
            let furthest = [2, 20, 2047, 65_535][rng.usize(..4)];
            let rarity = [4, 100, 10_000][rng.usize(..3)];
            for _ in 0..rng.usize(1..200) {
                let (len, made) = (rng.usize(1..=longest), self.plain.len());
                let offset = rng.usize(1..=furthest.min(made).max(1));
                match (rng.usize(..rarity) == 0, made == 0 || rng.u8(..3) == 0) {
                    (true, true) => self.literal(rng, len * 4, 1 + offset % 4),
                    (false, true) => self.literal(rng, len.min(60), 0),
                    (true, false) => self.copy(len, rng.usize(1..=made), 4),
                    _ if (4..12).contains(&len) && offset < 2048 => self.copy(len, offset, 1),
                    _ => self.copy(len, offset, 2),
                }
            }
        }
    }

    fn stream(&self) -> Vec<u8> {
        let mut stream = Vec::new();
        let mut len = self.plain.len();
        while len >= 0x80 {
            stream.push(len as u8 | 0x80);
            len >>= 7;
        }
        [&stream[..], &[len as u8], &self.tags].concat()
    }
}

#[test]
fn decodes_what_snap_writes() {
    let rng = &mut Rng::with_seed(1);
    for kind in 0..SHAPES {
        for len in [0, 1, 17, 600, 5000, 65_536, 140_000] {
            let plain = shape(rng, kind, len);
            check(rng, &compress(&plain), &plain);
        }
    }
}

#[test]
fn decodes_every_tag_form() {
    let rng = &mut Rng::with_seed(2);
    for len in [100, 3000, 20_000, 150_000].repeat(6) {
        let mut built = Builder::default();
        built.grow(rng, len);
        let stream = built.stream();
        assert!(snap::raw::Decoder::new().decompress_vec(&stream).unwrap() == built.plain);
        check(rng, &stream, &built.plain);
    }
}

#[test]
fn decodes_every_near_copy() {
    let rng = &mut Rng::with_seed(3);
    for filler in [(4, 8), (4, 70), (12, 70), (30, 70), (64, 70), (64, 8)] {
        let mut built = Builder::default();
        built.literal(rng, 70, 1);
        for (len, offset) in (1..=64).flat_map(|len| (1..=66).map(move |offset| (len, offset))) {
            built.literal(rng, 3, 0);
            built.copy(len, offset, 2);
            built.copy(filler.0, filler.1, 2);
        }
        check(rng, &built.stream(), &built.plain);
    }
}

#[test]
fn blocks_may_depend_on_each_other() {
    let rng = &mut Rng::with_seed(4);
    for first in [65_536, 65_530, 70_000] {
        let mut built = Builder::default();
        built.literal(rng, first, 3);
        (0..2000).for_each(|_| built.copy(40, 65_530, 2));
        check(rng, &built.stream(), &built.plain);
    }
}

#[test]
fn gives_every_prefix_and_every_value() {
    let rng = &mut Rng::with_seed(5);
    let mut built = Builder::default();
    built.grow(rng, 2000);
    let numbers = shape(rng, 0, 3000);
    for (src, plain) in [(built.stream(), built.plain), (compress(&numbers), numbers)] {
        for (path, end) in paths()
            .into_iter()
            .flat_map(|path| (4..plain.len().min(3000)).map(move |end| (path, end)))
        {
            assert!(decompress(path, &src, plain.len(), end).unwrap() == plain[..end]);
            assert_eq!(
                extract(path, &src, plain.len(), end - 4, 4, &[0]).unwrap(),
                plain[end - 4..end]
            );
        }
    }
}

#[test]
fn extracts_values_that_span_blocks() {
    let rng = &mut Rng::with_seed(6);
    for kind in [0, 1, 8] {
        let plain = shape(rng, kind, 70_000);
        let src = compress(&plain);
        for (path, base) in
            paths().into_iter().flat_map(|path| (65_523..65_538).map(move |base| (path, base)))
        {
            assert_eq!(
                extract(path, &src, plain.len(), base, 12, &[0, 2]),
                Ok(gather(&plain, base, 12, &[0, 2]))
            );
        }
    }
}

#[test]
fn refuses_offsets_just_out_of_range() {
    let rng = &mut Rng::with_seed(7);
    for round in 0..300 {
        let mut built = Builder::default();
        built.grow(rng, round * 10);
        let made = built.plain.len();
        let offset = [0, made, made + 1][round % 3];
        built.copy(rng.usize(1..=64), offset, 2);
        built.grow(rng, 2000);
        let len = built.plain.len();
        for path in paths() {
            assert_eq!(
                decompress(path, &built.stream(), len, len).is_ok(),
                (1..=made).contains(&offset)
            );
        }
    }
}

#[test]
fn agrees_with_snap_on_damage() {
    let rng = &mut Rng::with_seed(8);
    for round in 0..1500 {
        let mut built = Builder::default();
        let (mut src, len) = if round % 2 == 0 {
            built.grow(rng, 3000);
            (built.stream(), built.plain.len())
        } else {
            (compress(&shape(rng, round % SHAPES, 3000)), 3000)
        };
        let at = rng.usize(..src.len());
        match rng.u8(..6) {
            0 => src.truncate(at),
            1 => src.extend([0, 0].repeat(rng.usize(1..200))),
            2 => src.insert(at, rng.u8(..)),
            3 => src[at] ^= 1 << rng.u8(..8),
            _ => src[at] = rng.u8(..),
        }
        let mut plain = vec![0; len];
        let valid = snap::raw::Decoder::new().decompress(&src, &mut plain) == Ok(len);
        let want = rng.usize(..len);
        let (base, width, indices) = choose(rng, len, 2);
        let mut starts = paths().into_iter().map(|path| {
            assert!(
                decompress(path, &src, len, len).ok().as_ref() == valid.then_some(&plain),
                "{path:?}, round {round}"
            );
            let values = extract(path, &src, len, base, width, &indices);
            assert!(!valid || values == Ok(gather(&plain, base, width, &indices)));
            decompress(path, &src, len, want)
        });
        assert!(starts.all_equal(), "round {round}");
    }
}

#[test]
fn checks_lengths_and_arguments() {
    let src = compress(&[7; 1000]);
    for path in paths() {
        assert!(decompress(path, &src, 999, 10).is_err());
        assert!(decompress(path, &src, 1001, 10).is_err());
        assert!(decompress(path, &[], 0, 0).is_err());
        assert!(decompress(path, &[0, 0, 0], 0, 0).is_err());
        assert!(decompress(path, &[9, 0xfc, 0xff, 0xff, 0xff, 0xff, 0], 9, 9).is_err());
        assert!(path.decompress(&src, &mut [0; 999], 1000, 1000).is_err());
        assert_eq!(path.decompress(&src, &mut [0; 1000], 1000, 2000), Ok(1000));
        assert_eq!(extract(path, &src, 1000, 1, 4, &[249]), Err(Fault::TRUNCATED));
        assert_eq!(extract(path, &src, 1000, usize::MAX, 4, &[1]), Err(Fault::TRUNCATED));
        assert!(extract(path, &src, 1000, 0, 4, &[900, 1]).is_err());
        assert_eq!(extract(path, &src, 1000, 0, 0, &[1]), Ok(vec![]));
    }
}

#[test]
fn finds_a_lone_literal() {
    let rng = &mut Rng::with_seed(9);
    for (len, extra) in [(1, 0), (60, 0), (61, 1), (300, 2), (70_000, 3), (5, 4)] {
        let mut built = Builder::default();
        built.literal(rng, len, extra);
        let src = built.stream();
        assert_eq!(literal_start(&src, len), Some(src.len() - len));
        assert_eq!(literal_start(&src, len + 1), None);
        assert_eq!(literal_start(&src[..src.len() - 1], len), None);
        assert_eq!(literal_start(&[&src[..], &[0]].concat(), len), None);
        built.copy(4, 1, 1);
        assert_eq!(literal_start(&built.stream(), len + 4), None);
    }
}
