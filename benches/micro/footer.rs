//! Every chunk's statistics from the wide footer that `HSCAN_FOOTER` names. `make_data.py footer`
//! writes it, and `footer.py` times pyarrow on the same.

const VARIABLE: &str = "HSCAN_FOOTER";

#[divan::bench_group(ignore = std::env::var_os(VARIABLE).is_none(), sample_count = 20, sample_size = 1)]
mod statistics {
    use std::sync::Arc;

    use datafusion_hybrid_scan::{FileReader, ReadOptions};
    use divan::{Bencher, black_box};
    use object_store::local::LocalFileSystem;
    use object_store::path::Path;

    use super::VARIABLE;

    fn open() -> FileReader {
        let path = Path::from_filesystem_path(std::env::var_os(VARIABLE).unwrap()).unwrap();
        FileReader::open_blocking(Arc::new(LocalFileSystem::new()), &path, ReadOptions::new())
            .unwrap()
    }

    #[divan::bench]
    fn from_the_file() {
        black_box(open().metadata().statistics().unwrap());
    }

    #[divan::bench]
    fn from_a_parsed_footer(bencher: Bencher) {
        let reader = open();
        bencher.bench_local(|| reader.metadata().statistics().unwrap());
    }
}
