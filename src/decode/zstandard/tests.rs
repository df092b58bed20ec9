//! The decoder against the `zstd` crate.

use fastrand::Rng;
use zstd::zstd_safe::CParameter;

use super::{SHORTEST, avx2, decompress};

/// Stretches of what columns hold, and of what makes rare sequences.
fn patchwork(rng: &mut Rng, len: usize) -> Vec<u8> {
    let (mut bytes, mut number) = (Vec::new(), 0u64);
    let mut shape = rng.u8(..4);
    while bytes.len() < len {
        match shape {
            0 => bytes.extend(rng.u64(..50).to_le_bytes()),
            1 => bytes.extend(rng.u64(..10_000_000).to_le_bytes()),
            2 => {
                number += rng.u64(..3);
                bytes.extend(number.to_le_bytes());
            }
            3 => bytes.extend(rng.choice(["slyly ", "final ", "deposits ", "a"]).unwrap().bytes()),
            4 => bytes.extend((0..rng.usize(..40)).map(|_| rng.u8(..))),
            5 => bytes.extend(vec![rng.u8(..); rng.usize(..40)]),
            _ => {
                let [offset, len] = [22, 17].map(|most| 1usize << rng.u8(..most));
                let offset = rng.usize(1..=offset.min(bytes.len()));
                (0..rng.usize(..len)).for_each(|_| bytes.push(bytes[bytes.len() - offset]));
            }
        }
        if rng.u16(..if shape < 6 { 600 } else { 3 }) == 0 {
            shape = rng.u8(..7);
        }
    }
    bytes.truncate(len);
    bytes
}

/// A frame and what it stands for.
fn frame(rng: &mut Rng, longest: usize) -> (Vec<u8>, Vec<u8>) {
    let len = rng.usize(SHORTEST..longest);
    let plain = patchwork(rng, len);
    let mut compressor = zstd::bulk::Compressor::new(rng.i32(-3..=19)).unwrap();
    compressor.set_parameter(CParameter::ContentSizeFlag(rng.bool())).unwrap();
    if rng.u8(..3) == 0 {
        // Small blocks often reuse the tables and trees of earlier ones.
        compressor.set_parameter(CParameter::WindowLog(rng.u32(10..14))).unwrap();
    }
    (compressor.compress(&plain).unwrap(), plain)
}

fn is_skipped() -> bool {
    let is_skipped = !*avx2::AVAILABLE;
    if is_skipped {
        eprintln!("skipped: this processor lacks AVX2 or BMI");
    }
    is_skipped
}

#[test]
fn every_prefix_is_the_crates() {
    if is_skipped() {
        return;
    }
    let (rng, mut taken) = (&mut Rng::with_seed(1), 0);
    for case in 0..200 {
        let (stored, plain) = frame(rng, if case % 10 == 0 { 600_000 } else { 30_000 });
        let len = plain.len();
        let Some(whole) = decompress(&stored, len, len) else {
            continue;
        };
        assert!(whole == plain, "case {case}");
        for want in [0, 1, rng.usize(..len), rng.usize(..len), len - 1] {
            assert!(decompress(&stored, len, want).unwrap() == plain[..want], "case {case}");
        }
        for wrong in [len - 1, len + 1] {
            assert!(decompress(&stored, wrong, wrong).is_none(), "case {case}");
        }
        taken += 1;
    }
    assert!(taken > 190, "only {taken} frames were not left to the library");
}

#[test]
fn runs_and_incompressible_blocks_follow_sequences() {
    if is_skipped() {
        return;
    }
    let rng = &mut Rng::with_seed(2);
    let mut plain = patchwork(rng, 100_000);
    plain.extend(vec![7; 400_000]);
    plain.extend((0..300_000).map(|_| rng.u8(..)));
    plain.extend((0..300_000).map(|_| rng.u8(..40)));
    plain.extend_from_within(..100_000);
    let stored = zstd::bulk::compress(&plain, 9).unwrap();
    for want in (0..=plain.len()).step_by(100_000) {
        assert!(decompress(&stored, plain.len(), want).unwrap() == plain[..want], "{want}");
    }
}

#[test]
fn damage_is_accepted_only_where_the_crate_agrees() {
    if is_skipped() {
        return;
    }
    let (rng, mut outcomes) = (&mut Rng::with_seed(3), [0; 2]);
    for case in 0..60 {
        let (sound, plain) = frame(rng, 8000);
        for _ in 0..100 {
            let (mut stored, len) = (sound.clone(), plain.len());
            let reach = if rng.bool() { 16 } else { stored.len() };
            let at = rng.usize(..reach);
            match rng.u8(..8) {
                0 => stored.truncate(at),
                1 => stored.insert(at, rng.u8(..)),
                _ => stored[at] ^= 1 << rng.u8(..8),
            }
            let want = rng.usize(..len);
            let (start, whole) = (decompress(&stored, len, want), decompress(&stored, len, len));
            outcomes[usize::from(whole.is_some())] += 1;
            if let Some(whole) = whole {
                assert!(whole == zstd::bulk::decompress(&stored, len).unwrap(), "case {case}");
                assert!(start.unwrap() == whole[..want], "case {case}");
            }
        }
    }
    assert!(outcomes.iter().all(|&count| count > 100), "{outcomes:?}");
}
