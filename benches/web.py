"""One wide table of page views, for web.sql.

Most columns are small integers with one usual value. Ids are 64-bit hashes. URLs and titles are
so many that their chunks outgrow the dictionary and turn to PLAIN.
"""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from draws import GROUP_ROWS, choice, hashed, scattered, skewed, text, words

VIEWS, VISITORS, PAGES, PHRASES, SITES = 4_000_000, 900_000, 1_500_000, 300_000, 5000
FIRST_SECOND, SECONDS = 1_740_787_200, 30 * 86_400
"""The views are of 30 days from 1 March 2025."""

FLAGS = """is_mobile is_reload is_bounce is_download is_outbound is_logged_in is_new is_robot
has_cookies has_scripts has_adblock has_touch is_dark_mode is_secure is_cached is_prefetch"""
CODES = """os_id os_version browser_version device_brand colour_depth pixel_ratio network_kind
time_zone age_band interest_id experiment_id variant_id goal_id consent_level"""
TIMINGS = "dns_ms connect_ms tls_ms first_byte_ms download_ms parse_ms paint_ms script_ms"


def view_rows(first: int, count: int, total: int) -> pa.Table:
    rng, ids = np.random.default_rng([3, first]), np.arange(first, first + count)

    def small(size: int, power: float) -> pa.Array:
        return pa.array(skewed(rng, size, count, power), pa.int16())

    def mostly(usual: object, share: float, others: pa.Array) -> pa.Array:
        return pc.if_else(rng.random(count) < share, pa.scalar(usual, others.type), others)

    # A visit is a run of views by one visitor.
    visits = np.cumsum(rng.random(count) < 0.4)
    visitors = scattered(rng, VISITORS, count + 1, 2)[visits]
    traits = hashed(visitors) >> 8 & (1 << 40) - 1
    pages, phrases = scattered(rng, PAGES, count, 4), scattered(rng, PHRASES, count, 5)
    sites = (hashed(pages) % 1000) ** 4 * SITES // 1000**4
    host = text("https://", words(sites * 61), ".example/")
    times = pa.array(FIRST_SECOND + ids * SECONDS // total + rng.integers(90, size=count))
    times = times.cast(pa.timestamp("s")).cast(pa.timestamp("us"))
    screens = [(1920, 1080), (390, 844), (1366, 768), (412, 915), (1536, 864), (2560, 1440)]
    screen = np.array(screens, np.int16)[traits % 11 % len(screens)]
    browsers = ["Chrome", "Safari", "Edge", "Firefox", "Samsung", "Opera", "Brave", "Vivaldi"]
    languages = ["en", "es", "de", "pt", "fr", "ja", "hi", "tr", "pl", "ko", "nl", "sv"]
    sources = ["newsletter", "social", "partner", "display", "video", "podcast"]
    referrer = text("https://", words(skewed(rng, 9000, count)), ".example/", pages % 977)
    columns = {
        "view_id": hashed(ids + (1 << 40)),
        "viewed_at": times,
        "view_date": times.cast(pa.date32()),
        "site_id": pa.array(1000 + sites * 17, pa.int32()),
        "visitor_id": hashed(visitors),
        "visit_id": hashed(first + visits + (1 << 41)),
        "client_ip": pa.array(traits % (1 << 32) - (1 << 31), pa.int32()),
        "city_id": pa.array((traits % 1009) ** 3 // 120_000, pa.int32()),
        "page_hash": hashed(pages + (1 << 42)),
        "url": text(host, words(pages % 40), "/", words(pages // 7), "?item=", pages),
        "title": text(words(pages // 3), " ", words(pages % 811), " – ", words(sites * 61)),
        "referrer": mostly("", 0.45, referrer),
        "phrase": mostly("", 0.87, text(words(phrases % 2003), " ", words(phrases // 5))),
        "engine_id": mostly(0, 0.8, small(40, 4)),
        "ad_network": mostly(0, 0.97, small(25, 3)),
        "campaign": mostly("", 0.93, text("c-", words(skewed(rng, 2000, count)))),
        "source": mostly("", 0.9, choice(rng, sources, count, 2)),
        "browser": choice(rng, browsers, count + 1, 3).take(visits),
        "lang": choice(rng, languages, count + 1, 3).take(visits),
        "phone_model": mostly("", 0.9, text("model ", skewed(rng, 160, count))),
        "screen_width": np.ascontiguousarray(screen[:, 0]),
        "screen_height": np.ascontiguousarray(screen[:, 1]),
        "window_width": (screen[:, 0] - skewed(rng, 300, count, 5)).astype(np.int16),
        "window_height": (screen[:, 1] - skewed(rng, 400, count, 2)).astype(np.int16),
        "http_status": choice(rng, [200, 304, 301, 404, 500], count, 12).cast(pa.int16()),
        "scroll_percent": small(101, 1.5),
        "dwell_seconds": pa.array(skewed(rng, 1800, count, 6), pa.int32()),
        "page_bytes": pa.array(rng.lognormal(11, 1, count).astype(np.int32)),
        "revenue": mostly(0.0, 0.99, pa.array(rng.exponential(40, count).round(2))),
    }
    columns |= {name: small(2, 1 + nth % 5 * 2) for nth, name in enumerate(FLAGS.split())}
    columns |= {name: small(4 + nth * 9, 4) for nth, name in enumerate(CODES.split())}
    columns |= {name: small(3000, 7).cast(pa.int32()) for name in TIMINGS.split()}
    return pa.table(columns)


def web(root: Path, scale: float) -> None:
    path = root / "web" / "views.parquet"
    path.parent.mkdir(parents=True, exist_ok=True)
    total, rows = max(1, round(VIEWS * scale)), GROUP_ROWS // 4
    with pq.ParquetWriter(path, view_rows(0, 1, total).schema) as file:
        for first in range(0, total, rows):
            file.write_table(view_rows(first, min(rows, total - first), total))
