-- Web analytics on one wide table, from `make_data.py web`.
-- Each "-- name:" line starts a query.

-- name: count_ads
SELECT count(*) AS n, sum(revenue) AS earned, avg(dwell_seconds) AS dwell FROM views
WHERE ad_network > 0 AND is_robot = 0;
-- name: visitors
SELECT count(DISTINCT visitor_id) AS visitors FROM views;
-- name: several_distinct
SELECT count(DISTINCT phrase) AS phrases, count(DISTINCT site_id) AS sites,
  count(DISTINCT campaign) AS campaigns FROM views;
-- name: city_reach
SELECT city_id, count(DISTINCT visitor_id) AS visitors, count(*) AS n, avg(scroll_percent) AS depth
FROM views GROUP BY city_id ORDER BY visitors DESC, city_id LIMIT 15;
-- name: browser_mix
SELECT browser, lang, is_mobile, count(*) AS n, sum(is_bounce) AS bounces, max(page_bytes) AS most
FROM views GROUP BY browser, lang, is_mobile;
-- name: top_phrases
SELECT phrase, count(*) AS n FROM views WHERE phrase <> ''
GROUP BY phrase ORDER BY n DESC, phrase LIMIT 15;
-- name: phrase_by_engine
SELECT engine_id, phrase, count(DISTINCT visit_id) AS visits FROM views
WHERE phrase <> '' AND engine_id > 0
GROUP BY engine_id, phrase ORDER BY visits DESC, engine_id, phrase LIMIT 15;
-- name: top_urls
SELECT url, count(*) AS n, sum(dwell_seconds) AS dwell FROM views
GROUP BY url ORDER BY n DESC, url LIMIT 15;
-- name: site_titles
SELECT title, count(*) AS n FROM views
WHERE site_id = 1000 AND is_reload = 0 AND view_date BETWEEN DATE '2025-03-08' AND DATE '2025-03-21'
GROUP BY title ORDER BY n DESC, title LIMIT 15;
-- name: busy_visitors
SELECT visitor_id, browser, count(*) AS n FROM views
GROUP BY visitor_id, browser ORDER BY n DESC, visitor_id, browser LIMIT 15;
-- name: by_hour
SELECT date_trunc('hour', viewed_at) AS hour_start, count(*) AS n, avg(first_byte_ms) AS wait
FROM views WHERE http_status = 200 GROUP BY hour_start;
-- name: case_keys
SELECT CASE WHEN ad_network > 0 THEN 'paid' WHEN engine_id > 0 THEN 'search'
    WHEN referrer = '' THEN 'direct' ELSE 'link' END AS origin,
  CASE WHEN screen_width < 800 THEN 'small' ELSE 'large' END AS screen, count(*) AS n
FROM views GROUP BY origin, screen;
-- name: first_strings
SELECT campaign, min(url) AS first_url, max(title) AS last_title, count(*) AS n FROM views
WHERE campaign <> '' AND url LIKE '%/ba%' GROUP BY campaign ORDER BY n DESC, campaign LIMIT 15;
-- name: string_lengths
SELECT site_id, avg(length(referrer)) AS mean_length, count(*) AS n FROM views WHERE referrer <> ''
GROUP BY site_id HAVING count(*) > 2000 ORDER BY n DESC, site_id LIMIT 30;
-- name: many_sums
SELECT
  sum(dns_ms + tls_ms) AS s0, sum(dns_ms * 2 + 1) AS s1, sum(dns_ms - parse_ms) AS s2,
  sum(dns_ms * is_mobile) AS s3, sum(dns_ms % 100) AS s4, sum(dns_ms + window_width) AS s5,
  sum(connect_ms + tls_ms) AS s6, sum(connect_ms * 2 + 1) AS s7, sum(connect_ms - parse_ms) AS s8,
  sum(connect_ms * is_mobile) AS s9, sum(connect_ms % 100) AS s10,
  sum(connect_ms + window_width) AS s11, sum(paint_ms + tls_ms) AS s12,
  sum(paint_ms * 2 + 1) AS s13, sum(paint_ms - parse_ms) AS s14, sum(paint_ms * is_mobile) AS s15,
  sum(paint_ms % 100) AS s16, sum(paint_ms + window_width) AS s17, sum(script_ms + tls_ms) AS s18,
  sum(script_ms * 2 + 1) AS s19, sum(script_ms - parse_ms) AS s20,
  sum(script_ms * is_mobile) AS s21, sum(script_ms % 100) AS s22,
  sum(script_ms + window_width) AS s23
FROM views;
-- name: arithmetic
SELECT os_id, count(*) AS n FROM views
WHERE dns_ms + connect_ms + tls_ms > 2 * first_byte_ms + 1500
  AND CAST(window_width AS INT) * window_height * 10 < CAST(screen_width AS INT) * screen_height * 8
GROUP BY os_id;
-- name: listed_ids
SELECT lang, count(*) AS n, sum(page_bytes) AS bytes FROM views WHERE visitor_id IN (
  -9067197303452157853, -9053304060804694136, -8988309875201930687, -8954988996002585532,
  -8815255085959535996, -8743127035264239843, -8727785725966347840, -8690622253749150258,
  -8619343611951818005, -8452582444994668742, -8220061139113442938, -8046954524906319189,
  -7991283313986378513, -7503513046679453867, -7243083464208364394, -7233196151900758970,
  -6920910327301288835, -6814213083493839345, -6478571620784633393, -6362228529197773817,
  -6171738891823493524, -6085555836701159100, -6061193043899076461, -6060790710775988066,
  -5943317043492895780, -5817271891695467174, -5509774277499848575, -5355382328889233306,
  -5318838243995507208, -5100923803016759250, -4846652354827046702, -4811718432450421275,
  -4561478768313042603, -4179262899151834164, -4134713620442341263, -4111640613851291763,
  -3999674073061068069, -3977084629698634755, -3890943948839090055, -3752049614389083738,
  -3744890297158927007, -3381524576874284268, -3372451046284738937, -3368996999637172057,
  -3003617028936372612, -2862766876723168362, -2713146461128828340, -2604550095653615848,
  -2261370765057212311, -2209310184100634179, -2013993272036254361, -2008177804442750553,
  -1906044042563346417, -1609502733104542859, -1468799772005851402, -1412242732502552025,
  -1243229674465492887, -742176373388070548, -528009422659876033, -328137579502250667,
  -232758881039668306, -154928091246997776, 258028973839986155, 282429180348874733,
  351205103316732921, 450169723983998962, 619281686480377149, 652654066460474095,
  745035519477967423, 859171508878591971, 1065482352653965494, 1301914986982093609,
  1457761626293600265, 1552184191802818332, 1690820217181140205, 1785139161053850128,
  2003674832369275423, 2141019149880822240, 2181921469875043485, 2186682255505422393,
  2568969262576135507, 3057338348221682104, 3242775017589398894, 3288420428943700258,
  3465055349355732723, 3582241082858827601, 3595051640884716917, 3753274887362691120,
  3811038957635735457, 3831596986571698422, 4020520206678025512, 4055625968730276397,
  4143578921612211465, 4190268717531414840, 4283128852237678788, 4305363134361602772,
  4547931126109180206, 4699323173897033187, 4772575452861533748, 4873171082258334997,
  5014102449945667603, 5130226593449846155, 5438346882140728231, 5684538633298390200,
  6411187291819495361, 6746601832136663163, 6767155149478750609, 6775563410215246920,
  6882340970613055608, 7171919402528397991, 7313479767310627533, 7393757951966448206,
  7809428613429850760, 8184350781575188634, 8283227146968772949, 8608133156868019669,
  8821192300991364505, 8878347251324957021, 8944180930052270359, 9155009892279326860)
GROUP BY lang;
-- name: listed_phrases
SELECT browser, count(*) AS n FROM views WHERE phrase IN (
  'bilaba kunuba', 'bukuba gufibo', 'dababa matafa', 'dekiba nenede', 'dekuba titude',
  'delaba zogadu', 'doguba tarifa', 'dubiba rurude', 'fafeba notoda', 'febiba fitidu',
  'fodaba nepebu', 'fubiba ronofa', 'fudaba gukebi', 'geliba kebife', 'godoba supubi',
  'kefaba rigadi', 'kibiba vupube', 'kifaba zareda', 'koboba goseda', 'kufoba nupodo',
  'lefuba zapiba', 'legeba bapibe', 'ligaba dimibu', 'lobuba ditoba', 'lokaba fonede',
  'lokeba bepobe', 'lukuba dagobo', 'madiba ginebu', 'mafoba todobu', 'maguba rifibi',
  'makaba gonudo', 'meduba bobudi', 'nabeba zetibu', 'nakeba neredi', 'pefuba kazebu',
  'pigeba boduba', 'pubeba dodubi', 'rabuba mebadu', 'rabuba sadubi', 'ragoba pagube',
  'rakoba bemibe', 'rekiba vuvodi', 'saboba gogabi', 'safiba nalobi', 'siguba tutube',
  'sokaba lafode', 'toboba gobude', 'tububa kigefa', 'tuduba ramobi', 'vageba nugebo',
  'vidiba gusefa', 'vileba narobi', 'vodoba gudade', 'voliba pomubu', 'zababa nulede',
  'zaboba matobu', 'zakuba vidofa', 'zeliba lofada', 'zifaba pedebe', 'zifoba nepebe')
GROUP BY browser;
