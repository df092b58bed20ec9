//! The decompression kernels, against the crates that implement the same formats.

mod lz4;
mod snappy;
mod zstandard;

use std::process::Command;
use std::sync::Arc;
use std::{env, iter};

use cudarc::driver::{
    CudaContext, CudaFunction, CudaSlice, CudaStream, DevicePtr, DriverError, result,
};
use cudarc::nvrtc::Ptx;
use datafusion_hybrid_scan::internals::decode::Codec;
use datafusion_hybrid_scan::internals::decode::gpu::codec::{self, Job, Launcher};
use fastrand::Rng;

use crate::emulator::{Stats, emulator_env, ensure_gpu};

const KIB: usize = 1024;
const NO_ERROR: u64 = u64::MAX;

/// The device memory that `docs/gpu-codecs.md` allows for a page.
fn memory_bound(codec: Codec, src_len: usize, dst_len: usize) -> usize {
    match codec {
        Codec::Snappy => 320 + src_len * 252 / 1000,
        Codec::Lz4Raw => 32,
        _ => 40 + 20 * src_len + 8 * dst_len / 3,
    }
}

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
        let with_copies = iter::zip(&jobs, pages).map(|(&job, page)| (job, page.0));
        codec::decompress(self, codec, with_copies.collect(), error).unwrap();
        let bound = pages.iter().map(|&(stored, len)| memory_bound(codec, stored.len(), len));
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
