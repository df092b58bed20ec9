//! The decompression kernels, against the crates that implement the same formats.

use std::process::Command;
use std::sync::Arc;
use std::{env, iter};

use cudarc::driver::{
    CudaContext, CudaFunction, CudaSlice, CudaStream, DevicePtr, DriverError, result,
};
use cudarc::nvrtc::Ptx;
use datafusion_hybrid_scan::decode::Codec;
use datafusion_hybrid_scan::decode::gpu::codec::{self, Job, Launcher};
use fastrand::Rng;

use crate::emulator::{Stats, emulator_env, ensure_gpu};

const KIB: usize = 1024;
const NO_ERROR: u64 = u64::MAX;

/// Gives every buffer its own allocation, so that the emulator's bounds are exact.
struct Device {
    stream: Arc<CudaStream>,
    kernels: Vec<(&'static str, CudaFunction)>,
    buffers: Vec<CudaSlice<u8>>,
    allocated: usize,
}

impl Device {
    fn new() -> Self {
        ensure_gpu();
        let context = CudaContext::new(0).unwrap();
        let mut kernels = Vec::new();
        for (_, ptx, names) in codec::MODULES {
            let module = context.load_module(Ptx::from_src(*ptx)).unwrap();
            kernels.extend(names.iter().map(|&n| (n, module.load_function(n).unwrap())));
        }
        Self { stream: context.new_stream().unwrap(), kernels, buffers: Vec::new(), allocated: 0 }
    }

    fn keep(&mut self, buffer: CudaSlice<u8>) -> u64 {
        let (address, _) = buffer.device_ptr(&self.stream);
        self.allocated += buffer.len();
        self.buffers.push(buffer);
        address
    }

    fn download(&self, address: u64, len: usize) -> Vec<u8> {
        let holds = |buffer: &&CudaSlice<u8>| buffer.device_ptr(&self.stream).0 == address;
        let buffer = self.buffers.iter().find(holds).unwrap();
        let mut bytes = self.stream.clone_dtoh(buffer).unwrap();
        self.stream.synchronize().unwrap();
        bytes.truncate(len);
        bytes
    }

    /// Decompresses in one call. The error is the lowest faulty page with its message.
    fn decompress(
        &mut self,
        codec: Codec,
        pages: &[(&[u8], usize)],
    ) -> Result<Vec<Vec<u8>>, (usize, &'static str)> {
        self.buffers.clear();
        let mut jobs = Vec::new();
        for (page, &(stored, len)) in pages.iter().enumerate() {
            let skew = (page + stored.len()) % 16;
            let padded = [&[0xff; 16][..skew], stored].concat();
            let src = self.upload(&padded).unwrap() + skew as u64;
            let dst = self.scratch(len).unwrap();
            let (src_len, dst_len) = (stored.len() as u32, len as u32);
            jobs.push(Job::new(src, src_len, dst, dst_len, page as u32));
        }
        let error = self.upload(&NO_ERROR.to_le_bytes()).unwrap();
        self.allocated = 0;
        codec::decompress(self, codec, jobs.clone(), error).unwrap();
        let bound = pages.iter().map(|page| codec::scratch_len(codec, page.1));
        assert!(self.allocated <= bound.sum());

        let word = u64::from_le_bytes(self.download(error, 8).try_into().unwrap());
        if word != NO_ERROR {
            return Err(((word >> 32) as usize, codec::cause(word as u32)));
        }
        let output = |job: &Job| self.download(job.dst, job.dst_len as usize);
        Ok(jobs.iter().map(output).collect())
    }

    #[track_caller]
    fn assert_decodes(&mut self, codec: Codec, cases: &[Case]) {
        let pages = cases.iter().map(|c| (&c.stored[..], c.plain.len()));
        let outputs = self.decompress(codec, &Vec::from_iter(pages)).unwrap();
        for (page, (case, output)) in iter::zip(cases, outputs).enumerate() {
            let wrong = iter::zip(&case.plain, &output).position(|(a, b)| a != b);
            assert_eq!(wrong, None, "{codec:?}, page {page}");
        }
    }

    #[track_caller]
    fn assert_refuses(&mut self, codec: Codec, stored: &[u8], len: usize, why: &str) {
        let Err((_, message)) = self.decompress(codec, &[(stored, len)]) else {
            panic!("{codec:?} accepts a page, instead of: {why}");
        };
        assert!(message.contains(why), "{codec:?}: {message}");
    }
}

impl Launcher for Device {
    type Error = DriverError;

    fn upload(&mut self, bytes: &[u8]) -> Result<u64, DriverError> {
        if bytes.is_empty() {
            return self.scratch(0);
        }
        let buffer = self.stream.clone_htod(bytes)?;
        self.stream.synchronize()?;
        Ok(self.keep(buffer))
    }

    fn scratch(&mut self, len: usize) -> Result<u64, DriverError> {
        // SAFETY: every bit pattern is a byte.
        let buffer = unsafe { self.stream.alloc(len.max(1)) }?;
        Ok(self.keep(buffer))
    }

    fn launch(
        &mut self,
        kernel: &'static str,
        blocks: u32,
        threads: u32,
        args: &[u8],
    ) -> Result<(), DriverError> {
        let (_, function) = self.kernels.iter().find(|k| k.0 == kernel).unwrap();
        // SAFETY: `args` is the kernel's one parameter, and the buffers it names are still kept.
        unsafe {
            result::launch_kernel(
                function.cu_function(),
                (blocks, 1, 1),
                (threads, 1, 1),
                0,
                self.stream.cu_stream(),
                &mut [args.as_ptr().cast_mut().cast()],
            )
        }
    }
}

#[derive(Clone)]
struct Case {
    stored: Vec<u8>,
    plain: Vec<u8>,
}

impl Case {
    fn compressed(codec: Codec, plain: Vec<u8>) -> Self {
        let stored = match codec {
            Codec::Snappy => snap::raw::Encoder::new().compress_vec(&plain).unwrap(),
            Codec::Lz4Raw => lz4_flex::block::compress(&plain),
            _ => zstd::bulk::compress(&plain, 3).unwrap(),
        };
        Self { stored, plain }
    }

    /// A stream built here, which means what the crate says it means.
    #[track_caller]
    fn built(codec: Codec, stored: Vec<u8>) -> Self {
        let plain = reference(codec, &stored, 1024 * KIB).expect("the crate refuses it");
        Self { stored, plain }
    }
}

fn reference(codec: Codec, stored: &[u8], capacity: usize) -> Option<Vec<u8>> {
    let mut out = vec![0; capacity];
    let len = match codec {
        Codec::Snappy => snap::raw::Decoder::new().decompress(stored, &mut out).ok(),
        Codec::Lz4Raw => lz4_flex::block::decompress_into(stored, &mut out).ok(),
        _ => zstd::bulk::decompress_to_buffer(stored, &mut out).ok(),
    };
    out.truncate(len?);
    Some(out)
}

fn filled(len: usize, mut append: impl FnMut(&mut Vec<u8>)) -> Vec<u8> {
    let mut bytes = Vec::new();
    while bytes.len() < len {
        append(&mut bytes);
    }
    bytes.truncate(len);
    bytes
}

fn noise(rng: &mut Rng, len: usize) -> Vec<u8> {
    filled(len, |out| out.push(rng.u8(..)))
}

fn text(rng: &mut Rng, len: usize) -> Vec<u8> {
    let mut word = |_| filled(rng.usize(2..11), |out| out.push(rng.u8(b'a'..=b'z')));
    let words = Vec::from_iter((0..400).map(&mut word));
    filled(len, |out| {
        let rarest = rng.usize(..words.len());
        out.extend(&words[rng.usize(..=rarest)]);
        out.push(b' ');
    })
}

fn sorted_integers(rng: &mut Rng, len: usize) -> Vec<u8> {
    let mut value = u64::from(rng.u32(..));
    filled(len, |out| {
        value += rng.u64(..40);
        out.extend(value.to_le_bytes());
    })
}

fn random_integers(rng: &mut Rng, len: usize) -> Vec<u8> {
    filled(len, |out| out.extend(rng.u32(..100_000).to_le_bytes()))
}

fn runs(rng: &mut Rng, len: usize) -> Vec<u8> {
    filled(len, |out| {
        let (period, len) = (1 << rng.u8(..9), rng.usize(1..3000));
        let period = rng.usize(1..=period);
        out.extend(noise(rng, period).iter().cycle().take(len));
    })
}

/// Compresses by entropy coding alone.
fn skewed(rng: &mut Rng, len: usize) -> Vec<u8> {
    filled(len, |out| out.push(rng.u8(..) >> rng.u8(..4)))
}

/// Long literals between stretches of tags.
fn patchwork(rng: &mut Rng, len: usize) -> Vec<u8> {
    filled(len, |out| {
        let (shape, len) = (SHAPES[rng.usize(..6)], rng.usize(..6000));
        out.extend(shape(rng, len));
    })
}

type Shape = fn(&mut Rng, usize) -> Vec<u8>;

const SHAPES: [Shape; 7] = [text, sorted_integers, random_integers, runs, skewed, noise, patchwork];

fn agrees_on_every_shape_and_size(codec: Codec) {
    assert!(codec::on_device(codec));
    let rng = &mut Rng::with_seed(1);
    let mut cases = Vec::new();
    for shape in SHAPES {
        for len in [0, 1, 2, 5, 31, 32, 33, 255, 256, 257, 1000, 4099, 20_001] {
            cases.push(Case::compressed(codec, shape(rng, len)));
        }
    }
    cases.push(Case::compressed(codec, patchwork(rng, 300 * KIB + 7)));
    cases.push(Case::compressed(codec, noise(rng, 192 * KIB)));
    cases.push(Case::compressed(codec, vec![7; 256 * KIB + 1]));
    cases.push(Case { stored: Vec::new(), plain: Vec::new() });
    Device::new().assert_decodes(codec, &cases);
}

/// Damage must give an error or what the crate gives. The emulator catches stray accesses.
fn survives_damage(codec: Codec, cases: &[Case], rounds: usize) {
    let rng = &mut Rng::with_seed(2);
    let mut device = Device::new();
    let mut refused = 0;
    for (round, case) in cases.iter().cycle().take(rounds).enumerate() {
        let (mut stored, len) = (case.stored.clone(), case.plain.len());
        // Headers and tables are at the front.
        let reach = rng.choice([16, 100, stored.len(), stored.len()]).unwrap();
        let at = rng.usize(..reach.min(stored.len()));
        match rng.u8(..6) {
            0 => stored.truncate(at),
            1 => stored.insert(at, rng.u8(..)),
            2 => stored[at] = rng.u8(..),
            3 => stored[at..].iter_mut().take(5).for_each(|b| *b = 0xff),
            _ => stored[at] ^= 1 << rng.u8(..8),
        }
        match device.decompress(codec, &[(&stored, len)]) {
            Ok(mut pages) => assert!(pages.pop() == reference(codec, &stored, len), "{round}"),
            Err(_) => refused += 1,
        }
    }
    assert!(refused > rounds / 4, "only {refused} were refused");
}

fn small_cases(codec: Codec) -> Vec<Case> {
    let rng = &mut Rng::with_seed(3);
    Vec::from(SHAPES.map(|shape| Case::compressed(codec, shape(rng, 1500))))
}

#[test]
fn a_wrong_page_size_is_reported_for_the_lowest_page() {
    let mut device = Device::new();
    for codec in [Codec::Snappy, Codec::Lz4Raw, Codec::Zstd] {
        let Case { stored, plain } = &small_cases(codec)[0];
        for wrong in [0, plain.len() - 1, plain.len() + 1] {
            let pages = [plain.len(), wrong, 5000].map(|len| (&stored[..], len));
            let (page, message) = device.decompress(codec, &pages).unwrap_err();
            assert_eq!(page, 1);
            assert!(message.contains("size"), "{codec:?}: {message}");
        }
    }
}

const WORKLOAD: &str = "HSCAN_TEST_CODEC_WORKLOAD";

/// Runs `workload` on the emulator in a child, which is the calling test again. Returns nothing
/// in the child.
fn statistics(test: &str, workload: impl FnOnce(&mut Device)) -> Option<Stats> {
    if env::var_os(WORKLOAD).is_some() {
        workload(&mut Device::new());
        return None;
    }
    let file = tempfile::NamedTempFile::new().unwrap();
    let output = Command::new(env::current_exe().unwrap())
        .args(["--exact", &format!("gpu_codecs::{test}"), "--nocapture"])
        .envs(emulator_env())
        .env(WORKLOAD, "1")
        .env("HSCAN_EMULATOR_STATS", file.path())
        .output()
        .unwrap();
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{errors}");
    Some(Stats::read(file.path()))
}

#[track_caller]
fn assert_spread(stats: &Stats, kernel: &str, utilisation: f64, longest_thread: u64) {
    let figures = &stats.kernels[kernel];
    assert_eq!(figures.launches, 1, "{kernel}");
    assert!(
        figures.lane_utilisation >= utilisation && figures.longest_thread <= longest_thread,
        "{kernel}: {figures:?}"
    );
}

mod snappy {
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
        reaches_back.literal(2, &block).literal(2, &block);
        reaches_back.copy(2, 1, 10);
        straddles.literal(0, b"x").literal(2, &block);
        straddles.literal(2, &block);
        let cases = [reaches_back, straddles].map(|s| Case::built(SNAPPY, s.finish()));
        Device::new().assert_decodes(SNAPPY, &cases);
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
        assert_spread(&stats, "snappy_probe", 0.8, 6_000);
        // Room to measure again three of the 256 spans, whose first tag was guessed wrongly.
        assert_spread(&stats, "snappy_stitch", 0.8, 14_000);
        assert_spread(&stats, "snappy_decode", 0.8, 60_000);
        assert_spread(&stats, "snappy_redo", 0.8, 10);
    }
}

mod lz4 {
    use super::*;

    const LZ4: Codec = Codec::Lz4Raw;

    /// Appends a sequence. The last of a block has no offset and match length.
    fn sequence(out: &mut Vec<u8>, literals: &[u8], copy: Option<(u16, usize)>) {
        fn rest_of(out: &mut Vec<u8>, len: usize) {
            if let Some(rest) = len.checked_sub(15) {
                out.extend(iter::repeat_n(255, rest / 255));
                out.push((rest % 255) as u8);
            }
        }
        let match_code = copy.map_or(0, |(_, len)| len - 4);
        out.push((literals.len().min(15) * 16 + match_code.min(15)) as u8);
        rest_of(out, literals.len());
        out.extend(literals);
        if let Some((offset, _)) = copy {
            out.extend(offset.to_le_bytes());
            rest_of(out, match_code);
        }
    }

    #[test]
    fn agrees_with_the_crate() {
        agrees_on_every_shape_and_size(LZ4);
    }

    #[test]
    fn decodes_every_form_of_length() {
        const CODES: [usize; 9] = [0, 1, 14, 15, 16, 269, 270, 525, 15 + 255 * 32];
        let rng = &mut Rng::with_seed(8);
        let cases = CODES.map(|literals| {
            let mut stored = Vec::new();
            sequence(&mut stored, &noise(rng, 300), Some((300, 4)));
            for code in CODES {
                let copy = (rng.u16(1..=300), code + 4);
                sequence(&mut stored, &noise(rng, literals), Some(copy));
            }
            sequence(&mut stored, &noise(rng, literals), None);
            Case::built(LZ4, stored)
        });
        Device::new().assert_decodes(LZ4, &cases);
    }

    #[test]
    fn names_each_fault() {
        let mut device = Device::new();
        device.assert_refuses(LZ4, b"\x10a\x00\x00\x00", 5, "a match starts outside");
        device.assert_refuses(LZ4, b"\x10a\x02\x00\x00", 5, "a match starts outside");
        device.assert_refuses(LZ4, b"\x10a\x01\x00", 5, "cut short");
        device.assert_refuses(LZ4, &[0xff; 2000], 5, "cut short");
        device.assert_refuses(LZ4, b"", 5, "cut short");
    }

    #[test]
    fn damage_gives_an_error_or_the_same_bytes() {
        survives_damage(LZ4, &small_cases(LZ4), 1000);
    }

    #[test]
    fn the_lanes_share_the_work() {
        let Some(stats) = statistics("lz4::the_lanes_share_the_work", |device| {
            let rng = &mut Rng::with_seed(9);
            let cases = SHAPES.map(|shape| Case::compressed(LZ4, shape(rng, 32 * KIB)));
            device.assert_decodes(LZ4, &cases);
        }) else {
            return;
        };
        assert_spread(&stats, "lz4_decode", 0.8, 35_000);
    }
}

mod zstandard {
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
        let cases = [
            several_frames(rng, 0..70),
            several_frames(rng, [5003, 5000, 256, 70_000].into_iter()),
        ];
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

    #[test]
    fn the_lanes_share_the_work() {
        let Some(stats) = statistics("zstandard::the_lanes_share_the_work", |device| {
            let rng = &mut Rng::with_seed(15);
            let cases = SHAPES.map(|shape| Case::compressed(ZSTD, shape(rng, 32 * KIB)));
            device.assert_decodes(ZSTD, &cases);
        }) else {
            return;
        };
        assert_spread(&stats, "zstd_decode", 0.8, 60_000);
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
        assert_spread(&stats, "zstd_decode", 0.8, 22_000);
    }
}
