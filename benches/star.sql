-- Reports on a retailer's star schema, from `make_data.py star`.
-- Each "-- name:" line starts a query. The tables come in no fixed order in FROM.

-- name: month_by_brand
SELECT brand, sum(paid) AS revenue
FROM calendar JOIN sales ON day_key = sale_day JOIN product ON sale_product = product_key
WHERE day_year = 2023 AND day_month = 11 AND colour = 'teal'
GROUP BY brand ORDER BY revenue DESC NULLS LAST, brand LIMIT 20;
-- name: every_quarter
SELECT day_year, day_quarter, count(*) AS n, sum(paid) AS revenue, avg(units) AS mean_units
FROM sales JOIN calendar ON sale_day = day_key GROUP BY day_year, day_quarter;
-- name: snowflake
SELECT region_name, category_name, sum(units * unit_price - discount) AS revenue
FROM region JOIN store ON region_key = store_region JOIN sales ON store_key = sale_store
JOIN product ON sale_product = product_key JOIN category ON product_category = category_key
WHERE zone_name = 'west' AND department = 'garden' GROUP BY region_name, category_name;
-- name: five_dimensions
SELECT store_format, segment, channel, count(*) AS n, sum(cost) AS spent
FROM sales JOIN customer ON sale_customer = customer_id JOIN store ON sale_store = store_key
JOIN promotion ON sale_promotion = promotion_code JOIN product ON sale_product = product_key
JOIN calendar ON sale_day = day_key
WHERE day_name = 'Saturday' AND list_price > 50 AND birth_year < 1980 AND floor_area > 2000
GROUP BY store_format, segment, channel;
-- name: string_key
SELECT promotion_code, sum(discount) AS given, avg(weight_kg) AS mean_weight
FROM promotion JOIN sales ON promotion_code = sale_promotion
WHERE channel = 'radio' AND budget > 10000 GROUP BY promotion_code;
-- name: sparse_key
SELECT city, count(*) AS n, sum(paid) AS revenue
FROM sales JOIN customer ON sale_customer = customer_id
WHERE tier = 'gold' AND segment = 'student' GROUP BY city ORDER BY n DESC, city LIMIT 25;
-- name: best_customers
SELECT customer_id, customer_name, sum(paid) AS revenue
FROM customer JOIN sales ON customer_id = sale_customer JOIN calendar ON sale_day = day_key
WHERE day_year = 2024 GROUP BY customer_id, customer_name
ORDER BY revenue DESC NULLS LAST, customer_id LIMIT 50;
-- name: composite_key
SELECT store_format, count(*) AS n, sum(refund) AS refunded, avg(return_day - sale_day) AS days
FROM returns JOIN sales ON return_receipt = receipt AND return_line = line
JOIN store ON sale_store = store_key WHERE reason = 'damaged' GROUP BY store_format;
-- name: left_returns
SELECT category_name, count(*) AS sold, count(return_receipt) AS returned, sum(refund) AS refunded
FROM sales LEFT JOIN returns ON receipt = return_receipt AND line = return_line
JOIN product ON sale_product = product_key JOIN category ON product_category = category_key
WHERE department = 'toys' GROUP BY category_name;
-- name: left_dimension
SELECT channel, payment, count(*) AS n, sum(paid) AS revenue
FROM sales LEFT JOIN promotion ON sale_promotion = promotion_code
JOIN calendar ON sale_day = day_key WHERE is_holiday GROUP BY channel, payment;
-- name: semi_join
SELECT segment, count(*) AS n FROM customer
WHERE customer_id IN (
  SELECT sale_customer FROM sales JOIN store ON sale_store = store_key
  WHERE store_format = 'outlet' AND units >= 15)
GROUP BY segment;
-- name: anti_join
SELECT colour, count(*) AS unsold FROM product
WHERE NOT EXISTS (
  SELECT 1 FROM sales JOIN calendar ON sale_day = day_key
  WHERE sale_product = product_key AND day_year = 2022 AND day_month = 2)
GROUP BY colour;
-- name: year_on_year
SELECT store_name,
  sum(CASE WHEN day_year = 2023 THEN paid ELSE 0 END) AS earlier,
  sum(CASE WHEN day_year = 2024 THEN paid ELSE 0 END) AS later,
  sum(CAST(paid AS DOUBLE) - cost) AS margin
FROM store JOIN sales ON store_key = sale_store JOIN calendar ON sale_day = day_key
WHERE day_year IN (2023, 2024) AND day_quarter = 4 GROUP BY store_name;
-- name: two_facts
SELECT product_name, sold, returned
FROM (SELECT sale_product, count(*) AS sold FROM sales GROUP BY sale_product) AS s
JOIN (SELECT return_product, count(*) AS returned FROM returns GROUP BY return_product) AS r
  ON sale_product = return_product
JOIN product ON sale_product = product_key
WHERE brand = 'brand 3' ORDER BY returned DESC, product_name LIMIT 20;
-- name: distinct_buyers
SELECT region_name, count(DISTINCT sale_customer) AS buyers
FROM sales JOIN product ON sale_product = product_key JOIN store ON sale_store = store_key
JOIN region ON store_region = region_key WHERE colour IN ('gold', 'pink') GROUP BY region_name;
