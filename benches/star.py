"""A retailer's star schema, for star.sql.

    region <- store <----+              +--> product --> category
              calendar <-+-- sales -----+--> customer    (sparse 64-bit ids)
                               ^        +--> promotion   (a string key)
                               |
                            returns     (receipt and line)

Sales are in the order of their dates. Their foreign keys are skewed, and some are null.
"""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from draws import GROUP_ROWS, Integers, choice, hashed, scattered, skewed, text, with_nulls, words

SALES, CUSTOMERS, PRODUCTS = 6_000_000, 400_000, 60_000
STORES, REGIONS, CATEGORIES, PROMOTIONS = 400, 12, 120, 900
LINES_PER_RECEIPT = 6
RETURNED_SHARE = 0.08

FIRST_DAY, DAYS = np.datetime64("2015-01-01"), 5479
FIRST_DAY_KEY = 2_457_024
"""Date keys are Julian day numbers."""
SELLING_DAYS = range(1826, 3653)
"""The calendar is longer than the sales, which cover 2020 to 2024."""


def keys(numbers: Integers) -> pa.Array:
    return pa.array(numbers + 1, pa.int32())


def money(cents: Integers) -> pa.Array:
    whole = pa.array(cents).cast(pa.decimal128(19, 0)).cast(pa.decimal128(9, 0))
    return whole.view(pa.decimal128(9, 2))


def promotion_codes(numbers: Integers) -> pa.Array:
    return text("PR-", pc.utf8_upper(words(numbers * 37)), "-", numbers)


def dimensions(customers: int) -> dict[str, dict[str, object]]:
    rng = np.random.default_rng(0)
    days = pa.array(FIRST_DAY + np.arange(DAYS))
    departments = ["grocery", "home", "garden", "toys", "sports", "clothing", "audio", "books"]
    colours = ["black", "white", "grey", "blue", "red", "green", "brown", "pink", "teal", "gold"]
    segments = ["family", "single", "student", "senior", "business"]
    return {
        "calendar": {
            "day_key": pa.array(FIRST_DAY_KEY + np.arange(DAYS), pa.int32()),
            "day_date": days,
            "day_year": pc.year(days).cast(pa.int32()),
            "day_quarter": pc.quarter(days).cast(pa.int32()),
            "day_month": pc.month(days).cast(pa.int32()),
            "day_name": pc.strftime(days, "%A"),
            "is_holiday": rng.random(DAYS) < 0.03,
        },
        "region": {
            "region_key": keys(np.arange(REGIONS)),
            "region_name": words(np.arange(REGIONS) * 911),
            "zone_name": ["north", "south", "east", "west"] * (REGIONS // 4),
        },
        "store": {
            "store_key": keys(np.arange(STORES)),
            "store_region": with_nulls(rng, keys(rng.integers(REGIONS, size=STORES)), 0.01),
            "store_name": text(words(np.arange(STORES) * 53), " store"),
            "store_format": choice(rng, ["corner", "super", "hyper", "outlet"], STORES, 2),
            "floor_area": rng.integers(80, 9000, STORES, dtype=np.int32),
        },
        "category": {
            "category_key": keys(np.arange(CATEGORIES)),
            "category_name": words(np.arange(CATEGORIES) * 701),
            "department": choice(rng, departments, CATEGORIES),
        },
        "product": {
            "product_key": keys(np.arange(PRODUCTS)),
            "product_category": keys(rng.integers(CATEGORIES, size=PRODUCTS)),
            "product_name": text(words(np.arange(PRODUCTS)), " ", words(skewed(rng, 99, PRODUCTS))),
            "brand": text("brand ", skewed(rng, 700, PRODUCTS, 2)),
            "colour": with_nulls(rng, choice(rng, colours, PRODUCTS, 2), 0.05),
            "list_price": money(99 + skewed(rng, 30_000, PRODUCTS)),
        },
        "customer": {
            "customer_id": hashed(np.arange(customers)),
            "customer_name": text(words(skewed(rng, 5000, customers)), " ", np.arange(customers)),
            "segment": with_nulls(rng, choice(rng, segments, customers, 2), 0.03),
            "city": words(skewed(rng, 1500, customers)),
            "birth_year": with_nulls(rng, rng.integers(1940, 2006, customers, np.int32), 0.05),
            "tier": choice(rng, ["none", "bronze", "silver", "gold"], customers, 4),
        },
        "promotion": {
            "promotion_code": promotion_codes(np.arange(PROMOTIONS)),
            "channel": choice(rng, ["mail", "app", "radio", "poster", "partner"], PROMOTIONS),
            "budget": rng.lognormal(9, 1, PROMOTIONS).round(2),
        },
    }


def sale_rows(first: int, count: int, total: int, customers: int) -> pa.Table:
    rng, ids = np.random.default_rng([1, first]), np.arange(first, first + count)
    receipts = ids // LINES_PER_RECEIPT
    nth = receipts - receipts[0]

    def by_receipt(values: object, null_share: float) -> pa.Array:
        """The lines of a receipt share a value."""
        return with_nulls(rng, values, null_share).take(nth)

    day = SELLING_DAYS.start + receipts * LINES_PER_RECEIPT * len(SELLING_DAYS) // total
    products = scattered(rng, PRODUCTS, count)
    units, price = 1 + skewed(rng, 20, count, 4), 99 + hashed(products) % 20_000
    discount = units * price * skewed(rng, 7, count) // 20
    columns = {
        "receipt": 7_000_000_000 + receipts,
        "line": keys(ids % LINES_PER_RECEIPT),
        "sale_day": with_nulls(rng, pa.array(FIRST_DAY_KEY + day, pa.int32()), 0.02),
        "sale_store": by_receipt(keys(scattered(rng, STORES, count, 2)), 0.02),
        "sale_customer": by_receipt(hashed(scattered(rng, customers, count, 2)), 0.15),
        "sale_product": with_nulls(rng, keys(products), 0.01),
        "sale_promotion": with_nulls(rng, promotion_codes(skewed(rng, PROMOTIONS, count)), 0.7),
        "payment": by_receipt(choice(rng, ["card", "cash", "phone", "voucher"], count, 2), 0),
        "units": with_nulls(rng, pa.array(units, pa.int32()), 0.01),
        "unit_price": money(price),
        "discount": with_nulls(rng, money(discount), 0.02),
        "paid": with_nulls(rng, money(units * price - discount), 0.01),
        "cost": (units * price * rng.uniform(0.004, 0.009, count)).round(3),
        "weight_kg": with_nulls(rng, rng.lognormal(0, 1, count).round(3), 0.05),
    }
    return pa.table(columns)


def return_rows(first: int, sales: pa.Table) -> pa.Table:
    rng = np.random.default_rng([2, first])
    sold = sales.filter(rng.random(sales.num_rows) < RETURNED_SHARE)
    count = sold.num_rows
    reasons = ["changed mind", "wrong size", "damaged", "late", "not as shown", "recalled"]
    columns = {
        "return_receipt": sold["receipt"],
        "return_line": sold["line"],
        "return_day": pc.add(sold["sale_day"], keys(skewed(rng, 60, count))),
        "return_customer": sold["sale_customer"],
        "return_product": sold["sale_product"],
        "reason": with_nulls(rng, choice(rng, reasons, count, 2.5), 0.05),
        "refund": sold["paid"],
    }
    return pa.table(columns)


def star(root: Path, scale: float) -> None:
    folder = root / "star"
    folder.mkdir(parents=True, exist_ok=True)
    total, customers = (max(1, round(rows * scale)) for rows in (SALES, CUSTOMERS))
    for name, columns in dimensions(customers).items():
        pq.write_table(pa.table(columns), folder / f"{name}.parquet")
    schema, returns = sale_rows(0, 1, total, customers).schema, []
    with pq.ParquetWriter(folder / "sales.parquet", schema, store_decimal_as_integer=True) as file:
        for first in range(0, total, GROUP_ROWS):
            sales = sale_rows(first, min(GROUP_ROWS, total - first), total, customers)
            file.write_table(sales, row_group_size=GROUP_ROWS // 4)
            returns.append(return_rows(first, sales))
    pq.write_table(pa.concat_tables(returns).sort_by("return_day"), folder / "returns.parquet")
